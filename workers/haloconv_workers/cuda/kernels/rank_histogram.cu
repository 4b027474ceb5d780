// Any rank of a window of any size, by histograms that slide along x. It serves what is too large for rank_planes.cu.
//
// The result is found byte by byte. The first histogram counts the highest bytes of the window's keys. Each further
// one counts the next byte, of those keys only that begin as the last result did. When the window moves, its two edges
// update all of them. A histogram is counted anew only if the result begins otherwise than the last, which is rare for
// the high bytes of a large window.
//
// A thread block is one warp, and owns `length` neighbours in one row. Shared memory holds one histogram of 256
// counters for each byte of a key. The instructions that fold positions at the faces bound the speed.
#include "rank_keys.cuh"

constexpr int LEVELS = sizeof(Source), BINS = 256, BINS_A_LANE = BINS / 32;

struct Position {
  int z, y, x;
};

// The list of positions has the window's `count`. Then come the `edge` that the window loses as it moves on by one,
// and the `edge` that it gains, both counted from its corner before the move.
struct Sweep {
  int count, edge, length;
};

INLINE int shift_of(int level) { return KEY_BITS - 8 * (level + 1); }

// Returns whether two keys agree in the bytes before that of `level`.
INLINE bool begin_alike(Key a, Key b, int level) { return (a ^ b) >> shift_of(level) >> 8 == 0; }

// The sum of `value` over the lanes before this one, and in `total` over all.
INLINE int sum_before(int value, int& total) {
  int before = 0;
  total = value;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_xor_sync(~0u, total, distance);
    if (threadIdx.x & distance) before += other;
    total += other;
  }
  return before;
}

// Returns the bin that holds the key of `rank`, and leaves in `rank` its rank within that bin.
INLINE int find_bin(const int* histogram, int& rank) {
  int bin = threadIdx.x * BINS_A_LANE, own = 0, total;
  UNROLL for (int i = 0; i < BINS_A_LANE; ++i) own += histogram[bin + i];
  rank -= sum_before(own, total);
  const bool is_here = rank >= 0 && rank < own;
  if (is_here)
    while (rank >= histogram[bin]) rank -= histogram[bin++];
  const int lane = __ffs(__ballot_sync(~0u, is_here)) - 1;
  rank = __shfl_sync(~0u, rank, lane);
  return __shfl_sync(~0u, bin, lane);
}

struct Histograms {
  const Box& box;
  const Keys& keys;
  int (*const bins)[BINS] = (int (*)[BINS])shared_memory;
  // The histograms before this level are up to date for keys that begin as `prefix` does.
  int levels = 0;
  Key prefix = 0;

  // Adds `change` for each key at the positions, from level `first` on. Returns how many holes this lane met.
  INLINE int add(const Position* __restrict__ positions, int count, int x, int change, int first) const {
    int holes = 0;
    __syncwarp();
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += 32) {
      const Position at = positions[i];
      const Key key = keys.read(box.column(x + at.x) + box.row(at.z, at.y));
      holes += is_hole(key);
      UNROLL for (int level = 0; level < LEVELS; ++level)
        if (level >= first && level < levels && begin_alike(key, prefix, level))
          atomicAdd(&bins[level][key >> shift_of(level) & 0xff], change);
    }
    __syncwarp();
    return holes;
  }

  // Counts the first histogram that is not up to date. Returns how many holes this lane met.
  INLINE int count_next(const Position* window, int count, int x) {
    __syncwarp();
    UNROLL for (int i = 0; i < BINS_A_LANE; ++i) bins[levels][32 * i + threadIdx.x] = 0;
    ++levels;
    return add(window, count, x, 1, levels - 1);
  }

  INLINE Key select(int rank, const Position* window, int count, int x) {
#pragma unroll 1
    for (int level = 0; level < LEVELS; ++level) {
      if (level == levels) count_next(window, count, x);
      const Key change = (find_bin(bins[level], rank) ^ prefix >> shift_of(level)) & 0xff;
      prefix ^= change << shift_of(level);
      if (change) levels = level + 1;
    }
    return prefix;
  }
};

// `ranks` has the rank for each number of valid keys, or -1.
extern "C" __global__ void __launch_bounds__(32)
    rank_histogram(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
                   PARAMETER Boxes boxes, PARAMETER Keys keys, PARAMETER Sweep sweep, const Position* __restrict__ window,
                   const int* __restrict__ ranks) {
  const Box box(source, target, frame, boxes, 1, 1, sweep.length);
  const Position *lost = window + sweep.count, *gained = lost + sweep.edge;
  Histograms histograms{box, keys};
  int own_holes = histograms.count_next(window, sweep.count, 0);
  for (int x = 0; x < min(sweep.length, box.columns()); ++x) {
    if (x > 0) {
      own_holes -= histograms.add(lost, sweep.edge, x - 1, -1, 0);
      own_holes += histograms.add(gained, sweep.edge, x - 1, 1, 0);
    }
    int holes = 0;
    if (HOLES != NO_HOLES) sum_before(own_holes, holes);
    const int rank = ranks[sweep.count - holes];
    const Key result = rank < 0 ? HIGHEST : histograms.select(rank, window, sweep.count, x);
    if (threadIdx.x == 0) *box.output(0, 0, x) = keys.decode(result);
  }
}
