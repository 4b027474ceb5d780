"""A plan says how a job would run on given workers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloconv.axes.units import format_bytes
from haloconv.base.summary import Summary
from haloconv.cluster.connecting import LocalWorkers
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.planning.grid import Numbering
from haloconv.planning.halo_advice import halo_advice
from haloconv.planning.sizing import Sizing
from haloconv.planning.traffic import Traffic
from haloconv.planning.wording import plan_rows
from haloconv.publishing.destination import Action

_MANY_DECODES = 3
"""A plan warns if it decodes each input chunk more often than this."""
_FEW_BLOCKS = 64
"""A job of up to so many blocks is too short for repeated decoding to matter."""
_MUCH_WORK = 3
"""A plan warns if it deconvolves each voxel more often than this, counting the halos."""


@dataclass(frozen=True, repr=False)
class Plan(Summary):
    """How a job would run. `to_dict()` is its public content; docs/python.md lists the keys."""

    design: Design
    resources: Resources
    sizings: tuple[Sizing, ...]
    action: Action
    done: int

    @functools.cached_property
    def numbering(self) -> Numbering:
        return Numbering([sizing.grid for sizing in self.sizings])

    def blocks_of_stage(self, stage: int) -> range:
        """The numbers of the blocks of all passes in a stage."""
        indices = self.design.graph.stages[stage]
        return range(self.numbering.of_pass(indices[0]).start, self.numbering.of_pass(indices[-1]).stop)

    def stage_of_block(self, number: int) -> int:
        return self.design.graph.stage_of[self.numbering.pass_of(number)]

    def sizings_of_stage(self, stage: int) -> list[Sizing]:
        """One sizing for each kind of pass in a stage."""
        return [sizing for sizing in self.distinct_sizings if self.design.graph.stage_of[sizing.planned.index] == stage]

    def fused_blocks(self, number: int) -> Iterator[int]:
        """The number of each block of a fused pass that is computed together with this block."""
        planned = self.sizings[self.numbering.pass_of(number)].planned
        for fused, region in planned.fused_blocks(self.numbering.region(number)):
            grid = self.numbering.grids[fused.index]
            position = [start // size for start, size in zip(region.start, grid.block)]
            yield self.numbering.of_pass(fused.index).start + grid.number(position)

    @property
    def output_bytes(self) -> int:
        return sum(array_pass.sink.block_bytes(array_pass.shape) for array_pass in self.design.passes)

    @functools.cached_property
    def distinct_sizings(self) -> list[Sizing]:
        """One sizing for each kind of pass. Passes that the planner found alike share their `costs`."""
        return list({sizing.costs: sizing for sizing in self.sizings}.values())

    @property
    def host_bytes(self) -> int:
        return max(sizing.host_bytes for sizing in self.distinct_sizings)

    @property
    def local_workers(self) -> LocalWorkers:
        """The workers to start for this plan on this machine."""
        threads = max(sizing.threads for sizing in self.sizings)
        return LocalWorkers(self.resources._replace(threads=threads), self.host_bytes)

    @property
    def warnings(self) -> list[str]:
        warnings = list(dict.fromkeys(self.design.notes.warnings))
        store = self.design.product.store
        first = self.sizings[0]
        left = self.output_bytes * (1 - self.done / self.numbering.size)
        if isinstance(self.design.product.publications[0].format, FileFormat):
            # The hidden store stays until the files are whole.
            left += self.output_bytes
        free = store.free_bytes()
        if free is not None and free < left and self.action != "nothing":
            warnings.append(
                f"The disk of {self.design.output_name} has {format_bytes(free)} free, and up to {format_bytes(left)} "
                "is to be written, before compression. If it fills, free some space and run the job again."
            )
        cluster = self.design.job.run.cluster
        if cluster and not cluster.walltime:
            warnings.append(
                "run.cluster has no walltime, so each batch job asks for dask-jobqueue's default of 30 minutes, and is "
                "then replaced. Give a walltime."
            )
        warnings += self.resources.warnings
        warnings += self.design.identity.resuming_warnings()
        if first.decodes > _MANY_DECODES and first.grid.size > _FEW_BLOCKS:
            warnings.append(f"Each input chunk is decoded {first.decodes:.1f} times. More run.memory would lower that.")
        advice = halo_advice(self.design.steps.meanings)
        if advice and self.work > _MUCH_WORK:
            warnings.append(
                f"Counting the halos, each voxel is deconvolved {self.work:.1f} times. "
                f"To lower that, give each worker more memory, or {advice}."
            )
        return warnings

    @property
    def work(self) -> float:
        """The number of voxels in all blocks with their halos, divided by the output's."""
        first = self.sizings[0]
        return Traffic(first.array_pass, first.grid.block).held_in_all / math.prod(first.grid.shape)

    def _steps(self) -> list[dict[str, Any]]:
        fitted = self.design.steps
        estimates = self.sizings[0].cost.nodes
        steps = []
        for meaning, (first, stop) in zip(
            fitted.meanings, itertools.pairwise([*fitted.first_nodes, len(fitted.nodes)])
        ):
            choices = [choice for node in range(first, stop) if node in estimates for choice in estimates[node].choices]
            methods = [
                {"method": choice.scheme.method, "detail": choice.scheme.detail, "reason": choice.reason}
                for choice in choices
            ]
            steps += [{"step": kind, "settings": settings, "methods": methods} for kind, settings in meaning.items()]
        return steps

    def _storage(self) -> dict[str, Any]:
        """The output's chunks, shards and encoding. A single file has no chunks that a job could choose."""
        publication = self.design.product.publications[0]
        level = publication.images[0].levels[0]
        if isinstance(publication.format, FileFormat):
            compression = publication.format.compression(publication.spec)
            return {"chunks": None, "shards": None, "encoding": compression or "uncompressed"}
        shards = level.layout.shards
        return {
            "chunks": list(level.layout.chunks),
            "shards": shards and list(shards),
            "encoding": level.array.encoding(),
        }

    def to_dict(self) -> dict[str, Any]:
        product = self.design.product
        first = self.sizings[0]
        resources = self.resources
        output = product.images[0]
        source = output.image.array
        layout = output.levels[0].layout
        return {
            "input": {
                "path": product.dataset.root,
                "kind": product.dataset.kind,
                "images": len(product.images),
                "axes": [axis.name for axis in output.image.axes],
                "shape": list(source.shape),
                "selected_shape": list(output.image.window.shape),
                "dtype": source.dtype.name,
                "chunks": list(source.chunks),
                "encoding": source.encoding(),
            },
            "extra_inputs": {
                name: {"path": extra.root, "shape": list(array.shape), "dtype": array.dtype.name}
                for name, extra in self.design.identity.sources.extras.items()
                for array in [extra.images[0].array]
            },
            "steps": self._steps(),
            "weights": [
                {"name": weights.name, "shape": list(weights.values.shape), "axes": list(weights.axes)}
                for weights in self.design.notes.weights_by_name.values()
            ],
            "output": {
                "path": self.design.output_name,
                "kind": product.kind,
                "count": len(product.publications),
                "hidden_store": product.store.name if product.is_exported else None,
                "shape": list(layout.shape),
                "dtype": layout.dtype.name,
                **self._storage(),
                "levels": [list(level.layout.shape) for level in output.levels],
                "levels_read_back": len(output.levels) - 1 - len(first.planned.fused),
                "bytes": self.output_bytes,
            },
            "action": self.action,
            "device": resources.device.kind,
            "device_name": resources.device.name,
            "workers": resources.workers,
            "threads": first.threads,
            "block": list(map(min, first.grid.block, first.grid.shape)),
            "halo": [reach.halo for reach in first.array_pass.reaches],
            "work": round(self.work, 3),
            "halos": first.route,
            "halos_reason": "the default" if self.design.job.run.halos == "auto" else "as asked",
            "decodes": round(first.decodes, 3),
            "codecs": {
                side: {"on": "gpu" if route.on_gpu else "cpu", "reason": route.reason}
                for side, route in (("input", first.planned.decoding), ("output", first.planned.encoding))
            },
            "blocks": self.numbering.size,
            "blocks_done": self.numbering.size if self.action == "nothing" else self.done,
            "tasks": sum(sizing.tasks for sizing in self.sizings),
            "host_bytes": self.host_bytes,
            "host_limit": resources.memory,
            "device_bytes": max(sizing.device_bytes for sizing in self.distinct_sizings),
            "device_limit": resources.device_memory,
            "warnings": self.warnings,
        }

    def _rows(self) -> list[tuple[str, str]]:
        return list(plan_rows(self.to_dict(), self.resources.origin))
