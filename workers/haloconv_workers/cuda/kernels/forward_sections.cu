// The first of the three block FFT passes, for weights that one section can't hold: each z plane of a patch is loaded
// and transformed on its own. columns.cu and inverse_sections.cu follow. Spectra lie as [patch][z][section];
// section.cuh has the rest. Device memory bounds the speed.
#include "section.cuh"

// A thread block prefetches for the one that is `ahead` of it.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    forward_sections(const Source* __restrict__ source, float2* __restrict__ spectra, int* dirty, Levels* levels,
                     PARAMETER Frame frame, PARAMETER Patches patches, PARAMETER Batch batch, unsigned ahead) {
  prepare_twiddles();
  unsigned z = blockIdx.x;
  const unsigned patch = batch.patches.peel(z);
  Values v;
  const bool found = begin_forward(v, source, frame, Patch(frame, patches, batch.first + patch), z);
  // Smaller blocks share a multiprocessor, and keep the memory busy without it.
  if (THREADS == 512 && blockIdx.x + ahead < gridDim.x) {
    unsigned later_z = blockIdx.x + ahead;
    const unsigned later_patch = batch.patches.peel(later_z);
    prefetch(source, frame, Patch(frame, patches, batch.first + later_patch), later_z);
  }
  if (finish_forward(v, found) && threadIdx.x == 0) atomicOr(dirty, 1);
  float2* out = spectra + ((i64)patch * batch.planes + z) * (NY * NX);
  UNROLL for (int j = 0; j < 32; j += 2) *own_two(out, j) = {v[j], v[j + 1]};
  if (GUARD && threadIdx.x < 32) {
    const Levels own = Levels::of_block<WARPS>(warp_levels());
    if (threadIdx.x == 0) own.raise(levels + batch.first + patch);
  }
}
