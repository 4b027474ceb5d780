// A formula on any number of arrays, one position at a time. A thread block owns SPAN consecutive positions, and uses no
// shared memory. Each thread loads all its values before it computes any, so a target may be a source. Device
// memory bounds the speed.
//
// pointwise.py gives SOURCES and TARGETS as lists of ARRAY(number, type).
#include "formula.cuh"

constexpr int THREADS = 256, SPAN = THREADS * EACH;

// The axes that can't be merged, fastest first. Strides count elements; those of the sources come first.
struct Geometry {
  i64 strides[SOURCE_COUNT + TARGET_COUNT][RANK];
  Divisor sizes[RANK];
  unsigned count;

  INLINE i64 offset(int array, unsigned position) const {
    i64 at = 0;
    UNROLL for (int axis = 0; axis < RANK - 1; ++axis) at += sizes[axis].peel(position) * strides[array][axis];
    return at + position * strides[array][RANK - 1];
  }
};

struct Constants {
  Real values[CONSTANT_COUNT];
};

extern "C" __global__ void __launch_bounds__(THREADS) pointwise(
#define ARRAY(number, Type) const Type *source##number,
    SOURCES
#undef ARRAY
#define ARRAY(number, Type) Type *target##number,
    TARGETS
#undef ARRAY
    PARAMETER Geometry geometry, PARAMETER Constants constants) {
  const unsigned first = blockIdx.x * SPAN + threadIdx.x;
  Real in[EACH][SOURCE_COUNT];
  UNROLL for (int j = 0; j < EACH; ++j) {
    const unsigned position = min(first + j * THREADS, geometry.count - 1);
#define ARRAY(number, Type) in[j][number] = widen(source##number[geometry.offset(number, position)]);
    SOURCES
#undef ARRAY
  }
  UNROLL for (int j = 0; j < EACH; ++j) {
    const unsigned position = first + j * THREADS;
    Real out[TARGET_COUNT];
    evaluate(in[j], constants.values, out);
    if (position < geometry.count) {
#define ARRAY(number, Type) target##number[geometry.offset(SOURCE_COUNT + number, position)] = (Type)out[number];
      TARGETS
#undef ARRAY
    }
  }
}
