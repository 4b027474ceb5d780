# yaml-language-server: $schema=job.schema.json
# From one bucket to another. The output's keys come from the environment or ~/.aws, as usual.
input:
  path: s3://public-bucket/raw.zarr
  storage_options: {anon: true}
steps:
  - convolve: {weights: psf.npy}
output: {path: s3://my-bucket/filtered.zarr, shards: 512}
