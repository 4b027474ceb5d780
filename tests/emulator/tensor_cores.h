// The tensor cores' instructions, with the registers' layout as the PTX manual gives it. Like the hardware, they ignore
// the low bits of a tf32, and round their sums toward zero. threads.h comes first.

inline unsigned pack_bfloat16(float first, float second) {
  const auto rounded = [](float number) {
    const unsigned bits = __float_as_uint(number);
    return number != number ? 0x7fffu : bits + 0x7fff + (bits >> 16 & 1) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
}

// `product` multiplies what one register of each matrix holds.
template <class Product>
void mma(float* d, const unsigned* a, const unsigned* b, const float* c, Product product) {
  static struct { unsigned a[4], b[2]; } registers[32][2][32];
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto& lanes = registers[warp][warp_barriers[warp].round % 2];
  lanes[lane] = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (int k = 0; k < 8; ++k) sum += product(lanes[row % 8 * 4 + k % 4].a[k / 4 * 2 + row / 8], lanes[column * 4 + k % 4].b[k / 4]);
    d[i] = sum;
    if (std::isfinite(d[i]) && fabs(d[i]) > fabs(sum)) d[i] = std::nextafter(d[i], 0.0f);
  }
}

inline void mma_tf32(float* d, const unsigned* a, const unsigned* b, const float* c) {
  mma(d, a, b, c, [](unsigned x, unsigned y) { return (double)__uint_as_float(x & ~0x1fffu) * __uint_as_float(y & ~0x1fffu); });
}

inline void mma_bfloat16(float* d, const unsigned* a, const unsigned* b, const float* c) {
  mma(d, a, b, c, [](unsigned x, unsigned y) {
    return (double)__uint_as_float(x << 16) * __uint_as_float(y << 16) +
           (double)__uint_as_float(x & ~0xffffu) * __uint_as_float(y & ~0xffffu);
  });
}
