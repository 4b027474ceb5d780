// Two 1-D correlations in one pass over device memory. tile.cuh says what a thread block owns.
//
// Each warp filters whole rows of the tile along x, in place (so TX is 32). Threads then filter their own columns
// along y into registers. Device memory bounds the speed for short weights. For long ones, sweep.cu is quicker.
#include "tile.cuh"

static_assert(TX == 32 && BANDS == 1, "a warp must span a row, and rows are filtered once");

INLINE void add_scaled(Quad& sum, Real weight, const Quad& values) {
  if (counts(weight)) UNROLL for (int i = 0; i < 4; ++i) sum.v[i] += weight * values.v[i];
}

struct Factors {
  Real y[KY], x[KX];

  INLINE void add(Real* tile, Quad (&sums)[RY]) const {
    const int ty = threadIdx.x / TX;
    Real* column = tile + threadIdx.x % TX * 4;
#pragma unroll 2
    for (int row = ty; row < ROWS; row += TY) {
      Quad sum = {};
      Window(column + row * PITCH).add(x, sum);
      __syncwarp();
      *(Quad*)(column + row * PITCH) = sum;
    }
    __syncthreads();
    UNROLL for (int row = 0; row < RY + KY - 1; ++row) {
      const Quad values = *(const Quad*)(column + (ty * RY + row) * PITCH);
      UNROLL for (int r = 0; r < RY; ++r) if (row >= r && row - r < KY) add_scaled(sums[r], y[row - r], values);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TX* TY, RESIDENT)
    separable(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame,
              PARAMETER Tiling tiling, PARAMETER Factors weights) {
  filter_tile(source, target, frame, tiling, weights);
}
