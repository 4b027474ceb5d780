// The frame of the direct and separable kernels.
//
// A thread block of TX x TY threads owns 4 TX columns and RY TY rows of output, and marches through `depth` planes
// of them along z. Each source plane is loaded once, with its halo, into a tile in shared memory; with KZ > 1 a second
// tile takes the next plane meanwhile. A thread keeps RY x 4 partial sums for each of the KZ output planes that the
// current source plane touches. After the tiles comes one row of 128 values for each warp, to realign stores.
#pragma once
#include "frame.cuh"

constexpr int QUADS = (KX + 6) / 4;  // 16-byte reads that cover the weights for four outputs
constexpr int ROWS = TY * RY + KY - 1;
constexpr int COLUMNS = 4 * TX + KX - 1;
constexpr int PITCH = 4 * (TX + QUADS - 1);
constexpr int TILES = KZ > 1 ? 2 : 1;

struct __align__(16) Quad {
  Real v[4];
};

struct Tiling {
  Divisor across, down, per_sheet;
  int depth, accumulate;
};

// A zero weight must not turn a non-finite value into NaN.
INLINE bool counts(Real weight) { return !SKIP_ZEROS || weight != 0; }

template <class T>
INLINE void fetch(Real* slot, const T* from) {
  *slot = widen(*from);
}

#if __CUDA_ARCH__ >= 800
INLINE void fetch(Real* slot, const Real* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"l"(__cvta_generic_to_shared(slot)), "l"(from),
               "n"(sizeof(Real)));
}

INLINE void await_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE void await_fetches() {}
#endif

// The source under one plane of a thread block's outputs. A thread brings every TX-th value of every TY-th row.
struct Footprint {
  static constexpr int SPANS = (COLUMNS + TX - 1) / TX;
  const Frame& frame;
  const i64 y, x;
  const int tx = threadIdx.x % TX, ty = threadIdx.x / TX;

  INLINE bool rows_inside() const { return y >= 0 && y + ROWS <= frame.y.source_size; }
  INLINE bool columns_inside() const { return x >= 0 && x + COLUMNS <= frame.x.source_size; }
  INLINE bool owns(int span) const { return (span + 1) * TX <= COLUMNS || tx + span * TX < COLUMNS; }

  // Calls `load_row(row, offset in the source)` for this thread's rows.
  template <class F>
  INLINE void each_row(F load_row) const {
    i64 offset = (y + ty) * frame.y.source_stride;
    UNROLL for (int r = 0; r < ROWS; r += TY, offset += TY * frame.y.source_stride) if (r + TY <= ROWS || r + ty < ROWS)
      load_row(r + ty, offset);
  }

  INLINE void start_loading(Real* tile, const Source* __restrict__ sheet, i64 z) const {
    const Source* plane = sheet + frame.z.fold(z) * frame.z.source_stride;
    tile += tx;
    if (rows_inside() && columns_inside() && frame.x.source_stride == 1) {
      each_row([&](int row, i64 offset) {
        const Source* first = plane + x + tx + offset;
        UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s)) fetch(tile + row * PITCH + s * TX, first + s * TX);
      });
      return;
    }
    const Source* column[SPANS];
    UNROLL for (int s = 0; s < SPANS; ++s) column[s] = plane + frame.x.fold(x + tx + s * TX) * frame.x.source_stride;
    const auto load_row = [&](int row, i64 offset) {
      UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s)) fetch(tile + row * PITCH + s * TX, column[s] + offset);
    };
    if (rows_inside()) return each_row(load_row);
#pragma unroll 2
    for (int row = ty; row < ROWS; row += TY) load_row(row, frame.y.fold(y + row) * frame.y.source_stride);
  }

  // Waits for the whole tile. In the constant mode, the nearest values were loaded, and are replaced now.
  INLINE void finish_loading(Real* tile, i64 z) const {
    await_fetches();
    const bool plane_outside = frame.z.is_constant(z);
    if (plane_outside || (frame.y.constant && !rows_inside()) || (frame.x.constant && !columns_inside())) {
      const Real cval = frame.cval;
      bool column_outside[SPANS];
      UNROLL for (int s = 0; s < SPANS; ++s) column_outside[s] = frame.x.is_constant(x + tx + s * TX);
#pragma unroll 1
      for (int row = ty; row < ROWS; row += TY) {
        const bool row_outside = plane_outside || frame.y.is_constant(y + row);
        UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s) && (row_outside || column_outside[s]))
          tile[row * PITCH + tx + s * TX] = cval;
      }
    }
    __syncthreads();
  }
};

