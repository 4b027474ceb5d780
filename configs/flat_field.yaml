# yaml-language-server: $schema=job.schema.json
# Subtract the camera's offset, divide by a flat field, and subtract the background that a wide blur finds.
input: raw.zarr
extra_inputs: {flat: flat.tif}
steps:
  - {compute: "max(x - 100, 0) / flat", name: even}
  - gaussian: {sigma: {y: 20, x: 20}}
  - compute: even - x
output: corrected.zarr
