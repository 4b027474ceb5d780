"""Leads from any output of an unfinished job to the hidden store that has the job's ledger.

A job with several outputs keeps all its blocks in the hidden store of one. The others' hidden stores get a signpost::

    .cells.zarr.haloconv/       the ledger, which lists both outputs, and all the blocks
    maps/.mip.tif.haloconv/     a signpost to ../../.cells.zarr.haloconv, and later the draft of mip.tif
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from haloconv.base.documents import parse_json
from haloconv.publishing import ledger
from haloconv.publishing.hidden_store import hidden_store, remove_drafts
from haloconv.publishing.ledger import Claim
from haloconv.publishing.member_record import all_members, read_members
from haloconv.stores.folder import Folder
from haloconv.stores.store import LEDGER

_SIGNPOST = f"{LEDGER}/signpost.json"


class Begun(NamedTuple):
    """An unfinished job, as it is seen from the path of one of its outputs."""

    store: Folder
    """The hidden store that has the job's ledger."""
    claim: Claim
    writes_output: bool = True
    """False if this output was finished when the job began, and the job computes only its others."""


def relative_path(start: Folder, end: Folder) -> str:
    """The relative path from one hidden store to another. It stays right when a folder with both is moved."""
    return os.path.relpath(end.name, start.name)


def _reached(start: Folder, relative: str) -> Folder | None:
    """The hidden store to which a stored path leads, or None if it leads to anything else."""
    path = os.path.normpath(os.path.join(start.name, relative))
    name = os.path.basename(path)
    return Folder(path) if name.startswith(".") and name.endswith(LEDGER) and os.path.isdir(path) else None


def _signposted(own: Folder) -> Folder | None:
    """The hidden store to which the signpost in `own` leads, if there is one."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return _reached(own, parse_json(own.read(_SIGNPOST) or b"")["store"])
    return None


def find_begun(path: str) -> Begun | None:
    """The unfinished job that exports to a path, if there is one. Raises OSError."""
    own = hidden_store(path)
    if not os.path.isdir(own.name):
        return None
    for store in filter(None, (own, _signposted(own))):
        if claim := ledger.read_claim(store):
            members = read_members(store, claim.token)
            writes_output = members.outputs.get(relative_path(store, own)) if members else None
            # A signpost counts only while the ledger that it leads to lists this output.
            if store is own or writes_output is not None:
                return Begun(store, claim, writes_output is not False)
    return None


def put_signpost(own: Folder, shared: Folder, durable: bool) -> None:
    """Let an output's own hidden store lead to the one that has the ledger. Raises OSError."""
    own.write(_SIGNPOST, json.dumps({"store": relative_path(own, shared)}).encode(), durable)


def other_stores(shared: Folder, present: Iterable[Folder]) -> list[Folder]:
    """The hidden stores that hold only signposts and drafts of the job whose ledger is in `shared`. Raises OSError.

    `present` has the hidden stores of the job's outputs. The ledger adds those of outputs that have left the job.
    """
    listed = (_reached(shared, path) for members in all_members(shared) for path in members.outputs)
    stores = {own.name: own for own in (*present, *listed) if own and own.name != shared.name}
    return [
        own
        for own in stores.values()
        if (_signposted(own) or shared).name == shared.name and not ledger.read_claim(own)
    ]


def remove_signposted(own: Folder) -> None:
    """Remove a hidden store that holds only a signpost and drafts. Raises OSError."""
    remove_drafts(own)
    own.remove([_SIGNPOST, *ledger.own_keys(own, "draft-")])
    own.remove_folder_if_empty(LEDGER)
    own.remove_folder_if_empty("")
