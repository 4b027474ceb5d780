// Counts the keys of each cell by one digit. core/summaries.py describes a histogram's fields. The caller has cleared
// them, and has set the start.
//
// A thread block owns one slice of a cell. The bins are too many for shared memory, but real data fill few of them. So
// shared memory has SLOTS counts, each for the first bin that asks for it, and any other bin is counted in device memory.
// Those atomic additions bound the speed for a first digit, and device memory does for the later ones.
#include "box.cuh"

constexpr unsigned SLICES = (BOX_SIZE + VALUES_A_SLICE - 1) / VALUES_A_SLICE, FREE = ~0u;
constexpr int LOADS = 8;
constexpr i64 BELOW = 0, FIRST_BIN = 1, ABOVE = BINS + 1, LEAST_ABOVE = BINS + 2, START = BINS + 3;

// The bins of small positive and negative floats have the same low bits, so each sign has its own half of the slots.
INLINE unsigned slot_of(unsigned bin) { return (bin + bin / (BINS / 2) * (SLOTS / 2)) % SLOTS; }

extern "C" __global__ void __launch_bounds__(THREADS)
    histograms(const Source* __restrict__ source, u64* target, PARAMETER Geometry geometry, i64 field_stride, int shift) {
  unsigned* const bins = (unsigned*)shared_memory;
  unsigned* const counts = bins + SLOTS;
  for (unsigned slot = threadIdx.x; slot < SLOTS; slot += THREADS) bins[slot] = FREE, counts[slot] = 0;
  __syncthreads();

  Box box = {source, 0};
  locate(box, blockIdx.x / SLICES, geometry);
  u64* const fields = target + box.target;
  const Key start = fields[START * field_stride];
  const unsigned first = blockIdx.x % SLICES * VALUES_A_SLICE, end = min(first + VALUES_A_SLICE, (unsigned)BOX_SIZE);
  unsigned below = 0, above = 0;
  Key least_above = NO_KEY;
  for (unsigned number = first + threadIdx.x; number < end; number += LOADS * THREADS) {
    Value values[LOADS];
    bool is_counted[LOADS];
    UNROLL for (int i = 0; i < LOADS; ++i) is_counted[i] = take_number(values[i], number + i * THREADS, box, geometry);
    UNROLL for (int i = 0; i < LOADS; ++i) {
      if (!is_counted[i]) continue;
      const Key key = key_of(values[i]), digits = (key - start) >> shift;
      if (key < start) {
        ++below;
      } else if (digits >= BINS) {
        ++above;
        least_above = Least()(least_above, key);
      } else {
        const unsigned bin = digits, slot = slot_of(bin), owner = atomicCAS(bins + slot, FREE, bin);
        if (owner == FREE || owner == bin) atomicAdd(counts + slot, 1u);
        else atomicAdd(fields + (FIRST_BIN + bin) * field_stride, (u64)1);
      }
    }
  }
  __syncthreads();

  for (unsigned slot = threadIdx.x; slot < SLOTS; slot += THREADS)
    if (counts[slot]) atomicAdd(fields + (FIRST_BIN + bins[slot]) * field_stride, (u64)counts[slot]);
  below = across_lanes<WARP>(below, Add());
  above = across_lanes<WARP>(above, Add());
  least_above = across_lanes<WARP>(least_above, Least());
  if (threadIdx.x % WARP) return;
  if (below) atomicAdd(fields + BELOW * field_stride, (u64)below);
  if (above) atomicAdd(fields + ABOVE * field_stride, (u64)above);
  if (above) atomicMax(fields + LEAST_ABOVE * field_stride, ~(u64)least_above);
}
