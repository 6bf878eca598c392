"""A dataset that is right in worker processes is right with `concurrency`, or is refused by path.

The datasets here stop in the middle of a fetch until another fetch has come as far, so that any
state which the two shared would be overwritten.
"""

import asyncio
import contextlib
import functools
import io
import mmap
import os
import pickle
import random
import sqlite3
import tarfile
import threading
import types
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from pinlane import DataLoader

COUNT = 9
LARGE = 1 << 18
_barrier = None


@pytest.fixture(autouse=True)
def _new_barrier_and_no_file_left_open(monkeypatch):
    monkeypatch.setitem(globals(), "_barrier", threading.Barrier(2))
    yield
    while TO_CLOSE:
        TO_CLOSE.pop().close()


@pytest.fixture
def first_sample_alone(monkeypatch):
    """However slow the machine is, the other threads wait for it."""
    monkeypatch.setattr("pinlane.loader.fetch.threads._GRACE_SECONDS", 60)


def meet(index):
    """Samples 1 and 2, 3 and 4 and so on wait for each other. The first may be fetched alone."""
    if index:
        _barrier.wait(60)


class Base(Dataset):
    def __len__(self):
        return COUNT


def fetched(dataset, workers=0, **options):
    options = {"num_workers": workers, "concurrency": 2} | options
    (batch,) = DataLoader(dataset, COUNT, collate_fn=list, **options)
    return batch


def check(dataset, **options):
    assert [int(sample) for sample in fetched(dataset, **options)] == list(range(COUNT))


def refused(dataset, words):
    with pytest.raises(ValueError, match=f"concurrency.*{words}"):
        fetched(dataset)


class Remembers:
    """Like a MONAI transform, it keeps the settings of a call on itself."""

    __slots__ = ("__dict__", "in_slot")

    def __call__(self, index):
        self.in_slot = self.in_dict = index
        meet(index)
        return self.in_slot if self.in_slot == self.in_dict else -1


class Holds(Base):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(index)


def closure():
    last, box = None, {}

    def transform(index):
        nonlocal last
        last = box["index"] = index
        meet(index)
        return last if last == box["index"] else -1

    return transform


def with_default(index, scratch=[]):  # noqa: B006
    scratch[:] = [index]
    meet(index)
    return scratch[0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Holds(Remembers()),
        lambda: Holds(Remembers().__call__),
        lambda: Holds(functools.partial(lambda steps, index: steps[0](index), (Remembers(),))),
        lambda: Holds(closure()),
        lambda: Holds(with_default),
        lambda: Subset(ConcatDataset([Holds(Remembers()) for _ in range(700)]), range(COUNT)),
    ],
)
def test_each_thread_has_its_own_transforms(make, workers):
    check(make(), workers=workers)


class Scratch(Base):
    def __init__(self, scratch):
        self.scratch = scratch
        self.view = scratch[3:]

    def __getitem__(self, index):
        buffer = self.scratch
        buffer[:] = index
        meet(index)
        return int(self.view[-1])


@pytest.mark.parametrize("size", [8, COUNT, LARGE])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_an_array_that_is_written_is_copied_with_its_views(zeros, size):
    dataset = Scratch(zeros(size))
    check(dataset)
    assert not dataset.scratch.any()


def fill(target, value):
    target[:] = value


