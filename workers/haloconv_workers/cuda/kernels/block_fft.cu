// Overlap-save correlation in one kernel: load, forward FFT, multiply, inverse and store, so that a patch crosses
// device memory once. section.cuh has the layout. Instruction issue bounds the speed, at about 100 instructions for a
// complex sample.
//
// A thread block takes one patch. Persistent blocks that each loop over a fixed share are up to a fifth slower.
#include "store.cuh"

// Makes NaN the outputs that depend on non-finite values. The mask borrows the lines' shared memory.
INLINE void spoil_patch(const Source* source, float* target, const Frame& frame, const Patch& patch, const Run* runs,
                        int count) {
  constexpr int COLUMNS = FLAT ? 2 * NX : NX, WORDS = COLUMNS / 32, PITCH = WORDS + 2;
  unsigned* mask = (unsigned*)shared_memory;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * NY * NX; i += THREADS) {
    const int row = i / COLUMNS, column = i % COLUMNS;
    const auto [y, x] = patch.at(row, column);
    const Real value = frame.sample(source + patch.sheet.source, 0, y + frame.y.shift, x + frame.x.shift);
    const unsigned holes = __ballot_sync(~0u, !is_finite(value));
    if (column % 32 == 0) mask[row * PITCH + column / 32] = holes;
    if (column < 2) mask[row * PITCH + WORDS + column] = 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < patch.patches.step_y * WORDS; i += THREADS) {
    const int row = i / WORDS, word = i % WORDS;
#pragma unroll 1
    for (unsigned hits = spoiled(mask + row * PITCH + word, 0, PITCH, runs, count); hits; hits &= hits - 1) {
      const int column = 32 * word + __ffs(hits) - 1;
      const auto [y, x] = patch.at(row, column);
      if (column < patch.patches.step_x && y < frame.y.target_size && x < frame.x.target_size)
        target[patch.sheet.target + y * frame.y.target_stride + x * frame.x.target_stride] = not_a_number();
    }
  }
}

// A thread block prefetches for the one that is `ahead` of it.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    block_fft(const Source* __restrict__ source, TARGET_PARAMETER, const float2* spectrum, const float* least,
              PARAMETER Rule rule, unsigned ahead, PARAMETER Frame frame, PARAMETER Patches patches) {
  prepare_twiddles();
  const Patch patch(frame, patches, blockIdx.x);
  Values v;
  const bool found = begin_forward(v, source, frame, patch, 0);
  if (blockIdx.x + ahead < gridDim.x) prefetch(source, frame, Patch(frame, patches, blockIdx.x + ahead), 0);
  const bool dirty = finish_forward(v, found);
  UNROLL for (int j = 0; j < 32; j += 2) {
    const Two weights = *own_two(spectrum, j);
    UNROLL for (int i = 0; i < 2; ++i) v[j + i] = times<-1>(v[j + i], weights.v[i]);
  }
  const Noise noise(Levels::of_block<WARPS>(warp_levels()), rule, least);
  inverse(v);
  settle_and_store(v, noise, source, target, frame, patch, 0, rule);
#ifndef FINISH
  if (dirty) spoil_patch(source, target, frame, patch, rule.runs, rule.count);
#endif
}
