// Correlation with weights that differ from row to row, as on the sphere. The frame's y is across the rows, and its x
// is along them. row_weights.py describes the tables. Device memory bounds the speed up to about 20 weights for each
// output, and the rate of multiply-adds beyond that.
#include "fetch.cuh"

// IS_DENSE says that a row's values are neighbours in both arrays. Their addresses then need no arithmetic.
INLINE i64 source_column(const Frame& frame, i64 x) { return IS_DENSE ? x : x * frame.x.source_stride; }
INLINE i64 target_column(const Frame& frame, i64 x) { return IS_DENSE ? x : x * frame.x.target_stride; }

// Of `length` positions along an axis, those from `start` to `stop` lie within the source. They are copied in a loop
// of their own, which needs no boundary mode. rows.py keeps all positions within 32 bits.
struct Stretch {
  int start, stop, beyond;

  INLINE Stretch(const Axis& axis, int first, int length) {
    start = max(min(-first, length), 0);
    stop = max(min((int)axis.source_size - first, length), 0);
    beyond = length - (stop - start);
  }

  // The position of the j-th of those that lie beyond the faces.
  INLINE int outer(int j) const { return j < start ? j : j + stop - start; }
};

// `Axis::fold` in 32 bits, which takes a third of the instructions.
INLINE int folded(const Axis& axis, int i) {
#pragma unroll 1
  while ((unsigned)i >= (unsigned)axis.source_size) i = (int)(i < 0 ? axis.below : axis.above) + axis.slope * i;
  return i;
}

struct __align__(16) Four {
  Real values[4];
};

// A thread block owns BAND_WIDTH columns, and each of its warps BAND_ROWS rows of them. Shared memory holds up to
// TILE_ROWS source rows, and then each warp's weights for them. A value that a thread reads there feeds all its rows.
// The weights are [group of BAND_ROWS rows][source row][BAND_ROWS].
constexpr int BAND_WARPS = BAND_THREADS / 32, BAND_WIDTH = 32 * BAND_COLUMNS;

struct __align__(16) BandWeights {
  Real values[BAND_ROWS];
};

// Starts to copy `height` source rows from the row `top` on. `column` and `tile` point at the thread's first column.
INLINE void fetch_tile(const Frame& frame, const Source* column, int top, int height, int width, Real* tile) {
  const Stretch rows(frame.y, top, height);
  const int warp = threadIdx.x / 32;
  const Source* from = column + (top + rows.start + warp) * frame.y.source_stride;
#pragma unroll 1
  for (int k = rows.start + warp; k < rows.stop; k += BAND_WARPS, from += BAND_WARPS * frame.y.source_stride) {
    UNROLL for (int x = 0; x < BAND_WIDTH; x += 32)
      if (x < width) fetch(tile + k * BAND_WIDTH + x, from + source_column(frame, x));
  }
  for (int j = warp; j < rows.beyond; j += BAND_WARPS) {
    const int k = rows.outer(j);
    from = column + folded(frame.y, top + k) * frame.y.source_stride;
    UNROLL for (int x = 0; x < BAND_WIDTH; x += 32) {
      if (frame.y.constant) tile[k * BAND_WIDTH + x] = frame.cval;
      else if (x < width) fetch(tile + k * BAND_WIDTH + x, from + source_column(frame, x));
    }
  }
}

template <bool HAS_ZEROS>
INLINE void add_some_rows(const Real* tile, const BandWeights* weights, int count, Real (&sums)[BAND_ROWS][BAND_COLUMNS]) {
#pragma unroll 2
  for (int k = 0; k < count; ++k) {
    const BandWeights factors = weights[k];
    Real values[BAND_COLUMNS];
    UNROLL for (int c = 0; c < BAND_COLUMNS; ++c) values[c] = tile[k * BAND_WIDTH + 32 * c];
    UNROLL for (int r = 0; r < BAND_ROWS; ++r) if (!HAS_ZEROS || factors.values[r] != 0) {
      UNROLL for (int c = 0; c < BAND_COLUMNS; ++c) sums[r][c] += factors.values[r] * values[c];
    }
  }
}

// A weight of zero must not let a hole spread. Most lie at the ends of a band, so a warp looks at 128 weights at once,
// and tests them one by one only if it finds a zero.
INLINE void add_rows(const Real* tile, const BandWeights* weights, int count, Real (&sums)[BAND_ROWS][BAND_COLUMNS]) {
  constexpr int AT_ONCE = 128 / BAND_ROWS;
#pragma unroll 1
  for (int k = 0; k < count; k += AT_ONCE) {
    const int rows = min(AT_ONCE, count - k), lane = threadIdx.x % 32;
    const Four own = ((const Four*)(weights + k))[min(lane, rows * BAND_ROWS / 4 - 1)];
    if (__ballot_sync(~0u, own.values[0] == 0 | own.values[1] == 0 | own.values[2] == 0 | own.values[3] == 0))
      add_some_rows<true>(tile + k * BAND_WIDTH, weights + k, rows, sums);
    else
      add_some_rows<false>(tile + k * BAND_WIDTH, weights + k, rows, sums);
  }
}

