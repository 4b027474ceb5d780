# yaml-language-server: $schema=job.schema.json
# A table of the nuclei in a cleared brain. Blocks outside the coarse mask are neither read nor computed.
input: {path: brain.zarr, voxel_size: {z: 4um, y: 2um, x: 2um}}
extra_inputs: {tissue: tissue.tif}
steps:
  - dog: {low: 3um, high: 6um}
  - peaks: {above: 30, size: 12um, measure: [input]}
output: {path: cells.csv, where: tissue}
