// The frame of the kernels for 3-D weights.
//
// A thread block of TX x TY threads owns TX columns and TY RY rows, and marches through `depth` planes of them along z.
// A thread owns RY values of one column, and keeps a running sum for each of them and each of the KZ weights along z.
// Each step loads one plane with its halo into a tile in shared memory, while it computes on the planes before. Planes
// take the tiles in turn, so a step needs one barrier. What the first steps compute from empty tiles is never stored.
// A plane comes through registers, or by asynchronous copies that start AHEAD steps earlier.
#pragma once
#include "fetch.cuh"
#include "window.cuh"

constexpr int THREADS = TX * TY, ROWS = TY * RY + KY - 1, PITCH = TX + 4 * (QUADS - 1);
constexpr int LOADS = (ROWS * PITCH + THREADS - 1) / THREADS;
static_assert(LOADS <= 32, "one word marks those beyond a constant face");

constexpr int TILES = 2 + AHEAD;
static_assert((TILES & (TILES - 1)) == 0, "planes take them in turn");

INLINE Real* loaded_tile(int step) { return (Real*)shared_memory + (step & (TILES - 1)) * ROWS * PITCH; }
INLINE int own_row() { return threadIdx.x / TX * RY; }
INLINE int own_column() { return threadIdx.x % TX; }

// Whether this thread has an i-th among so many items that the block shares.
INLINE bool has(int i, int items) { return (i + 1) * THREADS <= items || threadIdx.x + i * THREADS < items; }

// The values of each plane that a thread brings: every THREADS-th of the tile.
struct Loader {
  const Frame& frame;
  int offsets[LOADS];  // volume.py keeps them within 32 bits
  unsigned constant = 0;
  Source values[LOADS];

  INLINE Loader(const Frame& frame, i64 top, i64 left) : frame(frame) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int item = min(threadIdx.x + i * THREADS, ROWS * PITCH - 1u);
      const i64 y = top + item / PITCH, x = left + item % PITCH;
      offsets[i] = frame.y.fold(y) * frame.y.source_stride + frame.x.fold(x) * frame.x.source_stride;
      constant |= (unsigned)(frame.y.is_constant(y) || frame.x.is_constant(x)) << i;
    }
  }

  INLINE void start(const Source* __restrict__ sheet, i64 z, Real* tile) {
    const Source* plane = sheet + frame.z.fold(z) * frame.z.source_stride;
    UNROLL for (int i = 0; i < LOADS; ++i) {
      if (!AHEAD)
        values[i] = *element(plane, offsets[i]);
      else if (has(i, ROWS * PITCH))
        fetch(tile + threadIdx.x + i * THREADS, element(plane, offsets[i]));
    }
    if (AHEAD) close_fetch_group();
  }

  // Completes the oldest plane that was started. In the constant mode, the nearest values were loaded, and are replaced.
  INLINE void finish(Real* tile, i64 z) const {
    const unsigned replaced = frame.z.is_constant(z) ? ~0u : constant;
    tile += threadIdx.x;
    if (AHEAD)
      await_fetch_groups<AHEAD>();
    else
      UNROLL for (int i = 0; i < LOADS; ++i) if (has(i, ROWS * PITCH)) tile[i * THREADS] = widen(values[i]);
#pragma unroll 1
    for (unsigned left = replaced & (~0u >> (32 - LOADS)); left; left &= left - 1)
      if (const int i = __ffs(left) - 1; has(i, ROWS * PITCH)) tile[i * THREADS] = frame.cval;
  }
};

// `weights.add(step, sums)` pushes the plane that was loaded `Weights::LAG` steps before into the running sums.
template <class Weights>
INLINE void march(const Source* __restrict__ source, Real* __restrict__ target, const Frame& frame, const Tiling& tiling,
                  const Weights& weights) {
  constexpr int FIRST_STORED = KZ - 1 + Weights::LAG;
  unsigned unit = blockIdx.x;
  const Offsets sheet = frame.locate(unit, tiling.per_sheet);
  const i64 left = (i64)tiling.across.peel(unit) * TX, top = (i64)tiling.down.peel(unit) * (TY * RY);
  const i64 z = (i64)unit * tiling.depth, y = top + own_row(), x = left + own_column();
  const int height = x < frame.x.target_size ? min(frame.y.target_size - y, (i64)RY) : 0;
  const int steps = (int)min((i64)tiling.depth, frame.z.target_size - z) + FIRST_STORED;
  target += sheet.target + (z - FIRST_STORED) * frame.z.target_stride + y * frame.y.target_stride + x * frame.x.target_stride;
  Loader loader(frame, top + frame.y.shift, left + frame.x.shift);
  RunningSums<KZ> along_z[RY];
  for (int step = 0; step < AHEAD; ++step) loader.start(source + sheet.source, z + step + frame.z.shift, loaded_tile(step));
#pragma unroll 1
  for (int step = 0; step < steps; ++step, target += frame.z.target_stride) {
    loader.start(source + sheet.source, z + step + AHEAD + frame.z.shift, loaded_tile(step + AHEAD));
    weights.add(step, along_z);
    const int stored = step >= FIRST_STORED ? height : 0;
    Real* out = target;
    UNROLL for (int r = 0; r < RY; ++r, out += frame.y.target_stride) if (r < stored) *out = along_z[r].complete();
    loader.finish(loaded_tile(step), z + step + frame.z.shift);
    __syncthreads();
  }
  if (AHEAD) await_fetches();
}
