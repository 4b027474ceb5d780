// Real to the integer type TARGET: rounded half to even, saturated, and NaN replaced by the nodata value.
// A valid value that would become the nodata value takes the nearest other. Clipped values and NaN are counted.
// A thread block owns SPAN values of one row. Device memory bounds the speed.
#include "frame.cuh"

typedef TARGET Target;

constexpr int THREADS = 256, SPAN = 8 * THREADS;

struct Limits {
  double low, beyond;  // the largest integer may have no Real, but the power of two after it has
  Target lowest, highest, nodata, has_nodata;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    convert(const Real* __restrict__ source, Target* __restrict__ target, u64* tally, PARAMETER Frame frame,
            PARAMETER Divisor spans, PARAMETER Limits limits) {
  unsigned span = blockIdx.x;
  const Offsets row = frame.locate(span, spans);
  const Real low = limits.low, beyond = limits.beyond;
  unsigned clipped = 0, filled = 0;
  UNROLL for (int j = 0; j < SPAN; j += THREADS) {
    const i64 i = (i64)span * SPAN + j + threadIdx.x;
    if (i >= frame.x.target_size) break;
    const Real exact = source[row.source + i * frame.x.source_stride], value = rint(exact);
    const bool is_hole = value != value;
    Target result =
        is_hole ? limits.nodata : value < low ? limits.lowest : value >= beyond ? limits.highest : (Target)value;
    const bool is_taken = limits.has_nodata && !is_hole && result == limits.nodata;
    if (is_taken) {
      const bool is_below = result == limits.highest || (result != limits.lowest && exact < value);
      result = is_below ? result - 1 : result + 1;
    }
    clipped += value < low || value >= beyond;
    filled += is_hole;
    target[row.target + i * frame.x.target_stride] = result;
  }
  // Both counts of a warp fit in 16 bits each.
  unsigned both = clipped | filled << 16;
  UNROLL for (int distance = 16; distance; distance /= 2) both += __shfl_xor_sync(~0u, both, distance);
  if (tally && both && threadIdx.x % 32 == 0) {
    atomicAdd(tally, (u64)(both & 0xffff));
    atomicAdd(tally + 1, (u64)(both >> 16));
  }
}
