# yaml-language-server: $schema=job.schema.json
# Slope in degrees, and roughness as the standard deviation of what a smooth surface leaves. Heights are in metres.
# A cval of NaN says that the ground beyond the edges is unknown, as it is in a hole.
input: {path: heights.zarr, voxel_size: {y: 30m, x: 30m}, nodata: -9999}
steps:
  - bank:
      slope:
        - gradient_magnitude: {sigma: 45m, derivatives: physical, nan: preserve, mode: constant, cval: .nan}
        - compute: arctan(x) * 180 / pi
      roughness:
        - gaussian: {sigma: 60m, keep_slopes: true, nan: preserve, mode: constant, cval: .nan}
        - compute: (input - x) ** 2
        - convolve: {weights: {disk: 90m}, nan: preserve}
        - compute: sqrt(max(x, 0))
output: terrain.zarr
