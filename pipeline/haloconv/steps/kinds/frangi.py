"""`frangi`: how much each voxel looks like part of a vessel (Frangi et al. 1998)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter, WithJsonSchema

from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.settings.fields import Lengths, Positive, from_foreign, plain
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.holes import with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.kinds.eigenvalues import exact_eigenvalues, hessian_entries, matrix_axes
from haloconv.steps.reference import Exact, Sampler, exact_results, through, with_fft_rounding
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Value
from haloconv_workers.steps.features import Vesselness, upper_triangle


def _scales(value: Any) -> tuple[Any, ...]:
    value = from_foreign(value)
    scales = list(value) if is_list(value) else [value]
    if not 1 <= len(scales) <= limits.SIGMAS:
        raise JobError(f"there are {len(scales)} sigmas.", f"Give between 1 and {limits.SIGMAS}.")
    return tuple(map(TypeAdapter(Lengths).validate_python, scales))


class FrangiSettings(SmoothSettings):
    sigmas: Annotated[
        Any,
        PlainValidator(_scales),
        PlainSerializer(plain),
        WithJsonSchema({"type": ["array", "number", "string"], "title": "size or list"}),
    ]
    """The scales to look at, as in `[1um, 2um]`. Each is the sigma of a Gaussian, and may itself be a list or a mapping
    by axis."""
    gamma: Positive
    """Curvatures well under this count as noise. Try half of a vessel's height above its background."""
    alpha: Positive = 0.5
    """How sharply a line is told from a plate. A larger value is stricter."""
    beta: Positive = 0.5
    """How sharply a line is told from a blob. A smaller value is stricter."""
    bright: bool = True
    """Whether the vessels are brighter than their background."""


def _build(context: Context, spec: FrangiSettings) -> Built:
    source = context.source()
    with context.at(""):
        if not 1e-15 < min(spec.alpha, spec.beta) <= max(spec.alpha, spec.beta) < 1e15:
            raise JobError("alpha or beta is far from 1.", "Use values near 0.5.")
    context.graph.corrects("0.3.0", "vesselness depended on the background")
    best: list[Value] = []
    scales = []
    for sigma in spec.sigmas:
        gaussian = FittedGaussian.of(context, spec.model_copy(update={"sigmas": sigma}), "sigmas")
        gaussian = gaussian._replace(derivatives="normalized", zero_sum=True)
        size = len(matrix_axes(gaussian))
        with context.at("sigmas"):
            if size < 2:
                raise JobError(
                    "a vessel needs two or three axes of a length above 1.", "Give a sigma above 0 for each."
                )
        step = Vesselness(size, spec.alpha, spec.beta, spec.gamma, spec.bright)
        best = [context.graph.add(step, *hessian_entries(gaussian, source), *best)]
        scales.append(gaussian.meaning())
    meaning = {key: getattr(spec, key) for key in ("gamma", "alpha", "beta", "bright")}
    meaning = {"sigmas": [scale["sigma"] for scale in scales], **meaning, "scales": scales}
    return Built(with_holes_of(context, spec, source, best)[0], meaning)


@exact_results.register
def _vesselness(step: Vesselness, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    def measure(*eigenvalues: Array) -> Array:
        values = np.stack(eigenvalues) * (-1 if step.bright else 1)
        small, *across = np.take_along_axis(values, np.argsort(np.abs(values), axis=0), axis=0)
        blobness = small**2 / (across[0] * across[-1])
        result = np.exp(-blobness / (2 * step.beta**2)) * -np.expm1(-(values**2).sum(0) / (2 * step.gamma**2))
        if step.size == 3:
            result *= -np.expm1(-((across[0] / across[1]) ** 2) / (2 * step.alpha**2))
        return np.where(np.minimum(across[0], across[-1]) <= 0, 0, result)

    count = len(upper_triangle(step.size))
    eigenvalues = exact_eigenvalues([with_fft_rounding(source, region) for source in sources[:count]], step.size)
    result = through(measure, eigenvalues, may_jump=True)
    for earlier in sources[count:]:
        result = Exact(*map(np.maximum, result, earlier(region)))
    return [result]


FRANGI = StepKind(
    FrangiSettings, _build, "Scores from 0 to 1 how much each voxel looks like part of a vessel or a fibre."
)
