// Correlation with weights that differ from row to row, as on the sphere. The frame's y is across the rows, and its x
// is along them. row_weights.py describes the tables. The rate of multiply-adds bounds the speed of both kernels.
#include "frame.cuh"

// A thread block owns BAND_ROWS rows of THREADS * BAND_COLUMNS columns, and uses no shared memory. Each source value
// is read once, and feeds all the rows. The weights are [group of rows][source row][BAND_ROWS].
struct __align__(16) BandWeights {
  Real values[BAND_ROWS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_band(const Source* __restrict__ source, Real* __restrict__ target, const BandWeights* __restrict__ band,
             PARAMETER Frame frame, PARAMETER Divisor spans, PARAMETER Divisor groups, int depth) {
  unsigned unit = blockIdx.x;
  const i64 first = (i64)spans.peel(unit) * (THREADS * BAND_COLUMNS) + threadIdx.x;
  const i64 group = groups.peel(unit), top = group * BAND_ROWS;
  const Offsets sheet = frame.sheet(unit);
  i64 columns[BAND_COLUMNS];
  UNROLL for (int c = 0; c < BAND_COLUMNS; ++c)
    columns[c] = min(first + c * THREADS, frame.x.target_size - 1) * frame.x.source_stride;
  Real sums[BAND_ROWS][BAND_COLUMNS] = {};
#pragma unroll 2
  for (int k = 0; k < depth; ++k) {
    const i64 y = top + k + frame.y.shift;
    const Source* row = source + sheet.source + frame.y.fold(y) * frame.y.source_stride;
    const BandWeights weights = band[group * depth + k];
    Real values[BAND_COLUMNS];
    UNROLL for (int c = 0; c < BAND_COLUMNS; ++c) values[c] = frame.y.is_constant(y) ? frame.cval : widen(row[columns[c]]);
    // A weight of zero must not let a hole spread.
    UNROLL for (int r = 0; r < BAND_ROWS; ++r) if (weights.values[r] != 0) {
      UNROLL for (int c = 0; c < BAND_COLUMNS; ++c) sums[r][c] += weights.values[r] * values[c];
    }
  }
  UNROLL for (int r = 0; r < BAND_ROWS; ++r) UNROLL for (int c = 0; c < BAND_COLUMNS; ++c) {
    const i64 x = first + c * THREADS;
    if (top + r < frame.y.target_size && x < frame.x.target_size)
      target[sheet.target + (top + r) * frame.y.target_stride + x * frame.x.target_stride] = sums[r][c];
  }
}

// A thread block owns SPAN columns of one row, and each thread RUN_COLUMNS neighbouring ones. Shared memory holds up
// to CHUNK weights of a run, and then the values under them. A thread slides a window of registers over those.
// RUN_COLUMNS is an odd multiple of 4, so that the threads' reads of four values fall into different banks.
constexpr int SPAN = THREADS * RUN_COLUMNS;

struct __align__(16) Four {
  Real values[4];
};

struct Place {
  i64 down, left, count, at, stride;
};

INLINE void add_chunk(const Real* line, const Real* weights, int count, Real scale, Real (&sums)[RUN_COLUMNS]) {
  Real part[RUN_COLUMNS] = {}, window[RUN_COLUMNS + 4];
  UNROLL for (int c = 0; c < RUN_COLUMNS; c += 4) {
    const Four next = *(const Four*)(line + c);
    UNROLL for (int i = 0; i < 4; ++i) window[c + i] = next.values[i];
  }
#pragma unroll 4
  for (int k = 0; k < count; k += 4) {
    const Four next = *(const Four*)(line + k + RUN_COLUMNS), factors = *(const Four*)(weights + k);
    UNROLL for (int i = 0; i < 4; ++i) window[RUN_COLUMNS + i] = next.values[i];
    UNROLL for (int i = 0; i < 4; ++i) if (k + i < count) {
      UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) part[c] += factors.values[i] * window[c + i];
    }
    UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) window[c] = window[c + 4];
  }
  UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) sums[c] += scale * part[c];
}

// The same for weights that lie a multiple of 4 columns apart.
INLINE void add_comb(const Real* line, const Real* weights, int count, int stride, Real scale, Real (&sums)[RUN_COLUMNS]) {
  for (int k = 0; k < count; ++k) {
    const Real factor = scale * weights[k];
    UNROLL for (int c = 0; c < RUN_COLUMNS; c += 4) {
      const Four next = *(const Four*)(line + k * stride + c);
      UNROLL for (int i = 0; i < 4; ++i) sums[c + i] += factor * next.values[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_runs(const Source* __restrict__ source, Real* __restrict__ target, const i64* __restrict__ starts,
             const Place* __restrict__ places, const Real* __restrict__ scales, const Real* __restrict__ weights,
             PARAMETER Frame frame, PARAMETER Divisor spans, PARAMETER Divisor rows) {
  Real* chunk = (Real*)shared_memory;
  Real* line = chunk + CHUNK;
  unsigned unit = blockIdx.x;
  const i64 first = (i64)spans.peel(unit) * SPAN, row = rows.peel(unit);
  const Offsets sheet = frame.sheet(unit);
  const int width = min((i64)SPAN, frame.x.target_size - first), own = threadIdx.x * RUN_COLUMNS;
  Real sums[RUN_COLUMNS] = {};
  for (i64 run = starts[row]; run < starts[row + 1]; ++run) {
    const Place place = places[run];
    const i64 y = row + place.down + frame.y.shift;
    const bool is_beyond = frame.y.is_constant(y);
    const Source* values = source + sheet.source + frame.y.fold(y) * frame.y.source_stride;
    const int stride = place.stride, most = CHUNK / stride;
    for (i64 done = 0; done < place.count; done += most) {
      const int count = min((i64)most, place.count - done), length = width + (count - 1) * stride;
      const i64 left = first + frame.x.shift + place.left + done * stride;
      for (int i = threadIdx.x; i < count; i += THREADS) chunk[i] = weights[place.at + done + i];
      // The values within the row are copied apart from the others, so that several loads are under way at once.
      const int start = is_beyond ? length : max(min(-left, (i64)length), 0LL);
      const int stop = max(min(frame.x.source_size - left, (i64)length), (i64)start);
#pragma unroll 8
      for (int i = start + threadIdx.x; i < stop; i += THREADS) line[i] = widen(values[(left + i) * frame.x.source_stride]);
      for (int j = threadIdx.x; j < length - (stop - start); j += THREADS) {
        const int i = j < start ? j : j + stop - start;
        const bool is_constant = is_beyond || frame.x.is_constant(left + i);
        line[i] = is_constant ? frame.cval : widen(values[frame.x.fold(left + i) * frame.x.source_stride]);
      }
      __syncthreads();
      if (own < width && stride == 1) add_chunk(line + own, chunk, count, scales[run], sums);
      if (own < width && stride > 1) add_comb(line + own, chunk, count, stride, scales[run], sums);
      __syncthreads();
    }
  }
  // The sums pass through shared memory, so that neighbouring threads store neighbouring values.
  UNROLL for (int c = 0; c < RUN_COLUMNS; ++c) line[own + c] = sums[c];
  __syncthreads();
  Real* out = target + sheet.target + row * frame.y.target_stride + first * frame.x.target_stride;
  for (int i = threadIdx.x; i < width; i += THREADS) out[i * frame.x.target_stride] = line[i];
}
