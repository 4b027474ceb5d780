"""What the formats of a table share."""

from __future__ import annotations

import collections
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from haloconv.outputs.formats.file_format import FileContent, FileFormat, is_utf8
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.tables import Column, Table
from haloconv.settings.output import Output
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_IMAGE_KEYS = ("dtype", "nodata")


class TableFormat(FileFormat):
    """A format whose file holds the rows of one table, and no image."""

    dtypes = ()

    @abstractmethod
    def write_table(self, path: str, table: Table, spec: Output, provenance: dict[str, Any]) -> None:
        """Write a new file, with memory that doesn't grow with the table."""

    @abstractmethod
    def read_numbers(self, path: str, columns: int) -> Iterator[Array]:
        """This many leading columns of a file, as float64, in batches that have one line for each column."""

    def write(self, path: str, content: FileContent) -> None:
        assert content.table is not None
        self.write_table(path, content.table, content.spec, content.provenance)

    def check_table(self, spec: Output, columns: Sequence[Column], where: Callable[[str], str]) -> None:
        """Raise JobError unless a table with these columns can be written with these settings."""
        self.module()
        self.check_settings(spec, where)
        for key in _IMAGE_KEYS:
            if getattr(spec, key) is not None:
                cause = f"this key is for images, and {self.title} holds a table."
                raise JobError(cause, "Leave the key out.", where(f"output.{key}"))
        for name, count in collections.Counter(column.name for column in columns).items():
            if count > 1:
                cause = f'the table has {count} columns named "{name}".'
                raise JobError(cause, "Rename the result or the axis that has this name.", where("output"))
        for column in columns:
            if not is_utf8(f"{column.name}{column.unit}{column.description}"):
                cause = f"the name or the unit of the column {column.name!a} is not valid Unicode."
                raise JobError(cause, "Correct it in the input.", where("output"))

    def arrange(self, request: ImageRequest) -> OutputImage:
        return self.arrange_in_file(request)

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        raise JobError(
            f"the path's suffix asks for {self.title}, which holds a table, and the result is an image.",
            "End the steps with peaks or reduce to get a table, or end the path in .zarr, .ome.tif, .fits or .nc.",
            request.where("output"),
        )
