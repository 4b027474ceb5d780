// FFTs of up to 32 points in one thread's registers, and the twiddles that join them into longer ones.
// SIGN is -1 forwards and 1 backwards. Nothing is scaled.
#pragma once
#include "frame.cuh"

typedef float2 Values[32];

// cos(2 pi k / 32) for k up to 16.
INLINE constexpr float cosine(int k) {
  constexpr float quarter[] = {1.f,
                               0.98078528040323044f,
                               0.92387953251128674f,
                               0.83146961230254524f,
                               0.70710678118654752f,
                               0.55557023301960218f,
                               0.38268343236508977f,
                               0.19509032201612827f,
                               0.f};
  return k <= 8 ? quarter[k] : -quarter[16 - k];
}

// a * w forwards, and a * conj(w) backwards.
template <int SIGN>
INLINE float2 times(float2 a, float2 w) {
  const float s = SIGN < 0 ? w.y : -w.y;
  return {a.x * w.x - a.y * s, a.x * s + a.y * w.x};
}

// (a, b) becomes (a + w b, a - w b), for w = exp(SIGN 2 pi i k / 32): six multiply-adds, or four adds.
template <int SIGN>
INLINE void butterfly(float2& a, float2& b, int k) {
  const float2 p = a, q = b;
  if (k == 0) {
    a = {p.x + q.x, p.y + q.y};
    b = {p.x - q.x, p.y - q.y};
  } else if (k == 8) {
    a = {p.x - SIGN * q.y, p.y + SIGN * q.x};
    b = {p.x + SIGN * q.y, p.y - SIGN * q.x};
  } else {
    const float c = cosine(k), s = SIGN * cosine(k < 8 ? 8 - k : k - 8);
    a = {fmaf(c, q.x, fmaf(-s, q.y, p.x)), fmaf(c, q.y, fmaf(s, q.x, p.y))};
    b = {fmaf(2.f, p.x, -a.x), fmaf(2.f, p.y, -a.y)};
  }
}

template <int SIGN, int N, int STRIDE>
INLINE void decimate(const float2* in, float2* out) {
  if constexpr (N == 1) {
    out[0] = in[0];
  } else {
    decimate<SIGN, N / 2, 2 * STRIDE>(in, out);
    decimate<SIGN, N / 2, 2 * STRIDE>(in + STRIDE, out + N / 2);
    UNROLL for (int k = 0; k < N / 2; ++k) butterfly<SIGN>(out[k], out[k + N / 2], k * (32 / N));
  }
}

// Transforms the middle axis of v, seen as [32 / (N STRIDE)][N][STRIDE], in natural order.
template <int SIGN, int N, int STRIDE = 1>
INLINE void fft(Values& v) {
  UNROLL for (int group = 0; group < 32 / N; ++group) {
    float2 *first = v + group / STRIDE * N * STRIDE + group % STRIDE, out[N];
    decimate<SIGN, N, STRIDE>(first, out);
    UNROLL for (int k = 0; k < N; ++k) first[k * STRIDE] = out[k];
  }
}

// table[k M + m] = exp(-2 pi i k m / (N M)), filled by the whole thread block.
template <int N, int M>
INLINE void fill_twiddles(float2* table, int threads) {
#pragma unroll 1
  for (int i = threadIdx.x; i < N * M; i += threads)
    sincospif(i / M * (i % M) * (-2.f / (N * M)), &table[i].y, &table[i].x);
}

// Multiplies index k of the same middle axis by table[k M + m].
template <int SIGN, int N, int M, int STRIDE = 1>
INLINE void twiddle(Values& v, const float2* table, int m) {
  UNROLL for (int k = 1; k < N; ++k) {
    const float2 w = table[k * M + m];
    UNROLL for (int group = 0; group < 32 / N; ++group) {
      float2& value = v[(group / STRIDE * N + k) * STRIDE + group % STRIDE];
      value = times<SIGN>(value, w);
    }
  }
}
