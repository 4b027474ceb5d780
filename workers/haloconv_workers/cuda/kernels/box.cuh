// What the kernels share that take each box of voxels by itself. LANES neighbouring threads share a box, and take its
// values in turn, so that their loads are neighbours too. Shared memory holds one partial result for each warp.
//
// `box_unit` in boxes.py gives the macros. FACTORS has one FACTOR(n) for each of RANK axes.
#pragma once
#include "frame.cuh"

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

// The box that this thread shares. Threads beyond the last box repeat it, since all must reach each barrier.
struct SharedBox : Box {
  bool is_stored_here;  // true for the one thread that stores the box's result

  INLINE SharedBox(const Source* source, const Geometry& geometry) : Box{source, 0} {
    const unsigned number = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    locate(*this, min(number, geometry.count - 1), geometry);
    is_stored_here = number < geometry.count && threadIdx.x % LANES == 0;
  }
};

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

// Combines the values of so many neighbouring threads, in a fixed order. Each of them gets the result.
template <int lanes = LANES, class T, class Combine>
INLINE T across_lanes(T own, Combine combine) {
  UNROLL for (int distance = (lanes < WARP ? lanes : WARP) / 2; distance; distance /= 2) {
    union { T value; unsigned words[sizeof(T) / 4]; } other = {own};
    UNROLL for (unsigned i = 0; i < sizeof(T) / 4; ++i) other.words[i] = __shfl_xor_sync(~0u, other.words[i], distance);
    own = combine(own, other.value);
  }
  if constexpr (lanes > WARP) {
    T* partials = (T*)shared_memory;
    __syncthreads();
    if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP] = own;
    __syncthreads();
    partials += threadIdx.x / lanes * (lanes / WARP);
    own = partials[0];
    UNROLL for (int warp = 1; warp < lanes / WARP; ++warp) own = combine(own, partials[warp]);
  }
  return own;
}

// Loads the value with this number in a whole box. False if there is none, or if it is a hole.
INLINE bool take_number(Value& value, unsigned number, const Box& box, const Geometry& geometry) {
  const Source* at = box.corner;
  const bool is_inside = seek(at, number, box, geometry);
  value = load(is_inside ? at : box.corner);
  return is_inside && is_valid(value, geometry);
}

// The same for this thread's value number `i`.
INLINE bool take(Value& value, unsigned i, const Box& box, const Geometry& geometry) {
  return take_number(value, i * LANES + threadIdx.x % LANES, box, geometry);
}
