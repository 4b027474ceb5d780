// The first of the three block FFT passes, for weights that one section can't hold: each z plane of a patch is loaded
// and transformed on its own. columns.cu and inverse_sections.cu follow. Spectra lie as [patch][z][section];
// section.cuh has the rest. Device memory bounds the speed.
#include "section.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    forward_sections(const Source* __restrict__ source, float2* __restrict__ spectra, int* dirty, PARAMETER Frame frame,
                     PARAMETER Patches patches, PARAMETER Batch batch) {
  prepare_twiddles();
  for (unsigned unit = blockIdx.x; unit < batch.patches.value * batch.planes; unit += gridDim.x) {
    unsigned z = unit;
    const unsigned patch = batch.patches.peel(z);
    Values v;
    const bool found = begin_forward(v, source, frame, Patch(frame, patches, batch.first + patch), z);
    unsigned next_z = unit + gridDim.x;
    const unsigned next_patch = batch.patches.peel(next_z);
    prefetch(source, frame, Patch(frame, patches, batch.first + next_patch), next_z);
    if (finish_forward(v, found) && threadIdx.x == 0) atomicOr(dirty, 1);
    float2* out = spectra + ((i64)patch * batch.planes + z) * (NY * NX);
    UNROLL for (int j = 0; j < 32; j += 2) *own_two(out, j) = {v[j], v[j + 1]};
    __syncthreads();
  }
}
