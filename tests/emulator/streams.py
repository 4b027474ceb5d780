"""zstd frames and bare LZ4 blocks, as nvCOMP makes and takes them."""

import numcodecs


def encode_stream(codec, content):
    # numcodecs puts the length before an LZ4 block.
    return numcodecs.Zstd(1).encode(content) if codec == "Zstd" else numcodecs.LZ4().encode(content)[4:]


def decode_stream(codec, content, length):
    """None unless it decodes to exactly `length` bytes."""
    try:
        if codec == "Zstd":
            values = numcodecs.Zstd().decode(content)
        else:
            values = numcodecs.LZ4().decode(length.to_bytes(4, "little") + content)
    except RuntimeError:
        return None
    return values if len(values) == length else None
