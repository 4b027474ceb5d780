"""The jobs with other steps than a Gaussian that bench_jobs.py times. They run in a folder that holds `input`."""

import os
import shutil

import numpy as np
import sample
import zarr

GAUSSIAN = {"gaussian": {"sigma": 2}}
PROJECTION = {"reduce": {"statistic": "max", "axes": ["z"]}}
SKEWED = {"path": "input", "voxel_size": ["0.3um", "108nm", "108nm"], "skew": {"angle": "32.45deg", "along": "x"}}
BACKGROUND = [{"bin": {"factor": 32}}, {"gaussian": {"sigma": 8}}, {"resample": {"like": "input"}}]
OUTPUT = {"path": "out.zarr", "dtype": "uint16"}
TALL_COPIES = 4
MASK_SHARE = 0.1
MASK_FACTOR = 16
"""A voxel of the mask spans this many of the input's along each axis."""


def job_of(*steps, source="input", outputs=(OUTPUT,), **keys):
    return {"input": source, "steps": steps, "output": outputs, **keys}


def deskew_rows(grid):
    step = {"deskew": {"to": grid}, "name": "volume"}
    both = [OUTPUT | {"of": "volume"}, OUTPUT | {"path": "projection.zarr"}]
    return {
        f"Deskew to {grid}": job_of(step, source=SKEWED),
        f"Deskew to {grid}, projection": job_of(step, PROJECTION, source=SKEWED, outputs=both),
    }


YARDSTICK = job_of(GAUSSIAN)
ROWS = {
    **deskew_rows("sample"),
    "Projection": job_of(PROJECTION),
    "Peaks": job_of({"peaks": {"above": 950, "size": 5}}, outputs=[{"path": "peaks.csv"}]),
    "Tall, where a tenth": job_of(
        GAUSSIAN, source="tall", outputs=[OUTPUT | {"where": "mask"}], extra_inputs={"mask": "mask"}
    ),
    "Tall, without where": job_of(GAUSSIAN, source="tall"),
    "Median 3³": job_of({"median": {"size": 3}}),
    "Median 5³": job_of({"median": {"size": 5}}),
    **deskew_rows("coverslip"),
    "Wide background": job_of(*BACKGROUND, {"compute": "input - x + 1000"}),
}


def make_tall_input(folder):
    """Repeat the input along z, as links to its chunks. Also write a coarse mask with an ellipsoid in the middle."""
    source = zarr.open_array(folder / "input")
    shape = (TALL_COPIES * source.shape[0], *source.shape[1:])
    sample.create(folder / "tall", shape, source.chunks)
    layers = source.cdata_shape[0]
    for layer in range(TALL_COPIES * layers):
        shutil.copytree(folder / f"input/c/{layer % layers}", folder / f"tall/c/{layer}", copy_function=os.link)
    centres = np.meshgrid(*(np.linspace(-1, 1, n // MASK_FACTOR) for n in shape), indexing="ij", sparse=True)
    distances = sum(centre**2 for centre in centres)
    mask = (distances < np.quantile(distances, MASK_SHARE)).astype(np.uint8)
    zarr.create_array(folder / "mask", data=mask, dimension_names=list("zyx"))
