# yaml-language-server: $schema=job.schema.json
# What scripts/demo runs: a 3-D Gaussian, with halos from Dask's map_overlap.
input: ../work/sample.zarr
steps:
  - gaussian: {sigma: 2}
output: {path: ../work/smooth.zarr, overwrite: true}
run: {halos: overlap, block: [32, 256, 256]}
