// FFTs of up to 32 points in one thread's registers, and the twiddles that join them into longer ones.
// SIGN is -1 forwards and 1 backwards. Nothing is scaled.
#pragma once
#include "fetch.cuh"

typedef float2 Values[32];

// exp(2 pi i k / 128) for k up to 64.
INLINE constexpr float2 root(int k) {
  constexpr float cosines[] = {
      1.f, 0.9987954562f, 0.9951847267f, 0.9891765100f, 0.9807852804f, 0.9700312532f, 0.9569403357f,
      0.9415440652f, 0.9238795325f, 0.9039892931f, 0.8819212643f, 0.8577286100f, 0.8314696123f, 0.8032075315f,
      0.7730104534f, 0.7409511254f, 0.7071067812f, 0.6715589548f, 0.6343932842f, 0.5956993045f, 0.5555702330f,
      0.5141027442f, 0.4713967368f, 0.4275550934f, 0.3826834324f, 0.3368898534f, 0.2902846773f, 0.2429801799f,
      0.1950903220f, 0.1467304745f, 0.0980171403f, 0.0490676743f, 0.f};
  return k <= 32 ? float2{cosines[k], cosines[32 - k]} : float2{-cosines[64 - k], cosines[k - 32]};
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
    const float c = root(4 * k).x, s = SIGN * root(4 * k).y;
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

// Before a forward FFT of 32 points, this lowers its frequencies by a quarter. After an inverse one, it undoes that.
template <int SIGN>
INLINE void twist(Values& v) {
  UNROLL for (int j = 1; j < 32; ++j) v[j] = times<SIGN>(v[j], root(j));
}

// exp(-2 pi i turns), by its series. Only the compiler runs this.
INLINE constexpr float2 root_of_turns(double turns) {
  const double angle = -6.283185307179586 * (turns > 0.5 ? turns - 1 : turns);
  double cosine = 1, sine = 1;
  for (int n = 24; n > 0; n -= 2) {
    cosine = 1 - cosine * angle * angle / (n * (n - 1));
    sine = 1 - sine * angle * angle / (n * (n + 1));
  }
  return {(float)cosine, (float)(sine * angle)};
}

// values[k M + m] = exp(-2 pi i (k + dk) (m + dm) / (N M)). A kernel copies these to shared memory, since computing
// them would take up to a third of its instructions.
template <int N, int M>
struct __align__(16) Twiddles {
  float2 values[N * M];

  INLINE constexpr Twiddles(double dk, double dm) : values() {
    for (int i = 0; i < N * M; ++i) values[i] = root_of_turns((i / M + dk) * (i % M + dm) / (N * M));
  }

  // All `threads` of the block call this, and then `await_fetches` and a barrier.
  INLINE void fetch_into(float2* table, int threads) const { fetch_aligned(table, values, sizeof(values), threadIdx.x, threads); }
};

// Multiplies index k of the same middle axis by table[k M + m]. Index 0 is left out unless FIRST is 0.
template <int SIGN, int N, int M, int STRIDE = 1, int FIRST = 1>
INLINE void twiddle(Values& v, const float2* table, int m) {
  UNROLL for (int k = FIRST; k < N; ++k) {
    const float2 w = table[k * M + m];
    UNROLL for (int group = 0; group < 32 / N; ++group) {
      float2& value = v[(group / STRIDE * N + k) * STRIDE + group % STRIDE];
      value = times<SIGN>(value, w);
    }
  }
}
