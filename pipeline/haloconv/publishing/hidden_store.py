"""The hidden store takes the blocks of an exported output. It lies beside the output, and is removed in the end."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from typing import Any

from haloconv.job.model import NAME
from haloconv.publishing import contents, fence, ledger
from haloconv.publishing.ledger import Claim
from haloconv.stores.folder import Folder
from haloconv.stores.opening import open_writable
from haloconv.stores.store import LEDGER, WritableStore
from haloconv.stores.stored_file import StoredFile
from haloconv.stores.uploads import abort_noted
from haloconv_workers.core.errors import RunError

_PATIENCE_SECONDS = 10.0
"""How long the removal of a hidden store waits for writes in progress. If they go on, the store stays."""


def hidden_path(path: str) -> str:
    """The path or the URL of an output's hidden store.

    It is `out/.a.tif.haloconv` for `out/a.tif`, and `out/.{name}_a.tif.haloconv` for `out/{name}/a.tif`.
    """
    folder = os.path.dirname(path.partition(NAME)[0])
    name = path.removeprefix(folder).lstrip(os.sep).replace(os.sep, "_")
    return os.path.join(folder, f".{name}{LEDGER}")


def hidden_store(path: str, options: Mapping[str, Any] | None = None) -> WritableStore:
    """The hidden store of an output. `options` are the output's `storage_options`."""
    return open_writable(hidden_path(path), options)


def new_draft_key() -> str:
    """A new key in the ledger for a *draft*.

    On a disk, a draft is a folder with a file that is being exported and the one it replaces. In a bucket, it is the
    note of an upload.
    """
    return f"{LEDGER}/export-{uuid.uuid4().hex}"


def new_draft(store: Folder) -> str:
    return store.local_path(new_draft_key())


def remove_draft(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def remove_drafts(store: WritableStore) -> None:
    for key in ledger.own_keys(store, "export-"):
        if path := store.local_path(key):
            remove_draft(path)
        else:
            abort_noted(StoredFile(store, key))


def remove_hidden_store(store: WritableStore, claim: Claim | None) -> None:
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
