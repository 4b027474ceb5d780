"""Finds and checks the compressed streams in many encoded chunks at once, and lays out Blosc containers.

A Blosc container is a 16-byte header, the offset of each block, and the blocks. A block is one stream, or one for
each byte of the dtype; a stream is its length and then a zstd frame or an LZ4 block, or the bytes themselves
if they didn't shrink.

The parsers read no byte outside the buffer, whatever it holds. A chunk that is damaged, or merely unusual, comes back
as not usable: the CPU then decodes it, or says what is wrong.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import Flags, Numbers
from haloconv_workers.cuda.nvcomp import Codec

Bytes = NDArray[np.uint8]

HEADER_BYTES = 16
_SHUFFLE = 1
_COPIED = 2
_BIT_SHUFFLE = 4
_RESERVED = 8
_UNSPLIT = 16
_CODEC_FLAGS = {"LZ4": 1 << 5, "Zstd": 4 << 5}
_LEAST_SPLIT = 128
_MAGIC = 0xFD2FB528
_MOST_BLOCK = 128 << 10
_LEAST_BLOCK = 256
"""Containers and frames cut finer than this, on average, are unusual."""


class Streams(NamedTuple):
    """Each is `size` bytes at `offset` of the buffer, and decodes to `length` bytes at `position` of its chunk."""

    chunk: Numbers
    offset: Numbers
    size: Numbers
    position: Numbers
    length: Numbers
    raw: Flags

    def where(self, mask: Flags) -> Streams:
        return Streams._make(column[mask] for column in self)

    @classmethod
    def joined(cls, parts: Iterable[Streams]) -> Streams:
        return cls._make(map(np.concatenate, zip(*parts)))


class Parsed(NamedTuple):
    streams: Streams
    usable: Flags
    shuffled: Numbers
    """For each chunk, the size of the blocks within which its bytes are shuffled, or 0."""

    def moved(self, chunks: int, offset: int) -> Parsed:
        """These chunks within a larger buffer, in which this one follows this many chunks and begins at `offset`."""
        streams = self.streams
        return self._replace(streams=streams._replace(chunk=streams.chunk + chunks, offset=streams.offset + offset))

    @classmethod
    def joined(cls, parts: list[Parsed]) -> Parsed:
        streams, usable, shuffled = zip(*parts)
        return cls(Streams.joined(streams), np.concatenate(usable), np.concatenate(shuffled))


def _words(buffer: Bytes) -> NDArray[np.uint32]:
    """The little-endian 32-bit number at every byte."""
    return np.ndarray((buffer.size - 3,), "<u4", buffer.data, strides=(1,))


def _read(buffer: Bytes, at: Numbers) -> Numbers:
    """Nonsense beyond the end, which the callers' own checks of extent reject. The buffer has 4 spare bytes."""
    return _words(buffer)[np.minimum(at, buffer.size - 4)].astype(np.int64)


