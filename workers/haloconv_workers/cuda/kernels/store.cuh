// What a thread does with its 32 values of each half of a patch after the inverse FFT: it stores them, or with FINISH it puts
// each through a formula together with other arrays' values at that position, and stores the formula's results.
#pragma once
#include "section.cuh"

// How far a thread's values of one half reach before they leave the patch's outputs. They lie HOP apart.
INLINE int stored_length(const Frame& frame, const Patch& patch, int half) {
  const Position own = patch.at(own_row(half), own_column(half));
  const int rows = min(patch.patches.step_y - own_row(half), (int)(frame.y.target_size - own.y));
  const int columns = min(patch.patches.step_x - own_column(half), (int)(frame.x.target_size - own.x));
  return (FLAT ? rows : columns) <= 0 ? 0 : FLAT ? columns : rows;
}

// The same as a bit for each of the 32 values. One instruction turns several bits into conditions.
INLINE unsigned stored_values(const Frame& frame, const Patch& patch, int half) {
  const int count = (stored_length(frame, patch, half) + HOP - 1) / HOP;
  return count <= 0 ? 0 : ~0u >> (32 - min(count, 32));
}

// The least size among a thread's outputs.
INLINE float least_size(const Values& v) {
  float2 least = {fabs(v[0].x), fabs(v[0].y)};
  UNROLL for (int j = 1; j < 32; ++j) least = {fminf(least.x, fabs(v[j].x)), fminf(least.y, fabs(v[j].y))};
  return fminf(least.x, least.y);
}

// Applies the rules of rounding.cuh to a thread's outputs.
INLINE void settle(Values& v, const Noise& noise, const Source* source, const Frame& frame, const Patch& patch, i64 z,
                   const Rule& rule) {
  UNROLL for (int j = 0; j < 32; ++j) v[j] = {noise.flushed(v[j].x), noise.flushed(v[j].y)};
  if (!noise.is_troubled) return;
  u64 doubtful = 0;
  UNROLL for (int half = 0; half < 2; ++half) {
    unsigned bits = 0;
    UNROLL for (int j = 0; j < 32; ++j) bits |= (unsigned)noise.doubts(part(v[j], half)) << j;
    doubtful |= (u64)(bits & stored_values(frame, patch, half)) << 32 * half;
  }
  if (!doubtful) return;
  // Registers can't be indexed in a loop. No other thread uses the shared memory from which these values last came.
  const auto slot = [](int j) -> float2& { return FLAT ? stage2(j) : stage1(j); };
  UNROLL for (int j = 0; j < 32; ++j) slot(j) = v[j];
#pragma unroll 1
  for (; doubtful; doubtful &= doubtful - 1) {
    const int index = __ffsll(doubtful) - 1, half = index / 32, j = index % 32;
    const auto [y, x] = patch.at(own_row(half), own_column(half));
    part(slot(j), half) =
        direct_sum(source + patch.sheet.source, frame, rule, z, y + (FLAT ? 0 : j * HOP), x + (FLAT ? j * HOP : 0));
  }
  UNROLL for (int j = 0; j < 32; ++j) v[j] = slot(j);
}

#ifndef FINISH
#define TARGET_PARAMETER float* __restrict__ target
constexpr bool CAN_STORE_AGAIN = true;

INLINE void prefetch_operands(float*, const Frame&, const Patch&, i64) {}

INLINE void store(Values& v, float* __restrict__ target, const Frame& frame, const Patch& patch, i64 z) {
  UNROLL for (int half = 0; half < 2; ++half) {
    // block_fft.py keeps the stride within 32 bits, so an address takes one instruction.
    const int stride = (FLAT ? frame.x : frame.y).target_stride * sizeof(float);
    const unsigned stored = stored_values(frame, patch, half);
    const auto [y, x] = patch.at(own_row(half), own_column(half));
    float* out = target + patch.sheet.target + z * frame.z.target_stride + y * frame.y.target_stride + x * frame.x.target_stride;
    UNROLL for (int j = 0; j < 32; ++j) if (stored >> j & 1)
      *(float*)((char*)out + (i64)stride * (j * HOP)) = part(v[j], half);
  }
}

