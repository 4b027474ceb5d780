"""The common ways to encode a chunk: little-endian C order, one compressor, and perhaps a checksum."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from haloconv.base.crc import crc32c

Content = bytes | memoryview
C = TypeVar("C", bytes, memoryview)

_SHUFFLES = {"none": "noshuffle", "byte": "shuffle", "bit": "bitshuffle"}
_BLOSC = ("zstd", "lz4", "lz4hc", "zlib", "blosclz")
_LEVELS = {"blosc": range(10), "zstd": range(-131072, 23), "gzip": range(-1, 10), "zlib": range(-1, 10)}
_BLOSC_BLOCK = 512 << 10
"""Left to itself, Blosc cuts level 1 into blocks of 32 KiB, which encode more slowly and compress worse."""
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
INDEX_CODECS = [_LITTLE, {"name": "crc32c"}]


class Compression(NamedTuple):
    name: str = "blosc-zstd"
    level: int = 1
    shuffle: str = "byte"
    checksum: bool = False

    def __str__(self) -> str:
        level = "" if self.name == "none" else f" level {self.level}"
        shuffle = f", {self.shuffle} shuffle" if self.is_blosc and self.shuffle != "none" else ""
        checksum = ", crc32c" if self.checksum else ""
        return f"{'uncompressed' if self.name == 'none' else self.name}{level}{shuffle}{checksum}"

    @property
    def is_blosc(self) -> bool:
        return self.name.startswith("blosc-")

    def v2(self) -> dict[str, Any] | None:
        if self.is_blosc:
            shuffle = list(_SHUFFLES).index(self.shuffle)
            return {
                "id": "blosc",
                "cname": self.name[6:],
                "clevel": self.level,
                "shuffle": shuffle,
                "blocksize": _BLOSC_BLOCK,
            }
        return None if self.name == "none" else {"id": self.name, "level": self.level}

    def v3(self, itemsize: int) -> list[dict[str, Any]]:
        settings: dict[str, Any] = {"level": self.level, **({"checksum": False} if self.name == "zstd" else {})}
        if self.is_blosc:
            shuffle = _SHUFFLES[self.shuffle]
            settings = {
                "cname": self.name[6:],
                "clevel": self.level,
                "shuffle": shuffle,
                "typesize": itemsize,
                "blocksize": _BLOSC_BLOCK,
            }
        compressor = [] if self.name == "none" else [{"name": self.name.partition("-")[0], "configuration": settings}]
        return [_LITTLE, *compressor, *([{"name": "crc32c"}] if self.checksum else [])]

    @classmethod
    def of(cls, name: str, settings: Mapping[str, Any]) -> Compression | None:
        """Read a compressor's metadata in either format. Returns None for one that haloconv doesn't write."""
        if name == "blosc" and settings.get("cname", "lz4") in _BLOSC:
            by_value: dict[Any, str] = {
                **{long: short for short, long in _SHUFFLES.items()},
                **dict(enumerate(_SHUFFLES)),
            }
            shuffle = by_value.get(settings.get("shuffle"), "byte")
            found = cls(f"blosc-{settings.get('cname', 'lz4')}", settings.get("clevel", 5), shuffle)
        elif name in ("zstd", "gzip", "zlib"):
            found = cls(name, settings.get("level", 1), "none")
        else:
            return None
        return found if type(found.level) is int and found.level in _LEVELS[name] else None


UNCOMPRESSED = Compression("none", 0, "none")


def named(codec: Any) -> tuple[str, Mapping[str, Any]]:
    """A format 3 extension's name and settings."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def common_v3(codecs: Sequence[Any]) -> Compression | None:
    (first, layout), *rest = map(named, codecs)
    if first != "bytes" or layout.get("endian", "little") != "little":
        return None
    checksum = bool(rest) and rest[-1][0] == "crc32c"
    rest = rest[:-1] if checksum else rest
    compression = UNCOMPRESSED if not rest else Compression.of(*rest[0]) if len(rest) == 1 else None
    return compression and compression._replace(checksum=checksum)


def common_v2(metadata: Mapping[str, Any]) -> Compression | None:
    if metadata.get("filters") or metadata.get("order", "C") != "C" or str(metadata["dtype"]).startswith(">"):
        return None
    compressor = metadata.get("compressor")
    return Compression.of(compressor["id"], compressor) if compressor else UNCOMPRESSED


def checksum(content: Content) -> bytes:
    return struct.pack("<I", crc32c(content))


