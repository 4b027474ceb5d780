// The count and the sum of each cell's valid values, or with four FIELDS their spread. Threads share a cell as box.cuh
// says, and add in an order that depends on the cell's shape alone. Device memory bounds the speed. A spread reads each
// cell twice, the second time mostly from the L2 cache.
#include "box.cuh"

typedef SUM_TYPE Sum;

extern "C" __global__ void __launch_bounds__(THREADS)
    moments(const Source* __restrict__ source, Sum* __restrict__ target, PARAMETER Geometry geometry, i64 field_stride) {
  const SharedBox box(source, geometry);
  Sum sum = 0;
  unsigned count = 0;
#pragma unroll 8
  for (unsigned i = 0; i < EACH; ++i) {
    Value value;
    const bool counts = take(value, i, box, geometry);
    sum += counts ? (Sum)value : 0;
    count += counts;
  }
  count = across_lanes(count, Add());
  Sum fields[FIELDS] = {(Sum)count, across_lanes(sum, Add())};

#if FIELDS == 4
  const Sum pivot = fields[1] /= max(count, 1u);
  Sum differences = 0, squares = 0;
#pragma unroll 8
  for (unsigned i = 0; i < EACH; ++i) {
    Value value;
    const Sum difference = take(value, i, box, geometry) ? (Sum)value - pivot : 0;
    differences += difference;
    squares += difference * difference;
  }
  fields[2] = across_lanes(differences, Add());
  fields[3] = across_lanes(squares, Add());
#endif

  if (!box.is_stored_here) return;
  UNROLL for (int field = 0; field < FIELDS; ++field) target[box.target + field * field_stride] = fields[field];
}
