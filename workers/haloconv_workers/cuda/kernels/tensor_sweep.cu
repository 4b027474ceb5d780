// Long separable weights on tensor cores: along x if KX > 1, and then along y if TAPS > 1. tensor.cuh has the arithmetic.
//
// A thread block owns a strip of 128 columns, as in sweep.cuh, and each warp two panels of 16 columns. A step takes 8
// source rows from shared memory. The product along x leaves a panel with its columns as the rows of a matrix, which
// is how the product along y needs it, so it never leaves the registers. That product feeds a running sum for each
// group of 8 output rows that these source rows reach. All weights stay in registers too, which limits their number.
//
// Shared memory holds a ring of stages, of STEPS steps each. While one is used, the next AHEAD are on their way by
// asynchronous copies. If the source CONVERTS to float32, it comes through registers, and AHEAD is 1.
//
// The registers leave room for few warps, so a warp's own waits bound the speed. A stage therefore has hardly any
// branches, and the compiler can fit its loads and stores in between the products.
#include "sweep.cuh"
#include "tensor.cuh"

constexpr int PANELS = 2;
constexpr int X_GROUPS = (KX + 30) / 16;   // groups of 16 source columns under a panel
constexpr int Y_GROUPS = (TAPS + 14) / 8;  // groups of 8 source rows under 8 output rows
constexpr int STAGE_ROWS = 8 * STEPS, STAGE_COLUMNS = 112 + 16 * X_GROUPS;
// These pitches keep the reads of `filter_along_x` and `read_panels` free of bank conflicts.
constexpr int STAGE_PITCH = KX > 1 ? STAGE_COLUMNS / 32 * 32 + 16 : STAGE_COLUMNS + 4;

INLINE float* stage_at(unsigned index) { return (float*)shared_memory + index % (AHEAD + 1) * STAGE_ROWS * STAGE_PITCH; }

// The values of each stage that a thread brings: every 32nd of every fourth row. tensor.py keeps the source's lengths
// and strides within 32 bits.
struct StageLoader {
  static constexpr int OWN_ROWS = STAGE_ROWS / 4, SPANS = (STAGE_COLUMNS + 31) / 32;
  const Frame& frame;
  const Source* sheet;
  const int top, first_slot;
  int offsets[SPANS];
  unsigned loaded_spans = 0;
  int rows[OWN_ROWS];
  Source values[OWN_ROWS][SPANS];

  // Columns beyond a constant face are filled here, once for all stages.
  INLINE StageLoader(const Frame& frame, const Source* source, const Strip& strip)
      : frame(frame),
        sheet(source + strip.sheet.source),
        top(kept(strip.y + frame.y.shift + threadIdx.x / 32)),
        first_slot(kept(threadIdx.x / 32 * STAGE_PITCH + threadIdx.x % 32)) {
    UNROLL for (int s = 0; s < SPANS; ++s) {
      const int column = threadIdx.x % 32 + 32 * s;
      const i64 x = strip.x + frame.x.shift + column;
      offsets[s] = frame.x.fold(x) * frame.x.source_stride;
      loaded_spans |= (column < STAGE_COLUMNS && !frame.x.is_constant(x)) << s;
      if (column < STAGE_COLUMNS && frame.x.is_constant(x))
        UNROLL for (int r = 0; r < (AHEAD + 1) * OWN_ROWS; ++r) *slot(0, r, s) = frame.cval;
    }
    loaded_spans = kept(loaded_spans);
  }

  INLINE float* slot(int stage, int r, int span) const {
    return stage_at(stage) + first_slot + 4 * r * STAGE_PITCH + 32 * span;
  }

  INLINE int source_row(int stage, int r) const { return top + stage * STAGE_ROWS + 4 * r; }

  INLINE bool is_beyond(int row) const { return (unsigned)row >= (unsigned)frame.y.source_size; }

  INLINE bool reaches_beyond(int stage) const {
    return is_beyond(source_row(stage, 0)) || is_beyond(source_row(stage, OWN_ROWS - 1));
  }

