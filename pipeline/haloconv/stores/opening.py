"""Opens the right kind of store for a path or a URL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from haloconv.base.urls import is_url
from haloconv.settings.input import Input
from haloconv.stores import archive, folder, remote
from haloconv.stores.store import Store, WritableStore


def open_store(location: str, options: Mapping[str, Any] | None = None, denied_chunks: str | None = None) -> Store:
    """The store at a location. `denied_chunks` is an input's key of that name, and None for any other store."""
    if is_url(location):
        return remote.Remote(location, options or {}, denied_chunks)
    return archive.find(location) or folder.Folder(location)


def open_writable(location: str, options: Mapping[str, Any] | None = None) -> WritableStore:
    """The folder or the bucket at an output's location."""
    return remote.Remote(location, options or {}) if is_url(location) else folder.Folder(location)


def store_of(spec: Input, location: str | None = None) -> Store:
    """The store of an input, or that at another location on the input's server, such as the group above it."""
    return open_store(location or spec.path, spec.storage_options, spec.denied_chunks)
