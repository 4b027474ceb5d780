// The FFT of one NY x NX section, held by a whole thread block with 32 complex values a thread. With NY = 1 the
// section is one row of 1024, and the block is one warp.
//
// A section holds a real patch of 2 NY x NX (1 x 2 NX for a row): the first half as its real part, and the second as
// its imaginary part. Along that axis the frequencies are k - 1/4. There a shift by half the patch is a factor of i, so
// the result is the transform of the whole patch, and the two halves need no halo between them. This is known as
// right-angle convolution. What wraps round changes sign, and overlap-save discards it.
//
//   1. Thread t loads column t % NX, every RY-th row, and does a 32-point FFT along y.
//   2. Through shared memory, R2 neighbouring threads take over one of those 32 frequencies (a "line"). They finish
//      y with RY-point FFTs and start x with R1-point FFTs.
//   3. They swap values among themselves, needing no block-wide barrier, and finish x with R2-point FFTs.
//
// The result stays in that order; sections.py permutes the weights' spectrum to match. Shared memory holds the 32
// lines with one spare value in 33, which keeps every access free of bank conflicts, then the twiddles, and then the
// levels that each warp has measured.
#pragma once
#include "butterfly.cuh"
#include "rounding.cuh"

#ifndef GUARD
#define GUARD 1  // the benchmark turns it off, to measure what it costs
#endif

constexpr bool FLAT = NY == 1;
constexpr int THREADS = NY * NX / 32, WARPS = THREADS / 32;
constexpr int RY = FLAT ? 1 : NY / 32, R1 = 32 / RY, R2 = NX / R1;
constexpr int HOP = FLAT ? 32 : RY;  // between a thread's samples, along y (along x when flat)

// How patches tile a sheet. Its rows are cut into bands of `step_y`. A strip is one band, or all of them end to end and
// `pitch` apart, so that no band ends in a half-empty patch. `across` patches, `step_x` apart, cover a strip.
struct Patches {
  Divisor count, across, pitch;
  int step_y, step_x;
};

// One launch of three passes: the patches from `first` on, for `planes` planes. Neighbouring units share a plane, and so
// share halos in the L2 cache.
struct Batch {
  Divisor patches;
  unsigned first, planes;
};

struct Position {
  i64 y, x;
};

struct Patch {
  const Patches& patches;
  Offsets sheet;
  unsigned strip, start;

  INLINE Patch(const Frame& frame, const Patches& patches, unsigned unit) : patches(patches) {
    sheet = frame.locate(unit, patches.count);
    start = patches.across.peel(unit) * patches.step_x;
    strip = unit;
  }

  // The target position that a row and column of the patch stand for.
  INLINE Position at(int row, int column) const {
    unsigned band = start + column;
    const unsigned x = patches.pitch.peel(band);
    return {(i64)(strip + band) * patches.step_y + row, x};
  }
};

// Where a thread's first value of each half lies in the patch.
INLINE int own_row(int half) { return FLAT ? 0 : threadIdx.x / NX + half * NY; }
INLINE int own_column(int half) { return threadIdx.x % NX + (FLAT ? half * NX : 0); }
INLINE float& part(float2& value, int half) { return half ? value.y : value.x; }

INLINE float2* lines() { return (float2*)shared_memory; }
INLINE float2* x_twiddles() { return lines() + 33 * THREADS; }
INLINE float2* y_twiddles() { return x_twiddles() + NX; }
INLINE Levels* warp_levels() { return (Levels*)(y_twiddles() + NY); }

__device__ constexpr Twiddles<R1, R2> X_TWIDDLES(FLAT ? -0.25 : 0, 0);
__device__ constexpr Twiddles<RY, 32> Y_TWIDDLES(0, -0.25);

// finish_forward completes them. A kernel that only inverts must await them, and needs a barrier of its own.
INLINE void prepare_twiddles() {
  X_TWIDDLES.fetch_into(x_twiddles(), THREADS);
  if (!FLAT) Y_TWIDDLES.fetch_into(y_twiddles(), THREADS);
}

INLINE void load(Values& v, const Source* __restrict__ source, const Frame& frame, const Patch& patch, i64 z) {
  const Axis &along = FLAT ? frame.x : frame.y, &cross = FLAT ? frame.y : frame.x;
  z += frame.z.shift;
  source += patch.sheet.source + frame.z.fold(z) * frame.z.source_stride;
  const float cval = frame.cval;
  Source raw[2][32];
  unsigned outside[2];
  // All loads are issued before the first is used.
  UNROLL for (int half = 0; half < 2; ++half) {
    const Position own = patch.at(own_row(half), own_column(half));
    const i64 y = own.y + frame.y.shift, x = own.x + frame.x.shift;
    const i64 first = FLAT ? x : y, fixed = FLAT ? y : x;
    const Source* line = source + cross.fold(fixed) * cross.source_stride;
    outside[half] = frame.z.is_constant(z) || cross.is_constant(fixed) ? ~0u : 0;
    // block_fft.py keeps lengths and strides within 32 bits.
    const int start = first, size = along.source_size, stride = along.source_stride * sizeof(Source);
    const auto at = [&](int i) { return *(const Source*)((const char*)line + (i64)i * stride); };
    if (start >= 0 && start + 31 * HOP < size) {
      line += first * along.source_stride;
      UNROLL for (int j = 0; j < 32; ++j) raw[half][j] = at(j * HOP);
      continue;
    }
    int index[32];
    UNROLL for (int j = 0; j < 32; ++j) index[j] = start + j * HOP;
    if (along.constant) UNROLL for (int j = 0; j < 32; ++j) outside[half] |= ((unsigned)index[j] >= size) << j;
    const int below = along.below, above = along.above;
#pragma unroll 1
    for (unsigned highest = size; highest >= size;) {
      highest = 0;
      UNROLL for (int& i : index) {
        if ((unsigned)i >= size) i = (i < 0 ? below : above) + along.slope * i;
        highest = max(highest, (unsigned)i);
      }
    }
    UNROLL for (int j = 0; j < 32; ++j) raw[half][j] = at(index[j]);
  }
  UNROLL for (int j = 0; j < 32; ++j) v[j] = {widen(raw[0][j]), widen(raw[1][j])};
  if (outside[0] | outside[1])
    UNROLL for (int j = 0; j < 32; ++j) UNROLL for (int half = 0; half < 2; ++half) if (outside[half] >> j & 1)
      part(v[j], half) = cval;
}

