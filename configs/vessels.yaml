# yaml-language-server: $schema=job.schema.json
# Bright vessels with radii of about 1 to 4 micrometres, on voxels that are longer along z.
input: {path: raw.zarr, voxel_size: {z: 1um, y: 0.5um, x: 0.5um}}
steps:
  - frangi: {sigmas: [1um, 2um, 3um], gamma: 100}
  - compute: 255 * x
output: {path: vessels.ome.zarr, dtype: uint8, pyramid: auto}
