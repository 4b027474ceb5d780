"""The hidden store takes the blocks of an exported output. It lies beside the output, and is removed in the end."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid

from haloconv.job.model import NAME
from haloconv.publishing import contents, fence, ledger
from haloconv.publishing.ledger import Claim
from haloconv.stores.folder import Folder
from haloconv.stores.store import LEDGER
from haloconv_workers.core.errors import RunError

_PATIENCE_SECONDS = 10.0
"""How long the removal of a hidden store waits for writes in progress. If they go on, the store stays."""


def hidden_store(path: str) -> Folder:
    """The hidden store of an output.

    It is `out/.a.tif.haloconv` for `out/a.tif`, and `out/.{name}_a.tif.haloconv` for `out/{name}/a.tif`.
    """
    folder = os.path.dirname(path.partition(NAME)[0])
    name = os.path.relpath(path, folder).replace(os.sep, "_")
    return Folder(os.path.join(folder, f".{name}{LEDGER}"))


def new_draft(store: Folder) -> str:
    """A new path in the ledger for a *draft*: a folder with a file that is being exported and the one it replaces."""
    return store.local_path(f"{LEDGER}/export-{uuid.uuid4().hex}")


def remove_draft(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def remove_drafts(store: Folder) -> None:
    for key in ledger.own_keys(store, "export-"):
        remove_draft(store.local_path(key))


def remove_hidden_store(store: Folder, claim: Claim | None) -> None:
    """Remove a hidden store. Raises OSError.

    The ledger goes last, so that a later run recognises whatever a kill leaves.
    """
    if claim:
        store.remove(ledger.own_keys(store, "token-"))
        if fence.wait_for_writers(store, None, _PATIENCE_SECONDS, lambda: None):
            return
        try:
            contents.clear(store, claim.arrays or frozenset())
        except RunError:
            return
        remove_drafts(store)
    ledger.remove_ledger(store)
    store.remove_folder_if_empty("")
