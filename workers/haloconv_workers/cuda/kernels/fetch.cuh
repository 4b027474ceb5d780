// Copies from device memory to shared memory. They are asynchronous from sm_80 on, unless they convert.
#pragma once
#include "frame.cuh"

template <class T>
INLINE void fetch(Real* slot, const T* from) {
  *slot = widen(*from);
}

#if __CUDA_ARCH__ >= 800
INLINE void fetch(Real* slot, const Real* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"l"(__cvta_generic_to_shared(slot)), "l"(from),
               "n"(sizeof(Real)));
}

INLINE void await_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE void close_fetch_group() { asm volatile("cp.async.commit_group;"); }

// Waits for all but the LATEST groups.
template <int LATEST>
INLINE void await_fetch_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}
#else
INLINE void await_fetches() {}

INLINE void close_fetch_group() {}

template <int LATEST>
INLINE void await_fetch_groups() {}
#endif
