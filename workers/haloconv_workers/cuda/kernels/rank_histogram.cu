// Any rank of a window of any size, by histograms that slide along x. It serves what is too large for rank_planes.cu.
//
// The result is found byte by byte, one for each level. The histogram of level 0 counts the highest bytes of the
// window's keys. A histogram of a further level counts the next byte, of only those keys that begin with its "prefix".
// When the window moves, its two edges update every histogram. A result with a new prefix needs a new histogram, which
// takes a pass over the whole window. Each level keeps WAYS histograms, since results often go back and forth between
// neighbouring prefixes.
//
// A thread block is one warp, and owns `length` neighbours in one row. Shared memory holds the histograms. The reads
// of the edges, which are not contiguous, bound the speed for narrow keys. New histograms bound it for wide ones.
#include "rank_keys.cuh"

constexpr int LEVELS = KEY_BYTES, BINS = 256, BINS_A_LANE = BINS / 32, HISTOGRAMS = 1 + (LEVELS - 1) * WAYS;
constexpr Key NO_PREFIX = ~(Key)0;

struct Position {
  int z, y, x;
};

// The list of positions has the window's `count`. Then come the `edge` that the window loses as it moves on by one,
// and the `edge` that it gains, both counted from its corner before the move. `last` is the window's opposite corner.
struct Sweep {
  int count, edge, length;
  Position last;
};

struct Histogram {
  int bins[BINS];
  Key prefix;
};

INLINE int shift_of(int level) { return KEY_BITS - 8 * (level + 1); }

// The histogram that counts the keys with a prefix, if any does.
INLINE Histogram& histogram_for(int level, Key prefix) {
  return ((Histogram*)shared_memory)[level == 0 ? 0 : 1 + (level - 1) * WAYS + prefix % WAYS];
}

// Empties a histogram, and gives it a prefix.
INLINE void start(Histogram& histogram, Key prefix) {
  __syncwarp();
  UNROLL for (int i = 0; i < BINS_A_LANE; ++i) histogram.bins[32 * i + threadIdx.x] = 0;
  if (threadIdx.x == 0) histogram.prefix = prefix;
}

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
INLINE int find_bin(const int* bins, int& rank) {
  int bin = threadIdx.x * BINS_A_LANE, own = 0, total;
  UNROLL for (int i = 0; i < BINS_A_LANE; ++i) own += bins[bin + i];
  rank -= sum_before(own, total);
  const bool is_here = rank >= 0 && rank < own;
  if (is_here)
    while (rank >= bins[bin]) rank -= bins[bin++];
  const int lane = __ffs(__ballot_sync(~0u, is_here)) - 1;
  rank = __shfl_sync(~0u, rank, lane);
  return __shfl_sync(~0u, bin, lane);
}

// Reads the keys at the listed positions. `offsets` has the bytes to each, which hold where no face is in reach.
struct Window {
  const Box& box;
  const Keys& keys;
  const Sweep& sweep;
  const Position* __restrict__ positions;
  const i64* __restrict__ offsets;

  // Calls `visit` with this lane's share of `count` keys from position `first` on, for the window of output `x`.
  template <class Visit>
  INLINE void for_each_key(int first, int count, int x, Visit visit) const {
    const Frame& frame = box.frame;
    const bool is_inside = holds_range(frame.z, box.z, sweep.last.z) && holds_range(frame.y, box.y, sweep.last.y) &&
                           holds_range(frame.x, box.x + x, sweep.last.x + 1);
    __syncwarp();
    if (is_inside) {
      const Address corner = box.column(x) + box.row(0, 0);
#pragma unroll 4
      for (int i = first + threadIdx.x; i < first + count; i += 32) visit(keys.read(corner + offsets[i]));
    } else {
#pragma unroll 1
      for (int i = first + threadIdx.x; i < first + count; i += 32)
        visit(keys.read(box.column(x + positions[i].x) + box.row(positions[i].z, positions[i].y)));
    }
    __syncwarp();
  }

  // Adds `change` for each of these keys to every histogram. Returns the change in this lane's number of holes.
  INLINE int update(int first, int count, int x, int change) const {
    int holes = 0;
    for_each_key(first, count, x, [&](Key key) {
      if (is_hole(key)) holes += change;
      UNROLL for (int level = 0; level < LEVELS; ++level) {
        const Key digits = key >> shift_of(level);
        Histogram& histogram = histogram_for(level, digits >> 8);
        if (level == 0 || histogram.prefix == digits >> 8) atomicAdd(&histogram.bins[digits & 0xff], change);
      }
    });
    return holes;
  }

  INLINE Key select(int rank, int x) const {
    Key prefix = 0;
#pragma unroll 1
    for (int level = 0; level < LEVELS; ++level) {
      Histogram& histogram = histogram_for(level, prefix);
      if (histogram.prefix != prefix) {
        start(histogram, prefix);
        for_each_key(0, sweep.count, x, [&](Key key) {
          const Key digits = key >> shift_of(level);
          if (digits >> 8 == prefix) atomicAdd(&histogram.bins[digits & 0xff], 1);
        });
      }
      prefix = prefix << 8 | find_bin(histogram.bins, rank);
    }
    return prefix;
  }
};

// `ranks` has the rank for each number of valid keys, or -1.
extern "C" __global__ void __launch_bounds__(32)
    rank_histogram(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
                   PARAMETER Boxes boxes, PARAMETER Keys keys, PARAMETER Sweep sweep,
                   const Position* __restrict__ positions, const i64* __restrict__ offsets,
                   const int* __restrict__ ranks) {
  const Box box(source, target, frame, boxes, 1, 1, sweep.length);
  const Window window{box, keys, sweep, positions, offsets};
  for (int i = 0; i < HISTOGRAMS; ++i) start(((Histogram*)shared_memory)[i], i == 0 ? 0 : NO_PREFIX);
  int own_holes = window.update(0, sweep.count, 0, 1);
  for (int x = 0; x < min(sweep.length, box.columns()); ++x) {
    if (x > 0) {
      own_holes += window.update(sweep.count, sweep.edge, x - 1, -1);
      own_holes += window.update(sweep.count + sweep.edge, sweep.edge, x - 1, 1);
    }
    int holes = 0;
    if (HOLES != NO_HOLES) sum_before(own_holes, holes);
    const int rank = ranks[sweep.count - holes];
    const Key result = rank < 0 ? HIGHEST : window.select(rank, x);
    if (threadIdx.x == 0) *box.output(0, 0, x) = keys.decode(result);
  }
}
