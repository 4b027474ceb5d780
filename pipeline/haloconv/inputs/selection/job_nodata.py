"""Applies a job's `input.nodata` to an image."""

from __future__ import annotations

import dataclasses

from haloconv.inputs.model.image import Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.unpack import storable


def with_job_nodata(image: Image, spec: Input) -> Image:
    """The image with the job's value among its holes, or with no holes if the job says `none`. Raises JobError."""
    array, unpack = image.array, image.unpack
    if image.has_job_nodata or spec.nodata is None or spec.nodata != spec.nodata:
        return image
    if spec.nodata == "none":
        return dataclasses.replace(image, unpack=dataclasses.replace(unpack, nodata=(), valid=None))
    if (value := storable(spec.nodata, array.dtype)) is None:
        raise JobError(f"{array.name} holds {array.dtype}, which can't be {spec.nodata:g}.", "Give a stored value.")
    nodata = tuple(dict.fromkeys((*unpack.nodata, value)))
    return dataclasses.replace(image, unpack=dataclasses.replace(unpack, nodata=nodata))
