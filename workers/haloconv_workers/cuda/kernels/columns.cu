// The middle block FFT pass: overlap-save along z of the sections' spectra, with forward FFT, multiply and inverse
// fused. A thread block owns NZ planes of WIDTH neighbouring frequencies; R = NZ / 32 threads share each column, 32
// values a thread. Shared memory is [NZ][WIDTH], then the twiddles. Device memory bounds the speed.
#include "butterfly.cuh"

constexpr int R = NZ / 32, THREADS = R * WIDTH;

__device__ constexpr Twiddles<32, R> TWIDDLES(0, 0);

// Segments and patches vary fastest, so that thread blocks which run together read the same part of the weights.
struct Columns {
  Divisor segments, patches;
  int step, planes_in, planes_out;
  // Output plane i reads the planes from i + shift on. Beyond either end they fold once, as along an Axis. Those that
  // are still outside are zero.
  int shift, below, above, slope;
};

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    columns(const float2* __restrict__ in, float2* __restrict__ out, const float2* __restrict__ spectrum,
            PARAMETER Columns shape) {
  unsigned unit = blockIdx.x;
  const int z = shape.segments.peel(unit) * shape.step, patch = shape.patches.peel(unit);
  const int rank = threadIdx.x / WIDTH, column = unit * WIDTH + threadIdx.x % WIDTH;
  float2 *own = (float2*)shared_memory + threadIdx.x % WIDTH, *twiddles = (float2*)shared_memory + NZ * WIDTH;
  if (R > 1) TWIDDLES.fetch_into(twiddles, THREADS);

  Values v;
  in += (i64)patch * shape.planes_in * FREQUENCIES + column;
  const int first = z + shape.shift;
  if (first >= 0 && first + NZ <= shape.planes_in) {
    in += (i64)(first + rank) * FREQUENCIES;
    UNROLL for (int j = 0; j < 32; ++j) v[j] = in[j * R * FREQUENCIES];
  } else {
    UNROLL for (int j = 0; j < 32; ++j) {
      int i = first + rank + j * R;
      if ((unsigned)i >= shape.planes_in) i = (i < 0 ? shape.below : shape.above) + shape.slope * i;
      v[j] = (unsigned)i < shape.planes_in ? in[(i64)i * FREQUENCIES] : float2{0, 0};
    }
  }
  if (R > 1) {
    await_fetches();
    __syncthreads();
  }
  fft<-1, 32>(v);
  if (R > 1) {
    twiddle<-1, 32, R>(v, twiddles, rank);
    UNROLL for (int j = 0; j < 32; ++j) own[(rank + j * R) * WIDTH] = v[j];
    __syncthreads();
    UNROLL for (int j = 0; j < 32; ++j) v[j] = own[(32 * rank + j) * WIDTH];
    fft<-1, R>(v);
  }
  spectrum += 32 * rank * FREQUENCIES + column;
  UNROLL for (int j = 0; j < 32; ++j) v[j] = times<-1>(v[j], spectrum[j * FREQUENCIES]);
  if (R > 1) {
    fft<1, R>(v);
    UNROLL for (int j = 0; j < 32; ++j) own[(32 * rank + j) * WIDTH] = v[j];
    __syncthreads();
    UNROLL for (int j = 0; j < 32; ++j) v[j] = own[(rank + j * R) * WIDTH];
    twiddle<1, 32, R>(v, twiddles, rank);
  }
  fft<1, 32>(v);
  out += ((i64)patch * shape.planes_out + z + rank) * FREQUENCIES + column;
  const int length = min(shape.step, shape.planes_out - z) - rank;
  UNROLL for (int j = 0; j < 32; ++j) if (j * R < length) out[j * R * FREQUENCIES] = v[j];
}
