"""A stream without a state is read again, and its fingerprint proves that it repeated."""

import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from pinlane import DataLoader
from pinlane.loader.dataloader import extra_options
from pinlane.loader.engine import engine_of
from pinlane.loader.executors import pool
from pinlane.loader.replay import refetch
from pinlane.loader.resume import checksums, state_format
from pinlane.loader.scheduling.recovery import Recovery
from tests.loader.resume.test_resuming import stored
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")

SIZE = 400
ROWS = torch.rand(SIZE, 3, generator=torch.Generator().manual_seed(0))
LABELS = random.Random(0).choices(range(10), k=SIZE)


class Items(IterableDataset):
    """Another `run` stands for what an unseeded generator does in another process."""

    def __init__(self, item, run, shuffles_from=SIZE, size=SIZE):
        self.item = item
        self.run = run
        self.shuffles_from = shuffles_from
        self.size = size

    def __iter__(self):
        rng, order = np.random.default_rng(self.run), np.arange(self.size)
        rng.shuffle(order[self.shuffles_from :])
        for count, index in enumerate(order.tolist()):
            yield self.item(count, index, torch.from_numpy(rng.random(3)))


def resumed(first, second, batches=2, **options):
    loader = DataLoader(first, 4, **options)
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
        torch.rand(())  # the trainer draws too
    later = DataLoader(second, 4, **options)
    later.load_state_dict(stored(loader.state_dict()))
    return later


SHUFFLED = {
    "ids": lambda count, index, noise: index,
    "floats": lambda count, index, noise: ROWS[index],
    "floats beside a counter": lambda count, index, noise: (count, ROWS[index]),
    "floats beside a key": lambda count, index, noise: {"key": f"s{count}", "x": ROWS[index]},
    "floats beside counts": lambda count, index, noise: (torch.full((2,), count), ROWS[index]),
    "floats beside a seeded draw": lambda count, index, noise: (LABELS[count], ROWS[index]),
    "augmented, with a label": lambda count, index, noise: (count, noise, LABELS[index]),
    "augmented": lambda count, index, noise: ROWS[index] + noise,
    "text": lambda count, index, noise: f"{LABELS[index]} {index} words",
}


@pytest.mark.parametrize("name", SHUFFLED)
def test_stream_in_another_order_is_refused(name):
    loader = resumed(
        *(Items(SHUFFLED[name], run, 0) for run in (0, 1)), 20 if "draw" in name else 2
    )
    with pytest.raises(ValueError, match=r"items differ in item.* load_state_dict\(\{\}\)"):
        iter(loader)
    loader.load_state_dict({})
    assert len(list(loader)) == SIZE // 4


@pytest.mark.parametrize("workers", [0, 1])
def test_order_that_differs_only_late_is_refused(workers):
    streams = (Items(SHUFFLED["ids"], run, 300) for run in (0, 1))
    with pytest.raises(ValueError, match="items differ"):
        list(resumed(*streams, batches=85, num_workers=workers))


def test_stream_that_has_become_shorter_is_refused():
    with pytest.raises(ValueError, match="ended before the 2 batches"):
        iter(resumed(Items(SHUFFLED["ids"], 0), Items(SHUFFLED["ids"], 0, size=4)))


class Rows(IterableDataset):
    def __init__(self, item, order):
        self.item = item
        self.order = order

    def __iter__(self):
        return map(self.item, self.order)


class Slotted:
    __slots__ = ("index",)

    def __init__(self, index):
        self.index = index

    def __repr__(self):
        return "Slotted"


VOCABULARY = dict.fromkeys(range(1000), 0)
KINDS = {
    "object": Slotted,
    "path": lambda index: Path(str(index)),
    "beside a large table": lambda index: (index, VOCABULARY),
    "integer": int,
    "huge integer": lambda index: index << 70,
    "text": str,
    "bytes": lambda index: b"%d" % index,
    "tokens": lambda index: [0] * (5 + index % 3) + [index],
    "tensor": lambda index: torch.tensor([0, index], dtype=torch.int16),
    "ragged tensors": lambda index: torch.full((1 + index % 3,), index),
    "long array": lambda index: np.full(2000, index),
    "last of many fields": lambda index: dict.fromkeys(range(40), 0) | {"id": index},
    "optional field": lambda index: {"id": index} if index % 100 else {},
    "mixed types": lambda index: (index,) if index % 3 else {"id": index},
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_late_swap_is_noticed(kind):
    order = list(range(300))
    swapped = [*order[:281], 282, 281, *order[283:]]
    first = DataLoader(Rows(KINDS[kind], order), 50, collate_fn=len)
    batches = iter(first)
    assert list(itertools.islice(batches, 6)) == [50] * 6
    same, other = (
        DataLoader(Rows(KINDS[kind], [*rows, 1]), 50, collate_fn=len) for rows in (order, swapped)
    )
    same.load_state_dict(stored(first.state_dict()))
    assert list(same) == [1]
    other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="items differ"):
        iter(other)