// A group of rows reads `depth` source rows.
extern "C" __global__ void __launch_bounds__(BAND_THREADS, 512 / BAND_THREADS)
    sum_band(const Source* __restrict__ source, Real* __restrict__ target, const BandWeights* __restrict__ band,
             PARAMETER Frame frame, PARAMETER Divisor spans, PARAMETER Divisor stacks, int depth) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = warp * BAND_ROWS;
  Real* tile = (Real*)shared_memory + lane;
  BandWeights* weights = (BandWeights*)((Real*)shared_memory + TILE_ROWS * BAND_WIDTH) + warp * TILE_ROWS;
  unsigned unit = blockIdx.x;
  const int first = spans.peel(unit) * BAND_WIDTH + lane, top = stacks.peel(unit) * BAND_WARPS * BAND_ROWS;
  const Offsets sheet = frame.sheet(unit);
  const int width = min(BAND_WIDTH, (int)frame.x.target_size - first);
  const int height = min(BAND_WARPS * BAND_ROWS, (int)frame.y.target_size - top);
  const int source_rows = height + depth - BAND_ROWS;
  const BandWeights* own_band = band + (i64)((top + own) / BAND_ROWS) * depth;
  source += sheet.source + source_column(frame, first);
  Real sums[BAND_ROWS][BAND_COLUMNS] = {};
  for (int done = 0; done < source_rows; done += TILE_ROWS) {
    if (done) __syncthreads();
    const int held = min(TILE_ROWS, source_rows - done);
    fetch_tile(frame, source, top + frame.y.shift + done, held, width, tile);
    // This warp needs `count` of the tile's rows, from the row `start` on.
    const int start = max(own - done, 0), count = own < height ? min(own + depth - done, held) - start : 0;
    fetch_aligned(weights, own_band + (done + start - own), count * sizeof(BandWeights), lane, 32);
    await_fetches();
    __syncthreads();
    add_rows(tile + start * BAND_WIDTH, weights, count, sums);
  }
  target += sheet.target + (top + own) * frame.y.target_stride + target_column(frame, first);
  UNROLL for (int r = 0; r < BAND_ROWS; ++r, target += frame.y.target_stride) {
    UNROLL for (int c = 0; c < BAND_COLUMNS; ++c)
      if (own + r < height && 32 * c < width) target[target_column(frame, 32 * c)] = sums[r][c];
  }
}

// A thread block owns SPAN columns of one row, and each thread RUN_COLUMNS neighbouring ones. Shared memory holds up
// to CHUNK weights of a run, and then the values under them. A thread slides a window of registers over those.
// RUN_COLUMNS is an odd multiple of 4, so that the threads' reads of four values fall into different banks.
constexpr int SPAN = RUN_THREADS * RUN_COLUMNS;
// After so many steps of four, each value of the window is back in its register, so that none has to be moved.
constexpr int WINDOW_STEPS = RUN_COLUMNS / 4 + 1;

struct Place {
  i64 down, left, count, at, stride;
};

// Adds the first `taps` of four weights, and slides the window on by four columns.
INLINE void add_four(const Real* ahead, const Real* weights, int taps, Real (&window)[RUN_COLUMNS + 4],
                     Real (&sums)[RUN_COLUMNS]) {
  const Four next = *(const Four*)ahead, factors = *(const Four*)weights;
  UNROLL for (int i = 0; i < 4; ++i) window[RUN_COLUMNS + i] = next.values[i];
  UNROLL for (int i = 0; i < 4; ++i) if (i < taps) {
    UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) sums[c] += factors.values[i] * window[c + i];
  }
  UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) window[c] = window[c + 4];
}

INLINE void add_chunk(const Real* line, const Real* weights, int count, Real scale, Real (&sums)[RUN_COLUMNS]) {
  Real part[RUN_COLUMNS] = {}, window[RUN_COLUMNS + 4];
  UNROLL for (int c = 0; c < RUN_COLUMNS; c += 4) {
    const Four next = *(const Four*)(line + c);
    UNROLL for (int i = 0; i < 4; ++i) window[c + i] = next.values[i];
  }
  const int rest = count & 3, whole = count - rest;
#pragma unroll WINDOW_STEPS
  for (int k = 0; k < whole; k += 4) add_four(line + RUN_COLUMNS + k, weights + k, 4, window, part);
  if (rest) add_four(line + RUN_COLUMNS + whole, weights + whole, rest, window, part);
  UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) sums[c] += scale * part[c];
}

