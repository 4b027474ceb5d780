"""What a path holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.base.amounts import format_bytes, format_shape
from haloconv.base.summary import Summary
from haloconv.base.urls import redacted
from haloconv.inputs.model.image import Ambiguous, Dataset
from haloconv.inputs.opening import open_input
from haloconv.inspecting.status import spec_of
from haloconv_workers.core.region import Region


class Info(Summary):
    def __init__(self, path: str, dataset: Dataset) -> None:
        self._path = path
        self._dataset = dataset

    def to_dict(self) -> dict[str, Any]:
        dataset = self._dataset
        image = self._dataset.images[0]
        array = image.array
        objects = image.array.objects
        return {
            "path": self._path,
            "kind": dataset.kind,
            "images": [member.key for member in dataset.images if member.key],
            "axes": [
                {
                    "name": a.name,
                    "type": a.kind,
                    "voxel_size": a.spacing and a.spacing.value,
                    "unit": a.spacing and a.spacing.unit,
                }
                for a in image.axes
            ],
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "bytes": Region.whole(array.shape).size * array.dtype.itemsize,
            "chunks": list(array.chunks),
            "shards": list(objects) if getattr(array, "sharding", None) else None,
            "encoding": array.encoding(),
            "levels": [list(shape) for shape in image.levels or [array.shape]],
            "channels": [label for axis in image.axes if axis.kind == "channel" for label in axis.labels],
            "nodata": [str(value) for value in image.unpack.nodata],
            "notes": list(dataset.notes),
        }

    def _rows(self) -> list[tuple[str, str]]:
        info = self.to_dict()
        axes = self._dataset.images[0].axes
        lines = (
            f"{axis.name or i}: {n}, {axis.kind}" + (f", {axis.spacing} a voxel" if axis.spacing else "")
            for i, (axis, n) in enumerate(zip(axes, info["shape"]))
        )
        rows = {
            "Path": f"{info['path']}: {info['kind']}",
            "Images": ", ".join(info["images"][:12])
            + (f" and {len(info['images']) - 12} more" if len(info["images"]) > 12 else ""),
            "Shape": f"{format_shape(info['shape'])} {info['dtype']}, {format_bytes(info['bytes'])}",
            "Axes": "\n".join(lines),
            "Chunks": format_shape(info["chunks"])
            + (f" in shards of {format_shape(info['shards'])}" if info["shards"] else ""),
            "Encoding": info["encoding"],
            "Levels": (", ".join(map(format_shape, info["levels"])) if len(info["levels"]) > 1 else ""),
            "Channels": ", ".join(info["channels"]),
            "No data": ", ".join(info["nodata"]),
            "Note": "\n".join(info["notes"]),
        }
        return [(name, text) for name, text in rows.items() if text]


class Candidates(Summary):
    def __init__(self, path: str, found: Ambiguous) -> None:
        self._path = path
        self._key = found.key
        self._candidates = found.candidates

    def to_dict(self) -> dict[str, Any]:
        return {"path": self._path, "kind": "several images", "choose_with": self._key, "candidates": self._candidates}

    def _rows(self) -> list[tuple[str, str]]:
        lines = (f"{self._key}: {name}  ({what})" for name, what in self._candidates.items())
        return [
            ("Path", f"{self._path}: several images. Look at one with --set {self._key}=..."),
            ("Images", "\n".join(lines)),
        ]


def read_info(
    path: str, options: str | None = None, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None
) -> Summary:
    spec = spec_of(path, options, overrides, keys)
    try:
        return Info(redacted(spec.path), open_input(spec, lambda key: key.removeprefix("input.")))
    except Ambiguous as error:
        if getattr(spec, error.key) is None:
            return Candidates(redacted(spec.path), error)
        raise
