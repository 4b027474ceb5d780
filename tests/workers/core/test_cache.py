import concurrent.futures
import threading
import time

import pytest

from haloconv_workers.core.cache import Cache


def test_the_least_recently_used_goes_first():
    cache = Cache(10, len)
    for key in "abac":
        cache.get(key, lambda: "1234")
    assert (cache.hits, cache.misses, cache.weight) == (1, 3, 8)
    assert (cache.get("a", str), cache.get("b", str)) == ("1234", "")


def test_racing_threads_build_once():
    cache = Cache(10)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda _: cache.get("key", lambda: time.sleep(0.05) or object()), range(8)))
    assert (len(set(values)), cache.misses) == (1, 1)


def test_a_failed_build_is_tried_again():
    cache = Cache(10)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    assert cache.get("key", lambda: 2) == 2


def test_a_batch_finds_its_old_values_before_its_new_ones_evict_them():
    cache = Cache(2)
    cache.get_many("ab", str.upper)
    assert cache.get_many("cab", str.lower) == ["c", "A", "B"]
    assert cache.get_many("ab", str.lower) == ["A", "B"]


def test_a_batch_leaves_nothing_over_the_limit():
    cache = Cache(0)
    assert (cache.get_many("ab", str.upper), len(cache)) == (["A", "B"], 0)


def test_an_evicted_value_is_freed_while_others_can_use_the_cache():
    cache = Cache(1)
    found = []

    class Closing:
        def __del__(self):
            other = threading.Thread(target=lambda: found.append(cache.get("new", list)))
            other.start()
            other.join(10)
            found.append("closed")

    cache.get("old", Closing)
    cache.get("new", lambda: 2)
    assert found == [2, "closed"]
