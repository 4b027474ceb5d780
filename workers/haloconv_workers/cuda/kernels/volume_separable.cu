// Three 1-D correlations in one pass over device memory. volume.cuh says what a thread block owns.
//
// In the step after a plane is loaded, its rows are filtered along x into one of two further tiles. In the next, each
// thread filters its column along y, and pushes the results into its running sums along z.
#include "volume.cuh"

INLINE Real* filtered_tile(int step) { return (Real*)shared_memory + TILES * ROWS * PITCH + (step & 1) * ROWS * TX; }

INLINE void filter_rows(const Real* from, Real* to, const Real (&weights)[KX]) {
  constexpr int ACROSS = TX / 4, ITEMS = ROWS * ACROSS;
  from += threadIdx.x / ACROSS * PITCH + threadIdx.x % ACROSS * 4;
  UNROLL for (int i = 0; i * THREADS < ITEMS; ++i) if (has(i, ITEMS)) {
    Quad sum = {};
    Window(from + i * (THREADS / ACROSS) * PITCH).add(weights, sum);
    ((Quad*)to)[threadIdx.x + i * THREADS] = sum;
  }
}

INLINE void filter_column(const Real* first, const Real (&weights)[KY], Real (&sums)[RY]) {
  UNROLL for (int row = 0; row < RY + KY - 1; ++row) {
    const Real value = first[row * TX];
    UNROLL for (int r = 0; r < RY; ++r) if (row >= r && row - r < KY && counts(weights[row - r]))
      sums[r] += weights[row - r] * value;
  }
}

struct Factors {
  static constexpr int LAG = 2;
  Real z[KZ], y[KY], x[KX];

  INLINE void add(int step, RunningSums<KZ> (&along_z)[RY]) const {
    filter_rows(loaded_tile(step - 1), filtered_tile(step - 1), x);
    Real sums[RY] = {};
    filter_column(filtered_tile(step - 2) + own_row() * TX + own_column(), y, sums);
    UNROLL for (int r = 0; r < RY; ++r) along_z[r].push(z, sums[r]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    volume_separable(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame,
                     PARAMETER Tiling tiling, PARAMETER Factors weights) {
  march(source, target, frame, tiling, weights);
}