class FilledByAHelper(Base):
    __init__ = Scratch.__init__

    def __getitem__(self, index):
        fill(self.scratch, index)
        meet(index)
        return int(self.view[-1])


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_large_array_that_changes_unexpectedly_is_refused_before_the_first_batch(zeros):
    check(FilledByAHelper(zeros(8)))
    for shape in (LARGE, (COUNT, LARGE // 8)):
        dataset = FilledByAHelper(zeros(shape))
        dataset.view = dataset.scratch.reshape(-1)[-1:]
        refused(dataset, r"dataset\.(scratch|view), which has changed")


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_batch_of_one_call_may_be_the_scratch_array(zeros):
    class Returns(FilledByAHelper):
        def __getitem__(self, index):
            fill(self.scratch, index)
            return {"x": self.view[:2]}

    batches = list(DataLoader(Returns(zeros(8)), 1, concurrency=2))
    assert [batch["x"].tolist() for batch in batches] == [[[n, n]] for n in range(COUNT)]


class Large(Base):
    late = None

    def __init__(self):
        self.array = np.zeros(LARGE)
        self.records = [{"path": f"{n}.jpg", "boxes": [n]} for n in range(5000)]
        self.objects = [types.SimpleNamespace(label=n) for n in range(5000)]
        self.decoded = {}
        self.rows = [None] * COUNT

    def __getitem__(self, index):
        if self.late is None:
            self.late = np.ones(LARGE)
        if (key := f"{index}.jpg") not in self.decoded:
            self.decoded[key] = np.ones(3)
        self.rows[index] = index
        meet(index)
        return tuple(map(id, (self.array, self.records, self.objects, self.late)))


def test_large_data_and_caches_exist_once_even_if_loaded_on_first_use(first_sample_alone):
    dataset = Large()
    parts = set(fetched(dataset)) | set(fetched(dataset))
    assert parts == {
        tuple(map(id, (dataset.array, dataset.records, dataset.objects, dataset.late)))
    }
    assert (len(dataset.decoded), dataset.rows) == (COUNT, list(range(COUNT)))


class Client:
    made = 0

    def __init__(self):
        Client.made += 1
        self.guard = threading.Lock()
        self.calls = 0

    def get(self):
        with self.guard:
            self.calls += 1


class BesideALock(Base):
    def __init__(self):
        self.guard = threading.RLock()
        self.total, self.order, self.client = 0, [], None
        self.transform = Remembers()

    def _count(self, index):
        self.total = self.total + index
        self.order.insert(0, index)

    def __getitem__(self, index):
        with self.guard:
            self._count(index)
            if self.client is None:
                self.client = Client()
            self.current = index
        self.client.get()
        return self.transform(index) + self.current - index


def test_state_under_a_lock_is_shared_and_state_beside_it_is_not(first_sample_alone):
    dataset, before = BesideALock(), Client.made
    check(dataset)
    check(dataset)
    assert (dataset.total, len(dataset.order)) == (2 * sum(range(COUNT)), 2 * COUNT)
    assert (Client.made - before, dataset.client.calls) == (1, 2 * COUNT)


class Awaits(Base):
    session = None
    in_flight = most = 0

    async def __getitem__(self, index):
        if self.session is None:
            self.session = asyncio.Barrier(3)
        self.current = index
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        await asyncio.wait_for(self.session.wait(), 60)
        self.in_flight -= 1
        return self.current


@pytest.mark.parametrize("workers", [0, 1])
def test_tasks_keep_their_own_attributes_across_an_await_and_share_a_session(workers):
    dataset = Awaits()
    check(dataset, workers=workers, concurrency=3)
    assert workers or (dataset.most, type(dataset.session)) == (3, asyncio.Barrier)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(COUNT)))
    (tmp_path / "lines").write_bytes(b"".join(b"%d\r\n" % n for n in range(COUNT)))
    with (
        zipfile.ZipFile(tmp_path / "zip", "w") as zipped,
        tarfile.open(tmp_path / "tar", "w") as tar,
    ):
        for n in range(COUNT):
            zipped.writestr(str(n), bytes([n]))
            member = tarfile.TarInfo(str(n))
            member.size = 1
            tar.addfile(member, io.BytesIO(bytes([n])))
    np.savez(tmp_path / "arrays.npz", *range(COUNT))
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("create table rows (n)")
        db.executemany("insert into rows values (?)", [(n,) for n in range(COUNT)])
    return tmp_path


def seek_and_read(file, index):
    file.seek(index)
    meet(index)
    return file.read(1)[0]


def read_line(file, index):
    file.seek(3 * index)
    meet(index)
    line = file.readline()
    return int(line) if line.endswith("\r\n") else -1


def read_member(archive, index):
    with getattr(archive, "extractfile", archive.open)(str(index)) as member:
        getattr(archive, "fileobj", member).seek(0)
        meet(index)
        return member.read()[0]


def select(cursor, index):
    cursor.execute("select n from rows where n = ?", (index,))
    meet(index)
    return cursor.fetchone()[0]


FILES = {
    "buffered": (lambda at: open(at / "bytes", "rb"), seek_and_read),  # noqa: SIM115
    "raw": (lambda at: open(at / "bytes", "rb", 0), seek_and_read),  # noqa: SIM115
    "text": (lambda at: open(at / "lines", newline=""), read_line),  # noqa: SIM115
    "memory": (lambda at: io.BytesIO(bytes(range(COUNT))), seek_and_read),
    "zip": (lambda at: zipfile.ZipFile(at / "zip"), read_member),
    "tar": (lambda at: tarfile.open(at / "tar"), read_member),  # noqa: SIM115
    "npz": (lambda at: np.load(at / "arrays.npz"), lambda file, index: file[f"arr_{index}"]),
}


