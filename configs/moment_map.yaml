# yaml-language-server: $schema=job.schema.json
# A radio cube at one resolution with larger pixels, and its moment 0. The channels are 2.5 km/s wide.
input: cube.fits
steps:
  - beam: {major: common}
  - {bin: {factor: 2}, name: cube}
  - reduce: {statistic: sum, axes: [vrad]}
  - compute: 2.5 * x
output:
  - {path: smooth.fits, of: cube}
  - {path: moment0.fits, attributes: {units: Jy/beam km/s}}
