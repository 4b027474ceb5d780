"""Tells URLs from paths, and keeps credentials out of messages."""

from __future__ import annotations

import re

BUCKET_SCHEMES = ("s3", "gs", "gcs")


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", path) is not None


def redacted(location: str) -> str:
    """A URL without the user, password and query, which may be credentials. In a bucket, ? and # are part of a key."""
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    if scheme.lower() not in BUCKET_SCHEMES:
        rest = re.split("[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    return f"{scheme.lower()}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")
