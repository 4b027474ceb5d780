"""The parsers that stand between stored bytes and nvCOMP, against numcodecs and zarr-python."""

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from haloconv.array_io.zarr.shards import ABSENT, Sharding
from haloconv_workers.codecs.containers import BloscForm, leave_shuffled, parse_blosc, parse_zstd
from tests.emulator.streams import decode_stream, encode_stream


@st.composite
def chunks(draw):
    """Values that compress well, badly or not at all."""
    rng, size = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([1, 70, 1000, 20_001, 150_000]))
    dtype = np.dtype(draw(st.sampled_from(["u1", "u2", "u4", "u8"])))
    return rng.integers(0, draw(st.sampled_from([1, 30, np.iinfo(dtype).max])), size, dtype)


def ours(values, shuffle, codec="Zstd"):
    """A container as the GPU writes it."""
    form = BloscForm(values.nbytes, min(values.nbytes, 4096), values.itemsize, shuffle, codec)
    blocks = np.split(values.view("u1"), range(form.block, values.nbytes, form.block))
    plain = b"".join((block.reshape(-1, values.itemsize).T if shuffle else block).tobytes() for block in blocks)
    streams = [min(plain[a : a + n], encode_stream(codec, plain[a : a + n]), key=len) for a, n, _ in zip(*form.cuts())]
    sizes = np.array([[len(stream) for stream in streams]])
    offsets, totals = form.arrange(sizes)
    buffer = np.zeros(totals[0], np.uint8)
    for offset, stream in zip(offsets[0], streams):
        buffer.data[offset : offset + len(stream)] = stream
    form.write_headers(buffer, np.zeros(1, int), sizes)
    return buffer.tobytes()


ENCODERS = {
    "zstd": numcodecs.Zstd(1).encode,
    "zstd-9": numcodecs.Zstd(9).encode,
    "blosc": numcodecs.Blosc("zstd", 1, 1).encode,
    "blosc-5": numcodecs.Blosc("zstd", 5, 0, 5000).encode,
    "blosc-lz4": numcodecs.Blosc("lz4", 5, 1).encode,
    "ours-lz4": lambda values: ours(values, True, "LZ4"),
    "ours": lambda values: ours(values, True),
    "ours-unshuffled": lambda values: ours(values, False),
}


def decoded(name, content, like):
    """As the GPU would decode it, with a neighbour on each side; None if it is left to the CPU."""
    buffer = np.frombuffer(b"abc" + content + b"\xff" * 16, np.uint8)
    place = buffer, np.array([3]), np.array([len(content)]), like.nbytes
    codec = "LZ4" if name.endswith("lz4") else "Zstd"
    streams, usable, shuffled = (
        parse_zstd(*place) if name.startswith("zstd") else parse_blosc(*place, like.itemsize, codec)
    )
    if not usable[0]:
        assert not streams.size.size
        return None
    assert streams.offset.min() >= 3
    assert (streams.offset + streams.size).max() <= 3 + len(content)
    order, parts = np.argsort(streams.position), []
    np.testing.assert_array_equal(np.cumsum([0, *streams.length[order]]), [*streams.position[order], like.nbytes])
    for _, offset, size, _, length, raw in zip(*streams.where(order)):
        stream = buffer[offset : offset + size].tobytes()
        parts.append(stream if raw else decode_stream(codec, stream, int(length)))
        if parts[-1] is None:
            return None
    return unshuffled(b"".join(parts), shuffled[0], like.itemsize)


def unshuffled(content, block, itemsize):
    blocks = np.split(np.frombuffer(content, np.uint8), range(block, len(content), block)) if block else []
    return b"".join(part.reshape(itemsize, -1).T.tobytes() for part in blocks) or content


@settings(max_examples=60)
@given(chunks(), st.sampled_from(["zstd", "lz4"]), st.integers(0, 2), st.sampled_from([0, 5001]), st.booleans())
def test_blosc_can_leave_the_shuffle_to_the_gpu(values, name, shuffle, size, as_bytes):
    codec = numcodecs.Blosc(name, 1, shuffle, size)
    content = memoryview(bytearray(codec.encode(values.view("u1") if as_bytes else values)))
    block = leave_shuffled(content, values.itemsize)
    assert unshuffled(codec.decode(content), block, values.itemsize) == values.tobytes()


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=30)
@given(values=chunks())
def test_sound_chunks_decode(name, values):
    content = ENCODERS[name](values)
    assert decoded(name, content, values) == values.tobytes()
    if name.startswith("ours"):
        assert numcodecs.Blosc().decode(content) == values.tobytes()


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=60)
@given(values=chunks(), cut=st.floats(0, 1, exclude_max=True), at=st.integers(0, 60), bit=st.integers(0, 7))
def test_damage_passes_no_more_silently_than_on_the_cpu(name, values, cut, at, bit):
    content = ENCODERS[name](values)
    assert decoded(name, content[: int(cut * len(content))], values) is None
    altered = bytearray(content)
    altered[at % len(content)] ^= 1 << bit
    if (found := decoded(name, bytes(altered), values)) is not None:
        assert found == (numcodecs.Zstd() if name.startswith("zstd") else numcodecs.Blosc()).decode(altered)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("zstd", numcodecs.Zstd(1, checksum=True).encode),
        ("zstd", lambda v: ENCODERS["zstd"](v[:500]) + ENCODERS["zstd"](v[500:])),
        ("blosc", numcodecs.Blosc("lz4").encode),
        ("blosc-lz4", numcodecs.Blosc("zstd").encode),
        ("blosc", numcodecs.Blosc("zstd", 1, 2).encode),
    ],
)
def test_unusual_chunks_are_left_to_the_cpu(name, encode):
    values = np.arange(1000, dtype="u2") // 9
    assert decoded(name, encode(values), values) is None


@settings(max_examples=30)
@given(counts=st.lists(st.integers(1, 3), min_size=1, max_size=3), first=st.booleans(), seed=st.integers(0, 99))
def test_shard_indices_are_zarr_pythons(counts, first, seed):
    rng, store = np.random.default_rng(seed), {}
    values = rng.integers(0, 3, counts, np.uint8)
    values.flat[0] = 7
    shards = {"shape": tuple(counts), "index_location": "start" if first else "end"}
    zarr.create_array(store, data=values, chunks=(1,) * len(counts), shards=shards, compressors=None)
    shard = next(content.to_bytes() for key, content in store.items() if key != "zarr.json")
    sharding = Sharding(tuple(counts), first)
    index = shard[slice(*sharding.index_range)]
    places = {i: tuple(row) for i in np.ndindex(*counts) if (row := sharding.parse(index)[i].tolist())[0] != ABSENT}
    assert {i: shard[a : a + n] for i, (a, n) in places.items()} == {
        i: bytes([v]) for i, v in np.ndenumerate(values) if v
    }
    assert sharding.encode_index(places) == index
    altered = bytearray(index)
    altered[rng.integers(len(index))] ^= 1 << rng.integers(8)
    for damaged in (index[: rng.integers(len(index))], bytes(altered)):
        with pytest.raises(ValueError, match=r"too few|checksum"):
            sharding.parse(damaged)
