# yaml-language-server: $schema=job.schema.json
# Subtract the camera's offset, divide by a flat field, and subtract the background that a wide blur finds.
# The flat is about 1. Its dead pixels become holes, which the blur leaves out.
input: raw.zarr
extra_inputs: {flat: flat.tif}
steps:
  - {compute: "where(flat > 0.1, max(x - 100, 0) / flat, nan)", name: even}
  - gaussian: {sigma: {y: 20, x: 20}, nan: interpolate}
  - compute: even - x
output: corrected.zarr
