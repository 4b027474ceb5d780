"""A plan says how a job would run on given workers."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.tiles.array import TiledArray
from haloconv.base.amounts import format_bytes
from haloconv.base.summary import Summary
from haloconv.cluster.connecting import LocalWorkers
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.design.rows import RowSink
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.planning import outline
from haloconv.planning.grid import Numbering
from haloconv.planning.halo_advice import halo_advice
from haloconv.planning.scratch_room import scratch_warnings
from haloconv.planning.sizing import Sizing
from haloconv.planning.wording import plan_rows
from haloconv.publishing.destination import Action
from haloconv.publishing.ranges import Ranges
from haloconv.steps.deconvolution.auto import choices_as_json

_MANY_DECODES = 3
"""A plan warns if it decodes each input chunk more often than this."""
_FEW_BLOCKS = 64
"""A job of up to this many blocks is too short for repeated decoding to matter."""
_MUCH_WORK = 3
"""A plan warns if it deconvolves each voxel more often than this, counting the halos."""


@dataclass(frozen=True, repr=False)
class Plan(Summary):
    """How a job would run. It prints as a table, and `to_dict()` gives what `haloconv plan --json` prints."""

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

    def voxels_of_block(self, number: int) -> int:
        """The voxels that a block counts for in a run's rate: those of its result, or of the input if that is finer."""
        planned = self.sizings[self.numbering.pass_of(number)].planned
        weight = planned.array_pass.work_per_voxel if planned.reads_input and planned.index not in self.leaders else 1
        return round(self.numbering.region(number).size * weight)

    def sizings_of_stage(self, stage: int) -> list[Sizing]:
        """One sizing for each kind of pass in a stage."""
        return [sizing for sizing in self.distinct_sizings if self.design.graph.stage_of[sizing.planned.index] == stage]

    @functools.cached_property
    def leaders(self) -> dict[int, int]:
        """By the index of each pass that another pass's blocks compute: the index of that other pass."""
        found: dict[int, int] = {}
        # A leader lists its siblings' fused passes too, so it goes first.
        for sizing in sorted(self.sizings, key=lambda sizing: bool(sizing.planned.ratios)):
            index = sizing.planned.index
            for companion in sizing.planned.companions:
                found.setdefault(companion.index, found.get(index, index))
        return found

    def leading_blocks(self, stage: int) -> Ranges:
        """The blocks of a stage that no other block computes."""
        numbers = (
            self.numbering.of_pass(index) for index in self.design.graph.stages[stage] if index not in self.leaders
        )
        return Ranges((run.start, run.stop) for run in numbers)

    def tasks_for(self, stage: int, blocks: Ranges) -> Ranges:
        """The blocks to submit for these blocks of a stage: for a sibling's block, the leader's block that covers it.

        Computed alone, a sibling's block could round differently, and a resumed job would not give the same bytes.
        """
        numbering = self.numbering
        tasks = blocks
        for index in self.design.graph.stages[stage]:
            if not self.sizings[index].planned.ratios:
                continue
            own, leading = numbering.of_pass(index), numbering.of_pass(self.leaders[index])
            tasks = tasks - Ranges([(own.start, own.stop)])
            # A new job submits all of the leader's blocks anyway.
            if tasks.gaps(leading):
                grid, leader_grid = numbering.grids[index], numbering.grids[self.leaders[index]]
                positions = (grid.position(number - own.start) for number in blocks.within(own))
                tasks = tasks | Ranges.of(sorted(leading.start + leader_grid.number(at) for at in positions))
        return tasks

    @functools.cached_property
    def _leading(self) -> list[Sizing]:
        """The first image's passes that no other pass's blocks compute."""
        return [
            sizing
            for index, (sizing, role) in enumerate(zip(self.sizings, self.design.roles))
            if role.image == 0 and index not in self.leaders
        ]

    @functools.cached_property
    def _main(self) -> Sizing:
        """The first image's pass that reads and writes the most. It stands for the job where a plan names one block."""
        return max(self._leading, key=lambda sizing: sizing.array_pass.handled_voxels + math.prod(sizing.grid.shape))

    @property
    def readings(self) -> float:
        """How often each chunk of the input is decoded by all passes together, if no block is skipped."""
        return sum(sizing.decodes for sizing in self._leading if sizing.planned.reads_input)

    def _stored_bytes(self, in_hidden_arrays: bool) -> int:
        """The bytes of the hidden arrays or else of the outputs, before compression. A table's are not known."""
        return sum(
            array_pass.stored_bytes
            for array_pass, role in zip(self.design.passes, self.design.roles)
            if (role.publication is None) == in_hidden_arrays and not isinstance(array_pass.sink, RowSink)
        )

    @property
    def _bytes_to_write(self) -> float:
        design = self.design
        left = (self._stored_bytes(True) + self._stored_bytes(False)) * (1 - self.done / self.numbering.size)
        # The hidden store stays until the files are whole, unless it becomes the file.
        publications = design.product.publications
        files = {index for index, own in enumerate(publications) if isinstance(own.format, FileFormat)}
        of_files = (own for own, role in zip(design.passes, design.roles) if role.publication in files)
        copied = (own for own in of_files if not isinstance(own.sink.array, InPlaceArray | TiledArray))
        return left + sum(own.stored_bytes for own in copied)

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
        first = self._main
        left = self._bytes_to_write
        free = store.free_bytes()
        if free is not None and free < left and self.action != "nothing":
            warnings.append(
                f"The disk of {self.design.output_name} has {format_bytes(free)} free, and up to {format_bytes(left)} "
                "is to be written, before compression. If it fills, free some space and run the job again."
            )
        if self.action != "nothing":
            warnings += scratch_warnings(self.design.product)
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
        """The number of source voxels in the main pass's blocks with their halos, divided by the number without."""
        return self._main.work

    def to_dict(self) -> dict[str, Any]:
        product = self.design.product
        first = self._main
        resources = self.resources
        image = product.dataset.images[0]
        source = image.array
        outputs = outline.outputs_of(self.design, self.leaders)
        return {
            "input": {
                "path": product.dataset.root,
                "kind": product.dataset.kind,
                "images": len(product.dataset.images),
                "axes": [axis.name for axis in image.axes],
                "shape": list(source.shape),
                "selected_shape": list(image.window.shape),
                "dtype": source.dtype.name,
                "chunks": list(source.chunks),
                "encoding": source.encoding(),
            },
            "extra_inputs": {
                name: {"path": extra.root, "shape": list(array.shape), "dtype": array.dtype.name}
                for name, extra in self.design.identity.sources.extras.items()
                for array in [extra.images[0].array]
            },
            "steps": outline.steps_of(self.design, self._leading),
            "weights": [
                {"name": weights.name, "shape": list(weights.values.shape), "axes": list(weights.axes)}
                for weights in self.design.notes.weights_by_name.values()
            ],
            "iterations": choices_as_json(self.design.iterations),
            "output": outputs[0],
            "outputs": outputs,
            "passes": [outline.pass_of(self.design, sizing) for sizing in self._leading],
            "readings": round(self.readings, 3),
            "hidden_bytes": self._stored_bytes(in_hidden_arrays=True),
            "action": self.action,
            "device": resources.device.kind,
            "device_name": resources.device.name,
            "workers": resources.workers,
            "threads": first.threads,
            "helpers": first.helpers,
            "block": list(map(min, first.grid.block, first.grid.shape)),
            "halo": [reach.halo if reach.is_exact else None for reach in first.array_pass.reaches],
            "work": round(self.work, 3),
            "halos": first.halo_route,
            "halos_reason": "the default" if self.design.job.run.halos == "auto" else "as asked",
            "decodes": round(first.decodes, 3),
            "codecs": {
                side: {"on": "gpu" if route.on_gpu else "cpu", "reason": route.reason}
                for side, route in (("input", first.planned.decoding), ("output", first.planned.encoding))
            },
            "blocks": self.numbering.size,
            "blocks_done": self.numbering.size if self.action == "nothing" else self.done,
            "tasks": sum(sizing.tasks for sizing in self.sizings if not sizing.planned.ratios),
            "host_bytes": self.host_bytes,
            "host_limit": resources.memory,
            "device_bytes": max(sizing.device_bytes for sizing in self.distinct_sizings),
            "device_limit": resources.device_memory,
            "warnings": self.warnings,
        }

    def _rows(self) -> list[tuple[str, str]]:
        return list(plan_rows(self.to_dict(), self.resources.origin))