@pytest.mark.parametrize("workers", [0, 1])
def test_large_items_that_go_straight_to_their_batch_have_the_same_fingerprint(workers):
    kept = torch.arange(12.0).repeat_interleave(10_000).view(12, -1)
    streams = (Rows(kept.__getitem__, range(12)) for _ in range(2))
    assert torch.equal(torch.cat(list(resumed(*streams, num_workers=workers))), kept[8:])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "item",
    [
        lambda count, index, noise: (index, ROWS[index] + noise, LABELS[index]),
        lambda count, index, noise: (index, ROWS[index] + torch.rand(3), LABELS[index]),
    ],
)
def test_augmentation_over_the_same_order_resumes(item, workers):
    loader = resumed(Items(item, 0), Items(item, 1), num_workers=workers)
    assert torch.cat([batch[0] for batch in loader]).tolist() == list(range(8, SIZE))


def test_items_that_agree_only_in_a_counter_are_refused():
    streams = (Items(lambda count, i, noise: (count, ROWS[i] + noise), run, 0) for run in (0, 1))
    with pytest.raises(ValueError, match=r"no field proves.* a label or a key"):
        iter(resumed(*streams))


def test_items_that_cannot_be_read_need_a_label():
    def streams(item):
        return (Rows(item, range(12)) for _ in range(2))

    labelled = resumed(*streams(lambda index: (LABELS[index], object())), collate_fn=len)
    assert list(labelled) == [4]
    with pytest.raises(ValueError, match=r"cannot read item\[1\].* a label or a key"):
        iter(resumed(*streams(lambda index: (index, object())), collate_fn=len))


class Queue(IterableDataset):
    """Its state does not say where its source stands."""

    def __init__(self, first):
        self.first = first
        self.done = 0

    def __iter__(self):
        while self.done < 40:
            self.done += 1
            yield self.first + self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_batches_since_a_snapshot_are_checked():
    options = {"batches": 5, "num_workers": 1, "snapshot_every_n_steps": 3}
    assert torch.cat(list(resumed(Queue(0), Queue(0), **options))).tolist() == list(range(21, 41))
    with pytest.raises(ValueError, match=r"followed that snapshot.* snapshot_every_n_steps=1"):
        list(resumed(Queue(0), Queue(100), **options))


@pytest.mark.parametrize("repeats", [True, False])
def test_restarted_worker_reads_its_stream_again(repeats):
    calls = torch.multiprocessing.Value("i", 0, lock=False)

    def collate(samples):
        calls.value += 1
        if calls.value == 3:
            os._exit(1)
        return samples

    stream = Rows(lambda index: index if repeats else index + 10 * os.getpid(), range(8))
    batches = iter(DataLoader(stream, 2, num_workers=1, max_worker_restarts=1, collate_fn=collate))
    with pytest.warns(RuntimeWarning, match="Restart 1"):  # noqa: PT031
        if repeats:
            assert list(batches) == [[0, 1], [2, 3], [4, 5], [6, 7]]
        else:
            with pytest.raises(ValueError, match="items differ"):
                list(batches)


def test_each_batch_of_a_replay_may_take_the_timeout(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pool, "monotonic", lambda: now[0])
    streams = (Rows(int, range(40)) for _ in range(2))
    scheduler = iter(resumed(*streams, batches=5, num_workers=1, timeout=100))._scheduler
    # Until the first `next()`, the trainer has not heard that the worker has started.
    recovery = Recovery(scheduler.options, scheduler.executor, scheduler.recorder)
    monkeypatch.setattr(scheduler.executor, "_stack", lambda worker: "")
    task = next(iter(scheduler.pending))
    now[0] = 599.0
    assert recovery.on_stall(task) is None
    now[0] = 601.0
    assert "timed out after 100 seconds" in recovery.on_stall(task)


def as_version_2(state):
    """Leave out what pinlane 0.2 did not save."""
    names = [name for name in state_format._NAMES if name not in state_format._SINCE_VERSION_3]
    old = {name: state[name] for name in names}
    kept = ("batches", "ended", "start", "now")
    old["streams"] = tuple({key: worker[key] for key in kept} for worker in state["streams"])
    sums = {name: checksums.of_data(old[name], 2) for name in names}
    return old | {"format": state["format"], "version": 2, "sealed": {"rank 0": (sums, None)}}


