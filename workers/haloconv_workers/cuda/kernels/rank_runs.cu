// The minimum over any footprint, which is taken as runs along x. The maximum is the minimum of reversed keys.
//
// A tile of the source is doubled again and again: after n doublings, each word is the minimum of 2^n neighbours. Two
// such words, which may overlap, cover any run of 2^n to 2^(n+1) keys. A footprint that is too large for one tile, or
// has several planes, is taken piece by piece. runs.py lists the steps.
//
// A thread block owns HEIGHT rows of WIDTH words in one plane, and a thread ROWS of them in one column. Shared memory
// holds the byte offset of each row of the tile, and two tiles. Each step reads one tile and writes the other. The
// bandwidth of shared memory bounds the speed, whatever the values.
constexpr int WIDTH = 64, THREADS = 256, ROWS = 8, HEIGHT = THREADS / WIDTH * ROWS;
#include "rank_tile.cuh"

// A step makes a new tile, and then looks up the runs before `runs_end` that no earlier step has.
struct Step {
  // The distance between the two words that a doubling combines. With 0, the step loads the piece at z, y, x instead.
  int reach, z, y, x, runs_end;
};

// The offsets of the two words that cover a run, for the thread block's first output.
struct alignas(8) Run {
  int first, last;
};

struct Pieces {
  int tile_height, tile_width, steps;
};

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    rank_runs(const Source* __restrict__ source, Source* __restrict__ target, PARAMETER Frame frame,
              PARAMETER Boxes boxes, PARAMETER Keys keys, PARAMETER Pieces pieces, const Step* __restrict__ steps,
              const Run* __restrict__ runs) {
  const Box box(source, target, frame, boxes, 1, HEIGHT, PACKED * WIDTH);
  const int pitch = pieces.tile_width, words = pieces.tile_height * pitch;
  i64* row_bytes = (i64*)shared_memory;
  Word* tiles = (Word*)(row_bytes + pieces.tile_height);
  const int x = threadIdx.x % WIDTH, y = threadIdx.x / WIDTH * ROWS;

  Word results[ROWS];
  UNROLL for (int row = 0; row < ROWS; ++row) results[row] = ~(Word)0;
  int next_run = 0;
#pragma unroll 1
  for (int number = 0; number < pieces.steps; ++number) {
    const Step step = steps[number];
    Word* __restrict__ tile = tiles + number % 2 * words;
    if (step.reach == 0) {
      load_tile(tile, row_bytes, box, keys, {step.z, step.y, step.x, 1, pieces.tile_height, pitch});
    } else {
      // The last words of a row get keys from the next row, or none. No run looks them up.
      const Word* __restrict__ before = tiles + (1 - number % 2) * words;
#pragma unroll 4
      for (int i = threadIdx.x; i < words - step.reach; i += THREADS)
        tile[i] = lesser(before[i], before[i + step.reach]);
    }
    __syncthreads();
#pragma unroll 1
    for (; next_run < step.runs_end; ++next_run) {
      const Run run = runs[next_run];
      const Word* corner = tile + y * pitch + x;
      UNROLL for (int row = 0; row < ROWS; ++row, corner += pitch)
        results[row] = lesser(results[row], lesser(corner[run.first], corner[run.last]));
    }
  }
  store_rows(results, box, keys, 0, y, x);
}
