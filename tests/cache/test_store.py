"""The table itself: its limit, its readers' memory, and writers that race or die."""

import errno
import multiprocessing
import os
import resource
import signal
import stat

import numpy as np
import pytest

from pinlane.cache import store as store_module
from pinlane.cache.keys import digest
from pinlane.cache.settings import CacheSettings
from pinlane.system import limits

MIB = 2**20


def key(number):
    return digest(b"%d" % number)


def value(number, nbytes=1000):
    return np.random.default_rng(number).bytes(nbytes)


def get(store, number):
    entry = store.find(key(number))
    return entry and store.read(entry).tobytes()


@pytest.mark.parametrize(("limit", "nbytes"), [(64 * 1024 + 1, 10), (33 * MIB + 5, 700_001)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_it_fills_to_its_limit_and_evicts_nothing(limit, nbytes, on_disk, tmp_path):
    store = CacheSettings(limit, str(tmp_path) if on_disk else None).open()
    count = 0
    while store.add(key(count), [value(count, nbytes)]):
        count += 1
    assert count * (nbytes + 128) > 0.9 * limit
    assert all(get(store, n) == value(n, nbytes) for n in range(count))
    assert get(store, count) is None
    taken = sum(os.fstat(descriptor).st_blocks * 512 for descriptor in store.descriptors)
    assert taken <= limit + on_disk * 64 * 1024  # a file system counts its own records too
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("nbytes", [100, 3 * MIB])
def test_a_reader_may_edit_its_memory_which_outlives_the_store(size, nbytes):
    store = CacheSettings(size).open()
    entry = store.add(key(0), [value(0, nbytes)])
    edited, other = store.read(entry), store.read(entry)
    edited[:] = 0
    assert get(store, 0) == value(0, nbytes)
    del store
    CacheSettings(size + MIB).open()
    assert other.tobytes() == value(0, nbytes)


def test_a_reader_that_keeps_everything_does_not_run_out_of_mappings(size, monkeypatch):
    store = CacheSettings(size).open()
    entry = store.add(key(0), [value(0, MIB)])
    before = len(store_module._mapped)
    monkeypatch.setattr(store_module, "_MOST_MAPPINGS", before + 2)
    kept = [store.read(entry) for _ in range(4)]
    assert [each.flags.owndata for each in kept] == [False, False, True, True]
    assert all(each.tobytes() == value(0, MIB) for each in kept)
    kept.clear()
    assert len(store_module._mapped) == before


def run_all(*jobs):
    processes = [multiprocessing.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_writers_that_race_keep_one_copy(size):
    store = CacheSettings(size).open()
    barrier = multiprocessing.Barrier(3)

    def write():
        barrier.wait()
        for number in range(300):
            store.add(key(number), [value(number, 1024)])
            assert get(store, number) in (None, value(number, 1024))

    assert run_all(write, write, write) == [0, 0, 0]
    write_again = [store.add(key(n), [value(n, 1024)]) for n in range(300)]  # if a bucket was busy
    assert all(write_again)
    assert store.used_bytes == 300 * (1024 + 64)


@pytest.mark.parametrize("writes", range(3))
def test_a_writer_that_is_killed_in_mid_write_harms_no_one(size, writes):
    store = CacheSettings(size).open()
    store.add(key(0), [value(0)])

    def die_in_a_write():
        real, left = os.pwrite, iter(range(writes))

        def pwrite(descriptor, data, position):
            if next(left, None) is None:
                real(descriptor, data[: len(data) // 2], position)
                os.kill(os.getpid(), signal.SIGKILL)
            return real(descriptor, data, position)

        os.pwrite = pwrite
        store.add(key(1), [b"wrong" * 100, b"wrong" * 100])

    assert run_all(die_in_a_write) == [-signal.SIGKILL]
    assert get(store, 1) is None
    assert store.add(key(1), [value(1)])
    assert [get(store, 0), get(store, 1)] == [value(0), value(1)]


def test_a_failed_write_stops_admission_in_every_process(size, tmp_path):
    store = CacheSettings(size, str(tmp_path)).open()

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        assert store.add(key(0), [value(0)])
        assert not store.add(key(1), [value(1)])

    assert run_all(fill) == [0]
    assert store.write_error == errno.EFBIG
    assert not store.add(key(2), [b"small"])
    assert [get(store, 0), get(store, 1)] == [value(0), None]


@pytest.mark.parametrize("on_disk", [False, True])
def test_its_files_have_no_name_and_are_the_users_alone(size, on_disk, tmp_path):
    for descriptor in CacheSettings(size, str(tmp_path) if on_disk else None).open().descriptors:
        status = os.fstat(descriptor)
        assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
        assert not os.get_inheritable(descriptor)


def test_memory_that_other_caches_may_still_take_is_not_free(monkeypatch, size):
    held = CacheSettings(size).open()
    promised = sum(s.limit - s.used_bytes for s in _live_stores() if s.in_memory)
    monkeypatch.setattr(limits, "host_memory", lambda: (promised, 2 * promised))
    with pytest.raises(ValueError, match="other loaders' caches may take"):
        CacheSettings(MIB).check_memory()
    assert held.used_bytes == 0


def _live_stores():
    from pinlane.cache import settings

    return list(settings._stores.values())
