# yaml-language-server: $schema=job.schema.json
# Deconvolve a TIFF stack with a measured PSF, into an OME-Zarr pyramid.
input: stack.tif
steps:
  - richardson_lucy:
      psf: {path: psf.tif, background: median, center: peak, crop: 21}
      iterations: 15
      halo: auto
output: {path: deconvolved.ome.zarr, pyramid: auto}
