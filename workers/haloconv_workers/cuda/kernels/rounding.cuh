// Keeps an FFT's rounding from its results, by the rules in engines/rounding.py. The kernel that loads a patch measures
// its levels. The kernel that stores the patch derives the noise, and sums the doubtful outputs directly. The host never
// learns of either, and so never waits.
#pragma once
#include "spoil.cuh"

constexpr int CELL = 4, TRUSTED = 1250;

// The upper 32 bits of a size. They sort as sizes do, and integer instructions can then compare either precision.
INLINE unsigned key(float size) { return __float_as_uint(size); }
INLINE unsigned key(double size) { return __double2hiint(size); }
INLINE Real from_key(unsigned bits) { return sizeof(Real) == 4 ? __uint_as_float(bits) : (Real)__hiloint2double(bits, 0); }

INLINE unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  UNROLL for (int lanes = 16; lanes; lanes /= 2) value = max(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
#endif
}

// The sum over each group of LANES neighbouring lanes.
template <int LANES>
INLINE Real lane_sum(Real size) {
  UNROLL for (int lanes = LANES / 2; lanes; lanes /= 2) size += from_key(__shfl_xor_sync(~0u, key(size), lanes));
  return size;
}

// The sizes of some cells, as keys. `faintest` is negated, so that its maximum finds the least cell that isn't zero.
struct Levels {
  unsigned largest, faintest, total;

  INLINE void add(Real cell) {
    largest = max(largest, key(cell));
    faintest = max(faintest, 0u - key(cell));
    total = key(from_key(total) + cell);
  }

  INLINE Levels of_warp() const { return {warp_max(largest), warp_max(faintest), key(lane_sum<32>(from_key(total)))}; }

  // After a barrier, the levels of a thread block, from those that each of its warps has left.
  template <int WARPS>
  static INLINE Levels of_block(const Levels* warps) {
    const Levels own = warps[threadIdx.x % WARPS];
    return {warp_max(own.largest), warp_max(own.faintest), key(lane_sum<WARPS>(from_key(own.total)))};
  }

  // A patch that many thread blocks load keeps the largest of their totals. A sum would depend on their order.
  INLINE void raise(Levels* patch) const {
    atomicMax(&patch->largest, largest);
    atomicMax(&patch->faintest, faintest);
    atomicMax(&patch->total, total);
  }
};

// What a kernel needs to judge its outputs, and to sum them directly. guard.py fills it.
struct Rule {
  const Run* runs;
  const Real* weights;  // those that aren't zero, in the order of the runs
  int count;
  Real per_largest, per_total, faint_per_noise, overflowing;
};

// `least` is rounding.least_level(), or null.
INLINE bool is_judged(const Real* least) { return !least || is_finite(*least); }

struct Noise {
  Real size;
  bool may_overflow, is_troubled, applies;

  INLINE Noise(const Levels& levels, const Rule& rule, const Real* least) {
    const Real largest = from_key(levels.largest), faintest = from_key(0u - levels.faintest);
    size = min(rule.per_largest * largest, rule.per_total * from_key(levels.total));
    may_overflow = largest > rule.overflowing;
    is_troubled = may_overflow || max(faintest, least ? CELL * *least : 0) < size * rule.faint_per_noise;
    applies = is_judged(least);
  }

  // Whether outputs of at least this size may stay as they are.
  INLINE bool accepts(Real least) const { return !applies | (!may_overflow & least >= (is_troubled ? TRUSTED : 1) * size); }

  INLINE Real flushed(Real output) const { return fabs(output) < size ? 0 : output; }

  INLINE bool doubts(Real output) const { return !(fabs(output) >= TRUSTED * size && is_finite(output)); }
};

// One output by its definition. A value that isn't finite spoils it, as the guard of spoil.cuh does afterwards.
INLINE Real direct_sum(const Source* sheet, const Frame& frame, const Rule& rule, i64 z, i64 y, i64 x) {
  const Real* weight = rule.weights;
  Real total = 0;
#pragma unroll 1
  for (int r = 0; r < rule.count; ++r) {
    const Run run = rule.runs[r];
    const i64 at_z = z + frame.z.shift + run.z, at_y = y + frame.y.shift + run.y, at_x = x + frame.x.shift + run.x;
    Real sum = 0;
    if (frame.z.holds(at_z) && frame.y.holds(at_y) && frame.x.holds(at_x) && frame.x.holds(at_x + run.length - 1)) {
      const Source* value = sheet + at_z * frame.z.source_stride + at_y * frame.y.source_stride + at_x * frame.x.source_stride;
#pragma unroll 8
      for (int i = 0; i < run.length; ++i, value += frame.x.source_stride) sum += weight[i] * widen(*value);
    } else {
#pragma unroll 1
      for (int i = 0; i < run.length; ++i) sum += weight[i] * frame.sample(sheet, at_z, at_y, at_x + i);
    }
    total += sum;
    weight += run.length;
  }
  return total;
}