// Stores a warp's RY rows of 128 values, the first of them at (y, x) of the target's plane.
INLINE void store_rows(Real* plane, const Frame& frame, i64 y, i64 x, Quad (&rows)[RY], bool accumulate) {
  const int lane = threadIdx.x % 32;
  const int width = min(frame.x.target_size - x, (i64)128), height = min(frame.y.target_size - y, (i64)RY);
  Real* row = plane + y * frame.y.target_stride + x * frame.x.target_stride;
  const bool aligned = ((u64)row | frame.y.target_stride * sizeof(Real)) % 16 == 0 && width % 4 == 0;
  if (aligned && frame.x.target_stride == 1) {
    if (4 * lane >= width) return;
    UNROLL for (int r = 0; r < RY; ++r, row += frame.y.target_stride) if (r < height) {
      Quad values = rows[r], *out = (Quad*)row + lane;
      if (accumulate) {
        const Quad before = *out;
        UNROLL for (int i = 0; i < 4; ++i) values.v[i] += before.v[i];
      }
      *out = values;
    }
    return;
  }
  Real* stage = (Real*)shared_memory + TILES * ROWS * PITCH + threadIdx.x / 32 * 128;
  row += lane * frame.x.target_stride;
  UNROLL for (int r = 0; r < RY; ++r, row += frame.y.target_stride) if (r < height) {
    ((Quad*)stage)[lane] = rows[r];
    __syncwarp();
    UNROLL for (int i = 0; i < 128; i += 32) if (i + lane < width) {
      Real* out = row + i * frame.x.target_stride;
      *out = accumulate ? *out + stage[i + lane] : stage[i + lane];
    }
    __syncwarp();
  }
}

// `weights.add(tile, sums)` adds the tile's share to sums[k], the plane for which this one lies under weight k.
template <class Weights>
INLINE void march(const Source* __restrict__ source, Real* __restrict__ target, const Frame& frame, const Tiling& tiling,
                  const Weights& weights) {
  unsigned unit = blockIdx.x;
  const Offsets sheet = frame.locate(unit, tiling.per_sheet);
  const i64 x = (i64)tiling.across.peel(unit) * (4 * TX), y = (i64)tiling.down.peel(unit) * (TY * RY);
  const i64 z = (i64)unit * tiling.depth;
  const int planes = KZ == 1 ? 1 : (int)min((i64)tiling.depth, frame.z.target_size - z) + KZ - 1;
  const auto tile = [](int plane) { return (Real*)shared_memory + (plane & (TILES - 1)) * ROWS * PITCH; };
  const Footprint footprint = {frame, y + frame.y.shift, x + frame.x.shift};

  Quad sums[KZ][RY] = {};
#pragma unroll(KZ == 1 ? 2 : 1)
  for (int plane = -1; plane < planes; ++plane) {
    if (plane >= 0) footprint.finish_loading(tile(plane), z + plane + frame.z.shift);
    if (plane + 1 < planes) footprint.start_loading(tile(plane + 1), source + sheet.source, z + plane + 1 + frame.z.shift);
    if (plane < 0) continue;
    UNROLL for (int k = KZ - 1; k >= 0; --k) UNROLL for (int r = 0; r < RY; ++r) sums[k][r] = k ? sums[k - 1][r] : Quad{};
    weights.add(tile(plane), sums);
    const i64 warp_x = x + threadIdx.x % TX / 32 * 128, warp_y = y + threadIdx.x / TX * RY;
    if (plane >= KZ - 1 && warp_x < frame.x.target_size && warp_y < frame.y.target_size)
      store_rows(target + sheet.target + (z + plane - (KZ - 1)) * frame.z.target_stride, frame, warp_y, warp_x,
                 sums[KZ - 1], tiling.accumulate);
  }
}

// The values that four neighbouring outputs need from one row of a tile.
struct Window {
  Quad quads[QUADS];

  INLINE Window(const Real* first) { UNROLL for (int q = 0; q < QUADS; ++q) quads[q] = ((const Quad*)first)[q]; }

  INLINE void add(const Real (&weights)[KX], Quad& sum) const {
    UNROLL for (int k = 0; k < KX; ++k) if (counts(weights[k]))
      UNROLL for (int i = 0; i < 4; ++i) sum.v[i] += weights[k] * quads[(k + i) / 4].v[(k + i) % 4];
  }
};
