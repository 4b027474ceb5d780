// Stores the value of each peak, and NaN at every other voxel. core/peaks.py says what a peak is.
//
// A thread takes EACH voxels, and compares those above the threshold with their neighbours along the axes. The warp then
// searches the window of each that is left together, within a radius that doubles. Few are left, so device memory bounds
// the speed. No shared memory is used.
//
// The table has a window's sides for each index along ROW_AXIS. If that is -1, it has one window for all voxels.
#include "frame.cuh"

constexpr int THREADS = 256, WARP = 32;

// Integers are compared as they are, since Real may round them.
#if HAS_FLOATS
typedef Real Value;
INLINE Value load(const Source* at) { return widen(*at); }
#else
typedef Source Value;
INLINE Value load(const Source* at) { return *at; }
#endif

// Sizes and strides are the source's, and strides count elements.
struct Geometry {
  i64 sizes[RANK], strides[RANK], target_strides[RANK], periods[RANK], offset[RANK];
  i64 first_row;  // the row of the source that has the first window of the table
  union {
    Value least;
    double room_for_least;
  };
  Divisor target_sizes[RANK];
  unsigned count;
};

struct Voxel {
  i64 index[RANK];  // in the source
  i64 source = 0, target = 0, row = 0;

  INLINE Voxel(unsigned number, const Geometry& geometry) {
    UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
      const unsigned within = axis ? geometry.target_sizes[axis].peel(number) : number;
      index[axis] = within + geometry.offset[axis];
      source += index[axis] * geometry.strides[axis];
      target += within * geometry.target_strides[axis];
      if (axis == ROW_AXIS) row = index[axis] - geometry.first_row;
    }
  }
};

INLINE bool is_on_slope(const Source* source, const int* table, unsigned number, Value own, const Geometry& geometry) {
  const Voxel voxel(number, geometry);
  bool is_beaten = false;
  UNROLL for (int axis = 0; axis < RANK; ++axis) {
    const int side = table[voxel.row * RANK + axis];
    const i64 index = voxel.index[axis], stride = geometry.strides[axis];
    const i64 end = geometry.periods[axis] ? geometry.periods[axis] : geometry.sizes[axis];
    if (side > 1 && index > 0) is_beaten |= load(source + voxel.source - stride) >= own;
    if (side > 2 && index + 1 < end) is_beaten |= load(source + voxel.source + stride) > own;
  }
  return is_beaten;
}

// All threads of a warp call this for the same voxel.
INLINE bool is_unbeaten(const Source* source, const int* table, unsigned number, const Geometry& geometry) {
  const Voxel voxel(number, geometry);
  const Value own = load(source + voxel.source);
  for (int radius = 1;; radius *= 2) {
    int before[RANK];
    unsigned lengths[RANK], size = 1;
    bool is_whole = true;
    UNROLL for (int axis = 0; axis < RANK; ++axis) {
      const int side = table[voxel.row * RANK + axis];
      before[axis] = min(side / 2, radius);
      size *= lengths[axis] = before[axis] + 1 + min((side - 1) / 2, radius);
      is_whole &= side / 2 <= radius;
    }
    for (unsigned first = 0; first < size; first += WARP) {
      unsigned rest = min(first + threadIdx.x % WARP, size - 1);
      const Source* at = source;
      bool is_earlier = false;
      UNROLL for (int axis = RANK - 1; axis >= 0; --axis) {
        // A step beyond an edge leads to another voxel of the window, which does no harm.
        i64 index = voxel.index[axis] - before[axis] + rest % lengths[axis];
        rest /= lengths[axis];
        if (const int period = geometry.periods[axis]) index = ((int)index + period) % period;
        index = min(max(index, (i64)0), geometry.sizes[axis] - 1);
        at += index * geometry.strides[axis];
        if (index != voxel.index[axis]) is_earlier = index < voxel.index[axis];
      }
      const Value value = load(at);
      if (__ballot_sync(~0u, value > own || (value == own && is_earlier))) return false;
    }
    if (is_whole) return true;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) peaks(
    const Source* __restrict__ source, Real* __restrict__ target, const int* __restrict__ table, PARAMETER Geometry geometry) {
  const unsigned first = blockIdx.x * THREADS * EACH + threadIdx.x, lane = threadIdx.x % WARP;
  Value values[EACH];
  i64 targets[EACH];
  UNROLL for (int i = 0; i < EACH; ++i) {
    const Voxel voxel(min(first + i * THREADS, geometry.count - 1), geometry);
    values[i] = load(source + voxel.source);
    targets[i] = voxel.target;
  }
  UNROLL for (int i = 0; i < EACH; ++i) {
    const unsigned number = first + i * THREADS;
    bool is_peak = number < geometry.count && values[i] >= geometry.least;
    if (is_peak) is_peak = !is_on_slope(source, table, number, values[i], geometry);
    for (unsigned left = __ballot_sync(~0u, is_peak); left; left &= left - 1) {
      const unsigned owner = __ffs(left) - 1;
      if (!is_unbeaten(source, table, number - lane + owner, geometry) && lane == owner) is_peak = false;
    }
    if (number < geometry.count) target[targets[i]] = is_peak ? (Real)values[i] : not_a_number();
  }
}
