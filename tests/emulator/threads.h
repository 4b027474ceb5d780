// Just enough of CUDA to run our kernels on the CPU: each thread of a block is a fiber, and barriers switch fibers.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

using std::atan;
using std::atan2;
using std::cos;
using std::exp;
using std::expm1;
using std::fabs;
using std::fminf;
using std::fmod;
using std::hypot;
using std::log;
using std::log10;
using std::pow;
using std::sin;
using std::sqrt;
using std::max;
using std::min;
using std::rint;

struct alignas(8) float2 {
  float x, y;
};

struct Index {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

constexpr size_t SHARED_BYTES = 232448, STACK_BYTES = 1 << 16;
__attribute__((aligned(16))) unsigned char shared_memory[SHARED_BYTES];

struct Barrier {
  unsigned arrived, round, values[2][1024];
};

static Barrier block_barrier, warp_barriers[32];
static bool finished[1024];
static std::function<void()> body;

// Where a fiber goes on. `swapcontext` would do, but it makes a system call at each switch.
typedef void* Bookmark[5];
static Bookmark scheduler, fibers[1024];

[[gnu::noinline]] static void resume(Bookmark to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] static void switch_fiber(Bookmark from, Bookmark to) {
  if (!__builtin_setjmp(from)) resume(to);
}

// Waits for `count` threads, and returns what each brought.
static const unsigned* meet(Barrier& barrier, unsigned count, unsigned value) {
  const unsigned round = barrier.round;
  barrier.values[round % 2][threadIdx.x % count] = value;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) switch_fiber(fibers[threadIdx.x], scheduler);
  return barrier.values[round % 2];
}

static const unsigned* meet_warp(unsigned value) { return meet(warp_barriers[threadIdx.x / 32], 32, value); }

inline void __syncthreads() { meet(block_barrier, blockDim.x, 0); }
inline void __syncwarp() { meet_warp(0); }
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int mask) { return meet_warp(value)[threadIdx.x % 32 ^ mask]; }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return meet_warp(value)[lane]; }

inline int __syncthreads_or(bool vote) {
  const unsigned* votes = meet(block_barrier, blockDim.x, vote);
  return std::find(votes, votes + blockDim.x, 1u) != votes + blockDim.x;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = meet_warp(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <class T>
void atomicAdd(T* at, T value) { *at += value; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
template <class T>
void atomicMax(T* at, std::common_type_t<T> value) { *at = max(*at, value); }
inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  return *at == expected ? std::exchange(*at, value) : *at;
}
inline void atomicOr(int* at, int value) { *at |= value; }
inline void atomicOr(unsigned* at, unsigned value) { *at |= value; }
template <class T>
T __ldg(const T* at) { return *at; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __vminu2(unsigned a, unsigned b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xffff, b & 0xffff); }
inline unsigned __vmaxu2(unsigned a, unsigned b) { return ~__vminu2(~a, ~b); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}


inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __double2hiint(double value) { return __builtin_bit_cast(long long, value) >> 32; }
inline double __hiloint2double(unsigned high, unsigned low) { return __builtin_bit_cast(double, (long long)high << 32 | low); }

// A fiber runs its thread of each block in turn.
static void run_fiber() {
  while (true) {
    switch_fiber(fibers[threadIdx.x], scheduler);
    body();
    finished[threadIdx.x] = true;
  }
}

[[gnu::noinline]] static void start_fiber(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Returns nonzero if the kernel wrote beyond the shared memory that it asked for.
template <class... Parameters, size_t... I>
int run_grid(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared, void** arguments,
             std::index_sequence<I...>) {
  std::vector<char> stacks(threads * STACK_BYTES);
  body = [&] { kernel(*(std::remove_cv_t<Parameters>*)arguments[I]...); };
  gridDim.x = blocks, blockDim.x = threads;
  memset(shared_memory, 0xff, SHARED_BYTES);
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) start_fiber(&stacks[threadIdx.x * STACK_BYTES]);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared_memory, 0xff, shared);
    std::fill_n(finished, threads, false);
    while (!std::all_of(finished, finished + threads, [](bool done) { return done; }))
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        if (!finished[threadIdx.x]) switch_fiber(scheduler, fibers[threadIdx.x]);
  }
  return !std::all_of(shared_memory + shared, shared_memory + SHARED_BYTES, [](unsigned char b) { return b == 0xff; });
}

// Returns 2 if an argument's size differs from its parameter's.
template <class... Parameters>
int launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared, void** arguments,
           const std::vector<size_t>& sizes) {
  if (sizes != std::vector<size_t>{sizeof(Parameters)...}) return 2;
  return run_grid(kernel, blocks, threads, shared, arguments, std::index_sequence_for<Parameters...>());
}

#define EXPORT(name)                                                                                              \
  extern "C" int launch_##name(unsigned blocks, unsigned threads, size_t shared, void** arguments, size_t* sizes, \
                               int count) {                                                                       \
    return launch(name, blocks, threads, shared, arguments, {sizes, sizes + count});                              \
  }
