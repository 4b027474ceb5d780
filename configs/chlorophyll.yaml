# yaml-language-server: $schema=job.schema.json
# Smooth each day of a cloudy ocean-colour cube. Holes neither spread nor get filled.
input: {path: cube.zarr, variable: conc_chl}
steps:
  - gaussian: {sigma: 0.01deg, nan: preserve}
output: {path: smooth.zarr, dtype: float32}
