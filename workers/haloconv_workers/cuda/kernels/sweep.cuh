// A 1-D correlation along y, after one along x if KX > 1, in one pass over device memory.
//
// A thread block owns 128 columns and sweeps down `depth` rows of them, so no row is filtered twice. It loads ROWS rows
// at a time into a tile, as tile.cuh does, and its warps filter them along x in place. Each thread then takes one
// column down the tile, with a running sum in a register for each of the TAPS weights along y. Device memory bounds
// the speed up to about 70 weights in all, and the rate of multiply-adds beyond.
#pragma once
#include "tile.cuh"

static_assert(TX == 32 && TY == 4 && KY * BANDS == 1, "a warp must span a row, and a thread own a column");

struct Factors {
  Real y[TAPS], x[KX];
};

// The outputs of a thread block: `height` rows of 128 columns in one sheet, from (y, x) on.
struct Strip {
  Offsets sheet;
  i64 y, x;
  int height;

  INLINE Strip(const Frame& frame, const Tiling& tiling) {
    unsigned unit = blockIdx.x;
    sheet = frame.locate(unit, tiling.per_sheet);
    x = (i64)tiling.across.peel(unit) * (4 * TX);
    y = (i64)unit * tiling.depth;
    height = min((i64)tiling.depth, frame.y.target_size - y);
  }
};

// Computes a strip, except for its first `done` rows.
INLINE void sweep_strip(const Source* __restrict__ source, Real* __restrict__ target, const Frame& frame,
                        const Strip& strip, const Factors& weights, int done) {
  const i64 y = strip.y + done, x = strip.x;
  const int rows = strip.height - done + TAPS - 1;
  const int first_stored = x + threadIdx.x < frame.x.target_size ? TAPS - 1 : rows;
  Real* tile = (Real*)shared_memory;
  source += strip.sheet.source;
  target += strip.sheet.target + (y - (TAPS - 1)) * frame.y.target_stride + (x + threadIdx.x) * frame.x.target_stride;
  RunningSums<TAPS> along_y;
#pragma unroll 1
  for (int top = 0; top < rows; top += ROWS) {
    Footprint(frame, source, y + top + frame.y.shift, x + frame.x.shift).load(tile, 0);
    const int count = min(ROWS, rows - top);
    if constexpr (KX > 1) {
#pragma unroll 1
      for (int row = threadIdx.x / TX; row < count; row += TY) {
        Real* first = tile + row * PITCH + threadIdx.x % TX * 4;
        Quad sum = {};
        Window(first).add(weights.x, sum);
        __syncwarp();
        *(Quad*)first = sum;
      }
      __syncthreads();
    }
#pragma unroll 8
    for (int row = 0; row < count; ++row, target += frame.y.target_stride) {
      along_y.push(weights.y, tile[row * PITCH + threadIdx.x]);
      if (top + row >= first_stored) *target = along_y.complete();
    }
    __syncthreads();
  }
}
