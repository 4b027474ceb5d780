"""Tells URLs from paths, and keeps credentials out of messages."""

from __future__ import annotations

import re

BUCKET_SCHEMES = ("s3", "gs", "gcs")

_SCHEME = r"[A-Za-z][A-Za-z0-9+]+(?:::[A-Za-z0-9+]+)*://"
"""A pattern for a URL's scheme. It also matches a chain of schemes in fsspec's form, such as `simplecache::s3://`."""
_WEB_HOST = re.compile(r"(?:[^/?#]*@)?(?:\[[^\]]*\]|[^/?#:@]*)(?::\d*)?(?:[/?#]|$)")


def is_url(path: str) -> bool:
    return re.match(_SCHEME, path) is not None


def has_unusable_credentials(url: str) -> bool:
    """Tell whether a URL has keys before a bucket's name, or a password with an unescaped `/`, `?` or `#`."""
    scheme, _, rest = url.partition("://")
    if "@" not in rest:
        return False
    if scheme.rpartition(":")[2].lower() in BUCKET_SCHEMES:
        bucket = rest.partition("/")[0]
        return not bucket.startswith("arn:") and (":" in bucket or "@" in bucket)
    return not _WEB_HOST.match(rest)


def redacted(location: str) -> str:
    """A URL without the user, password and query, which may be credentials. In a bucket, ? and # are part of a key."""
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    if has_unusable_credentials(location):
        rest = rest.rpartition("@")[2]
    if scheme.lower() not in BUCKET_SCHEMES:
        rest = re.split("[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    return f"{scheme.lower()}://{host.rpartition('@')[2]}{slash}{path}".rstrip("/")


def with_urls_redacted(text: str) -> str:
    """A message without the credentials of any URL in it, however a library has quoted them."""
    return re.sub(rf"""({_SCHEME}\S*?)(?=['",)]*(?:\s|$))""", lambda url: redacted(url[1]), text)
