// Matrix products on tensor cores, with float32's range and nearly its precision. They need sm_80.
//
// A correlation is a product with a banded matrix, which holds the weights in every column, each time one row lower.
// Tensor cores multiply numbers of at most 11 bits, so each operand is split into a high part in tf32 and the rest:
//
//   value * weight = high(value) * high(weight) + (value * rest(weight) + rest(value) * high(weight))
//
// The first product is exact. The two in brackets are 2048 times smaller, so bfloat16 is enough for them, and one
// instruction computes both. Both formats have float32's exponent. So nothing is scaled, and an output's error depends
// only on the values under its own weights, however bright its neighbours are.
//
// A NaN or an infinity does reach too far, because the band's zeros turn it into NaN. A kernel therefore watches its
// sums. Once one isn't finite, the thread block computes that output and all its later ones with plain multiply-adds.
#pragma once
#include "frame.cuh"

static_assert(sizeof(Real) == 4, "the parts add up to a float32");

// A warp holds each matrix in its registers. Its lanes form 8 groups of 4 members.
INLINE int lane_group() { return threadIdx.x % 32 / 4; }
INLINE int lane_member() { return threadIdx.x % 4; }

// A lane's share of a 16 x 8 result. v[i] is in row `group + 8 (i / 2)` and column `2 member + i % 2`.
struct Sums {
  float v[4];

  INLINE Sums operator+(const Sums& other) const {
    return {v[0] + other.v[0], v[1] + other.v[1], v[2] + other.v[2], v[3] + other.v[3]};
  }
};

#ifdef __CUDA_ARCH__
INLINE unsigned pack_bfloat16(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

#define MMA(shape_and_types)                                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"     \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]))

// Each computes d = a b + c.
INLINE void mma_tf32(float* d, const unsigned* a, const unsigned* b, const float* c) {
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

INLINE void mma_bfloat16(float* d, const unsigned* a, const unsigned* b, const float* c) {
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}
#endif

// Makes the compiler keep a number in a register. It would otherwise compute it again in every step of a loop.
INLINE int kept(int number) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(number));
#endif
  return number;
}

INLINE float nearest_tf32(float number) { return __uint_as_float(__float_as_uint(number) + 0x1000u & 0xffffe000u); }

// A lane's share of a matrix that is split. Each of `small` holds the two factors for the products in brackets.
template <int COUNT>
struct Operand {
  unsigned high[COUNT], small[COUNT];

  INLINE void set_value(int i, float value) {
    const float rounded = nearest_tf32(value);
    high[i] = __float_as_uint(rounded);
    small[i] = pack_bfloat16(value, value - rounded);
  }

  INLINE void set_weight(int i, float weight) {
    const float rounded = nearest_tf32(weight);
    high[i] = __float_as_uint(rounded);
    small[i] = pack_bfloat16(weight - rounded, rounded);
  }
};

// The 16 x 8 matrix on the left of a product. Entry i is in row `group + 8 (i % 2)`, at a lane's inner index i / 2.
typedef Operand<4> Left;
// The 8 x 8 matrix on the right. Entry i is in column `group`, at a lane's inner index i.
// The four members of a group may share out the 8 inner indices in any way that is the same in both matrices.
typedef Operand<2> Right;

INLINE Sums add_high(const Left& left, const Right& right, const Sums& before) {
  Sums after;
  mma_tf32(after.v, left.high, right.high, before.v);
  return after;
}

INLINE Sums add_small(const Left& left, const Right& right, const Sums& before) {
  Sums after;
  mma_bfloat16(after.v, left.small, right.small, before.v);
  return after;
}

// An entry of a banded matrix: the weight of this index, or zero beyond the weights.
INLINE float band_entry(const float* weights, int index, int count) { return (unsigned)index < count ? weights[index] : 0; }

// Copies a kernel's parameter to shared memory, where lanes can read different weights at once.
template <class Weights>
INLINE const Weights& share_weights(const Weights& weights) {
  for (int i = threadIdx.x; i < sizeof(Weights) / 4; i += blockDim.x) ((float*)shared_memory)[i] = ((const float*)&weights)[i];
  __syncthreads();
  return *(const Weights*)shared_memory;
}

// Notices sums that aren't finite.
struct Watch {
  float zero_or_nan = 0;

  INLINE void see(const Sums& sums) { UNROLL for (int i = 0; i < 4; ++i) zero_or_nan += 0 * sums.v[i]; }

  // This is also a barrier for the thread block.
  INLINE bool has_any_thread_seen_one() const { return __syncthreads_or(zero_or_nan != 0); }
};
