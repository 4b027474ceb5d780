// Copies the source's holes into the target, after a rank filter has filled it.
//
// A thread block owns ROWS rows of THREADS columns, and a thread one column of them. The frame's shifts are those of
// the window's anchor. There is no shared memory, and device memory bounds the speed.
#include "rank_keys.cuh"

constexpr int THREADS = 128, ROWS = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    rank_preserve(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
                  PARAMETER Boxes boxes, PARAMETER Keys keys) {
  const Box box(source, target, frame, boxes, 1, ROWS, THREADS);
  const int x = threadIdx.x;
  if (x >= box.columns()) return;
  const Address column = box.column(x);
  Key centres[ROWS];
  UNROLL for (int y = 0; y < ROWS; ++y) centres[y] = y < box.rows() ? keys.read(column + box.row(0, y)) : 0;
  UNROLL for (int y = 0; y < ROWS; ++y) if (is_hole(centres[y])) *box.output(0, y, x) = keys.decode(HIGHEST);
}