#else
#include "formula.cuh"
#define TARGET_PARAMETER PARAMETER Finish target
constexpr bool CAN_STORE_AGAIN = false;

constexpr int ARRAYS = OPERAND_COUNT + RESULT_COUNT;
constexpr int GROUP = 8;  // values whose operands are all loaded before a result is stored, since they may share an array

// The operands and then the results, with their strides in elements along z, y and x. There is one sheet.
struct Finish {
  float* arrays[ARRAYS];
  i64 strides[ARRAYS][3];
  int hops[ARRAYS];  // the stride along a thread's values again, so that an address takes one instruction
  float constants[CONSTANT_COUNT];
};

// STEADY has a bit for each operand that is the same for all of a thread's values.
INLINE constexpr bool is_steady(int operand) { return STEADY >> operand & 1; }

// Asks the L2 cache for them, so that they arrive during the inverse FFT.
INLINE void prefetch_operands(const Finish& finish, const Frame& frame, const Patch& patch, i64 z) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = prefetched_row(half), column = prefetched_column(half);
    const auto [y, x] = patch.at(row, column);
    if (row < patch.patches.step_y && column < patch.patches.step_x && y < frame.y.target_size && x < frame.x.target_size)
      UNROLL for (int a = 0; a < OPERAND_COUNT; ++a) if (!is_steady(a))
        prefetch_into_l2(finish.arrays[a] + z * finish.strides[a][0] + y * finish.strides[a][1] + x * finish.strides[a][2]);
  }
}

INLINE void store(Values& v, const Finish& finish, const Frame& frame, const Patch& patch, i64 z) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int length = stored_length(frame, patch, half);
    if (length <= 0) continue;
    const auto [y, x] = patch.at(own_row(half), own_column(half));
    float* first[ARRAYS];
    UNROLL for (int a = 0; a < ARRAYS; ++a)
      first[a] = finish.arrays[a] + z * finish.strides[a][0] + y * finish.strides[a][1] + x * finish.strides[a][2];
    const auto at = [&](int a, int j) { return (float*)((char*)first[a] + (i64)finish.hops[a] * (j * HOP * 4)); };
    float steady[OPERAND_COUNT];
    UNROLL for (int a = 0; a < OPERAND_COUNT; ++a) steady[a] = is_steady(a) ? *first[a] : 0;
    UNROLL for (int start = 0; start < 32; start += GROUP) {
      if (start * HOP >= length) break;
      float in[GROUP][1 + OPERAND_COUNT];
      UNROLL for (int j = start; j < start + GROUP; ++j) {
        in[j - start][0] = part(v[j], half);
        UNROLL for (int a = 0; a < OPERAND_COUNT; ++a)
          in[j - start][1 + a] = is_steady(a) ? steady[a] : j * HOP < length ? *at(a, j) : 1;
      }
      UNROLL for (int j = start; j < start + GROUP; ++j) {
        float out[RESULT_COUNT];
        evaluate(in[j - start], finish.constants, out);
        if (j * HOP < length) UNROLL for (int r = 0; r < RESULT_COUNT; ++r) *at(OPERAND_COUNT + r, j) = out[r];
      }
    }
  }
}
#endif

// Stores a thread's outputs as the rules of rounding.cuh leave them. Most threads have nothing to settle. So plain stores
// don't wait for that verdict, which lets them overlap the end of the FFT, and the other threads store again. A formula's
// results may replace its operands, so it is applied only once.
template <class Target>
INLINE void settle_and_store(Values& v, const Noise& noise, const Source* source, const Target& target, const Frame& frame,
                             const Patch& patch, i64 z, const Rule& rule) {
  if (CAN_STORE_AGAIN) store(v, target, frame, patch, z);
  if (GUARD && !noise.accepts(least_size(v)))
    settle(v, noise, source, frame, patch, z, rule);
  else if (CAN_STORE_AGAIN)
    return;
  store(v, target, frame, patch, z);
}