class Shuffled(IterableDataset):
    def __init__(self, how):
        self.how = how
        self.rng = random.Random(0)
        self.order = list(range(SIZE))
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        seeds = {"unseeded": None, "seeded": 0, "by epoch": self.epoch}
        order = self.order if self.how == "in place" else list(range(SIZE))
        (random.Random(seeds[self.how]) if self.how in seeds else self.rng).shuffle(order)
        for count, index in enumerate(order):
            yield count, ROWS[index]


@pytest.mark.filterwarnings("ignore:Resuming the stream fetches and drops")
@pytest.mark.parametrize(("epoch", "workers"), [(0, 0), (1, 0), (1, 1)])
@pytest.mark.parametrize("how", ["unseeded", "seeded", "by epoch", "own generator", "in place"])
def test_old_state_resumes_only_if_the_order_can_be_repeated(how, epoch, workers):
    first, later = (DataLoader(Shuffled(how), 100, num_workers=workers) for _ in range(2))
    for _ in range(epoch):
        list(first)
    batches = iter(first)
    next(batches)
    later.load_state_dict(as_version_2(first.state_dict()))
    has_history = epoch and not workers
    if how == "unseeded" or (has_history and how != "seeded"):
        with pytest.raises(ValueError, match="from its start twice"):
            list(later)
    else:
        assert_same(list(later), list(batches))


class Unrepeatable:
    def __init__(self, run):
        self.order = tuple(random.Random(run).sample(range(SIZE), SIZE))

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["stream", "sampler"])
def test_under_a_framework_the_epoch_begins_anew(part, workers):
    def make(run):
        if part == "sampler":
            return DataLoader(range(SIZE), 50, sampler=Unrepeatable(run), num_workers=workers)
        return DataLoader(Items(SHUFFLED["ids"], run, 0), 50, num_workers=workers)

    first, later = make(0), make(1)
    first.set_epoch(5)
    next(iter(first))
    engine_of(later, extra_options).tracker.is_lenient = True
    later.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="begins its epoch anew"):
        seen = torch.cat(list(later)).tolist()
    assert sorted(seen) == list(range(SIZE))
    assert later.state_dict()["epoch"] == 6


def test_long_replay_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(refetch, "monotonic", itertools.count(step=4).__next__)
    iter(resumed(*(Items(SHUFFLED["ids"], 0) for _ in range(2)), batches=7))
    assert [line.split("; ") for line in capsys.readouterr().err.splitlines()] == [
        [f"pinlane: resuming has read {done} of 7 earlier batches again", f"about {left} s to go"]
        for done, left in [(3, 16), (6, 4)]
    ]


def test_another_ranks_replay_cannot_be_proved_and_says_so(monkeypatch):
    loader = DataLoader(Items(SHUFFLED["ids"], 0, 0), 4)
    next(iter(loader))
    state, other = loader.state_dict(), DataLoader(Items(SHUFFLED["ids"], 1, 0), 4)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    other.load_state_dict(state)
    with pytest.warns(UserWarning, match="fetches and drops 1 batches"):
        assert len(list(other)) == SIZE // 4 - 1


def with_negatives(count, index, noise):
    return index, torch.randint(1000, (5,))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"seed": 0}], ids=str)
@pytest.mark.parametrize("batches", [2, 40])
def test_a_random_field_neither_proves_the_order_nor_disproves_it(options, batches):
    def resume(run):
        streams = Items(with_negatives, 0, 0), Items(with_negatives, run, 0)
        return [batch[0] for batch in resumed(*streams, batches, **options)]

    unbroken = [batch[0] for batch in DataLoader(Items(with_negatives, 0, 0), 4)]
    assert_same(resume(0), unbroken[batches:])
    with pytest.raises(ValueError, match=r"items differ in item\[0\]"):
        resume(1)


@pytest.mark.parametrize("options", [{}, {"track_rng": True}], ids=str)
def test_random_windows_go_on_with_new_draws_though_the_trainer_draws_too(options):
    def make():
        torch.manual_seed(0)
        windows = Rows(lambda _: torch.randint(2**40, ()) + torch.arange(3), range(40))
        return DataLoader(windows, 4, **options)

    first = make()
    batches = iter(first)
    seen = [(next(batches), torch.rand(2, dtype=torch.float64))[0] for _ in range(5)]
    state = stored(first.state_dict())
    later = make()
    later.load_state_dict(state)
    assert len(torch.cat([*seen, *later]).unique(dim=0)) == 40


def test_a_shuffle_buffer_that_shares_the_trainers_generator_is_refused():
    class Buffered(IterableDataset):
        def __iter__(self):
            buffer = list(range(20))
            for index in range(20, SIZE):
                buffer.append(index)
                yield buffer.pop(torch.randint(21, ()))

    with pytest.raises(ValueError, match="items differ"):
        iter(resumed(Buffered(), Buffered(), 10))
