// What surrounds cuFFT in the batched patch path: gather PZ x PY x PX patches, multiply their spectra by the
// weights', and scatter the valid part of each. A thread block owns SPAN consecutive values of one patch. Shared
// memory holds only the levels that each warp has measured. Device memory bounds the speed.
#include "rounding.cuh"

constexpr int THREADS = 256, EACH = 8, SPAN = THREADS * EACH;
constexpr unsigned SAMPLES = PZ * PY * PX, FREQUENCIES = PZ * PY * (PX / 2 + 1);
constexpr unsigned SPANS = (SAMPLES + SPAN - 1) / SPAN, SPECTRUM_SPANS = (FREQUENCIES + SPAN - 1) / SPAN;

struct __align__(2 * sizeof(Real)) Complex {
  Real re, im;
};

struct Grid {
  Divisor across, down, per_sheet;
  int step_z, step_y, step_x;
};

// A patch, by the target position of its first output.
struct Patch {
  Offsets sheet;
  i64 z, y, x;

  INLINE Patch(const Frame& frame, const Grid& grid, unsigned unit) {
    sheet = frame.locate(unit, grid.per_sheet);
    x = (i64)grid.across.peel(unit) * grid.step_x;
    y = (i64)grid.down.peel(unit) * grid.step_y;
    z = (i64)unit * grid.step_z;
  }
};

// Non-finite values become zero and raise `dirty`, for guard.cu. A cell is the values of four neighbouring threads.
extern "C" __global__ void __launch_bounds__(THREADS)
    gather(const Source* __restrict__ source, Real* __restrict__ samples, int* dirty, Levels* levels, unsigned first,
           PARAMETER Frame frame, PARAMETER Grid grid) {
  const Patch patch(frame, grid, first + blockIdx.x / SPANS);
  const i64 z = patch.z + frame.z.shift, y = patch.y + frame.y.shift, x = patch.x + frame.x.shift;
  const unsigned start = blockIdx.x % SPANS * SPAN + threadIdx.x;
  const bool interior = (z | y | x) >= 0 && frame.z.holds(z + PZ - 1) && frame.y.holds(y + PY - 1) && frame.x.holds(x + PX - 1);
  source += patch.sheet.source;
  Real values[EACH];
  if (interior) {
    source += z * frame.z.source_stride + y * frame.y.source_stride + x * frame.x.source_stride;
    UNROLL for (int j = 0; j < EACH; ++j) {
      const unsigned i = min(start + j * THREADS, SAMPLES - 1);
      values[j] = widen(source[i / (PY * PX) * frame.z.source_stride + i / PX % PY * frame.y.source_stride +
                               i % PX * frame.x.source_stride]);
    }
  } else {
    UNROLL for (int j = 0; j < EACH; ++j) {
      const unsigned i = min(start + j * THREADS, SAMPLES - 1);
      values[j] = frame.sample(source, z + i / (PY * PX), y + i / PX % PY, x + i % PX);
    }
  }
  bool clean = true;
  Levels own = {};
  UNROLL for (int j = 0; j < EACH; ++j) {
    const bool is_inside = start + j * THREADS < SAMPLES;
    const Real value = is_inside && is_finite(values[j]) ? values[j] : 0;
    clean &= is_finite(values[j]);
    if (is_inside) samples[(i64)(blockIdx.x / SPANS) * SAMPLES + start + j * THREADS] = value;
    const Real cell = lane_sum<CELL>(fabs(value));
    own.add(threadIdx.x % CELL ? 0 : cell);
  }
  own = own.of_warp();
  Levels* warps = (Levels*)shared_memory;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
  clean = !__syncthreads_or(!clean);
  if (threadIdx.x >= 32) return;
  own = Levels::of_block<THREADS / 32>(warps);
  if (threadIdx.x == 0) {
    own.raise(levels + first + blockIdx.x / SPANS);
    if (!clean) atomicOr(dirty, 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    multiply(Complex* __restrict__ spectra, const Complex* __restrict__ weights) {
  spectra += (i64)(blockIdx.x / SPECTRUM_SPANS) * FREQUENCIES;
  const unsigned start = blockIdx.x % SPECTRUM_SPANS * SPAN + threadIdx.x;
  Complex products[EACH];
  UNROLL for (int j = 0; j < EACH; ++j) if (start + j * THREADS < FREQUENCIES) {
    const Complex a = spectra[start + j * THREADS], b = weights[start + j * THREADS];
    products[j] = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
  UNROLL for (int j = 0; j < EACH; ++j) if (start + j * THREADS < FREQUENCIES) spectra[start + j * THREADS] = products[j];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scatter(const Real* __restrict__ samples, Real* __restrict__ target, const Source* source, const Levels* levels,
            const Real* least, unsigned first, PARAMETER Rule rule, PARAMETER Frame frame, PARAMETER Grid grid) {
  const Patch patch(frame, grid, first + blockIdx.x / SPANS);
  const unsigned planes = min((i64)grid.step_z, frame.z.target_size - patch.z);
  const unsigned rows = min((i64)grid.step_y, frame.y.target_size - patch.y);
  const unsigned columns = min((i64)grid.step_x, frame.x.target_size - patch.x);
  samples += (i64)(blockIdx.x / SPANS) * SAMPLES;
  target += patch.sheet.target + patch.z * frame.z.target_stride + patch.y * frame.y.target_stride +
            patch.x * frame.x.target_stride;
  const Noise noise(is_judged(least) ? levels[first + blockIdx.x / SPANS] : Levels{}, rule, least);
  // Stores this thread's output j. In a troubled patch, a doubtful output is summed directly.
  const auto put = [&](int j, bool is_troubled) {
    const unsigned i = blockIdx.x % SPANS * SPAN + j * THREADS + threadIdx.x;
    const unsigned z = i / (PY * PX), y = i / PX % PY, x = i % PX;
    if (z >= planes || y >= rows || x >= columns) return;
    Real output = samples[i];
    if (!is_troubled)
      output = noise.flushed(output);
    else if (noise.doubts(output))
      output = direct_sum(source + patch.sheet.source, frame, rule, patch.z + z, patch.y + y, patch.x + x);
    target[z * frame.z.target_stride + y * frame.y.target_stride + x * frame.x.target_stride] = output;
  };
  if (!noise.is_troubled) {
    UNROLL for (int j = 0; j < EACH; ++j) put(j, false);
    return;
  }
#pragma unroll 1
  for (int j = 0; j < EACH; ++j) put(j, true);
}
