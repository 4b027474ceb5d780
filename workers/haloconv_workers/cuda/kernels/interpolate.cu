// Linear interpolation onto a new grid: `resample` along one axis, and `deskew` between the planes of a skewed stack.
//
// A thread owns one position on the interpolated axes. It finds its taps once, and applies them to REPEATS lines of an
// axis that is not interpolated. Its number is read as one digit for each axis, so the arrays may have any rank and
// strides. There is no shared memory: neighbours share their loads in the L1 cache. The source is read as it is stored,
// and memory bounds the speed. Only rows that cross the planes, as a rotation along the fastest axis has, are slower,
// since a warp then reads a dozen cache lines at once. The structs mirror the dtypes in engines/cuda/interpolation.py.
#include "frame.cuh"

struct Digit {
  i64 source_stride, target_stride;
  Divisor size;
  // What one step of the digit adds to the layer, to the column and to the line.
  int layer, column, line;
};

struct Position {
  i64 source, target;
  int layer, column, line;
};

struct Walk {
  Digit digits[DIGITS];
  // From one of a thread's lines to its next.
  i64 source_step, target_step;
  int line_step;
  int lines;
  unsigned threads;

  // Returns false for a thread that lies beyond the target.
  INLINE bool find(Position& at) const {
    unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= threads) return false;
    at = {0, 0, 0, 0, 0};
    UNROLL for (int d = 0; d < DIGITS; ++d) {
      const int i = digits[d].size.peel(number);
      at.source += i * digits[d].source_stride;
      at.target += i * digits[d].target_stride;
      at.layer += i * digits[d].layer;
      at.column += i * digits[d].column;
      at.line += i * digits[d].line;
    }
    return true;
  }

  // Stores `value_at(a line of the source)` in each of the thread's lines. All loads come before the first store.
  template <class Function>
  INLINE void fill(const Position& at, const Source* source, Real* target, Function value_at) const {
    Real values[REPEATS];
    UNROLL for (int r = 0; r < REPEATS; ++r) {
      const bool exists = at.line + r * line_step < lines;
      values[r] = value_at(source + at.source + (exists ? r * source_step : 0));
    }
    UNROLL for (int r = 0; r < REPEATS; ++r) {
      if (at.line + r * line_step < lines) target[at.target + r * target_step] = values[r];
    }
  }
};

// A hole in the nearest voxel stays one, and a hole in the other is left out. An infinite value keeps its sign.
INLINE Real blend(Real near, Real far, Real share) {
  const Real blended = near + share * (far - near);
#if HAS_FLOATS
  const Real careful = share == 0 || far != far ? near : (1 - share) * near + share * far;
  return is_finite(blended) ? blended : careful;
#else
  return blended;
#endif
}

// Two voxels of the source, by their offsets, with the weight of the second.
struct Taps {
  i64 near, far;
  double share;

  INLINE Real of(const Source* line) const { return blend(widen(line[near]), widen(line[far]), (Real)share); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    resample(const Source* __restrict__ source, Real* __restrict__ target, const Taps* __restrict__ table,
             PARAMETER Walk walk) {
  Position at;
  if (!walk.find(at)) return;
  const Taps taps = table[at.column];
  walk.fill(at, source, target, [&](const Source* line) { return taps.of(line); });
}

struct Slope {
  double first, per_layer, per_column;

  INLINE double at(double layer, double column) const { return first + per_layer * layer + per_column * column; }
};

// One of the two interpolated axes of a skewed stack. The source array holds the indices from `first` to `last`.
struct StackAxis {
  Slope position;
  double size, first, last;
  i64 stride;

  INLINE bool covers(double index) const { return index + 0.5 + SNAP >= 0 && index + 0.5 + SNAP < size; }

  // The taps at an index, as indices in the source array.
  INLINE Taps taps(double index) const {
    index = index < first ? first : index > last ? last : index;
    const double nearest = floor(index + 0.5 + SNAP), share = fabs(index - nearest);
    const int near = (int)(nearest - first);
    if (share < SNAP) return {near, near, 0};
    return {near, near + (index > nearest ? 1 : -1), share};
  }
};

struct Slant {
  StackAxis planes, columns;
  double shear, first_layer, first_column;

  // The taps on one plane, straight above or below a point in the sample.
  INLINE Taps on_plane(i64 own, double plane, double column) const {
    const Taps along = columns.taps(column + (plane - (own + planes.first)) * shear);
    const i64 start = own * planes.stride;
    return {start + along.near * columns.stride, start + along.far * columns.stride, along.share};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    deskew(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Walk walk, PARAMETER Slant slant) {
  Position at;
  if (!walk.find(at)) return;
  const double down = slant.first_layer + at.layer, across = slant.first_column + at.column;
  const double plane = slant.planes.position.at(down, across), column = slant.columns.position.at(down, across);
  if (!slant.planes.covers(plane) || !slant.columns.covers(column)) {
    walk.fill(at, source, target, [](const Source*) { return not_a_number(); });
    return;
  }
  const Taps between = slant.planes.taps(plane);
  const Taps near = slant.on_plane(between.near, plane, column);
#if KEEPS_PLANES
  walk.fill(at, source, target, [&](const Source* line) { return near.of(line); });
#else
  const Taps far = slant.on_plane(between.far, plane, column);
  const Real share = (Real)between.share;
  walk.fill(at, source, target, [&](const Source* line) { return blend(near.of(line), far.of(line), share); });
#endif
}