class Reads(Base):
    def __init__(self, file, read):
        self.file, self.read = file, read

    def __getitem__(self, index):
        return self.read(self.file, index)


class OpensLate(Base):
    file = None

    def __init__(self, open_it, read):
        self.open_it, self.read = open_it, read

    def __getitem__(self, index):
        if self.file is None:
            self.file = self.open_it()
        return self.read(self.file, index)


@pytest.mark.parametrize("kind", FILES)
def test_each_thread_has_its_own_position_in_a_file_that_is_open(folder, kind):
    open_in, read = FILES[kind]
    with open_in(folder) as file:
        check(Reads(file, read))
        check(Reads(file, read))  # no copy has closed it


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_opened_on_first_use_is_each_threads_own(folder, kind):
    open_in, read = FILES[kind]
    dataset = OpensLate(functools.partial(open_in, folder), read)
    check(dataset)
    assert dataset.file is None


@pytest.mark.filterwarnings("ignore:.*sqlite3.Connection")  # Python 3.13 wants them closed
def test_a_connection_is_opened_by_each_thread_or_refused(folder):
    check(OpensLate(lambda: sqlite3.connect(folder / "db").cursor(), select))
    with contextlib.closing(sqlite3.connect(folder / "db", check_same_thread=False)) as db:
        refused(Subset(Reads(db.cursor(), select), range(COUNT)), r"dataset\.dataset\.file, which")


def test_what_has_one_position_is_refused_unless_it_is_locked_or_unused(folder):
    class Locked(Reads):
        lock = threading.Lock()

        def __getitem__(self, index):
            with self.lock:
                return self.read(self.file, index)

    class Unused(Reads):
        def __getitem__(self, index):
            return index

    refused(Reads((n for n in range(9)), lambda items, _: next(items)), r"dataset\.file, which")
    with open(folder / "bytes", "rb") as file, mmap.mmap(file.fileno(), 0, prot=1) as mapped:
        check(Reads(mapped, lambda data, index: data[index]))
        refused(Reads(mapped, seek_and_read), r"the position of dataset\.file")
        check(Locked(mapped, lambda data, index: data.seek(index) or data.read(1)[0]))
    check(Unused((n for n in range(9)), None))


def test_descriptors_and_mappings_that_are_opened_late_are_each_threads_own(folder):
    class Seeks(Base):
        descriptor = None

        def __getitem__(self, index):
            if self.descriptor is None:
                self.descriptor = tracked(folder / "bytes").fileno()
            os.lseek(self.descriptor, index, 0)
            meet(index)
            return os.read(self.descriptor, 1)[0]

    dataset = Seeks()
    check(dataset)
    check(
        OpensLate(lambda: mmap.mmap(tracked(folder / "bytes").fileno(), 0, prot=1), seek_and_read)
    )
    dataset[0]
    refused(dataset, r"dataset\.descriptor, which is a descriptor")


def test_a_lock_that_ends_before_the_read_does_not_count(folder):
    class Split(Reads):
        lock = threading.Lock()

        def __getitem__(self, index):
            with self.lock:
                self.file.seek(index)
            meet(index)
            with self.lock:
                return self.file.read(1)[0]

    check(Split(tracked(folder / "bytes"), None))


def test_each_of_many_readers_opens_its_file_for_each_thread(folder):
    class Reader:
        def __init__(self):
            self.file, self.offsets = None, np.arange(1000)

        def read(self, index):
            if self.file is None:
                self.file = tracked(folder / "bytes")
            return seek_and_read(self.file, index)

    check(Reads([Reader() for _ in range(50)], lambda readers, index: readers[0].read(index)))


def test_each_task_opens_a_file_for_itself(folder):
    class Opens(Base):
        file = None

        async def __getitem__(self, index):
            if self.file is None:
                self.file = open(folder / "bytes", "rb")  # noqa: SIM115
            self.file.seek(index)
            await asyncio.sleep(0)
            return self.file.read(1)[0]

    check(Opens())


FILE = CURRENT = None
FILES_BY_NAME = {}
TO_CLOSE = []
TRANSFORM = Remembers()


def tracked(path):
    file = open(path, "rb")  # noqa: SIM115
    TO_CLOSE.append(file)
    return file


