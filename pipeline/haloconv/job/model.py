"""A job: what the user wants, the same from Python and from a file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from haloconv.job import files
from haloconv.job.fields import (
    AnyCase,
    ByteCount,
    Count,
    DTypeName,
    Extents,
    Location,
    Model,
    NameOrIndex,
    Number,
    Options,
    Spacings,
    at_least,
    axis_key,
    integer,
    is_list,
    location,
    shown,
)
from haloconv.job.steps import Steps
from haloconv_workers.device import DeviceRequest


class _AtPath(Model):
    path: Location
    """A file or folder, or a URL such as s3://bucket/volume.zarr."""
    storage_options: Options
    """Passed to fsspec for a URL. They are never stored."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, Mapping | cls) else {"path": data}


def _axis_names(value: Any) -> Any:
    return re.findall(r"\w+" if re.search(r"[\s,]", value) else r"\w", value) if isinstance(value, str) else value


def _by_name(value: Any) -> Any:
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else value


def _selection(value: Any) -> Any:
    if isinstance(value, slice):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    return tuple(map(axis_key, value)) if is_list(value) else axis_key(value)


Selection = Annotated[Any, PlainValidator(_selection), WithJsonSchema({"type": ["integer", "string", "array"]})]
_Text = BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)


class Input(_AtPath):
    """A path, or these keys."""

    variable: Annotated[str, _Text] | None = None
    """The array to take from a Zarr group, an xarray store or an HDF5 file."""
    series: Annotated[int, BeforeValidator(at_least(0))] | None = None
    """The image to take from a bioformats2raw store or a TIFF, counted from 0."""
    level: Annotated[int, BeforeValidator(at_least(0))] | None = None
    """The level to take from a pyramid. 0 is the full resolution."""
    hdu: NameOrIndex = None
    """The HDU to take from a FITS file, by number or name."""
    axes: Annotated[tuple[str, ...], BeforeValidator(_axis_names)] | None = None
    """Names for all the axes, in place of the stored ones."""
    voxel_size: Spacings = None
    """Voxel sizes with units, in place of the stored ones."""
    select: Annotated[dict[str, Selection], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """By axis: an index, a range such as "10:20", a channel's name, or a list of indices or names."""
    nodata: Number | None = None
    """A stored value that counts as NaN."""
    missing_chunks: Annotated[Literal["fill", "error"], AnyCase] = "fill"
    """Whether a chunk that isn't stored reads as the fill value, or stops the job."""


class Compressor(Model):
    """A name, or these keys."""

    name: Annotated[
        Literal["none", "zstd", "gzip", "blosc-zstd", "blosc-lz4", "blosc-lz4hc", "blosc-zlib", "blosc-blosclz"],
        BeforeValidator(lambda name: "blosc-zstd" if name == "blosc" else name),
        AnyCase,
    ]
    level: Annotated[int, BeforeValidator(integer), Field(ge=0, le=22)] = 1
    shuffle: Annotated[Literal["byte", "bit", "none"], AnyCase] = "byte"
    """How Blosc reorders values before it compresses them."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        return data if isinstance(data, Mapping | cls) else {"name": data}

    @model_validator(mode="after")
    def _level_exists(self) -> Self:
        if self.level > 9 and self.name != "zstd":
            raise ValueError(f"{self.name} has no level {self.level}. Use 0 to 9.")
        return self


def _or_none(value: Any, parse: Callable[[Any], Any]) -> Any:
    return () if value is False or (isinstance(value, str) and value.lower() == "none") else parse(value)


def _levels(value: Any) -> int | str | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "auto"):
        return value and "auto"
    try:
        return at_least(1)(value)
    except ValueError:
        raise ValueError(f"expected auto or a number of levels from 1, got {shown(value)}.") from None


class Output(_AtPath):
    """A path, or these keys. Those left out follow the input."""

    dtype: DTypeName | None = None
    """By default float32, or float64 for float64 and wide integers."""
    chunks: Extents = None
    shards: Annotated[Extents, WrapValidator(_or_none)] = None
    """A multiple of the chunks, or "none"."""
    compressor: Compressor | None = None
    zarr_format: Annotated[Literal[2, 3], BeforeValidator(integer)] | None = None
    checksum: bool = True
    """Whether chunks in format 3 carry a CRC32C."""
    pyramid: Annotated[Any, PlainValidator(_levels), WithJsonSchema({"type": ["integer", "string"]})] = None
    """The number of levels with the full one, or "auto". The output is then OME-Zarr."""
    overwrite: bool = False
    """Replace another job's output, or compute a finished one again."""


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+=/-]+", text):
        raise ValueError(
            f"{shown(text)} would not stay plain text in a batch script. Use letters, digits and .,:@+=/-_"
        )
    return text


