// Overlap-save correlation in one kernel: load, forward FFT, multiply, inverse and store, so that a patch crosses
// device memory once. A thread block stays on its multiprocessor and takes one pair of patches after another;
// section.cuh has the layout. Instruction issue bounds the speed, at about 100 instructions for a complex sample.
#include "spoil.cuh"
#include "store.cuh"

// Makes NaN the outputs that depend on non-finite values. The mask borrows the lines' shared memory.
INLINE void spoil_pair(const Source* source, float* target, const Frame& frame, const Patches& patches,
                       unsigned unit, const Run* runs, int count) {
  constexpr int WORDS = NX / 32, PITCH = WORDS + 2;
  const Pair pair(frame, patches, unit);
  unsigned* mask = (unsigned*)shared_memory;
#pragma unroll 1
  for (int half = 0; half <= pair.twins; ++half) {
    const i64 y = half ? pair.y[1] : pair.y[0], x = half ? pair.x[1] : pair.x[0];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < NY * NX; i += THREADS) {
      const Real value = frame.sample(source + pair.sheet.source, 0, y + i / NX + frame.y.shift, x + i % NX + frame.x.shift);
      const unsigned holes = __ballot_sync(~0u, !is_finite(value));
      if (i % 32 == 0) mask[i / NX * PITCH + i % NX / 32] = holes;
    }
    const int row = threadIdx.x / WORDS, word = threadIdx.x % WORDS;
    if (word == 0) mask[row * PITCH + WORDS] = mask[row * PITCH + WORDS + 1] = 0;
    __syncthreads();
    const i64 columns = min((i64)patches.step_x, frame.x.target_size - x) - 32 * word;
    if (row < min((i64)patches.step_y, frame.y.target_size - y) && columns > 0)
      spoil(target + pair.sheet.target + (y + row) * frame.y.target_stride + (x + 32 * word) * frame.x.target_stride,
            frame.x.target_stride, columns, spoiled(mask + row * PITCH + word, 0, PITCH, runs, count));
  }
}

INLINE unsigned next(unsigned turn) { return turn << 1 | turn >> 31; }

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    block_fft(const Source* __restrict__ source, TARGET_PARAMETER, const float2* spectrum, const Run* runs,
              int count, unsigned units, PARAMETER Frame frame, PARAMETER Patches patches) {
  prepare_twiddles();
  unsigned dirty_turns = 0;  // one bit for each turn, modulo 32
  for (unsigned unit = blockIdx.x, turn = 1; unit < units; unit += gridDim.x, turn = next(turn)) {
    Values v;
    const bool dirty = begin_forward(v, source, frame, Pair(frame, patches, unit), 0);
    if (unit + gridDim.x < units) prefetch(source, frame, Pair(frame, patches, unit + gridDim.x), 0);
    if (finish_forward(v, dirty)) dirty_turns |= turn;
    UNROLL for (int j = 0; j < 32; ++j) v[j] = times<-1>(v[j], spectrum[j * THREADS + threadIdx.x]);
    inverse(v);
    store(v, target, frame, patches, Pair(frame, patches, unit), 0);
  }
#ifndef FINISH
  // A loop of its own, so that the guard takes no registers from the FFTs.
  for (unsigned unit = blockIdx.x, turn = 1; dirty_turns && unit < units; unit += gridDim.x, turn = next(turn))
    if (dirty_turns & turn) spoil_pair(source, target, frame, patches, unit, runs, count);
#endif
}