def _sound_frames(buffer: Bytes, streams: Streams) -> Flags:
    """Whether each stream is exactly one zstd frame of the right length, with no checksum or dictionary."""
    start = streams.offset
    end = streams.offset + streams.size
    descriptor = _read(buffer, start + 4) & 255
    single = descriptor >> 5 & 1
    kind = descriptor >> 6
    width = np.where(kind, 1 << kind, single)
    at = start + 6 - single
    stated = (_read(buffer, at) & (1 << 8 * np.minimum(width, 4)) - 1) + 256 * (kind == 1)
    sound: Flags = (
        (_read(buffer, start) == _MAGIC) & (descriptor & 15 == 0) & ((width == 0) | (stated == streams.length))
    )
    sound &= (width < 8) | (_read(buffer, at + 4) == 0)
    at = at + width
    going = np.flatnonzero(sound)
    # The least and the most that the blocks so far can decode to.
    least, most = np.zeros((2, at.size), np.int64)
    for _ in range(2 + int(streams.length.max(initial=0)) // _LEAST_BLOCK):
        if not going.size:
            break
        header = _read(buffer, at[going]) & 0xFFFFFF
        kind = header >> 1 & 3
        size = header >> 3
        at[going] += 3 + np.where(kind == 1, 1, size)
        least[going] += size * (kind != 2)
        most[going] += np.where(kind == 2, _MOST_BLOCK, size)
        sound[going] = (kind != 3) & (size <= _MOST_BLOCK) & (at[going] <= end[going])
        going = going[sound[going] & (header & 1 == 0)]
    sound[going] = False
    sound &= (at == end) & (least <= streams.length) & (streams.length <= most)
    return sound


def _checked(codec: Codec, buffer: Bytes, streams: Streams, usable: Flags, shuffled: Numbers) -> Parsed:
    # An LZ4 block has no header to check.
    if codec == "Zstd":
        frames = streams.where(~streams.raw & usable[streams.chunk])
        usable[frames.chunk[~_sound_frames(buffer, frames)]] = False
    return Parsed(streams.where(usable[streams.chunk]), usable, shuffled * usable)


def parse_zstd(buffer: Bytes, offsets: Numbers, sizes: Numbers, length: int) -> Parsed:
    """Chunks that are one frame each, and decode to `length` bytes."""
    zeros = np.zeros_like(offsets)
    streams = Streams(np.arange(offsets.size), offsets, sizes, zeros, zeros + length, zeros > 0)
    return _checked("Zstd", buffer, streams, sizes > 0, zeros)


def parse_blosc(buffer: Bytes, offsets: Numbers, sizes: Numbers, length: int, itemsize: int, codec: Codec) -> Parsed:
    """Containers that decode to `length` bytes. Those of another codec are unusual."""
    first, decoded, block, stored = (_read(buffer, offsets + at) for at in range(0, HEADER_BYTES, 4))
    flags = first >> 16 & 255
    typesize = first >> 24
    usable = (first & 0xFFFF == 0x0102) & (decoded == length) & (stored >= HEADER_BYTES) & (stored <= sizes)
    usable &= (flags & _RESERVED == 0) & (typesize > 0) & (block > 0) & (block <= length)
    copied = usable & (flags & _COPIED > 0)
    usable[copied] = stored[copied] == HEADER_BYTES + length
    blocks = -(-length // np.maximum(block, 1))
    regular = (flags & (0xE0 | _BIT_SHUFFLE) == _CODEC_FLAGS[codec]) & (typesize == itemsize) & (block % itemsize == 0)
    usable &= copied | (regular & (block >= min(length, _LEAST_BLOCK)) & (HEADER_BYTES + 4 * blocks <= stored))

    whole = np.flatnonzero(usable & copied)
    lengths = np.full(whole.size, length)
    found = [Streams(whole, offsets[whole] + HEADER_BYTES, lengths, 0 * whole, lengths, whole >= 0)]
    counts = blocks * (usable & ~copied)
    chunk = np.repeat(np.arange(offsets.size), counts)
    index = np.arange(chunk.size) - (np.cumsum(counts) - counts)[chunk]
    start = offsets[chunk]
    end = (offsets + stored)[chunk]
    at = start + _read(buffer, start + HEADER_BYTES + 4 * index)
    position = index * block[chunk]
    usable[chunk[at < start + HEADER_BYTES + 4 * blocks[chunk]]] = False
    extent = np.minimum(block[chunk], length - position)
    splits = np.where((flags[chunk] & _UNSPLIT == 0) & is_split(extent, block[chunk], itemsize), itemsize, 1)
    for split in range(int(splits.max(initial=0))):
        size = _read(buffer, at)
        each = extent // splits
        streams = Streams(chunk, at + 4, size, position + split * each, each, size == each).where(split < splits)
        at = at + 4 + size
        usable[chunk[(split < splits) & ((at > end) | (size == 0) | (size > each))]] = False
        found.append(streams)
    shuffled = block * ((flags & _SHUFFLE > 0) & ~copied & (itemsize > 1))
    return _checked(codec, buffer, Streams.joined(found), usable, shuffled)


def leave_shuffled(container: memoryview, itemsize: int) -> int:
    """Mark a container so that Blosc leaves its bytes shuffled. Returns the size of its blocks, or else 0."""
    if len(container) < HEADER_BYTES or container[2] & (_SHUFFLE | _COPIED | _BIT_SHUFFLE) != _SHUFFLE:
        return 0
    block = int.from_bytes(container[8:12], "little")
    if container[3] != itemsize or block % itemsize:
        return 0
    container[2] ^= _SHUFFLE
    return block


def is_split(extent: Numbers, block: Numbers | int, itemsize: int) -> Flags:
    """Blosc's rule for the blocks that hold one stream for each byte of the dtype, unless the header forbids it."""
    split: Flags = (extent == block) & (extent // itemsize >= _LEAST_SPLIT)
    return split


class BloscForm(NamedTuple):
    """How we cut every chunk of one array."""

    length: int
    block: int
    itemsize: int
    shuffle: bool
    codec: Codec

    def cuts(self) -> tuple[Numbers, Numbers, Flags]:
        """Each stream's position and length, and whether it starts a block."""
        starts = np.arange(0, self.length, self.block)
        extents = np.minimum(self.block, self.length - starts)
        splits = np.where(self.shuffle & is_split(extents, self.block, self.itemsize), self.itemsize, 1)
        lengths = np.repeat(extents // splits, splits)
        positions = np.cumsum(lengths) - lengths
        return positions, lengths, positions % self.block == 0

    def arrange(self, sizes: Numbers) -> tuple[Numbers, Numbers]:
        """From stream sizes as [chunk][stream]: their offsets within their containers, and the containers' sizes."""
        ends = HEADER_BYTES + 4 * -(-self.length // self.block) + np.cumsum(sizes + 4, axis=1)
        return ends - sizes, ends[:, -1]

    def write_headers(self, buffer: Bytes, starts: Numbers, sizes: Numbers) -> None:
        """Fill in all but the streams themselves, for containers at `starts` of the buffer."""
        (offsets, totals) = self.arrange(sizes)
        words = _words(buffer)
        opens = self.cuts()[2]
        flags = _CODEC_FLAGS[self.codec] | (_SHUFFLE if self.shuffle else _UNSPLIT)
        words[starts] = 0x0102 | flags << 16 | self.itemsize << 24
        words[starts + 4] = self.length
        words[starts + 8] = self.block
        words[starts + 12] = totals
        words[starts[:, None] + HEADER_BYTES + 4 * np.arange(opens.sum())] = offsets[:, opens] - 4
        words[starts[:, None] + offsets - 4] = sizes