def from_global_file(path, index):
    global FILE
    if index < 3:
        return index
    if FILE is None:
        FILE = tracked(path)
    FILE.seek(index)
    return FILE.read(1)


def from_global_dict(path, index):
    if index > 2 and path not in FILES_BY_NAME:
        FILES_BY_NAME[path] = tracked(path)
    return index


@functools.cache
def opened(path):
    return tracked(path)


def through_a_global(index):
    global CURRENT
    CURRENT = index
    return CURRENT


@pytest.mark.parametrize(
    ("read", "path"),
    [
        (from_global_file, r"test_lanes\.FILE, which is an open"),
        (from_global_dict, r"test_lanes\.FILES_BY_NAME\[\.\.\.\], which is an open"),
        (lambda path, index: index and opened(path).tell(), r"test_lanes\.opened\(\.\.\.\)"),
        (lambda path, index: through_a_global(index), r"test_lanes\.CURRENT, which each"),
        (
            lambda path, index: TRANSFORM(index),
            r"test_lanes\.TRANSFORM\.in_(slot|dict), which each",
        ),
    ],
)
def test_a_global_that_fetches_would_fight_over_is_refused(folder, read, path):
    global FILE
    try:
        refused(Reads(folder / "bytes", read), path)
    finally:
        FILE = None
        FILES_BY_NAME.clear()
        opened.cache_clear()


class Draws(Base):
    def __init__(self):
        self.image, self.mask = np.random.default_rng(1), np.random.default_rng(1)
        self.others = (random.Random(2).random, torch.Generator(), np.random.RandomState(3))

    def __getitem__(self, index):
        meet(index)
        return self.draw()

    def draw(self):
        python, of_torch, legacy = self.others
        image = self.image.random()
        assert image == self.mask.random()
        return image, python(), torch.rand(1, generator=of_torch, dtype=float).item(), legacy.rand()


@pytest.mark.parametrize("workers", [0, 1])
def test_no_two_threads_or_epochs_repeat_the_draws_of_the_datasets_generators(workers):
    torch.manual_seed(0)
    dataset = Draws()
    numbers = np.array([fetched(dataset, workers), fetched(dataset, workers)])
    assert len(np.unique(numbers)) == numbers.size


def test_with_a_seed_the_datasets_generators_draw_as_they_do_without_threads():
    class Alone(Draws):
        def __getitem__(self, index):
            return self.draw()

    alone = fetched(Alone(), concurrency=1, seed=5)
    assert fetched(Draws(), seed=5) == fetched(Draws(), workers=1, seed=5) == alone


class Epochs(Base):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


def test_the_copies_in_a_persistent_worker_are_told_the_epoch():
    options = {"num_workers": 1, "concurrency": 2, "persistent_workers": True}
    with DataLoader(Epochs(), COUNT, **options) as loader:
        for epoch in (3, 4):
            loader.set_epoch(epoch)
            assert [batch.tolist() for batch in loader] == [[epoch] * COUNT]


def test_a_copy_is_never_finalized_and_the_dataset_is_left_as_it_was(tmp_path):
    class Removes(Holds):
        def __del__(self):
            os.rmdir(self.folder)

    dataset = Removes(Remembers())
    dataset.folder = tmp_path / "data"
    dataset.folder.mkdir()
    before = pickle.dumps(vars(dataset))
    check(dataset)
    for thread in threading.enumerate():
        if thread.name == "pinlane-fetch":
            thread.join(60)
    assert dataset.folder.exists()
    assert pickle.dumps(vars(dataset)) == before


def test_code_without_source_gets_copies():
    scope = {"meet": meet, "Base": Base}
    exec("class Typed(Base):\n def __getitem__(s, i):\n  s.i = i\n  meet(i)\n  return s.i", scope)
    check(scope["Typed"]())


@pytest.mark.full
@pytest.mark.usefixtures("first_sample_alone")
def test_a_file_that_is_the_same_object_each_time_it_is_opened_is_refused():
    import fsspec

    class InMemory(Base):
        def __init__(self):
            self.file = None

        def __getitem__(self, index):
            if self.file is None:
                self.file = fsspec.open("memory://rows").open()
            self.file.seek(index)
            meet(index)
            return self.file.read(1)

    fsspec.filesystem("memory").pipe("rows", bytes(range(COUNT)))
    refused(InMemory(), "dataset.file, which has one position")
    fsspec.filesystem("memory").rm("rows")
