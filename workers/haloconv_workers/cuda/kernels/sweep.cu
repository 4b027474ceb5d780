// Separable weights that are long along y. sweep.cuh says how they are applied.
#include "sweep.cuh"

extern "C" __global__ void __launch_bounds__(TX* TY, RESIDENT)
    sweep(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame, PARAMETER Tiling tiling,
          PARAMETER Factors weights) {
  sweep_strip(source, target, frame, Strip(frame, tiling), weights, 0);
}
