// Direct correlation with dense KY x KX weights. tile.cuh says what a thread block owns.
//
// The weights are a kernel parameter, so they sit in constant memory that belongs to this launch alone. Each row of
// the tile is read once into registers and feeds every sum that it touches. Device memory bounds the speed up to
// about 50 weights, and the rate of multiply-adds beyond.
#include "tile.cuh"

struct Dense {
  Real values[KY][KX];

  INLINE void add(const Real* tile, Quad (&sums)[RY]) const {
    const Real* corner = tile + threadIdx.x / TX * RY * PITCH + threadIdx.x % TX * 4;
    UNROLL for (int row = 0; row < RY + KY - 1; ++row) {
      const Window window(corner + row * PITCH);
      UNROLL for (int r = 0; r < RY; ++r) if (row >= r && row - r < KY) window.add(values[row - r], sums[r]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TX* TY, RESIDENT)
    direct(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame, PARAMETER Tiling tiling,
           PARAMETER Dense weights) {
  filter_tile(source, target, frame, tiling, weights);
}
