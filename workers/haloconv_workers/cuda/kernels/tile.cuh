// The frame of the kernels for 1-D and 2-D weights.
//
// A thread block of TX x TY threads owns 4 TX columns and BANDS RY TY rows of output in one plane. It loads them with
// their halo into a tile in shared memory. A thread computes RY x 4 outputs of each band in turn, which keeps the
// unrolled code short. After the tile comes one row of 128 values for each warp, to realign stores.
#pragma once
#include "fetch.cuh"
#include "window.cuh"

constexpr int BAND = TY * RY, ROWS = BANDS * BAND + KY - 1;
constexpr int COLUMNS = 4 * TX + KX - 1;
constexpr int PITCH = 4 * (TX + QUADS - 1);

// The source under a thread block's outputs. A thread brings every TX-th value of every TY-th row.
struct Footprint {
  static constexpr int SPANS = (COLUMNS + TX - 1) / TX;
  const Frame& frame;
  const int tx = threadIdx.x % TX, ty = threadIdx.x / TX;
  const i64 y;
  const bool rows_inside, contiguous;
  const Source* column[SPANS];
  unsigned constant_spans = 0;

  INLINE Footprint(const Frame& frame, const Source* sheet, i64 y, i64 x)
      : frame(frame),
        y(y),
        rows_inside(y >= 0 && y + ROWS <= frame.y.source_size),
        contiguous(rows_inside && x >= 0 && x + COLUMNS <= frame.x.source_size && frame.x.source_stride == 1) {
    column[0] = sheet + x + tx;
    if (contiguous) return;
    UNROLL for (int s = 0; s < SPANS; ++s) {
      column[s] = sheet + frame.x.fold(x + tx + s * TX) * frame.x.source_stride;
      constant_spans |= (owns(s) && frame.x.is_constant(x + tx + s * TX)) << s;
    }
  }

  INLINE bool owns(int span) const { return (span + 1) * TX <= COLUMNS || tx + span * TX < COLUMNS; }

  template <class F>
  INLINE void each_row(F visit) const {
    UNROLL for (int r = 0; r < ROWS; r += TY) if (r + TY <= ROWS || r + ty < ROWS) visit(r);
  }

  INLINE void load(Real* tile, i64 z) const {
    const i64 plane = frame.z.fold(z) * frame.z.source_stride, hop = TY * frame.y.source_stride;
    i64 offset = plane + (y + ty) * frame.y.source_stride;
    tile += ty * PITCH + tx;
    const auto load_row = [&](int r) {
      UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s)) fetch(tile + r * PITCH + s * TX, column[s] + offset);
      offset += hop;
    };
    if (contiguous) {
      const Source* first = column[0] + offset;
      each_row([&](int r) {
        UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s)) fetch(tile + r * PITCH + s * TX, first + s * TX);
        first += hop;
      });
    } else if (rows_inside) {
      each_row(load_row);
    } else {
#pragma unroll 2
      for (int r = 0; r + ty < ROWS; r += TY) {
        offset = plane + frame.y.fold(y + ty + r) * frame.y.source_stride;
        load_row(r);
      }
    }
    await_fetches();
    // In the constant mode, the nearest values were loaded, and are replaced now.
#pragma unroll 1
    for (unsigned spans = constant_spans; spans; spans &= spans - 1)
      each_row([&](int r) { tile[r * PITCH + (__ffs(spans) - 1) * TX] = frame.cval; });
    if (frame.z.is_constant(z) || (frame.y.constant && !rows_inside)) {
#pragma unroll 1
      for (int r = 0; r + ty < ROWS; r += TY)
        if (frame.z.is_constant(z) || frame.y.is_constant(y + ty + r))
          UNROLL for (int s = 0; s < SPANS; ++s) if (owns(s)) tile[r * PITCH + s * TX] = frame.cval;
    }
    __syncthreads();
  }
};

// Where a warp's RY rows of 128 outputs go.
struct Destination {
  const Frame& frame;
  i64 offset;
  int width, height;
  bool by_quads;

  INLINE Destination(const Frame& frame, const Real* target, i64 sheet, i64 z, i64 y, i64 x, bool accumulate)
      : frame(frame) {
    offset = sheet + z * frame.z.target_stride + y * frame.y.target_stride + x * frame.x.target_stride;
    width = min(frame.x.target_size - x, (i64)128);
    height = min(frame.y.target_size - y, (i64)RY);
    by_quads = ((u64)target | (offset | frame.y.target_stride) * sizeof(Real)) % 16 == 0 &&
               width % 4 == 0 && height == RY && frame.x.target_stride == 1 && !accumulate;
  }

  INLINE void store(Real* __restrict__ target, const Quad (&rows)[RY], bool accumulate) {
    const int lane = threadIdx.x % 32;
    Real* row = target + offset;
    if (by_quads) {
      if (4 * lane < width) UNROLL for (int r = 0; r < RY; ++r, row += frame.y.target_stride) ((Quad*)row)[lane] = rows[r];
      return;
    }
    Real* stage = (Real*)shared_memory + ROWS * PITCH + threadIdx.x / 32 * 128;
    row += lane * frame.x.target_stride;
    UNROLL for (int r = 0; r < RY; ++r, row += frame.y.target_stride) if (r < height) {
      ((Quad*)stage)[lane] = rows[r];
      __syncwarp();
      Real before[4];
      UNROLL for (int i = 0; i < 4; ++i) before[i] = accumulate && 32 * i + lane < width ? row[32 * i * frame.x.target_stride] : 0;
      UNROLL for (int i = 0; i < 4; ++i) if (32 * i + lane < width)
        row[32 * i * frame.x.target_stride] = before[i] + stage[32 * i + lane];
      __syncwarp();
    }
  }
};

// `weights.add(tile, sums)` adds up this thread's outputs of the band that begins at `tile`.
template <class Weights>
INLINE void filter_tile(const Source* __restrict__ source, Real* __restrict__ target, const Frame& frame,
                        const Tiling& tiling, const Weights& weights) {
  unsigned unit = blockIdx.x;
  const Offsets sheet = frame.locate(unit, tiling.per_sheet);
  const i64 x = (i64)tiling.across.peel(unit) * (4 * TX), y = (i64)tiling.down.peel(unit) * (BANDS * BAND), z = unit;
  Real* tile = (Real*)shared_memory;
  Footprint(frame, source + sheet.source, y + frame.y.shift, x + frame.x.shift).load(tile, z + frame.z.shift);
#pragma unroll 1
  for (int band = 0; band < BANDS; ++band) {
    Quad sums[RY] = {};
    weights.add(tile + band * BAND * PITCH, sums);
    Destination(frame, target, sheet.target, z, y + band * BAND + threadIdx.x / TX * RY, x + threadIdx.x % TX / 32 * 128,
                tiling.accumulate)
        .store(target, sums, tiling.accumulate);
  }
}
