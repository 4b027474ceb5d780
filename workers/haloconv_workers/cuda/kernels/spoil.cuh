// The guard for non-finite values. FFT kernels read them as zero; afterwards, every output that has one under a
// non-zero weight becomes NaN. The source is a mask of one bit a value, and one call settles 32 outputs.
#pragma once
#include "frame.cuh"

// Up to 32 neighbouring non-zero weights along x.
struct Run {
  int z, y, x, length;
};

// `mask` points at the word under the first output's first weight. Rows need two spare words at their end.
INLINE unsigned spoiled(const unsigned* mask, i64 plane_words, i64 row_words, const Run* runs, int count) {
  unsigned hits = 0;
#pragma unroll 1
  for (int r = 0; r < count && hits != ~0u; ++r) {
    const Run run = runs[r];
    const unsigned* words = mask + run.z * plane_words + run.y * row_words + run.x / 32;
    const int skip = run.x % 32;
    u64 bits = ((u64)words[1] << 32 | words[0]) >> skip | (skip ? (u64)words[2] << (64 - skip) : 0);
    for (int done = 1; bits && done < run.length; done *= 2) bits |= bits >> min(done, run.length - done);
    hits |= (unsigned)bits;
  }
  return hits;
}