// The same for weights that lie a multiple of 4 columns apart.
INLINE void add_comb(const Real* line, const Real* weights, int count, int stride, Real scale,
                     Real (&sums)[RUN_COLUMNS]) {
#pragma unroll 2
  for (int k = 0; k < count; ++k) {
    const Real factor = scale * weights[k];
    UNROLL for (int c = 0; c < RUN_COLUMNS; c += 4) {
      const Four next = *(const Four*)(line + k * stride + c);
      UNROLL for (int i = 0; i < 4; ++i) sums[c + i] += factor * next.values[i];
    }
  }
}

// Starts to copy `length` values of the source's row y, from the column `left` on. They may lie beyond the faces.
INLINE void fetch_line(const Frame& frame, const Source* sheet, int y, int left, int length, Real* line) {
  if (frame.y.constant && (unsigned)y >= (unsigned)frame.y.source_size) {
#pragma unroll 1
    for (int i = threadIdx.x; i < length; i += RUN_THREADS) line[i] = frame.cval;
    return;
  }
  const Stretch columns(frame.x, left, length);
  const Source* row = sheet + folded(frame.y, y) * frame.y.source_stride;
  const Source* from = row + source_column(frame, left + columns.start + (int)threadIdx.x);
#pragma unroll 4
  for (int i = columns.start + threadIdx.x; i < columns.stop; i += RUN_THREADS) {
    fetch(line + i, from);
    from += source_column(frame, RUN_THREADS);
  }
#pragma unroll 1
  for (int j = threadIdx.x; j < columns.beyond; j += RUN_THREADS) {
    const int i = columns.outer(j);
    if (frame.x.constant) line[i] = frame.cval;
    else fetch(line + i, row + source_column(frame, folded(frame.x, left + i)));
  }
}

extern "C" __global__ void __launch_bounds__(RUN_THREADS)
    sum_runs(const Source* __restrict__ source, Real* __restrict__ target, const i64* __restrict__ starts,
             const Place* __restrict__ places, const Real* __restrict__ scales, const Real* __restrict__ weights,
             PARAMETER Frame frame, PARAMETER Divisor spans, PARAMETER Divisor sheets) {
  Real* chunk = (Real*)shared_memory;
  Real* line = chunk + CHUNK;
  unsigned unit = blockIdx.x;
  const int first = spans.peel(unit) * SPAN;
  const Offsets sheet = frame.sheet(sheets.peel(unit));
  // The rows are taken from both ends inward, so that the long runs near a pole don't come last and finish alone.
  const int row = unit % 2 ? (int)frame.y.target_size - 1 - unit / 2 : unit / 2;
  const int width = min(SPAN, (int)frame.x.target_size - first), own = threadIdx.x * RUN_COLUMNS;
  Real sums[RUN_COLUMNS] = {};
  for (i64 run = starts[row], end = starts[row + 1]; run < end; ++run) {
    const Place place = places[run];
    const Real scale = scales[run];
    const int stride = place.stride, taps = place.count, most = stride == 1 ? CHUNK : CHUNK / (unsigned)stride;
    for (int done = 0; done < taps; done += most) {
      const int count = min(most, taps - done), length = width + (count - 1) * stride;
      const int left = first + frame.x.shift + place.left + done * stride;
      fetch_line(frame, source + sheet.source, row + place.down + frame.y.shift, left, length, line);
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += RUN_THREADS) fetch(chunk + i, weights + place.at + done + i);
      await_fetches();
      __syncthreads();
      if (own < width && stride == 1) add_chunk(line + own, chunk, count, scale, sums);
      if (own < width && stride > 1) add_comb(line + own, chunk, count, stride, scale, sums);
      __syncthreads();
    }
  }
  // The sums pass through shared memory, so that neighbouring threads store neighbouring values.
  UNROLL for (int c = 0; c < RUN_COLUMNS; c += 4)
    *(Four*)(line + own + c) = {sums[c], sums[c + 1], sums[c + 2], sums[c + 3]};
  __syncthreads();
  target += sheet.target + row * frame.y.target_stride + target_column(frame, first + threadIdx.x);
  UNROLL for (int x = 0; x < SPAN; x += RUN_THREADS)
    if (x < width - (int)threadIdx.x) target[target_column(frame, x)] = line[x + threadIdx.x];
}
