# yaml-language-server: $schema=job.schema.json
# Deconvolve a TIFF stack with a PSF from a raw image of beads, into an OME-TIFF with a pyramid.
input: stack.tif
steps:
  - deconvolve:
      psf: {path: beads.tif, beads: true}
      iterations: auto
output: {path: deconvolved.ome.tif, pyramid: auto}
