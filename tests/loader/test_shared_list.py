import os
import pickle
import threading

import psutil
import pytest

from pinlane import DataLoader, SharedList


class Reader:
    """Its one sample is how much private memory reading every record cost."""

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return 1

    def __getitem__(self, _):
        anonymous_bytes()  # the first measurement touches inherited pages itself
        before = anonymous_bytes()
        total = sum(len(record["path"]) for record in self.records)
        return total, anonymous_bytes() - before


def anonymous_bytes():
    """Private pages, but for shared memory that only this process happens to have touched."""
    maps = psutil.Process(os.getpid()).memory_maps()
    return sum(m.private_dirty for m in maps if "memfd:" not in m.path)


def records():
    return ({"path": f"{index:040}"} for index in range(200_000))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_it_without_growing(method):
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
    ((total, growth),) = DataLoader(Reader(SharedList(records())), **options)
    assert total == 40 * 200_000
    assert growth < 4 << 20


def test_a_plain_list_does_grow():
    ((_, growth),) = DataLoader(Reader(list(records())), None, num_workers=1)
    assert growth > 16 << 20


def test_it_is_a_read_only_sequence():
    items = SharedList([1, "two", [3]])
    assert (len(items), items[-1], items[::2], list(items)) == (3, [3], [1, [3]], [1, "two", [3]])
    assert list(pickle.loads(pickle.dumps(items))) == list(items)
    assert list(SharedList([])) == []
    with pytest.raises(IndexError, match="3 items"):
        items[3]
    with pytest.raises(TypeError):
        items[0] = 0
    with pytest.raises(TypeError, match="Item 1"):
        SharedList([0, threading.Lock()])
