"""The keys that describe a microscope."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from haloconv.axes.units import Quantity
from haloconv.settings.fields import AnyCase, Length, Model, Positive, length, per_axis
from haloconv_workers.core.errors import JobError

MICROMETRE = Quantity(1, "um")


def _with_unit_of_length(size: float | Quantity) -> Quantity:
    if not isinstance(size, Quantity) or size.in_units_of(MICROMETRE) is None:
        raise JobError(f"{size} is not a length.", "Give it with a unit, as in 520nm.")
    return size


PhysicalLength = Annotated[Length, AfterValidator(_with_unit_of_length)]


def micrometres(size: Any) -> float:
    return float(size.in_units_of(MICROMETRE)) if size else 0.0


class Optics(Model):
    na: Positive
    """The objective's numerical aperture."""
    wavelength: PhysicalLength
    """The wavelength of the emitted light."""
    index: Positive
    """The refractive index of the immersion medium."""
    kind: Annotated[Literal["widefield", "confocal", "lightsheet"], AnyCase] = "widefield"
    """The kind of microscope."""
    excitation: PhysicalLength | None = None
    """For `confocal`, the laser's wavelength."""
    pinhole: Positive | None = None
    """For `confocal`, the pinhole's diameter in Airy units of the emission. By default it is 1."""
    sheet: PhysicalLength | None = None
    """For `lightsheet`, the sheet's thickness at half maximum."""
    sample_index: Positive | None = None
    """The sample's refractive index, which with `depth` gives spherical aberration."""
    depth: PhysicalLength | None = None
    """How far the source lies beyond the coverslip. A higher z is taken to be deeper in the sample."""
    extent: Annotated[Any, *per_axis(length, "number", "string")] = 0.0
    """The PSF's whole size, in voxels or with a unit: one value, a list, or a mapping such as `{z: 20um}`. With 0
    it follows from the optics and the stack."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 0.01 <= self.na < self.index <= 3:
            raise JobError(
                "na must be at least 0.01 and under the index.", "Check both: the index is 1 for air and 1.518 for oil."
            )
        for key, kind in {"excitation": "confocal", "pinhole": "confocal", "sheet": "lightsheet"}.items():
            if getattr(self, key) is not None and self.kind != kind:
                raise JobError(f"{key} is for kind: {kind}.", f"Give that kind, or leave {key} out.")
            if getattr(self, key) is None and self.kind == kind and key != "pinhole":
                raise JobError(f"kind: {kind} needs {key}.", "Give it as a length.")
        if (self.sample_index is None) != (self.depth is None):
            raise JobError("sample_index and depth go together.", "Give both or neither.")
        if any(not 0.1 <= micrometres(light) <= 20 for light in (self.wavelength, self.excitation) if light):
            raise JobError("a wavelength lies outside 100nm to 20um.", "Check its unit.")
        if (self.sheet and micrometres(self.sheet) < 0.01) or (self.pinhole or 1) > 20:
            raise JobError("the sheet is under 10nm thick, or the pinhole is over 20 Airy units.", "Check its unit.")
        return self
