import contextlib

import pytest

import haloconv as hc
from haloconv.publishing import fence
from haloconv.stores.folder import Folder
from tests.helpers import wait_for


def test_writes_that_overlap_are_marked_until_the_last_ends_and_each_checks_the_token(tmp_path):
    store = Folder(str(tmp_path))
    store.write(fence.token_key("mine"), b"", False)
    own = fence.Fence(store, "mine")
    with contextlib.ExitStack() as last:
        with own.writing():
            last.enter_context(own.writing())
        store.remove([fence.token_key("mine")])
        with pytest.raises(hc.RunError, match="taken the output over"):
            last.enter_context(own.writing())
        assert [writer.token for writer in fence.live_writers(store)] == ["mine"]
    assert fence.live_writers(store) == []


def test_a_marker_goes_once_the_store_lets_it(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Read-only file system")

    store = Folder(str(tmp_path))
    store.write(fence.token_key("mine"), b"", False)
    with monkeypatch.context() as outage:
        outage.setattr(Folder, "remove", refuse)
        with fence.Fence(store, "mine").writing():
            pass
        assert fence.live_writers(store)
    wait_for(lambda: not fence.live_writers(store))
