# yaml-language-server: $schema=job.schema.json
# The signal-to-noise ratio of a point source at each pixel, with each pixel weighted by its variance.
# The square of a Gaussian PSF is a Gaussian whose sigma is the square root of 2 times smaller.
input: image.fits
extra_inputs: {variance: variance.fits}
steps:
  - compute: input / variance
  - {gaussian: {sigma: 2, mode: constant}, name: signal}
  - compute: 1 / variance
  - gaussian: {sigma: 1.41421356, mode: constant}
  - compute: signal / sqrt(x / (4 * pi * 2 ** 2))
output: significance.zarr
