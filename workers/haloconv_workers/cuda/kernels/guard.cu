// The guard of spoil.cuh, for FFT methods that take several kernels. Both kernels return at once unless an earlier
// one raised `dirty`. The mask covers the source under all outputs, boundary included: [sheet][z][y][word].
#include "spoil.cuh"

struct Mask {
  i64 sheets, planes, rows, words;
};

// A warp takes 32 words of one row at a time.
extern "C" __global__ void find_holes(const Source* __restrict__ source, const int* dirty, unsigned* mask,
                                      PARAMETER Frame frame, PARAMETER Mask size) {
  if (!*dirty) return;
  const int lane = threadIdx.x % 32;
  const i64 spans = (size.words + 31) / 32, units = size.sheets * size.planes * size.rows * spans;
  for (i64 unit = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32; unit < units; unit += gridDim.x * blockDim.x / 32) {
    const i64 row = unit / spans, first = unit % spans * 32, plane = row / size.rows;
    const Source* sheet = source + frame.sheet(plane / size.planes).source;
    const i64 z = plane % size.planes + frame.z.shift, y = row % size.rows + frame.y.shift;
    for (i64 word = first; word < min(first + 32, size.words); ++word) {
      const unsigned holes = __ballot_sync(~0u, !is_finite(frame.sample(sheet, z, y, 32 * word + lane + frame.x.shift)));
      if (lane == 0) mask[row * size.words + word] = holes;
    }
  }
}

INLINE void spoil(Real* first, i64 stride, i64 count, unsigned hits) {
#pragma unroll 1
  for (int i = 0; hits && i < count; ++i, hits >>= 1)
    if (hits & 1) first[i * stride] = not_a_number();
}

// A thread takes 32 outputs at a time.
extern "C" __global__ void spread_holes(Real* target, const int* dirty, const unsigned* mask, const Run* runs, int count,
                                        PARAMETER Frame frame, PARAMETER Mask size) {
  if (!*dirty) return;
  const i64 words = (frame.x.target_size + 31) / 32;
  const i64 units = size.sheets * frame.z.target_size * frame.y.target_size * words;
  for (i64 unit = (i64)blockIdx.x * blockDim.x + threadIdx.x; unit < units; unit += gridDim.x * blockDim.x) {
    const i64 word = unit % words, row = unit / words, plane = row / frame.y.target_size;
    const i64 y = row % frame.y.target_size, z = plane % frame.z.target_size, sheet = plane / frame.z.target_size;
    const unsigned* under = mask + ((sheet * size.planes + z) * size.rows + y) * size.words + word;
    spoil(target + frame.sheet(sheet).target + z * frame.z.target_stride + y * frame.y.target_stride +
              32 * word * frame.x.target_stride,
          frame.x.target_stride, frame.x.target_size - 32 * word,
          spoiled(under, size.rows * size.words, size.words, runs, count));
  }
}
