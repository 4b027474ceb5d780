"""Arrays and groups in a Zarr hierarchy, in either format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from haloconv.array_io.zarr.array import ZarrArray
from haloconv.stores.store import LEDGER, METADATA, Store, join
from haloconv_workers.core.errors import JobError


class ZarrNode(NamedTuple):
    key: str
    metadata: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def group(cls, key: str, zarr_format: int, attributes: dict[str, Any]) -> ZarrNode:
        return cls(
            key, {"zarr_format": zarr_format, **({"node_type": "group"} if zarr_format == 3 else {})}, attributes
        )

    @property
    def zarr_format(self) -> int:
        return int(self.metadata["zarr_format"])

    @property
    def is_array(self) -> bool:
        return "shape" in self.metadata

    @property
    def dimension_names(self) -> list[Any] | None:
        names = self.metadata.get("dimension_names") or self.attributes.get("_ARRAY_DIMENSIONS")
        return names if isinstance(names, list) else None

    def with_attributes(self, more: dict[str, Any]) -> ZarrNode:
        return self._replace(attributes=self.attributes | more)

    def array(self, store: Store) -> ZarrArray:
        return ZarrArray.of(store, self.key, self.metadata)

    def documents(self) -> dict[str, Any]:
        """Its metadata objects by key. The one that makes it open comes last."""
        if self.zarr_format == 3:
            return {join(self.key, "zarr.json"): {**self.metadata, "attributes": self.attributes}}
        name = ".zarray" if self.is_array else ".zgroup"
        return {join(self.key, ".zattrs"): self.attributes, join(self.key, name): self.metadata}


def encode(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode()


def read_node(store: Store, key: str = "") -> ZarrNode | None:
    for name in ("zarr.json", ".zarray", ".zgroup"):
        metadata = store.read_json(join(key, name))
        if metadata is None:
            continue
        if not isinstance(metadata, dict) or metadata.get("zarr_format") not in (2, 3):
            raise JobError(
                f"{store.label(join(key, name))} is not Zarr metadata of format 2 or 3.", "Check what wrote it."
            )
        attributes = metadata.pop("attributes", None) if name == "zarr.json" else store.read_json(join(key, ".zattrs"))
        return ZarrNode(key, metadata, attributes if isinstance(attributes, dict) else {})
    return None


def children(store: Store, group: ZarrNode) -> Iterator[ZarrNode]:
    """A group's members. Where the store can't be listed, those that its consolidated metadata names."""
    try:
        names = store.names(group.key)
    except PermissionError:
        names = []
    if not names:
        listed = group.metadata.get("consolidated_metadata") or store.read_json(join(group.key, ".zmetadata")) or {}
        names = sorted({store.inside(key, group.key).partition("/")[0] for key in listed.get("metadata", ())})
    for name in names:
        if name not in (*METADATA, LEDGER) and (node := read_node(store, join(group.key, name))):
            yield node
