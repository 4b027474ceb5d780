# yaml-language-server: $schema=job.schema.json
# The signal-to-noise ratio of a point source at each pixel, with each pixel weighted by its variance.
# The square of a Gaussian PSF is a Gaussian whose sigma is the square root of 2 times smaller.
# A pixel that is NaN, or whose variance is NaN or not above 0, has no weight.
input: image.fits
extra_inputs: {variance: variance.fits}
steps:
  - {compute: "where(variance > 0 and not isnan(input), 1 / variance, 0)", name: weight}
  - compute: where(weight > 0, input * weight, 0)
  - {gaussian: {sigma: 2, radius: 8, mode: constant}, name: signal}
  - {gaussian: {sigma: 1.41421356, radius: 8, mode: constant}, of: weight}
  - compute: signal / sqrt(x / (4 * pi * 2 ** 2))
output: significance.zarr