  // Finds the rows for the next `start`.
  INLINE void locate(int stage) {
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) rows[r] = source_row(stage, r);
    if (reaches_beyond(stage)) UNROLL for (int& row : rows) row = frame.y.fold(row);
  }

  INLINE void start(int stage, bool is_needed) {
    const unsigned spans = kept(is_needed ? loaded_spans : 0);
    UNROLL for (int r = 0; r < OWN_ROWS; ++r) {
      const Source* row = element(sheet, 0) + (i64)rows[r] * kept(frame.y.source_stride);
      UNROLL for (int s = 0; s < SPANS; ++s) {
#if CONVERTS
        values[r][s] = *element(row, offsets[s]);
#else
        fetch_if(spans >> s & 1, slot(stage, r, s), element(row, offsets[s]));
#endif
      }
    }
    close_fetch_group();
  }

  // Completes the oldest stage that was started. Beyond a constant face, the nearest row was loaded, and is replaced.
  INLINE void finish(int stage) const {
    if (CONVERTS) {
      UNROLL for (int r = 0; r < OWN_ROWS; ++r) UNROLL for (int s = 0; s < SPANS; ++s) if (loaded_spans >> s & 1)
        *slot(stage, r, s) = widen(values[r][s]);
    } else {
      await_fetch_groups<AHEAD - 1>();
    }
    if (frame.y.constant && reaches_beyond(stage)) {
#pragma unroll 1
      for (int r = 0; r < OWN_ROWS; ++r) if (is_beyond(source_row(stage, r)))
        UNROLL for (int s = 0; s < SPANS; ++s) if (loaded_spans >> s & 1) *slot(stage, r, s) = frame.cval;
    }
  }
};

// In a panel's `Sums`, v[i] is in the panel's column `group + 8 (i / 2)`, and in the step's row `2 member + i % 2`.
struct Bands {
  Left along_x[X_GROUPS][2];  // each half takes two of a lane's four source columns in a group
  Right along_y[Y_GROUPS];

  INLINE Bands(const Factors& weights) {
    UNROLL for (int g = 0; g < X_GROUPS; ++g) UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int i = 0; i < 4; ++i) {
      const int from = 16 * g + 4 * lane_member() + 2 * half + i / 2, to = lane_group() + 8 * (i % 2);
      along_x[g][half].set_weight(i, band_entry(weights.x, from - to, KX));
    }
    UNROLL for (int g = 0; g < Y_GROUPS; ++g) UNROLL for (int i = 0; i < 2; ++i)
      along_y[g].set_weight(i, band_entry(weights.y, 8 * g + 2 * lane_member() + i - lane_group(), TAPS));
  }

  // `first` is this lane's first source value in the step.
  INLINE void filter_along_x(const float* first, Sums (&panels)[PANELS]) const {
    Sums high[PANELS] = {}, small[PANELS] = {};
    UNROLL for (int g = 0; g < X_GROUPS + PANELS - 1; ++g) {
      const Quad quad = *(const Quad*)(first + 16 * g);
      UNROLL for (int half = 0; half < 2; ++half) {
        Right values;
        UNROLL for (int i = 0; i < 2; ++i) values.set_value(i, quad.v[2 * half + i]);
        UNROLL for (int p = 0; p < PANELS; ++p) if (g >= p && g - p < X_GROUPS) {
          high[p] = add_high(along_x[g - p][half], values, high[p]);
          small[p] = add_small(along_x[g - p][half], values, small[p]);
        }
      }
    }
    UNROLL for (int p = 0; p < PANELS; ++p) panels[p] = high[p] + small[p];
  }

  // Feeds a panel to its running sums, and returns the one that this completes.
  INLINE Sums filter_along_y(const Sums& panel, Sums (&running)[Y_GROUPS]) const {
    Left values;
    UNROLL for (int i = 0; i < 4; ++i) values.set_value(i, panel.v[i % 2 * 2 + i / 2]);
    UNROLL for (int g = Y_GROUPS - 1; g >= 0; --g) running[g] = add_small(values, along_y[g], g ? running[g - 1] : Sums{});
    UNROLL for (int g = Y_GROUPS - 1; g >= 0; --g) running[g] = add_high(values, along_y[g], running[g]);
    return running[Y_GROUPS - 1];
  }
};

