// One statistic of each box of voxels. Threads share a box as box.cuh says. Device memory bounds the speed of all
// statistics but the median, which finds its answer one bit at a time, by counting the keys below a guess.
//
// boxes.py defines one of HALVING, MEAN, SUM, MIN, MAX and MEDIAN. With QUANTILE, MEDIAN gives that quantile instead.
#include "box.cuh"

typedef TARGET Target;
typedef SUM_TYPE Sum;

#if HALVING

struct Mean {
  Sum value;
  float share;  // of the voxels that are valid
};

// The mean over the axes up to this one. Pairs along the first axis are averaged first.
template <int axis = RANK - 1>
INLINE Mean pair_mean(const Source* at, const Box& box, const Geometry& geometry) {
  if constexpr (axis < 0) {
    const Value value = load(at);
    return is_valid(value, geometry) ? Mean{(Sum)value, 1.0f} : Mean{(Sum)0, 0.0f};
  } else if constexpr (factor<axis>() == 1) {
    return pair_mean<axis - 1>(at, box, geometry);
  } else {
    const bool is_pair = box.sizes[axis] == 2;
    const Mean a = pair_mean<axis - 1>(at, box, geometry);
    const Mean b = pair_mean<axis - 1>(is_pair ? at + geometry.source_strides[axis] : at, box, geometry);
    return is_pair ? Mean{(a.value + b.value) * (Sum)0.5, (a.share + b.share) * 0.5f} : a;
  }
}

INLINE Target statistic(const Box& box, const Geometry& geometry) {
  const Mean mean = pair_mean(box.corner, box, geometry);
  // A box of holes gives the NaN of 0 / 0, whose bits stored pyramids have.
  return mean.share == 1.0f ? mean.value : mean.value / mean.share;
}

#elif MEAN || SUM

INLINE Target statistic(const Box& box, const Geometry& geometry) {
  Sum sum = 0;
  unsigned count = 0;
#pragma unroll 8
  for (unsigned i = 0; i < EACH; ++i) {
    Value value;
    const bool counts = take(value, i, box, geometry);
    sum += counts ? (Sum)value : 0;
    count += counts;
  }
  sum = across_lanes(sum, Add());
  count = across_lanes(count, Add());
#if MEAN
  return count ? (Target)((double)sum / count) : (Target)not_a_number();
#else
  return HAS_FLOATS && !count ? (Target)not_a_number() : (Target)sum;
#endif
}

#elif MIN || MAX

INLINE Target statistic(const Box& box, const Geometry& geometry) {
  // The greatest key is the least of their complements. If no float is valid, either way gives the key of a NaN.
#if MAX
  constexpr Key FLIP = NO_KEY;
#else
  constexpr Key FLIP = 0;
#endif
  Key least = NO_KEY;
#pragma unroll 8
  for (unsigned i = 0; i < EACH; ++i) {
    Value value;
    const bool counts = take(value, i, box, geometry);
    least = Least()(least, counts ? key_of(value) ^ FLIP : NO_KEY);
  }
  return value_of(across_lanes(least, Least()) ^ FLIP);
}

#elif MEDIAN

// A thread's keys stay in registers if they are few. Otherwise each round loads them again, from the L2 cache.
constexpr bool HOLDS_KEYS = EACH <= MOST_HELD_KEYS;
constexpr unsigned UNROLLED = HOLDS_KEYS ? EACH : 8;

struct Keys {
  const Box& box;
  const Geometry& geometry;
  Key held[HOLDS_KEYS ? EACH : 1];

  INLINE Key operator[](unsigned i) const {
    if constexpr (HOLDS_KEYS) return held[i];
    Value value;
    return take(value, i, box, geometry) ? key_of(value) : NO_KEY;
  }

  INLINE unsigned count_below(Key bound) const {
    unsigned count = 0;
#pragma unroll UNROLLED
    for (unsigned i = 0; i < EACH; ++i) count += (*this)[i] < bound;
    return across_lanes(count, Add());
  }
};

#ifdef QUANTILE
// As `between` in core/boxes.py. A volatile product is rounded before it is added, as NumPy's is.
INLINE double between(double low, double high, double share) {
  const double step = high - low;
  if (step - step != 0) return low * (1 - share) + high * share;
  const volatile double moved = step * (share < 0.5 ? share : share - 1);
  return (share < 0.5 ? low : high) + moved;
}
#else
#define QUANTILE 0.5
INLINE double between(double low, double high, double) { return low / 2 + high / 2; }
#endif

INLINE Target statistic(const Box& box, const Geometry& geometry) {
  Keys keys = {box, geometry};
  unsigned count = 0;
#pragma unroll UNROLLED
  for (unsigned i = 0; i < EACH; ++i) {
    Value value;
    const bool counts = take(value, i, box, geometry);
    if constexpr (HOLDS_KEYS) keys.held[i] = counts ? key_of(value) : NO_KEY;
    count += counts;
  }
  count = across_lanes(count, Add());

  const volatile double position = (count ? count - 1 : 0) * QUANTILE;
  const double share = position - (unsigned)position;
  const unsigned rank = (unsigned)position + (share > 0);

  // The upper of the two keys around the position is the greatest key that has at most `rank` keys below it.
  Key upper = 0;
  unsigned below = 0;
#pragma unroll 1
  for (Key bit = SIGN; bit; bit >>= 1) {
    const unsigned found = keys.count_below(upper | bit);
    if (found <= rank) upper |= bit, below = found;
  }
  Key complement = NO_KEY;
#pragma unroll UNROLLED
  for (unsigned i = 0; i < EACH; ++i) {
    const Key key = keys[i];
    complement = Least()(complement, key < upper ? ~key : NO_KEY);
  }
  const Key greatest_below = ~across_lanes(complement, Least());
  if (!count) return (Target)not_a_number();
  if (!share || below < rank) return (Target)value_of(upper);
  return (Target)between(value_of(greatest_below), value_of(upper), share);
}

#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    boxes(const Source* __restrict__ source, Target* __restrict__ target, PARAMETER Geometry geometry) {
  const SharedBox box(source, geometry);
  const Target result = statistic(box, geometry);
  if (box.is_stored_here) target[box.target] = result;
}
