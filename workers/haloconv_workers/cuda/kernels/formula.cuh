// The arithmetic of a formula. BODY is statements such as `const Real t2 = op_add(t0, t1);` that read `in` and
// `constants` and fill `out`. Constants are never baked in.
#pragma once
#include "frame.cuh"

// Each means what formula.py says, also for NaN.
INLINE Real op_add(Real a, Real b) { return a + b; }
INLINE Real op_subtract(Real a, Real b) { return a - b; }
INLINE Real op_multiply(Real a, Real b) { return a * b; }
INLINE Real op_divide(Real a, Real b) { return a / b; }
INLINE Real op_power(Real a, Real b) { return pow(a, b); }
INLINE Real op_negative(Real a) { return -a; }
INLINE Real op_abs(Real a) { return fabs(a); }
INLINE Real op_sqrt(Real a) { return sqrt(a); }
INLINE Real op_exp(Real a) { return exp(a); }
INLINE Real op_expm1(Real a) { return expm1(a); }
INLINE Real op_log(Real a) { return log(a); }
INLINE Real op_log10(Real a) { return log10(a); }
INLINE Real op_sin(Real a) { return sin(a); }
INLINE Real op_cos(Real a) { return cos(a); }
INLINE Real op_arctan(Real a) { return atan(a); }
INLINE Real op_arctan2(Real a, Real b) { return atan2(a, b); }
INLINE Real op_hypot(Real a, Real b) { return hypot(a, b); }
INLINE Real op_min(Real a, Real b) { return a < b || a != a ? a : b; }
INLINE Real op_less(Real a, Real b) { return a < b; }
INLINE Real op_less_equal(Real a, Real b) { return a <= b; }
INLINE Real op_equal(Real a, Real b) { return a == b; }
INLINE Real op_not_equal(Real a, Real b) { return a != b; }
INLINE Real op_isnan(Real a) { return a != a; }
INLINE Real op_where(Real condition, Real a, Real b) { return condition != 0 ? a : b; }

INLINE Real op_max(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  // One instruction in place of three. An iteration of deconvolution takes four for each value.
  if constexpr (sizeof(Real) == 4) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"((float)a), "f"((float)b));
    return larger;
  }
#endif
  return a > b || a != a ? a : b;
}

// The remainder has the sign of the divisor, as in Python.
INLINE Real op_remainder(Real a, Real b) {
  const Real rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE Real op_floor_divide(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = fmod(a, b), quotient = rint((a - rest) / b);
  return rest != 0 && (rest < 0) != (b < 0) ? quotient - 1 : quotient;
}

INLINE void evaluate(const Real* in, const Real* constants, Real* out) { BODY }
