// Copies from device memory to shared memory. They are asynchronous from sm_80 on, unless they convert.
#pragma once
#include "frame.cuh"

// The address `base + index` in device memory, in one instruction. The empty statement hides where both came from. The
// compiler would otherwise regroup the terms of a loop's addresses, and need four instructions for each.
template <class T>
INLINE const T* element(const T* base, int index) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(base), "+r"(index));
  __builtin_assume(__isGlobal(base));
#endif
  return base + index;
}

template <class T>
INLINE void fetch(Real* slot, const T* from) {
  *slot = widen(*from);
}

#if __CUDA_ARCH__ >= 800
INLINE void fetch(Real* slot, const Real* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"l"(__cvta_generic_to_shared(slot)), "l"(from),
               "n"(sizeof(Real)));
}

// As `if (is_wanted) fetch(slot, from)`, but the compiler can't make a branch of it.
INLINE void fetch_if(bool is_wanted, Real* slot, const Real* from) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %3, 0; @wanted cp.async.ca.shared.global [%0], [%1], %2;}" ::"l"(
                   __cvta_generic_to_shared(slot)),
               "l"(from), "n"(sizeof(Real)), "r"((int)is_wanted));
}

INLINE void fetch_16_bytes(char* slot, const char* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"l"(__cvta_generic_to_shared(slot)), "l"(from));
}

INLINE void await_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE void close_fetch_group() { asm volatile("cp.async.commit_group;"); }

// Waits for all but the LATEST groups.
template <int LATEST>
INLINE void await_fetch_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}
#else
INLINE void fetch_if(bool is_wanted, Real* slot, const Real* from) {
  if (is_wanted) *slot = *from;
}

INLINE void fetch_16_bytes(char* slot, const char* from) { memcpy(slot, from, 16); }

INLINE void await_fetches() {}

INLINE void close_fetch_group() {}

template <int LATEST>
INLINE void await_fetch_groups() {}
#endif

// Starts to copy a table that is aligned to 16 bytes. The caller is the thread of this rank among those that share it.
INLINE void fetch_aligned(void* slots, const void* table, int bytes, int rank, int threads) {
#pragma unroll 1
  for (int i = 16 * rank; i < bytes; i += 16 * threads) fetch_16_bytes((char*)slots + i, (const char*)table + i);
}
