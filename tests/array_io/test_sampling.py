"""The samples in stored fingerprints keep their values."""

import hashlib

import pytest

from haloconv.array_io.sampling import ObjectSampler
from haloconv.stores.folder import Folder


@pytest.mark.parametrize(
    ("tail_bytes", "content", "sampled"),
    [(3, b"", b""), (3, b"abcde", b"abcde"), (3, b"abcdefgh", b"abcfgh"), (0, b"abc", b"abc"), (0, b"abcd", b"abc")],
)
def test_a_sample_has_each_byte_of_the_ends_once(tmp_path, tail_bytes, content, sampled):
    (tmp_path / "stored").write_bytes(content)
    sampler = ObjectSampler(3, tail_bytes)
    store = Folder(str(tmp_path))
    expected = f"{len(content)}:{hashlib.sha256(sampled).hexdigest()}"
    assert sampler.sample(store, ["stored", "absent"]) == [expected, None]
    assert sampler.reads_whole(store, ["stored", "absent"]) == (sampled == content)
