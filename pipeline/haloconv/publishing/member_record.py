"""Records which outputs a job with several was computing, so that it keeps their blocks when other outputs come or go.

Each output is a *member* of the job. One more input file under `{name}` changes the whole job's fingerprint and the
numbers of its blocks. It changes neither the fingerprint nor the block grid of any other member.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

from haloconv.base.documents import parse_json
from haloconv.publishing import ledger
from haloconv.stores.store import LEDGER, Store, WritableStore


class MemberRecord(NamedTuple):
    """The ledger's object `members-TOKEN.json`. docs/ledger.md has the format."""

    grids: dict[str, dict[str, Any]]
    """The grid of each pass by the key of its array, in the order in which the claim numbers their blocks."""
    identities: dict[str, dict[str, Any]]
    """The part of each output's provenance that identifies its job, by the output's folder in the hidden store."""
    outputs: dict[str, bool]
    """For each entry of `output`, by the relative path of its own hidden store: whether it is to be written."""


def _key(token: str) -> str:
    return f"{LEDGER}/members-{token}.json"


def _read(store: Store, key: str) -> MemberRecord | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        document = parse_json(store.read(key) or b"")
        identities = {folder: dict(identity) for folder, identity in dict(document["identities"]).items()}
        return MemberRecord(dict(document["grids"]), identities, dict(document["outputs"]))
    return None


def read_members(store: Store, token: str) -> MemberRecord | None:
    """The record of the claim with this token, or None if it has none that can be read."""
    return _read(store, _key(token))


def all_members(store: Store) -> list[MemberRecord]:
    """The records of the present claim and of those before it."""
    return [record for key in ledger.own_keys(store, "members-") if (record := _read(store, key))]


def write_members(store: WritableStore, token: str, record: MemberRecord, durable: bool) -> None:
    """Write a claim's record, unless another run of the claim has done so."""
    store.create(_key(token), json.dumps(record._asdict()).encode(), durable)
