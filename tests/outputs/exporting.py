"""Hands given values to an output format, as if a job's steps had computed them."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr

import haloconv as hc
from haloconv.base.ordered import in_turn
from haloconv.inputs.opening import open_sources
from haloconv.outputs.formats.file_format import FileContent, FileFormat
from haloconv.outputs.formats.table import choose_format
from haloconv.outputs.image import ImageRequest
from haloconv.outputs.nodata import Nodata
from haloconv.outputs.tiling import pieces_of
from haloconv.running.placed_tiles import PlacedTiles
from haloconv.running.tile_sources import ClientsTiles
from haloconv.steps.context import Notes
from haloconv.stores.folder import Folder
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.grid import GridMap

PROVENANCE = {"finished": "2020", "software": "haloconv", "steps": [], "job": {"input": {"path": "in"}}}


class Result(NamedTuple):
    values: np.ndarray
    boxes: tuple | None = None
    """The input's voxels that one of the result's spans along each axis."""
    statistic: str = "mean"
    name: str | None = None
    channels: tuple = ()
    quantity: str = "same"


def binned(values, boxes, **keywords):
    """The means of boxes. The last box along an axis may be cut short."""
    for axis, size in enumerate(boxes):
        parts = np.split(values, range(size, values.shape[axis], size), axis)
        values = np.stack([part.mean(axis) for part in parts], axis)
    return Result(values.astype("f4"), boxes, **keywords)


def _request(spec, dataset, image, result):
    grid = result.boxes and GridMap.of_boxes(image.window.shape, result.boxes)
    axes = tuple(axis for axis, size in enumerate(result.boxes or ()) if size > 1)
    return ImageRequest(
        spec=spec,
        store=Folder(spec.path),
        folder="",
        dataset=dataset,
        image=image,
        dtype=result.values.dtype,
        result_names=result.channels,
        keeps_value_range=True,
        resolution="input",
        notes=Notes([]),
        where=str,
        quantity=result.quantity,
        nodata=Nodata(),
        grid=grid,
        statistics=((result.statistic, axes),) if axes else (),
        name=result.name,
    )


def arrange(source, path, *results, **keys):
    """The job's output, its input, its format, and each result of each image with its arrangement."""
    job = hc.Job.load({"input": source, "steps": [], "output": {"path": path, **keys}})
    names = tuple(result.name for result in results if result.name) or results[0].channels
    spec = job.first_output.model_copy(update={"of": names or None})
    dataset = open_sources(job.input, {}, str, False).main
    output_format = choose_format(spec, dataset)
    pairs = [
        (result, output_format.arrange(_request(spec, dataset, image, result)))
        for image in dataset.images
        for result in results
    ]
    output_format.check_together([output for _, output in pairs])
    return spec, dataset, output_format, pairs


def export(source, path, *results, **keys):
    """Write the results to `path`. Only the full level of a pyramid gets values."""
    spec, dataset, output_format, pairs = arrange(source, path, *results, **keys)
    images = [output for _, output in pairs]
    stored = {output.levels[0].node.key: output.arrangement.values(result.values) for result, output in pairs}
    assert [values.shape for values in stored.values()] == [output.layout.shape for output in images]

    def values_of(level):
        return stored.get(level.node.key, np.zeros(level.layout.shape, level.layout.dtype))

    def pieces(level):
        return ((region, values_of(level)[region.slices()]) for region in pieces_of(level.layout))

    def tile_source(level):
        encoding = output_format.tile_encoding(spec, level)
        return ClientsTiles(level.array, encoding, lambda box, out: np.copyto(out, values_of(level)[box.slices()]))

    if isinstance(output_format, FileFormat):
        tiles = PlacedTiles(tile_source, in_turn, lambda _: None)
        output_format.write(path, FileContent(spec, images, PROVENANCE, pieces, tiles))
        tiles.copy_into(path)
        output_format.check_whole(StoredFile.at(path))
        return path
    for key, content in output_format.finish(dataset, images, {}).items():
        os.makedirs(Path(path, key).parent, exist_ok=True)
        Path(path, key).write_bytes(content)
    for key, values in stored.items():
        zarr.open_array(Path(path, key), mode="r+")[...] = values
    return path
