"""Lets only a run's own processes connect to the scheduler, workers and nannies that it starts.

Whoever can connect to one of them can run code as the user. So each run makes a key with a self-signed certificate, and
both ends of every connection must prove that they hold that key (mutual TLS). The key lies in one file that only the
user can read. Other processes are given the file's path, never its content.

Dask also opens an HTTP port for each scheduler and worker, which serves logs and task names to anyone and has no
setting to turn it off. The classes here leave it out.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import shlex
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distributed import Scheduler, Security, Worker

from haloconv_workers.core.errors import JobError

_VALIDITY = datetime.timedelta(days=3650)
"""How long before and after now a certificate is valid. Neither a node's wrong clock nor a long run may void it."""


class PrivateScheduler(Scheduler):
    """A Dask scheduler with no HTTP port."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class PrivateWorker(Worker):
    """A Dask worker with no HTTP port."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


def _new_key_and_certificate() -> bytes:
    """A private key and its self-signed certificate, as PEM text.

    Dask's `Security.temporary` makes an RSA key, which is slow, and a certificate that a node rejects while its clock
    is behind.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "haloconv run")])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _VALIDITY,
        not_valid_after=now + _VALIDITY,
    )
    certificate = builder.sign(key, SHA256()).public_bytes(Encoding.PEM)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate


@contextlib.contextmanager
def _private_file(folder: str, content: bytes) -> Iterator[str]:
    """Give the path of a temporary file that only the user can read. Raises OSError."""
    # Dask takes a path with a line break for the key itself, and a batch system may take it for a directive.
    if not folder.isprintable():
        raise OSError("its name is not one line of text")
    descriptor, path = tempfile.mkstemp(prefix=".haloconv-key-", suffix=".pem", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            if os.fstat(descriptor).st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise OSError("its file system lets other users read every file")
            file.write(content)
        yield path
    finally:
        Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def run_key(folders: Sequence[str], remedy: str) -> Iterator[str]:
    """Give the path of a new key file, in the first of `folders` that can keep it private. It is removed at the end.

    Raises JobError, which ends with `remedy`, if no folder can.
    """
    content = _new_key_and_certificate()
    faults = []
    with contextlib.ExitStack() as stack:
        for folder in folders:
            try:
                path = stack.enter_context(_private_file(folder, content))
            except OSError as error:
                faults.append(f"in {folder!r} ({error.strerror or error})")
            else:
                yield path
                return
    raise JobError(f"The key that protects the run's workers can't be kept {' or '.join(faults)}.", remedy)


def mutual_tls(key_file: str) -> Security:
    """Dask's settings for a process that presents this key, and trusts no other."""
    files = {f"tls_{role}_{part}": key_file for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=key_file, **files)


def worker_arguments(key_file: str) -> list[str]:
    """The arguments, quoted for a shell, that make `dask worker` and its nanny private to a run."""
    path = shlex.quote(key_file)
    return [
        *("--tls-ca-file", path, "--tls-cert", path, "--tls-key", path),
        *("--no-dashboard", "--worker-class", f"{__name__}.{PrivateWorker.__name__}"),
    ]
