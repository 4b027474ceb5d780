# yaml-language-server: $schema=job.schema.json
# A radio cube at one resolution with larger pixels, its peak and its moment 0. The channels are 2.5 km/s wide.
input: cube.fits
steps:
  - beam: {major: common}
  - {bin: {factor: 2}, name: cube}
  - {reduce: {statistic: max, axes: [vrad]}, name: peak}
  - {reduce: {statistic: sum, axes: [vrad]}, of: cube}
  - compute: where(isnan(peak), nan, 2.5 * x)
output:
  - {path: smooth.fits, of: cube}
  - {path: peak.fits, of: peak}
  - {path: moment0.fits, attributes: {units: Jy beam-1 km s-1}}
