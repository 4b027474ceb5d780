# yaml-language-server: $schema=job.schema.json
# A lattice light-sheet stack, deconvolved as it was scanned, then deskewed and rotated, with its projection.
input:
  path: lattice.tif
  voxel_size: {z: 0.3um, y: 108nm, x: 108nm}
  skew: {angle: 32.45deg, along: x}
steps:
  - deconvolve: {psf: {path: beads.tif, beads: true}, offset: 100, iterations: auto}
  - {deskew: {to: coverslip}, name: volume}
  - reduce: {statistic: max, axes: [z]}
output:
  - {path: cells.ome.zarr, of: volume, dtype: uint16, pyramid: auto}
  - mip.ome.tif