def _line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{shown(text)} is not one line of text. Give each directive as its own entry.")
    return text


_Word = Annotated[str, _Text, AfterValidator(_word)]


class Cluster(Model):
    """Workers from a batch system, one for each batch job."""

    kind: Annotated[Literal["slurm", "pbs", "lsf", "sge"], AnyCase]
    jobs: Count = 1
    cores: Count
    """For each batch job."""
    memory: ByteCount
    """For each batch job."""
    walltime: _Word | None = None
    queue: _Word | None = None
    account: _Word | None = None
    interface: _Word | None = None
    """The network interface on which the scheduler and the workers listen."""
    directives: tuple[Annotated[str, AfterValidator(_line)], ...] = ()
    """More options for the batch system, such as --gres=gpu:1."""
    prologue: tuple[str, ...] = ()
    """Shell commands that run before each worker starts."""
    log_directory: Location | None = None


def _scheduler(value: Any, info: ValidationInfo) -> str:
    is_address = isinstance(value, str) and re.fullmatch(r"[\w.-]+:\d+", value)
    return f"tcp://{value}" if is_address else location(value, info)


class Run(Model):
    """Changes the speed, not the answer."""

    device: Annotated[DeviceRequest, AnyCase] = "auto"
    halos: Annotated[Literal["auto", "overlap", "read"], AnyCase] = "auto"
    """Whether halos come from Dask's map_overlap, or each block reads its own."""
    block: Extents = None
    """What one task computes. It is rounded up to whole shards or chunks."""
    workers: Count | None = None
    """Worker processes to start. By default one for each GPU, or one for every eight cores."""
    threads: Count | None = None
    """Blocks that a worker works on at once."""
    memory: ByteCount | None = None
    """Host memory for each worker."""
    device_memory: ByteCount | None = None
    """GPU memory for each worker."""
    codecs: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"
    """Where zstd and Blosc zstd chunks are decoded and encoded."""
    fsync: bool = True
    """False survives a kill, but not a power cut."""
    scheduler: Annotated[str, BeforeValidator(_scheduler)] | None = None
    """A running Dask scheduler's address, or its scheduler file."""
    cluster: Cluster | None = None

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.scheduler and self.cluster:
            raise ValueError("scheduler and cluster both say where to run. Keep one.")
        return self


class Job(Model):
    """A haloconv job."""

    input: Input
    steps: Steps
    output: Output
    run: Annotated[Run, BeforeValidator(lambda run: {} if run is None else run)] = Field(default_factory=Run)

    _file: str | None = PrivateAttr(None)

    @classmethod
    def load(cls, job: JobLike, overrides: Sequence[str] = ()) -> Job:
        """A job from a YAML, JSON or TOML file, or from a dict. Each override is `key.key=value`."""
        if isinstance(job, Job) and not overrides:
            return job
        path = os.path.expanduser(job) if isinstance(job, str | os.PathLike) else None
        data: Any = job.model_dump(exclude_unset=True) if isinstance(job, Job) else job
        data, faults = files.read(path) if path is not None else (data, [])
        data = files.overridden(data, overrides)
        if isinstance(data, Mapping):
            data = {key: value for key, value in data.items() if key != "$schema"}
        base = path and os.path.dirname(os.path.abspath(path))
        loaded = cls.parse(data, lambda key: _place(path, key), base, faults)
        loaded._file = path
        return loaded

    @property
    def file(self) -> str | None:
        return self._file

    def place(self, key: str) -> str:
        """How messages name a key of this job."""
        return _place(self._file, key)


JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]


def _place(file: str | None, key: str) -> str:
    return ", ".join(filter(None, (file, key.removesuffix(".values")))) or "job"
