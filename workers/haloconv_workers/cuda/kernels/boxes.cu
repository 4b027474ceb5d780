// One statistic of each box of voxels. LANES neighbouring threads share a box, and take its values in turn, so that their
// loads are neighbours too. Shared memory holds one partial result for each warp. Device memory bounds the speed of all
// statistics but the median, which finds its answer one bit at a time, by counting the keys below a guess.
//
// boxes.py gives FACTORS, as one FACTOR(n) for each of RANK axes, and defines one of HALVING, MEAN, SUM, MIN, MAX and MEDIAN.
#include "frame.cuh"

typedef TARGET Target;
typedef SUM_TYPE Sum;
typedef KEY_TYPE Key;

constexpr int THREADS = 256, WARP = 32;
constexpr unsigned EACH = (BOX_SIZE + LANES - 1) / LANES;  // the values that one thread takes
constexpr Key SIGN = (Key)1 << (KEY_BITS - 1), NO_KEY = ~(Key)0;

template <int axis>
INLINE constexpr unsigned factor() {
#define FACTOR(n) n,
  constexpr unsigned factors[] = {FACTORS};
  return factors[axis];
}

// Real is as wide as a source of floats. Integers stay as they are.
#if HAS_FLOATS
typedef Real Value;
INLINE Value load(const Source* at) { return widen(*at); }
#else
typedef Source Value;
INLINE Value load(const Source* at) { return *at; }
#endif

// Strides count elements.
struct Geometry {
  i64 source_sizes[RANK], source_strides[RANK], target_strides[RANK];
  union {
    Value hole;
    double room_for_hole;
  };
  Divisor target_sizes[RANK];
  unsigned count;
};

struct Box {
  const Source* corner;
  i64 target;
  unsigned sizes[RANK];  // less than the factors where the box is cut short
};

template <int axis = RANK - 1>
INLINE void locate(Box& box, unsigned number, const Geometry& geometry) {
  if constexpr (axis >= 0) {
    const i64 index = geometry.target_sizes[axis].peel(number), start = index * factor<axis>();
    box.corner += start * geometry.source_strides[axis];
    box.target += index * geometry.target_strides[axis];
    box.sizes[axis] = min((i64)factor<axis>(), geometry.source_sizes[axis] - start);
    locate<axis - 1>(box, number, geometry);
  }
}

// Moves `at` to the value with this number in a whole box. False if the box is cut short before that value.
template <int axis = RANK - 1>
INLINE bool seek(const Source*& at, unsigned number, const Box& box, const Geometry& geometry) {
  if constexpr (axis < 0) {
    return number == 0;
  } else {
    const unsigned index = number % factor<axis>();
    at += index * geometry.source_strides[axis];
    return seek<axis - 1>(at, number / factor<axis>(), box, geometry) && index < box.sizes[axis];
  }
}

INLINE bool is_valid(Value value, const Geometry& geometry) {
  return value == value && !(HAS_HOLE && value == geometry.hole);
}

// Keys are unsigned integers in the order of the values.
INLINE Key key_of(Value value) {
#if HAS_FLOATS
  const union { Value value; Key bits; } both = {value};
  return both.bits & SIGN ? ~both.bits : both.bits | SIGN;
#else
  return (Key)value + ((Value)-1 < 0 ? SIGN : 0);
#endif
}

INLINE Value value_of(Key key) {
#if HAS_FLOATS
  const union { Key bits; Value value; } both = {key & SIGN ? key ^ SIGN : ~key};
  return both.value;
#else
  return (Value)(key - ((Value)-1 < 0 ? SIGN : 0));
#endif
}

struct Add {
  template <class T>
  INLINE T operator()(T a, T b) const { return a + b; }
};

struct Least {
  INLINE Key operator()(Key a, Key b) const { return a < b ? a : b; }
};

// Combines the values of all the threads that share a box, in a fixed order. Each of them gets the result.
template <class T, class Combine>
INLINE T across_lanes(T own, Combine combine) {
  UNROLL for (int distance = (LANES < WARP ? LANES : WARP) / 2; distance; distance /= 2) {
    union { T value; unsigned words[sizeof(T) / 4]; } other = {own};
    UNROLL for (unsigned i = 0; i < sizeof(T) / 4; ++i) other.words[i] = __shfl_xor_sync(~0u, other.words[i], distance);
    own = combine(own, other.value);
  }
  if constexpr (LANES > WARP) {
    T* partials = (T*)shared_memory;
    __syncthreads();
    if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP] = own;
    __syncthreads();
    partials += threadIdx.x / LANES * (LANES / WARP);
    own = partials[0];
    UNROLL for (int warp = 1; warp < LANES / WARP; ++warp) own = combine(own, partials[warp]);
  }
  return own;
}

// Loads this thread's value number `i`. False if there is none, or if it is a hole.
INLINE bool take(Value& value, unsigned i, const Box& box, const Geometry& geometry) {
  const Source* at = box.corner;
  const bool is_inside = seek(at, i * LANES + threadIdx.x % LANES, box, geometry);
  value = load(is_inside ? at : box.corner);
  return is_inside && is_valid(value, geometry);
}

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
  return mean.share == 1.0f ? mean.value : mean.share ? mean.value / mean.share : (Sum)not_a_number();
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

  // The upper of the two middle keys is the greatest key that has at most count / 2 keys below it.
  Key upper = 0;
  unsigned below = 0;
#pragma unroll 1
  for (Key bit = SIGN; bit; bit >>= 1) {
    const unsigned found = keys.count_below(upper | bit);
    if (found <= count / 2) upper |= bit, below = found;
  }
  Key complement = NO_KEY;
#pragma unroll UNROLLED
  for (unsigned i = 0; i < EACH; ++i) {
    const Key key = keys[i];
    complement = Least()(complement, key < upper ? ~key : NO_KEY);
  }
  const Key greatest_below = ~across_lanes(complement, Least());
  if (!count) return (Target)not_a_number();
  if (count % 2 || below < count / 2) return (Target)value_of(upper);
  return (Target)((double)value_of(greatest_below) / 2 + (double)value_of(upper) / 2);
}

#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    boxes(const Source* __restrict__ source, Target* __restrict__ target, PARAMETER Geometry geometry) {
  // Threads beyond the last box repeat it, since all must reach each barrier.
  const unsigned number = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  Box box = {source, 0};
  locate(box, min(number, geometry.count - 1), geometry);
  const Target result = statistic(box, geometry);
  if (number < geometry.count && threadIdx.x % LANES == 0) target[box.target] = result;
}
