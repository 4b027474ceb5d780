"""Chunks encoded with zstd, Blosc zstd or Blosc LZ4, decoded and encoded on the GPU. Only `nvcomp` needs one."""
