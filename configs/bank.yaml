# yaml-language-server: $schema=job.schema.json
# Nine features for a pixel classifier, from one read of the volume.
input: volume.zarr
steps:
  - bank:
      smooth_1: {gaussian: {sigma: 1}}
      smooth_2: {gaussian: {sigma: 2}}
      smooth_4: {gaussian: {sigma: 4}}
      edges_1: {gradient_magnitude: {sigma: 1}}
      edges_2: {gradient_magnitude: {sigma: 2}}
      blobs_2: {log: {sigma: 2}}
      blobs_4: {log: {sigma: 4}}
      band_1_2: {dog: {low: 1, high: 2}}
      band_2_4: {dog: {low: 2, high: 4}}
output: features.zarr