// Takes the place of `filter_along_x` if there are no weights along x.
INLINE void read_panels(const float* first, Sums (&panels)[PANELS]) {
  UNROLL for (int p = 0; p < PANELS; ++p) UNROLL for (int i = 0; i < 4; ++i)
    panels[p].v[i] = first[i % 2 * STAGE_PITCH + 16 * p + i / 2 * 8];
}

// Where a lane's outputs go, step after step. The target's rows are contiguous.
struct PanelWriter {
  float* out;
  i64 stride;
  int row, height, room;

  // The first step's outputs lie `lag` rows before the strip.
  INLINE PanelWriter(float* target, const Frame& frame, const Strip& strip, int lag)
      : stride(frame.y.target_stride), row(kept(2 * lane_member() - lag)), height(strip.height) {
    const i64 x = strip.x + threadIdx.x / 32 * 16 * PANELS + lane_group();
    out = target + strip.sheet.target + (strip.y + row) * stride + x;
    room = kept(min(frame.x.target_size - x, (i64)16 * PANELS));
  }

  INLINE void write(const Sums (&panels)[PANELS]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int columns = kept((unsigned)(row + r) < height ? room : 0);
      UNROLL for (int c = 0; c < 2 * PANELS; ++c) if (8 * c < columns) out[r * stride + 8 * c] = panels[c / 2].v[c % 2 * 2 + r];
    }
    row += 8;
    out += 8 * stride;
  }
};

// Computes a strip until a sum isn't finite. Returns how many of its rows are done.
INLINE int sweep_while_finite(const Source* __restrict__ source, float* __restrict__ target, const Frame& frame,
                              const Strip& strip, const Factors& weights) {
  constexpr int LAG = 8 * (Y_GROUPS - 1);  // rows between a step's source rows and the outputs that it completes
  const Bands bands(share_weights(weights));
  __syncthreads();
  const int stages = (strip.height + LAG + STAGE_ROWS - 1) / STAGE_ROWS;
  const int in_warp = KX > 1 ? lane_group() * STAGE_PITCH + 4 * lane_member() : 2 * lane_member() * STAGE_PITCH + lane_group();
  const int first_read = kept(threadIdx.x / 32 * 16 * PANELS + in_warp);
  PanelWriter writer(target, frame, strip, LAG);
  StageLoader loader(frame, source, strip);
#pragma unroll 1
  for (int stage = 0; stage < AHEAD; ++stage) {
    loader.locate(stage);
    loader.start(stage, stage < stages);
  }
  loader.finish(0);
  __syncthreads();
  Sums running[PANELS][Y_GROUPS] = {};
  Watch watch;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    loader.locate(stage + AHEAD);
    if (CONVERTS) loader.start(stage + AHEAD, stage + AHEAD < stages);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const float* first = stage_at(stage) + 8 * step * STAGE_PITCH + first_read;
      Sums panels[PANELS];
      if (KX > 1)
        bands.filter_along_x(first, panels);
      else
        read_panels(first, panels);
      if (!CONVERTS && step == 0) loader.start(stage + AHEAD, stage + AHEAD < stages);
      UNROLL for (int p = 0; p < PANELS; ++p) {
        if (TAPS > 1) panels[p] = bands.filter_along_y(panels[p], running[p]);
        watch.see(panels[p]);
      }
      writer.write(panels);
    }
    loader.finish(stage + 1);
    if (watch.has_any_thread_seen_one()) return max(stage * STAGE_ROWS - LAG, 0);
  }
  return strip.height;
}

extern "C" __global__ void __launch_bounds__(TX* TY, RESIDENT)
    tensor_sweep(const Source* __restrict__ source, Real* __restrict__ target, PARAMETER Frame frame,
                 PARAMETER Tiling tiling, PARAMETER Factors weights) {
  const int done = sweep_while_finite(source, target, frame, Strip(frame, tiling), weights);
  await_fetches();
  const Strip strip(frame, tiling);
  if (done == strip.height) return;
  __syncthreads();
  sweep_strip(source, target, frame, strip, weights, done);
}
