# yaml-language-server: $schema=job.schema.json
# Split daily maps of sea level into the large scale and the eddies. Land stays masked.
input: {path: "ssh/*.nc", variable: adt, join: time}
steps:
  - {gaussian: {sigma: 100km, nan: preserve}, name: large}
  - {compute: input - large, name: eddies}
output: {path: scales.nc, of: [large, eddies]}
