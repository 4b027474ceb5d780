"""Opens the right kind of store for a path or a URL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from haloconv.base.urls import is_url
from haloconv.stores import archive, folder, remote
from haloconv.stores.store import Store


def open_store(location: str, options: Mapping[str, Any] | None = None) -> Store:

    if is_url(location):
        return remote.Remote(location, options or {})
    return archive.find(location) or folder.Folder(location)
