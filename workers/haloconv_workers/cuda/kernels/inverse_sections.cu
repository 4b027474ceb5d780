// The last of the three block FFT passes: it undoes forward_sections.cu, and stores each plane's outputs.
#include "store.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    inverse_sections(const float2* __restrict__ spectra, TARGET_PARAMETER, const Source* source, const Levels* levels,
                     const float* least, PARAMETER Rule rule, PARAMETER Frame frame,
                     PARAMETER Patches patches, PARAMETER Batch batch) {
  prepare_twiddles();
  unsigned z = blockIdx.x;
  const unsigned patch = batch.patches.peel(z);
  const float2* in = spectra + ((i64)patch * batch.planes + z) * (NY * NX);
  Values v;
  UNROLL for (int j = 0; j < 32; j += 2) {
    const Two two = *own_two(in, j);
    UNROLL for (int i = 0; i < 2; ++i) v[j + i] = two.v[i];
  }
  prefetch_operands(target, frame, Patch(frame, patches, batch.first + patch), z);
  const Noise noise(levels[batch.first + patch], rule, least);
  await_fetches();
  __syncthreads();
  inverse(v);
  settle_and_store(v, noise, source, target, frame, Patch(frame, patches, batch.first + patch), z, rule);
}
