# yaml-language-server: $schema=job.schema.json
# What scripts/demo runs: a 3-D Gaussian, with halos from Dask's map_overlap. `haloconv example` makes its input.
input: ../work/example/cells.tif
steps:
  - gaussian: {sigma: 0.5um}
output: {path: ../work/smooth.ome.zarr, chunks: [16, 128, 128], overwrite: true}
run: {halos: overlap, block: [16, 128, 128]}
