# yaml-language-server: $schema=job.schema.json
# The six kinds of feature that ilastik's pixel classifier uses, at two scales, from one read of the volume.
input: volume.zarr
steps:
  - bank:
      smooth_1: {gaussian: {sigma: 1}}
      blobs_1: {log: {sigma: 1}}
      edges_1: {gradient_magnitude: {sigma: 1}}
      band_1: {dog: {low: 0.66, high: 1}}
      grain_1: {structure_tensor: {sigma: 1, outer: 0.5}}
      curves_1: {hessian: {sigma: 1}}
      smooth_3: {gaussian: {sigma: 3.5}}
      blobs_3: {log: {sigma: 3.5}}
      edges_3: {gradient_magnitude: {sigma: 3.5}}
      band_3: {dog: {low: 2.31, high: 3.5}}
      grain_3: {structure_tensor: {sigma: 3.5, outer: 1.75}}
      curves_3: {hessian: {sigma: 3.5}}
output: features.zarr
