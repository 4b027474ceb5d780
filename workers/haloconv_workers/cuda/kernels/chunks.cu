// Moves values between an array and its chunks, with Blosc's byte shuffle undone or done on the way. Source is the
// unsigned type of the values' size. A thread block owns SPAN consecutive values, and uses no shared memory. Index
// arithmetic bounds the speed, far above that of the codecs.
#include "frame.cuh"

constexpr unsigned THREADS = 256, SPAN = 8 * THREADS;

// An axis of the array. Its index 0 is index `first` of the first chunk.
struct BoxAxis {
  i64 stride;
  Divisor size, chunk, chunks;
  unsigned first;
};

struct Box {
  BoxAxis axes[8];  // fastest first
  u64 fill;
  int rank;
  unsigned count;
};

// A chunk. If it is shuffled, each block holds the first bytes of all its values, then the second bytes, and so on.
struct Entry {
  unsigned char* bytes;
  Divisor block;
  unsigned shuffled;

  // Where value i of `values` begins, and how far apart its bytes are.
  INLINE unsigned char* find(unsigned i, unsigned values, unsigned& apart) const {
    unsigned whole = i;
    const unsigned within = block.peel(whole), start = i - within;
    apart = shuffled ? min(block.value, values - start) : 1;
    return bytes + (u64)start * sizeof(Source) + within;
  }
};

// `box.count` is the array's size. A chunk without bytes is all fill value.
extern "C" __global__ void __launch_bounds__(THREADS)
    assemble(const Entry* __restrict__ table, Source* __restrict__ array, unsigned values, PARAMETER Box box) {
  for (unsigned i = blockIdx.x * SPAN + threadIdx.x; i < min((blockIdx.x + 1) * SPAN, box.count); i += THREADS) {
    unsigned rest = i, chunk = 0, chunk_step = 1, inner = 0, inner_step = 1;
    i64 offset = 0;
    for (int a = 0; a < box.rank; ++a) {
      const BoxAxis& axis = box.axes[a];
      const unsigned at = axis.size.peel(rest);
      unsigned outer = at + axis.first;
      offset += at * axis.stride;
      inner += axis.chunk.peel(outer) * inner_step, inner_step *= axis.chunk.value;
      chunk += outer * chunk_step, chunk_step *= axis.chunks.value;
    }
    const Entry entry = table[chunk];
    Source value = entry.bytes ? 0 : box.fill;
    unsigned apart;
    const unsigned char* first = entry.find(inner, values, apart);
    if (entry.bytes) UNROLL for (unsigned b = 0; b < sizeof(Source); ++b) value |= (Source)first[(u64)b * apart] << 8 * b;
    array[offset] = value;
  }
}

// `box.count` is a chunk's size, which takes `spans` thread blocks. Raises `used` for a chunk that isn't all fill.
extern "C" __global__ void __launch_bounds__(THREADS)
    disassemble(const Source* __restrict__ array, const Entry* __restrict__ table, int* used, PARAMETER Divisor spans,
                PARAMETER Box box) {
  unsigned chunk = blockIdx.x;
  const unsigned start = spans.peel(chunk) * SPAN;
  const Entry entry = table[chunk];
  bool differs = false;
  for (unsigned i = start + threadIdx.x; i < min(start + SPAN, box.count); i += THREADS) {
    unsigned rest = i, outer = chunk;
    i64 offset = 0;
    bool inside = true;
    for (int a = 0; a < box.rank; ++a) {
      const BoxAxis& axis = box.axes[a];
      const unsigned at = axis.chunks.peel(outer) * axis.chunk.value + axis.chunk.peel(rest);
      inside &= at < axis.size.value;
      offset += at * axis.stride;
    }
    const Source value = inside ? array[offset] : (Source)box.fill;
    differs |= value != (Source)box.fill;
    unsigned apart;
    unsigned char* first = entry.find(i, box.count, apart);
    UNROLL for (unsigned b = 0; b < sizeof(Source); ++b) first[(u64)b * apart] = value >> 8 * b;
  }
  if (__syncthreads_or(differs) && threadIdx.x == 0) atomicOr(used + chunk, 1);
}

struct Copy {
  const unsigned char* from;
  unsigned char* to;
  i64 size;
};

// A thread block copies one run, which may have any alignment.
extern "C" __global__ void __launch_bounds__(THREADS) copy_runs(const Copy* __restrict__ copies) {
  const Copy copy = copies[blockIdx.x];
  const unsigned char* __restrict__ from = copy.from;
  unsigned char* __restrict__ to = copy.to;
#pragma unroll 8
  for (int i = threadIdx.x; i < (int)copy.size; i += THREADS) to[i] = from[i];
}
