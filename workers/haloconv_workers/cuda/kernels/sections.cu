// The first and last of the three block FFT passes, for weights that one section can't hold: each z plane of a pair
// of patches is transformed on its own, with the load or the store fused in. columns.cu runs between them.
// Spectra lie as [pair][z][value][thread]; section.cuh has the rest. Device memory bounds the speed.
#include "store.cuh"

// The pairs from `first` on, for `planes` planes. Neighbouring units share a plane, and so share halos in the L2 cache.
struct Batch {
  Divisor pairs;
  unsigned first, planes;
};

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    forward_sections(const Source* __restrict__ source, float2* __restrict__ spectra, int* dirty, PARAMETER Frame frame,
                     PARAMETER Patches patches, PARAMETER Batch batch) {
  prepare_twiddles();
  for (unsigned unit = blockIdx.x; unit < batch.pairs.value * batch.planes; unit += gridDim.x) {
    unsigned z = unit;
    const unsigned pair = batch.pairs.peel(z);
    Values v;
    const bool found = begin_forward(v, source, frame, Pair(frame, patches, batch.first + pair), z);
    unsigned next_z = unit + gridDim.x;
    const unsigned next_pair = batch.pairs.peel(next_z);
    prefetch(source, frame, Pair(frame, patches, batch.first + next_pair), next_z);
    if (finish_forward(v, found) && threadIdx.x == 0) atomicOr(dirty, 1);
    float2* out = spectra + ((i64)pair * batch.planes + z) * (NY * NX) + threadIdx.x;
    UNROLL for (int j = 0; j < 32; ++j) out[j * THREADS] = v[j];
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    inverse_sections(const float2* __restrict__ spectra, TARGET_PARAMETER, PARAMETER Frame frame,
                     PARAMETER Patches patches, PARAMETER Batch batch) {
  prepare_twiddles();
  for (unsigned unit = blockIdx.x; unit < batch.pairs.value * batch.planes; unit += gridDim.x) {
    unsigned z = unit;
    const unsigned pair = batch.pairs.peel(z);
    const float2* in = spectra + ((i64)pair * batch.planes + z) * (NY * NX) + threadIdx.x;
    Values v;
    UNROLL for (int j = 0; j < 32; ++j) v[j] = in[j * THREADS];
    __syncthreads();
    inverse(v);
    store(v, target, frame, patches, Pair(frame, patches, batch.first + pair), z);
  }
}