// A thread prefetches 32 neighbouring values of each half. This is where they begin in the patch.
INLINE int prefetched_row(int half) { return FLAT ? 0 : threadIdx.x / (NX / 32) + half * NY; }
INLINE int prefetched_column(int half) { return threadIdx.x % (NX / 32) * 32 + (FLAT ? half * NX : 0); }

INLINE void prefetch_into_l2(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Asks the L2 cache for a patch that a later thread block will load.
INLINE void prefetch(const Source* source, const Frame& frame, const Patch& patch, i64 z) {
  z += frame.z.shift;
  UNROLL for (int half = 0; half < 2; ++half) {
    const Position own = patch.at(prefetched_row(half), prefetched_column(half));
    const i64 y = own.y + frame.y.shift, x = own.x + frame.x.shift;
    const Source* row = source + patch.sheet.source + z * frame.z.source_stride + y * frame.y.source_stride;
    if (frame.z.holds(z) && frame.y.holds(y) && frame.x.holds(x)) prefetch_into_l2(row + x * frame.x.source_stride);
  }
}

// A cell is four of a thread's values that follow each other.
INLINE Levels measure(Values& v) {
  Levels levels = {};
  UNROLL for (int j = 0; j < 32; j += CELL) UNROLL for (int half = 0; half < 2; ++half)
    levels.add(fabs(part(v[j], half)) + fabs(part(v[j + 1], half)) + fabs(part(v[j + 2], half)) + fabs(part(v[j + 3], half)));
  return levels;
}

// Loads, measures and does stage 1, with zeros for non-finite values. Returns whether there may have been any.
INLINE bool begin_forward(Values& v, const Source* __restrict__ source, const Frame& frame, const Patch& patch, i64 z) {
  load(v, source, frame, patch, z);
  bool dirty = false;
  if (GUARD) {
    Levels levels = measure(v);
    // A total that overflows only takes the careful way needlessly.
    dirty = !is_finite(from_key(levels.total));
    if (dirty) {
      UNROLL for (int j = 0; j < 32; ++j) v[j] = {is_finite(v[j].x) ? v[j].x : 0, is_finite(v[j].y) ? v[j].y : 0};
      levels = measure(v);
    }
    levels = levels.of_warp();
    if (threadIdx.x % 32 == 0) warp_levels()[threadIdx.x / 32] = levels;
  }
  twist<-1>(v);
  fft<-1, 32>(v);
  return dirty;
}

// A section's spectrum lies in device memory as [value / 2][thread][value % 2], so that accesses are 16 bytes wide.
struct __align__(16) Two {
  float2 v[2];
};

INLINE Two* own_two(const float2* spectrum, int j) { return (Two*)spectrum + j / 2 * THREADS + threadIdx.x; }

// Where value j of this thread lies in shared memory, at each stage.
INLINE float2& stage1(int j) { return lines()[j * 33 * R2 + threadIdx.x + threadIdx.x / 32]; }
INLINE float2& stage2(int j) { return lines()[threadIdx.x / R2 * 33 * R2 + threadIdx.x % R2 + j * R2 + j * R2 / 32]; }
INLINE float2& stage3(int j) { return lines()[33 * threadIdx.x + j]; }

// Stages 2 and 3. Returns whether any thread of the block was dirty.
INLINE bool finish_forward(Values& v, bool dirty) {
  if (!FLAT) UNROLL for (int j = 0; j < 32; ++j) stage1(j) = v[j];
  await_fetches();
  dirty = __syncthreads_or(dirty);
  if (!FLAT) {
    UNROLL for (int j = 0; j < 32; ++j) v[j] = stage2(j);
    twiddle<-1, RY, 32, R1>(v, y_twiddles(), threadIdx.x / R2);
    fft<-1, RY, R1>(v);
    fft<-1, R1>(v);
  }
  twiddle<-1, R1, R2, 1, !FLAT>(v, x_twiddles(), threadIdx.x % R2);
  UNROLL for (int j = 0; j < 32; ++j) stage2(j) = v[j];
  __syncwarp();
  UNROLL for (int j = 0; j < 32; ++j) v[j] = stage3(j);
  fft<-1, R2>(v);
  return dirty;
}

INLINE void inverse(Values& v) {
  fft<1, R2>(v);
  UNROLL for (int j = 0; j < 32; ++j) stage3(j) = v[j];
  __syncwarp();
  UNROLL for (int j = 0; j < 32; ++j) v[j] = stage2(j);
  twiddle<1, R1, R2, 1, !FLAT>(v, x_twiddles(), threadIdx.x % R2);
  if (!FLAT) {
    fft<1, R1>(v);
    fft<1, RY, R1>(v);
    twiddle<1, RY, 32, R1>(v, y_twiddles(), threadIdx.x / R2);
    UNROLL for (int j = 0; j < 32; ++j) stage2(j) = v[j];
    __syncthreads();
    UNROLL for (int j = 0; j < 32; ++j) v[j] = stage1(j);
  }
  fft<1, 32>(v);
  twist<1>(v);
}