def without_checksum(content: Content) -> memoryview:
    body = memoryview(content)[:-4]
    if content[-4:] != checksum(body):
        raise ValueError("its checksum is wrong")
    return body


def whole_blosc(content: C, size: int | None = None) -> C:
    """The container without any trailing bytes. Blosc itself trusts the header, and crashes on a short buffer."""
    if len(content) < 16:
        raise ValueError(f"it has {len(content)} bytes, too few for a Blosc header")
    decoded, _, stored = struct.unpack_from("<III", content, 4)
    if not 16 <= stored <= len(content):
        raise ValueError(f"it has {len(content)} bytes, and its header says {stored}")
    if size not in (None, decoded):
        raise ValueError(f"it holds {decoded} bytes, not {size}")
    return content[:stored]


def _inflated(content: Content, most: int) -> bytes:
    """Decompress zlib or gzip, whose members may follow each other. It stops just beyond `most` bytes."""
    result = b""
    while content and len(result) <= most:
        member = zlib.decompressobj(zlib.MAX_WBITS | 32)
        result += member.decompress(content, most + 1 - len(result))
        if not member.eof and len(result) <= most:
            raise ValueError("it is cut short")
        content = member.unused_data.lstrip(b"\0")
    return result


def _stated_zstd_size(content: Content) -> int | None:
    """What the header of the first frame says it decodes to, if it says. See RFC 8878, section 3.1.1.1."""
    if len(content) < 6 or content[:4] != b"\x28\xb5\x2f\xfd":
        return None
    flags = content[4]
    single_segment = flags >> 5 & 1
    width = (single_segment, 2, 4, 8)[flags >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    size = int.from_bytes(content[start : start + width], "little")
    return None if not width else size + 256 if width == 2 else size


def check_expansion(name: str, content: Content, most: int) -> None:
    """Raise ValueError if a compressor's content decodes to over `most` bytes, without allocating more than that."""
    import numcodecs

    if name in ("gzip", "zlib"):
        too_large = len(_inflated(content, most)) > most
    elif name in ("blosc", "lz4"):
        too_large = int.from_bytes(content[4:8] if name == "blosc" else content[:4], "little") > most
    elif name == "zstd":
        try:
            numcodecs.Zstd().decode(content, np.empty(most, np.uint8))
        except (ValueError, RuntimeError) as error:
            too_large = "too small" in str(error)
        else:
            too_large = False
    else:
        return
    if too_large:
        raise ValueError("it expands far beyond its size")


def decode(content: Content, compression: Compression, out: Any) -> None:
    """Fill a contiguous array, and allocate no more than its size.

    Raises ValueError, or the decompressor's own error, for damaged content.
    """
    import numcodecs

    content = without_checksum(content) if compression.checksum else content
    if compression.is_blosc:
        numcodecs.Blosc().decode(whole_blosc(memoryview(content), out.nbytes), out)
        return
    if compression.name == "zstd":
        if _stated_zstd_size(content) == out.nbytes:
            numcodecs.Zstd().decode(content, out)
            return
        check_expansion("zstd", content, out.nbytes)
        content = numcodecs.Zstd().decode(content)
    elif compression.name != "none":
        content = _inflated(content, out.nbytes)
    if len(content) != out.nbytes:
        raise ValueError(f"it holds {'more' if len(content) > out.nbytes else 'fewer'} bytes than {out.nbytes}")
    out.reshape(-1).view(np.uint8)[:] = memoryview(content)


def first_unknown(metadata: Mapping[str, Any]) -> str | None:
    """The name of a codec in an array's metadata that isn't installed."""
    import numcodecs.registry
    import zarr.registry

    def is_in_numcodecs(name: str) -> bool:
        return name in numcodecs.registry.codec_registry or name in numcodecs.registry.entries

    if metadata.get("zarr_format") == 2:
        names = [codec["id"] for codec in (*(metadata.get("filters") or ()), metadata.get("compressor")) if codec]
        return next((name for name in names if not is_in_numcodecs(name)), None)
    for name, settings in map(named, metadata.get("codecs") or ()):
        try:
            zarr.registry.get_codec_class(name)
        except (KeyError, ValueError):
            return name
        if name.startswith("numcodecs.") and not is_in_numcodecs(name.removeprefix("numcodecs.")):
            return name
        if name == "sharding_indexed" and (inner := first_unknown(settings)):
            return inner
    return None
