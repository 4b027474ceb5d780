# yaml-language-server: $schema=job.schema.json
# A list of the sources that stand 5 sigma above the background, with their coordinates on the sky.
input: {path: field.fits, hdu: SCI}
steps:
  - bin: {factor: 64, statistic: median}
  - median: {size: 3}
  - resample: {like: input}
  - compute: input - x
  - {gaussian: {fwhm: 0.2arcsec, nan: preserve}, name: filtered}
  - {reduce: {statistic: mad}, name: mad}
  - compute: filtered / (1.4826 * mad)
  - peaks: {above: 5, size: 5, measure: [filtered]}
output: sources.csv
