// Any rank of any footprint, by bisection on bit planes: one instruction looks at the same bit of 32 keys.
//
// The result is found from its highest bit down. A mask says which keys of the window agree with it so far. Counting
// those whose next bit is 0 tells whether the result's next bit is 0 or 1, and the others then leave the mask.
//
// A thread block owns OUTPUTS neighbours in one row, and GROUP threads share each output. The "section" is the rows
// (z, y) that the footprint touches, in WORDS bundles of LOADS rows. For each bit, bundle and column of the source,
// shared memory holds one word, with that bit of each row in the bundle. A window is then a range of columns, and a
// thread keeps the masks for SPAN of them in registers. Wide keys take one round for each 16 bits.
//
// The rate of logical instructions bounds the speed, and about half of them make the planes. A bit that is the same in
// all of a block's keys is skipped, so noise over the whole range is the slowest case.
#include "rank_keys.cuh"

constexpr int OUTPUTS = THREADS / GROUP, COLUMNS = OUTPUTS + SPAN * GROUP - 1;
constexpr int PLANES = KEY_BITS < 16 ? KEY_BITS : 16, PLANE_WORDS = WORDS * COLUMNS, MASKS = WORDS * SPAN;

struct Row {
  int z, y;
};

struct Shared {
  i64 row_bytes[WORDS][32];
  // For each round, the low half has the bits that are 1 in some key, and the high half those that are 0 in some key.
  unsigned seen[4];
  // One more plane marks the holes.
  unsigned planes[PLANES + (HOLES != NO_HOLES)][PLANE_WORDS];
};

// The bits of `a` where `mask` is set, and those of `b` elsewhere.
INLINE unsigned blend(unsigned mask, unsigned a, unsigned b) { return (a & mask) | (b & ~mask); }

// Transposes two matrices of 16 x 16 bits: one in the low halves of the words, and one in the high halves.
INLINE void transpose(unsigned (&words)[16]) {
  UNROLL for (int level = 0; level < 4; ++level) {
    const int step = 8 >> level;
    const unsigned low = 0xffffffffu / ((1u << step) + 1);
    UNROLL for (int i = 0; i < 16; ++i) if (!(i & step)) {
      const unsigned a = words[i], b = words[i + step];
      words[i] = blend(low, a, b << step);
      words[i + step] = blend(low, a >> step, b);
    }
  }
}

// Fills the planes with the 16 bits of each key from bit `shift` on. Returns this thread's part of `Shared::seen`.
INLINE unsigned slice(Shared& shared, const Box& box, const Keys& keys, int shift) {
  unsigned ones = 0, zeros = 0;
#pragma unroll 1
  for (int word = threadIdx.x; word < PLANE_WORDS; word += THREADS) {
    const int bundle = WORDS == 1 ? 0 : word / COLUMNS;
    const Address column = box.column(word - bundle * COLUMNS);
    unsigned digits[LOADS], holes = 0;
    UNROLL for (int row = 0; row < LOADS; ++row) {
      const Key key = keys.read(column + shared.row_bytes[bundle][row]);
      digits[row] = key >> shift;
      if (is_hole(key)) holes |= 1u << row;
    }
    // Rows beyond LOADS repeat earlier ones, and no mask includes them.
    unsigned words[16];
    UNROLL for (int i = 0; i < 16; ++i) {
      words[i] = __byte_perm(digits[i % LOADS], digits[(i + 16) % LOADS], 0x5410);
      ones |= words[i];
      zeros |= ~words[i];
    }
    transpose(words);
    UNROLL for (int bit = 0; bit < PLANES; ++bit) shared.planes[bit][word] = words[bit];
    if constexpr (HOLES != NO_HOLES) shared.planes[PLANES][word] = holes;
  }
  return __byte_perm(ones, zeros, 0x5410) | __byte_perm(ones, zeros, 0x7632);
}

// The word of a plane that goes with a thread's mask `i`, counted from the thread's first column.
INLINE int offset_of(int i) { return i / SPAN * COLUMNS + i % SPAN * GROUP; }

// The number of bits that are set in the words of all threads of the group.
INLINE int count_bits(const unsigned (&words)[MASKS]) {
  // A population count takes as long as four logical instructions. A full adder, which takes two, saves one of three.
  constexpr int ADDED = MASKS / 3 * 3;
  int count = 0;
  UNROLL for (int i = 0; i < ADDED; i += 3) {
    const unsigned a = words[i], b = words[i + 1], c = words[i + 2];
    count += __popc(a ^ b ^ c) + 2 * __popc((a & b) | (a & c) | (b & c));
  }
  UNROLL for (int i = ADDED; i < MASKS; ++i) count += __popc(words[i]);
  UNROLL for (int distance = 1; distance < GROUP; distance *= 2) count += __shfl_xor_sync(~0u, count, distance);
  return count;
}

// `footprint` has a mask for each bundle and column. `ranks` has the rank for each number of valid keys, or -1.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    rank_planes(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
                PARAMETER Boxes boxes, PARAMETER Keys keys, const Row* __restrict__ section,
                const unsigned* __restrict__ footprint, const int* __restrict__ ranks, int count) {
  const Box box(source, target, frame, boxes, 1, 1, OUTPUTS);
  Shared& shared = *(Shared*)shared_memory;
  for (int i = threadIdx.x; i < 32 * WORDS; i += THREADS)
    shared.row_bytes[i / 32][i % 32] = box.row(section[i].z, section[i].y);
  if (threadIdx.x < 4) shared.seen[threadIdx.x] = 0;

  const int x = threadIdx.x / GROUP, member = threadIdx.x % GROUP;
  unsigned masks[MASKS], chosen[MASKS];
  UNROLL for (int i = 0; i < MASKS; ++i) masks[i] = footprint[i * GROUP + member];
  int rank = ranks[count];
  Key result = 0;

#pragma unroll 1
  for (int shift = KEY_BITS - PLANES; shift >= 0; shift -= PLANES) {
    __syncthreads();
    atomicOr(&shared.seen[shift / 16], slice(shared, box, keys, shift));
    __syncthreads();

    if constexpr (HOLES != NO_HOLES) {
      if (shift == KEY_BITS - PLANES) {
        UNROLL for (int i = 0; i < MASKS; ++i) chosen[i] = masks[i] & shared.planes[PLANES][x + member + offset_of(i)];
        // Holes are the highest keys, so they may stay in the masks.
        rank = ranks[count - count_bits(chosen)];
        if (rank < 0) result = HIGHEST;
      }
    }

    const unsigned ones = shared.seen[shift / 16] & 0xffff, zeros = shared.seen[shift / 16] >> 16;
    unsigned digit = ones & ~zeros;
#pragma unroll 1
    for (unsigned varying = ones & zeros; varying;) {
      const int bit = 31 - __clz(varying);
      varying ^= 1u << bit;
      const unsigned* plane = shared.planes[bit] + x + member;
      UNROLL for (int i = 0; i < MASKS; ++i) chosen[i] = masks[i] & ~plane[offset_of(i)];
      const int lower = count_bits(chosen);
      // All ones if the result's bit is 1. The keys that stay are then those that were not chosen.
      const unsigned is_one = (lower - 1 - rank) >> 31;
      rank -= lower & is_one;
      digit |= is_one & 1u << bit;
      UNROLL for (int i = 0; i < MASKS; ++i) masks[i] = (masks[i] & is_one) ^ chosen[i];
    }
    result |= (Key)digit << shift;
  }
  if (member == 0 && x < box.columns()) *box.output(0, 0, x) = keys.decode(result);
}
