// Any rank of a small window, by a network of minima and maxima. network.py makes the network.
//
// A thread owns RZ x RY outputs in one column, whose windows overlap, so the network sorts what they share only once.
// A warp owns 32 such columns, or 64 if keys are packed in pairs, and a thread block has WZ x WY warps. Shared memory
// holds the byte offset of each row of the tile, and then the tile: the block's outputs with their halo, in C order.
// The rate of integer minima bounds the speed, and device memory does for the smallest windows. The values don't
// matter, except that a window with holes takes a slower path.
constexpr int WIDTH = 32, THREADS = WIDTH * WZ * WY;
#include "rank_tile.cuh"

constexpr int DEPTH = WZ * RZ + KZ - 1, HEIGHT = WY * RY + KY - 1, PITCH = WIDTH + KX - 1;

// The macro NETWORK is a list of these steps, which define numbered values. Loops over a table of steps would take ten
// times as long to compile. The macro WINDOW lists the offsets of a window's voxels in the tile.
#define READ(value, offset) const Word value_##value = corner[offset];
#define MIN(value, a, b) Word value_##value; PICK(min, value_##value, value_##a, value_##b);
#define MAX(value, a, b) Word value_##value; PICK(max, value_##value, value_##a, value_##b);
#define RESULT(output, value) answers[output / RY][output % RY] = value_##value;

// The rank among the valid keys of one window. `key` is the network's answer, which counted holes as the highest keys.
// The right answer can only be lower, so this steps down through the window's keys until it is there.
__device__ __noinline__ Key rank_among_valid(const Word* corner, int half, Key key, const int* __restrict__ ranks) {
  constexpr int OFFSETS[] = {WINDOW};
  constexpr int COUNT = sizeof(OFFSETS) / sizeof(int);
  int valid = 0;
  UNROLL for (int i = 0; i < COUNT; ++i) valid += !is_hole(unpack(corner[OFFSETS[i]], half));
  if (valid == COUNT) return key;
  const int rank = ranks[valid];
  if (rank < 0) return HIGHEST;
  while (true) {
    int below = 0;
    Key next = 0;
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const Key other = unpack(corner[OFFSETS[i]], half);
      if (other < key) ++below, next = max(next, other);
    }
    if (below <= rank) return key;
    key = next;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    rank_network(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
                 PARAMETER Boxes boxes, PARAMETER Keys keys, const int* __restrict__ ranks) {
  const Box box(source, target, frame, boxes, WZ * RZ, WY * RY, PACKED * WIDTH);
  i64* row_bytes = (i64*)shared_memory;
  Word* tile = (Word*)(row_bytes + DEPTH * HEIGHT);
  const bool has_holes = __syncthreads_or(load_tile(tile, row_bytes, box, keys, {0, 0, 0, DEPTH, HEIGHT, PITCH}));

  const int x = threadIdx.x % WIDTH, y = threadIdx.x / WIDTH % WY * RY, z = threadIdx.x / (WIDTH * WY) * RZ;
  const Word* corner = tile + (z * HEIGHT + y) * PITCH + x;

  Word answers[RZ][RY];
  NETWORK

  UNROLL for (int dz = 0; dz < RZ; ++dz) {
    Word(&results)[RY] = answers[dz];
    if (HOLES != NO_HOLES && has_holes) UNROLL for (int dy = 0; dy < RY; ++dy) {
      const Word* window = corner + (dz * HEIGHT + dy) * PITCH;
      Word mended = 0;
      UNROLL for (int half = 0; half < PACKED; ++half)
        mended += rank_among_valid(window, half, unpack(results[dy], half), ranks) << 16 * half;
      results[dy] = mended;
    }
    store_rows(results, box, keys, z + dz, y, x);
  }
}
