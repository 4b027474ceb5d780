# yaml-language-server: $schema=job.schema.json
# An image at the resolution of another band, with its errors and flags.
input: {path: cal.fits, hdu: SCI}
extra_inputs:
  error: {path: cal.fits, hdu: ERR}
  dq: {path: cal.fits, hdu: DQ}
steps:
  - {compute: "where(bits(dq, 1) or isnan(error), nan, input)", name: good}
  - compute: where(isnan(good), nan, error ** 2)
  - convolve: {weights: {path: kernel.fits, normalize: true, squared: true}, mode: constant, cval: .nan, nan: preserve}
  - {compute: sqrt(x), name: err}
  - convolve: {weights: {path: kernel.fits, normalize: true}, mode: constant, cval: .nan, nan: preserve}
    of: good
    name: sci
output:
  path: matched.fits
  of: [sci, err, dq]
  attributes: {err: {units: MJy/sr}}
