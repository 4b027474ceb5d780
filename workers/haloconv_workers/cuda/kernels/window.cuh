// What the kernels that apply weights one by one share: their grid, and filtering along x and along a slower axis.
#pragma once
#include "frame.cuh"

constexpr int QUADS = (KX + 6) / 4;  // 16-byte reads that cover the weights for four outputs

// Thread blocks of one sheet. Each takes `depth` rows or planes in turn, or adds to the target if `accumulate` is set.
struct Tiling {
  Divisor across, down, per_sheet;
  int depth, accumulate;
};

struct __align__(16) Quad {
  Real v[4];
};

// A zero weight must not turn a non-finite value into NaN.
INLINE bool counts(Real weight) { return !SKIP_ZEROS || weight != 0; }

// The values that four neighbouring outputs need from one row of a tile.
struct Window {
  Quad quads[QUADS];

  INLINE Window(const Real* first) { UNROLL for (int q = 0; q < QUADS; ++q) quads[q] = ((const Quad*)first)[q]; }

  INLINE void add(const Real (&weights)[KX], Quad& sum) const {
    UNROLL for (int k = 0; k < KX; ++k) if (counts(weights[k]))
      UNROLL for (int i = 0; i < 4; ++i) sum.v[i] += weights[k] * quads[(k + i) / 4].v[(k + i) % 4];
  }
};

// A filter whose values come one at a time. sums[k] belongs to the output for which the latest lies under weight k.
template <int LENGTH>
struct RunningSums {
  Real sums[LENGTH] = {};

  INLINE void push(const Real (&weights)[LENGTH], Real value) {
    UNROLL for (int k = LENGTH - 1; k >= 0; --k) {
      const Real before = k ? sums[k - 1] : 0;
      sums[k] = counts(weights[k]) ? before + weights[k] * value : before;
    }
  }

  // A further term at the same position as the value last pushed.
  INLINE void add(const Real (&weights)[LENGTH], Real value) {
    UNROLL for (int k = 0; k < LENGTH; ++k) if (counts(weights[k])) sums[k] += weights[k] * value;
  }

  INLINE Real complete() const { return sums[LENGTH - 1]; }
};
