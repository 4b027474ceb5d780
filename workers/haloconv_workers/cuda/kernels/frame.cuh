// What every kernel shares: where the arrays lie, what is beyond their faces, and how a stored value becomes Real.
// SOURCE and REAL are macros. The structs mirror the dtypes in frame.py.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PARAMETER const __grid_constant__

typedef long long i64;
typedef unsigned long long u64;

struct Half {
  unsigned short bits;
};

typedef SOURCE Source;
typedef REAL Real;

extern __shared__ __align__(16) unsigned char shared_memory[];

template <class T>
INLINE Real widen(T value) {
  return (Real)value;
}

INLINE Real widen(Half value) {
  const unsigned magnitude = (value.bits & 0x7fffu) << 13;
  const float size = magnitude >= 0x0f800000u ? __uint_as_float(magnitude | 0x7f800000u)
                                              : __uint_as_float(magnitude) * 0x1p112f;
  return value.bits & 0x8000u ? -size : size;
}

INLINE bool is_finite(Real value) { return fabs(value) < (Real)__uint_as_float(0x7f800000u); }

INLINE Real not_a_number() { return __uint_as_float(0x7fc00000u); }

// Division of numbers below 2^31 by a multiply and a shift.
struct Divisor {
  unsigned value, magic, shift;

  // Returns n modulo the divisor, and leaves the quotient in n.
  INLINE unsigned peel(unsigned& n) const {
    const unsigned quotient = (u64)n * magic >> shift, rest = n - quotient * value;
    n = quotient;
    return rest;
  }
};

// Strides count elements. Target index i reads source indices from i + shift on.
struct Axis {
  i64 source_size, target_size, source_stride, target_stride, shift;
  // Every mode is a repeated fold: i becomes below + slope * i, or above + slope * i.
  i64 below, above;
  int slope, constant;

  INLINE bool holds(i64 i) const { return (u64)i < (u64)source_size; }

  INLINE bool is_constant(i64 i) const { return constant && !holds(i); }

  // The source index that stands for i. In the constant mode it is the nearest, which is safe to read.
  INLINE i64 fold(i64 i) const {
#pragma unroll 1
    while (!holds(i)) i = (i < 0 ? below : above) + slope * i;
    return i;
  }
};

struct BatchAxis {
  i64 source_stride, target_stride;
  Divisor size;
  int unused;
};

struct Offsets {
  i64 source, target;
};

// Up to three axes that a kernel works along, and the batch axes, fastest first. A "sheet" is one batch index.
struct Frame {
  Axis z, y, x;
  union {
    Real cval;
    double room_for_cval;
  };
  BatchAxis batch[12];
  int batch_rank;
  // Sheets whose values alternate in memory, as in channel-last data. Neighbouring thread blocks take them, so that
  // they share lines in the L2 cache.
  Divisor interleave;

  INLINE Offsets sheet(unsigned index) const {
    Offsets at = {0, 0};
#pragma unroll 1
    for (int axis = 0; axis < batch_rank; ++axis) {
      const unsigned i = batch[axis].size.peel(index);
      at.source += i * batch[axis].source_stride;
      at.target += i * batch[axis].target_stride;
    }
    return at;
  }

  // Splits `unit` into a sheet and, left in `unit`, one of that sheet's `parts`.
  INLINE Offsets locate(unsigned& unit, const Divisor& parts) const {
    unsigned rest = unit;
    const unsigned near = interleave.peel(rest);
    unit = parts.peel(rest);
    return sheet(rest * interleave.value + near);
  }

  // The value at any source position.
  INLINE Real sample(const Source* sheet, i64 at_z, i64 at_y, i64 at_x) const {
    if (z.is_constant(at_z) || y.is_constant(at_y) || x.is_constant(at_x)) return cval;
    return widen(sheet[z.fold(at_z) * z.source_stride + y.fold(at_y) * y.source_stride + x.fold(at_x) * x.source_stride]);
  }
};
