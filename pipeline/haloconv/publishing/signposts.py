"""Leads from any output of an unfinished job to the hidden store that has the job's ledger.

A job with several outputs keeps all its blocks in the hidden store of one. The others' hidden stores get a signpost::

    .cells.zarr.haloconv/       the ledger, which lists both outputs, and all the blocks
    maps/.mip.tif.haloconv/     a signpost to ../../.cells.zarr.haloconv, and later the draft of mip.tif
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from haloconv.base.documents import parse_json
from haloconv.base.urls import is_url
from haloconv.publishing import ledger
from haloconv.publishing.hidden_store import hidden_store, remove_drafts
from haloconv.publishing.ledger import Claim
from haloconv.publishing.member_record import all_members, read_members
from haloconv.stores.folder import Folder
from haloconv.stores.remote import Remote
from haloconv.stores.store import LEDGER, WritableStore

_SIGNPOST = f"{LEDGER}/signpost.json"


class Begun(NamedTuple):
    """An unfinished job, as it is seen from the path of one of its outputs."""

    store: WritableStore
    """The hidden store that has the job's ledger."""
    claim: Claim
    writes_output: bool = True
    """False if this output was finished when the job began, and the job computes only its others."""


def _bucket(location: str) -> str:
    """The URL of a location's bucket. It is empty for a path."""
    return "/".join(location.split("/")[:3]) if is_url(location) else ""


def relative_path(start: str, end: str) -> str:
    """The way from one location to another. It stays right when a folder with both is moved.

    To a location in another bucket, or from a bucket to a disk or back, the way is that location itself.
    """
    return os.path.relpath(end, start) if _bucket(start) == _bucket(end) else end


def _reached(start: WritableStore, way: str) -> WritableStore | None:
    """The hidden store to which a stored way leads, or None if it leads to anything else."""
    name = os.path.basename(way)
    if way != os.curdir and not (name.startswith(".") and name.endswith(LEDGER)):
        return None
    if is_url(way):
        return start.at(way) if isinstance(start, Remote) and way.split(":")[0] == start.name.split(":")[0] else None
    if isinstance(start, Remote) and not os.path.isabs(way):
        bucket = _bucket(start.name)
        return start.at(bucket + os.path.normpath(os.path.join(start.name.removeprefix(bucket), way)))
    path = os.path.normpath(os.path.join(start.name, way))
    return Folder(path) if os.path.isdir(path) else None


def _signposted(own: WritableStore) -> WritableStore | None:
    """The hidden store to which the signpost in `own` leads, if there is one."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return _reached(own, parse_json(own.read(_SIGNPOST) or b"")["store"])
    return None


def find_begun(path: str, options: Mapping[str, Any] | None = None) -> Begun | None:
    """The unfinished job that exports to a path, if there is one. Raises OSError."""
    own = hidden_store(path, options)
    if not own.names(LEDGER):
        return None
    for store in filter(None, (own, _signposted(own))):
        try:
            claim = ledger.read_claim(store)
        except OSError:
            # This output's credentials need not hold for another output's bucket.
            if _bucket(store.name) in ("", _bucket(own.name)):
                raise
            return None
        if claim:
            members = read_members(store, claim.token)
            writes_output = members.outputs.get(relative_path(store.name, own.name)) if members else None
            # A signpost counts only while the ledger that it leads to lists this output.
            if store is own or writes_output is not None:
                return Begun(store, claim, writes_output is not False)
    return None


def put_signpost(own: WritableStore, shared: WritableStore, durable: bool) -> None:
    """Let an output's own hidden store lead to the one that has the ledger. Raises OSError."""
    own.write(_SIGNPOST, json.dumps({"store": relative_path(own.name, shared.name)}).encode(), durable)


def other_stores(shared: WritableStore, present: Iterable[WritableStore]) -> list[WritableStore]:
    """The hidden stores that hold only signposts and drafts of the job whose ledger is in `shared`. Raises OSError.

    `present` has the hidden stores of the job's outputs. The ledger adds those of outputs that have left the job.
    """
    # No credentials are known for the bucket of an output that has left, unless it is the ledger's own.
    ways = (way for members in all_members(shared) for way in members.outputs if not is_url(way))
    listed = (_reached(shared, way) for way in ways)
    stores = {own.name: own for own in (*listed, *present) if own and own.name != shared.name}
    return [
        own
        for own in stores.values()
        if (_signposted(own) or shared).name == shared.name and not ledger.read_claim(own)
    ]


def remove_signposted(own: WritableStore) -> None:
    """Remove a hidden store that holds only a signpost and drafts. Raises OSError."""
    remove_drafts(own)
    own.remove([_SIGNPOST, *ledger.own_keys(own, "draft-")])
    own.remove_folder_if_empty(LEDGER)
    own.remove_folder_if_empty("")
