// A tile of keys in shared memory, for the kernels that only take minima and maxima.
//
// A thread block is WIDTH threads wide. With PACKED = 2, a word of the tile holds two 16-bit keys from columns that
// lie WIDTH apart, and one instruction serves both. The thread block then owns 2 WIDTH columns of outputs.
#pragma once
#include "rank_keys.cuh"

typedef Key Word;

// Sets `result` to the `min` or `max` of two words. It is assembly, since the compiler would spend seconds on looking
// for ways to simplify a network of thousands of these.
#if !defined(__CUDA_ARCH__)
#define PICK(pick, result, a, b) result = PACKED == 2 ? __v##pick##u2(a, b) : pick(a, b)
#elif PACKED == 2
#define PICK(pick, result, a, b) asm(#pick ".u16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b))
#elif KEY_BYTES == 8
#define PICK(pick, result, a, b) asm(#pick ".u64 %0, %1, %2;" : "=l"(result) : "l"(a), "l"(b))
#else
#define PICK(pick, result, a, b) asm(#pick ".u32 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b))
#endif

INLINE Word lesser(Word a, Word b) {
  PICK(min, a, a, b);
  return a;
}

INLINE Word greater(Word a, Word b) {
  PICK(max, a, a, b);
  return a;
}

INLINE Key unpack(Word word, int half) { return PACKED == 2 ? word >> 16 * half & 0xffff : word; }

// A box of source positions, counted as `Box::row` and `Box::column` count them. It is at most THREADS wide.
struct Extent {
  int z, y, x, depth, height, width;
};

// Fills `tile` in C order, and returns whether this thread met a hole. `row_bytes` is shared memory with room for each
// row. Every thread must call this, and wait at a barrier before it reads the tile.
INLINE bool load_tile(Word* tile, i64* row_bytes, const Box& box, const Keys& keys, const Extent& extent) {
  // The rows that a thread reads before it waits for the first.
  constexpr int IN_FLIGHT = 8;
  const int rows = extent.depth * extent.height;
  for (int row = threadIdx.x; row < rows; row += THREADS) {
    const int plane = extent.depth == 1 ? 0 : row / extent.height;
    row_bytes[row] = box.row(extent.z + plane, extent.y + row - plane * extent.height);
  }
  // A thread stays in one column, so it folds that column's position only once.
  const int hop = THREADS / extent.width, first_row = threadIdx.x / extent.width;
  const int column = threadIdx.x - first_row * extent.width;
  Address columns[PACKED];
  UNROLL for (int half = 0; half < PACKED; ++half) columns[half] = box.column(extent.x + column + half * WIDTH);
  __syncthreads();
  if (first_row >= hop) return false;

  Word highest = 0;
  for (int row = first_row; row < rows; row += IN_FLIGHT * hop) {
    Word words[IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      const i64 bytes = row_bytes[min(row + i * hop, rows - 1)];
      UNROLL for (int half = 0; half < PACKED; ++half) words[i] += keys.read(columns[half] + bytes) << 16 * half;
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (row + i * hop < rows) tile[(row + i * hop) * extent.width + column] = words[i];
      highest = greater(highest, words[i]);
    }
  }
  return is_hole(unpack(highest, 0)) || is_hole(unpack(highest, PACKED - 1));
}

// Stores a thread's results, which lie one below the other from output (z, y, x) of the box on.
template <int COUNT>
INLINE void store_rows(const Word (&results)[COUNT], const Box& box, const Keys& keys, int z, int y, int x) {
  const int rows = z < box.planes() ? box.rows() - y : 0;
  UNROLL for (int half = 0; half < PACKED; ++half) {
    const int count = x + half * WIDTH < box.columns() ? rows : 0;
    Source* output = box.output(z, y, x + half * WIDTH);
    UNROLL for (int i = 0; i < COUNT; ++i, output += box.frame.y.target_stride)
      if (i < count) *output = keys.decode(unpack(results[i], half));
  }
}
