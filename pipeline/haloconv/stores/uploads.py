"""Uploads a file to a bucket, where it appears only once all of it has arrived.

S3 keeps the parts of an unfinished upload for ever, out of sight and at a price. So each upload has a *note*, an object
that is written before the upload begins and is removed once it has ended. A later run aborts the upload of any note
that a kill has left.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from haloconv.base.documents import parse_json
from haloconv.base.ordered import ordered_map
from haloconv.stores.remote import Remote
from haloconv.stores.stored_file import StoredFile

PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
"""S3's limit. The parts of a file with over 168 GB are larger."""
_BYTES_UNDER_WAY = 64 << 20

logger = logging.getLogger("haloconv")


def _md5(content: bytes) -> str:
    """The digest by which the server refuses a part that was changed on its way."""
    return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


def _send_parts(path: str, target: Remote, upload: str, sent: Callable[[float], None]) -> list[dict[str, Any]]:
    """Send a file in parts, and return the list of those that completes the upload."""
    size = os.path.getsize(path)
    part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
    offsets = range(0, size, part_bytes)

    def send(offset: int) -> dict[str, Any]:
        with open(path, "rb") as file:
            file.seek(offset)
            content = file.read(part_bytes)
        part = {"PartNumber": 1 + offset // part_bytes}
        answer = target.call_s3("upload_part", UploadId=upload, Body=content, ContentMD5=_md5(content), **part)
        return part | {"ETag": answer["ETag"]}

    parts = []
    threads = max(1, _BYTES_UNDER_WAY // part_bytes)
    with ThreadPoolExecutor(threads) as pool, contextlib.closing(ordered_map(pool, threads, send, offsets)) as answers:
        for part in answers:
            parts.append(part)
            sent(len(parts) / len(offsets))
    return parts


@contextlib.contextmanager
def uploading(
    path: str, file: StoredFile, note: StoredFile, sent: Callable[[float], None]
) -> Iterator[Callable[[], None]]:
    """Send as much of a local file as can be sent unseen, and give a function that makes it appear. Raises OSError.

    If that function isn't called, nothing stays in the bucket. `sent` is told what share has been sent, and may raise.
    """
    assert isinstance(file.store, Remote)
    folder = file.store
    if not folder.is_s3 or os.path.getsize(path) <= PART_BYTES:
        # Google's uploads expire by themselves.
        yield lambda: folder.put_file(path, file.key)
        return
    target = folder.at(file.name)
    note.store.write(note.key, json.dumps({"url": target.name}).encode(), True)
    try:
        upload = target.call_s3("create_multipart_upload")["UploadId"]
        note.store.write(note.key, json.dumps({"url": target.name, "upload": upload}).encode(), True)
        parts = {"Parts": _send_parts(path, target, upload, sent)}

        def complete() -> None:
            target.call_s3("complete_multipart_upload", UploadId=upload, MultipartUpload=parts)
            note.store.remove([note.key])

        yield complete
    finally:
        # If the bucket fails here too, the note stays for the next run.
        with contextlib.suppress(OSError):
            abort_noted(note)


def _unfinished_uploads(target: Remote) -> list[str]:
    bucket, _, key = target.name.partition("://")[2].partition("/")
    listing = target.at(f"s3://{bucket}").call_s3("list_multipart_uploads", Prefix=key)
    return [upload["UploadId"] for upload in listing.get("Uploads", ()) if upload["Key"] == key]


def abort_noted(note: StoredFile) -> None:
    """Abort the upload that a note stands for, and remove the note. Raises OSError."""
    assert isinstance(note.store, Remote)
    if (content := note.store.read(note.key)) is None:
        return
    # A damaged note names no upload.
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        noted = parse_json(content)
        target = note.store.at(noted["url"])
        try:
            # A run that was killed as it began the upload had yet to learn its name.
            for upload in [noted["upload"]] if "upload" in noted else _unfinished_uploads(target):
                with contextlib.suppress(FileNotFoundError):
                    target.call_s3("abort_multipart_upload", UploadId=upload)
        except PermissionError as denial:
            logger.warning(
                f"An unfinished upload to {target.name} may still take space, and can't be aborted "
                f"({denial.strerror}). Let the bucket's owner abort it."
            )
    note.store.remove([note.key])
