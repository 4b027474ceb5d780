"""Chunks encoded with zstd or Blosc, decoded and encoded on the GPU. Only `nvcomp` needs one."""
