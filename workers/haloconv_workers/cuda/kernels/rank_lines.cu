// The minimum over a line along y, by van Herk's running minima. The maximum is the minimum of reversed keys.
//
// A thread owns ROWS outputs in one column, and the line is at least ROWS - 1 long. Their windows then have a core in
// common, and each adds the end of the rows before the core and the start of those after it. So a thread reads each
// row once. A thread block owns WIDTH columns of STACKED such threads, which share rows through the cache. There is no
// shared memory. Device memory bounds the speed for short lines, and the rate of loads for long ones.
#include "rank_keys.cuh"

constexpr int WIDTH = 64, STACKED = 4;

// Reads the rows of one column in turn. INSIDE says that none of them lies beyond a face, so that none is folded.
template <bool INSIDE>
struct Walk {
  const Axis& axis;
  const Keys& keys;
  const Address column;
  i64 y;
  Address address = column + y * axis.source_stride * (i64)sizeof(Source);

  INLINE Key next() {
    const Key key = keys.read(INSIDE ? address : column + bytes_along(axis, y++));
    address += axis.source_stride * (i64)sizeof(Source);
    return key;
  }
};

template <bool INSIDE>
INLINE void take_minima(Walk<INSIDE> walk, int length, Key (&results)[ROWS]) {
  UNROLL for (int i = 0; i < ROWS - 1; ++i) results[i] = walk.next();
  Key running = HIGHEST;
#pragma unroll 8
  for (int i = ROWS - 1; i < length; ++i) running = min(running, walk.next());
  Key after[ROWS - 1];
  UNROLL for (int i = 0; i < ROWS - 1; ++i) after[i] = walk.next();

  results[ROWS - 1] = running;
  UNROLL for (int i = ROWS - 2; i >= 0; --i) results[i] = min(results[i], results[i + 1]);
  UNROLL for (int i = 1; i < ROWS; ++i) {
    running = min(running, after[i - 1]);
    results[i] = min(results[i], running);
  }
}

extern "C" __global__ void __launch_bounds__(WIDTH* STACKED)
    rank_lines(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
               PARAMETER Boxes boxes, PARAMETER Keys keys, int length) {
  const Box box(source, target, frame, boxes, 1, STACKED * ROWS, WIDTH, true);
  const int x = threadIdx.x % WIDTH, y = threadIdx.x / WIDTH * ROWS, rows = box.rows() - y;
  if (x >= box.columns() || rows <= 0) return;

  const Address column = box.column(x);
  const i64 first = box.y + frame.y.shift + y;
  Key results[ROWS];
  if (holds_range(frame.y, box.y + y, length + ROWS - 2))
    take_minima(Walk<true>{frame.y, keys, column, first}, length, results);
  else
    take_minima(Walk<false>{frame.y, keys, column, first}, length, results);

  Source* output = box.output(0, y, x);
  UNROLL for (int i = 0; i < ROWS; ++i, output += frame.y.target_stride)
    if (i < rows) *output = keys.decode(results[i]);
}
