// What the rank filters' kernels share: keys, addresses beyond the faces, and which outputs a thread block owns.
//
// A rank filter only compares values, so the kernels work on keys: unsigned integers in the order of the values.
// SOURCE is the unsigned integer of KEY_BYTES, whatever the dtype's kind. HOLES says how holes are marked, and CONSTANT
// is 1 if any axis has the constant mode. The structs mirror the dtypes in rank/launch.py.
#pragma once
#include "frame.cuh"

enum Holes { NO_HOLES, NODATA_HOLES, NAN_HOLES };

// A key in a register. Narrow keys are padded with zeros.
typedef decltype(Source() + 0u) Key;

constexpr int KEY_BITS = 8 * KEY_BYTES;
constexpr Key HIGHEST = (Source)~0ull, SIGN = HIGHEST / 2 + 1;
constexpr Key INFINITY_BITS = (Key)(KEY_BITS == 64 ? 0x7ff0000000000000 : 0x7f800000);

// The address of a source value. It is negative for a position beyond a face in the constant mode.
typedef i64 Address;
constexpr i64 BEYOND = -(1ll << 61);

// The bytes that source position `i` of an axis adds to an address.
INLINE i64 bytes_along(const Axis& axis, i64 i) {
  if (CONSTANT && axis.is_constant(i)) return BEYOND;
  return axis.fold(i) * axis.source_stride * (i64)sizeof(Source);
}

// Returns whether the source holds the positions from 0 to `last` of the window of target index `i`.
INLINE bool holds_range(const Axis& axis, i64 i, int last) {
  return axis.holds(i + axis.shift) && axis.holds(i + axis.shift + last);
}

// Turns a value's bits into its key and back. A hole has the key HIGHEST, which no valid value has.
struct Keys {
  // The bits to invert: the sign of a signed integer, and all of them if the greatest value is to come first.
  u64 flip;
  // The bits of the nodata value after that. The keys above it move down by one, to leave HIGHEST free.
  u64 nodata;
  // 1 moves every key up by one, so that a hole's key wraps around to 0 and wins a minimum.
  u64 holes_first;
  // The bits of the value beyond a constant face.
  u64 cval;

  INLINE Key encode(Key bits) const {
    Key key = bits ^ (Key)flip;
    if (HOLES == NO_HOLES) return key;
    if (HOLES == NODATA_HOLES) key = key == (Key)nodata ? HIGHEST : key - (key > (Key)nodata);
    if (HOLES == NAN_HOLES) key = (bits & ~SIGN) > INFINITY_BITS ? HIGHEST : key ^ (bits & SIGN ? HIGHEST : SIGN);
    return (key + (Key)holes_first) & HIGHEST;
  }

  INLINE Source decode(Key key) const {
    if (HOLES != NO_HOLES) key = (key - (Key)holes_first) & HIGHEST;
    if (HOLES == NODATA_HOLES) key = key == HIGHEST ? (Key)nodata : key + (key >= (Key)nodata);
    const Key bits = key ^ (Key)flip;
    if (HOLES != NAN_HOLES) return bits;
    constexpr Key QUIET_NAN = INFINITY_BITS | INFINITY_BITS >> 1;
    return key == HIGHEST ? QUIET_NAN : bits ^ (bits & SIGN ? SIGN : HIGHEST);
  }

  INLINE Key read(Address address) const {
    return encode(CONSTANT && address < 0 ? (Key)cval : __ldg((const Source*)address));
  }
};

INLINE bool is_hole(Key key) { return HOLES != NO_HOLES && key == HIGHEST; }

// How the thread blocks of a launch divide a sheet. Each owns a box of outputs.
struct Boxes {
  Divisor across, down, per_sheet;
};

// The box of outputs that this thread block owns. It may reach beyond the target.
struct Box {
  const Frame& frame;
  Address source;
  Source* target;
  // The target indices of the first corner.
  i64 z, y, x;

  // Neighbouring thread blocks lie side by side along x, or along y if `y_first`.
  INLINE Box(const Source* sources, Source* targets, const Frame& frame, const Boxes& boxes, int depth, int height,
             int width, bool y_first = false)
      : frame(frame) {
    unsigned unit = blockIdx.x;
    const Offsets sheet = frame.locate(unit, boxes.per_sheet);
    source = (Address)(sources + sheet.source);
    target = targets + sheet.target;
    if (y_first) y = (i64)boxes.down.peel(unit) * height;
    x = (i64)boxes.across.peel(unit) * width;
    if (!y_first) y = (i64)boxes.down.peel(unit) * height;
    z = (i64)unit * depth;
  }

  // The parts of a source address. Positions count from the first corner of the first output's window.
  INLINE i64 row(int dz, int dy) const {
    return bytes_along(frame.z, z + frame.z.shift + dz) + bytes_along(frame.y, y + frame.y.shift + dy);
  }

  INLINE Address column(int dx) const { return source + bytes_along(frame.x, x + frame.x.shift + dx); }

  // How many of the box's planes, rows and columns lie in the target, up to a number that no box exceeds.
  INLINE int planes() const { return min(frame.z.target_size - z, 1ll << 30); }
  INLINE int rows() const { return min(frame.y.target_size - y, 1ll << 30); }
  INLINE int columns() const { return min(frame.x.target_size - x, 1ll << 30); }

  INLINE Source* output(int dz, int dy, int dx) const {
    return target + (z + dz) * frame.z.target_stride + (y + dy) * frame.y.target_stride +
           (x + dx) * frame.x.target_stride;
  }
};
