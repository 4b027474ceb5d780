"""Lets the soak treat outputs in a bucket as it does those in a folder, by keeping the two alike between runs."""

import contextlib
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

PREFIX = "bucket/soak"


class Mirror:
    """The objects of a bucket, as files in a folder."""

    def __init__(self, folder, options):
        import s3fs

        self.folder, self.options = folder, options
        self.fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
        self.known = {}
        """For each key: the object's ETag and date, and the file's date."""

    def output(self, keys):
        return keys | {"path": f"s3://{PREFIX}/{keys['path']}", "storage_options": self.options}

    def push(self):
        """Do to the objects what the soak has done to their files."""
        for key, (_, written) in list(self.known.items()):
            path = self.folder / key
            if not path.exists():
                self.fs.rm_file(f"{PREFIX}/{key}")
                del self.known[key]
            elif path.stat().st_mtime_ns != written:
                self.fs.pipe_file(f"{PREFIX}/{key}", path.read_bytes())
                self.known[key] = self.versions()[key], path.stat().st_mtime_ns

    def versions(self):
        found = self.fs.find(PREFIX, detail=True).items()
        return {name.removeprefix(f"{PREFIX}/"): (info["ETag"], info["LastModified"]) for name, info in found}

    def pull(self):
        """Do to the files what a run has done to their objects."""
        versions = self.versions()
        for key in self.known.keys() - versions.keys():
            (self.folder / key).unlink()
            del self.known[key]
        for key, version in versions.items():
            if key not in self.known or self.known[key][0] != version:
                (path := self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.fs.cat_file(f"{PREFIX}/{key}"))
                self.known[key] = version, path.stat().st_mtime_ns

    def check_no_upload_is_left(self):
        if self.fs.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads"):
            raise SystemExit("A finished job has left an unfinished upload.")


@contextlib.contextmanager
def mirrored(folder):
    """A mirror of a new SeaweedFS server on loopback."""
    from tests.s3 import seaweed

    with tempfile.TemporaryDirectory() as home, seaweed(Path(home)) as options:
        yield Mirror(folder, options)
