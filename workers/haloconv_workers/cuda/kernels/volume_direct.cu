// Direct correlation with dense KZ x KY x KX weights. volume.cuh says what a thread block owns.
//
// The weights are a kernel parameter, so they sit in constant memory that belongs to this launch alone. Each is fetched
// once a step, and feeds RY multiply-adds. Their rate bounds the speed beyond about 50 weights.
#include "volume.cuh"

struct Dense {
  static constexpr int LAG = 1;
  Real values[KX][KY][KZ];

  INLINE void add(int step, RunningSums<KZ> (&along_z)[RY]) const {
    const Real* corner = loaded_tile(step - 1) + own_row() * PITCH + own_column();
    UNROLL for (int x = 0; x < KX; ++x) {
      Real column[RY + KY - 1];
      UNROLL for (int row = 0; row < RY + KY - 1; ++row) column[row] = corner[row * PITCH + x];
      UNROLL for (int y = 0; y < KY; ++y) UNROLL for (int r = 0; r < RY; ++r) {
        if (x == 0 && y == 0)
          along_z[r].push(values[x][y], column[r + y]);
        else
          along_z[r].add(values[x][y], column[r + y]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    volume_direct(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame,
                  PARAMETER Tiling tiling, PARAMETER Dense weights) {
  march(source, target, frame, tiling, weights);
}
