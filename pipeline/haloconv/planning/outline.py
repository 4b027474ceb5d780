"""Describes a plan's steps, outputs and passes as plain data. Of many images, the first stands for all."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from haloconv.design.design import Design
from haloconv.design.graph import FromPass, Origin
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.product import Publication
from haloconv.planning.sizing import Sizing
from haloconv_workers.steps.base import Estimate


def _estimates(design: Design, sizings: Sequence[Sizing]) -> dict[int, Estimate]:
    """The cost of each node of the fitted steps, by its number there, in the first pass that computes it."""
    found: dict[int, Estimate] = {}
    for sizing in sizings:
        planned = sizing.planned
        costs = sizing.cost.nodes
        for member, joint_numbers in zip(planned.members, planned.joint.node_numbers):
            for number, joint_number in zip(design.roles[member.index].nodes, joint_numbers):
                if joint_number in costs:
                    found.setdefault(number, costs[joint_number])
    return found


def steps_of(design: Design, sizings: Sequence[Sizing]) -> list[dict[str, Any]]:
    """Each step with its settings, and with the methods that these passes choose for it."""
    fitted = design.steps
    estimates = _estimates(design, sizings)
    steps = []
    for meaning, (first, stop) in zip(fitted.meanings, itertools.pairwise([*fitted.first_nodes, len(fitted.nodes)])):
        choices = [choice for node in range(first, stop) if node in estimates for choice in estimates[node].choices]
        methods = [
            {"method": choice.scheme.method, "detail": choice.scheme.detail, "reason": choice.reason}
            for choice in choices
        ]
        steps += [{"step": kind, "settings": settings, "methods": methods} for kind, settings in meaning.items()]
    return steps


def _array(publication: Publication) -> dict[str, Any]:
    """The shape and storage of an output's first image. A single file has no chunks that a job could choose."""
    levels = publication.images[0].levels
    layout = levels[0].layout
    found = {
        "shape": list(layout.shape),
        "dtype": layout.dtype.name,
        "levels": [list(level.layout.shape) for level in levels],
    }
    if isinstance(publication.format, FileFormat):
        compression = publication.format.compression(publication.spec)
        return found | {"chunks": None, "shards": None, "encoding": compression or "uncompressed"}
    shards = layout.shards and list(layout.shards)
    return found | {"chunks": list(layout.chunks), "shards": shards, "encoding": levels[0].array.encoding()}


def _table(publication: Publication) -> dict[str, Any]:
    assert publication.table
    array_keys = dict.fromkeys(("shape", "dtype", "chunks", "shards", "encoding"))
    return array_keys | {"levels": [], "columns": [column.name for column in publication.table.columns]}


def outputs_of(design: Design, computed_with_others: Collection[int]) -> list[dict[str, Any]]:
    """Each output of the job. `computed_with_others` has the passes that another pass's blocks compute."""
    product = design.product
    outputs = []
    for position, spec in enumerate(design.job.outputs):
        key = design.job.for_output(position).output_key
        own = {index for index, publication in enumerate(product.publications) if publication.key == key}
        first = product.publications[min(own)]
        indices = [index for index, role in enumerate(design.roles) if role.publication in own]
        first_image = design.roles[indices[0]].image
        levels = [
            index for index in indices if design.roles[index].image == first_image and not design.roles[index].uncut
        ]
        outputs.append(
            {
                "path": spec.path if product.is_exported else product.store.name,
                "kind": first.kind,
                "count": len(own),
                "hidden_store": product.store.name if product.is_exported else None,
                **(_table(first) if first.table else _array(first)),
                "levels_read_back": sum(index not in computed_with_others for index in levels),
                "bytes": None if first.table else sum(design.passes[index].stored_bytes for index in indices),
            }
        )
    return outputs


def _input_name(design: Design, origin: Origin) -> str:
    if isinstance(origin, FromPass):
        return design.roles[origin.index].label
    extra = origin.image - len(design.images)
    return "input" if extra < 0 else list(design.identity.sources.extras)[extra]


def pass_of(design: Design, sizing: Sizing) -> dict[str, Any]:
    """One pass, with all that its blocks make."""
    planned = sizing.planned
    joint = planned.joint
    origins = [planned.origins[0]] * joint.reads_source + [extra.origin for extra in joint.extras]
    return {
        "stage": design.graph.stage_of[planned.index],
        "reads": list(dict.fromkeys(_input_name(design, origin) for origin in origins)),
        "makes": [design.roles[own.index].label for own, _ in planned.all_blocks(sizing.grid.region(0))],
        "shape": list(sizing.grid.shape),
        "block": list(map(min, sizing.grid.block, sizing.grid.shape)),
        "blocks": sizing.grid.size,
        "host_bytes": sizing.host_bytes,
        "device_bytes": sizing.device_bytes,
    }
