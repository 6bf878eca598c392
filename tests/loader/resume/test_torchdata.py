"""States of torchdata's real StatefulDataLoader. The reference is how that loader goes on."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils import data

import pinlane
from tests.loader.resume.test_resuming import stored

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:The resumed epoch is empty"),
]
UNPROVED = "ignore:Resuming the stream fetches and drops"
ROWS = list(range(14))


def theirs(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def samplers():
    from torchdata.stateful_dataloader import sampler

    return sampler


def part_of_worker(lengths):
    worker = data.get_worker_info()
    number = worker.id if worker else 0
    return range(100 * number, 100 * number + lengths[number])


class Plain(data.IterableDataset):
    def __init__(self, lengths=(8, 8)):
        self.lengths = lengths

    def __iter__(self):
        return iter(part_of_worker(self.lengths))


class ShuffledByWorkerSeed(Plain):
    def __iter__(self):
        rows = list(super().__iter__())
        random.shuffle(rows)
        return iter(rows)


class Counting:
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class WithState(Counting, Plain):
    def __iter__(self):
        for row in part_of_worker(self.lengths)[self.done :]:
            self.done += 1
            yield row
        self.done = 0


class Cursor(Counting):
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return self

    def __next__(self):
        rows = part_of_worker(self.lengths)
        if self.done == len(rows):
            raise StopIteration
        self.done += 1
        return rows[self.done - 1]


class OwnIterator(Cursor, data.IterableDataset):
    pass


class WithStatefulIterator(Plain):
    def __iter__(self):
        return Cursor(self.lengths)


class CountingTable(Counting, data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.done += 1
        return 100 * self.done + index


class Backwards(Counting, data.Sampler):
    def __iter__(self):
        for index in ROWS[::-1][self.done :]:
            self.done += 1
            yield index
        self.done = 0


CASES = {
    "in order": lambda: {"dataset": ROWS},
    "shuffled": lambda: {"dataset": ROWS, "shuffle": True},
    "drop_last": lambda: {"dataset": ROWS, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"dataset": ROWS[:4], "shuffle": True, "batch_size": None},
    "generator": lambda: {"dataset": ROWS, "shuffle": True, "generator": torch.Generator()},
    "their sampler": lambda: {"dataset": ROWS, "sampler": samplers().RandomSampler(ROWS)},
    "their distributed": lambda: {
        "dataset": ROWS,
        "sampler": samplers().StatefulDistributedSampler(ROWS, 2, 1),
    },
    "their batch sampler": lambda: {
        "dataset": ROWS,
        "batch_size": 1,
        "batch_sampler": samplers().BatchSampler(samplers().RandomSampler(ROWS), 3, False),
    },
    "own sampler": lambda: {"dataset": ROWS, "sampler": Backwards()},
    "table with state": lambda: {"dataset": CountingTable(), "shuffle": True},
    "plain stream": lambda: {"dataset": Plain()},
    "stream with state": lambda: {"dataset": WithState((4, 12))},
    "own iterator": lambda: {"dataset": OwnIterator((10, 3))},
    "stateful iterator": lambda: {"dataset": WithStatefulIterator((4, 12))},
}


def as_lists(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]


def epoch_with_states(loader):
    """An epoch's batches, and the state before each of them and after the last."""
    iterator = iter(loader)
    batches, states = [], [stored(loader.state_dict())]
    for batch in iterator:
        batches.append(batch)
        states.append(stored(loader.state_dict()))
    return as_lists(batches), states


def state_after(steps, *arguments, **options):
    return epoch_with_states(theirs(*arguments, **options))[1][steps]


def check_every_step(make, workers, every=1, **extra):
    def options():
        return {"batch_size": 3, "num_workers": workers} | make()

    torch.manual_seed(0)
    whole, states = epoch_with_states(theirs(**options(), snapshot_every_n_steps=every))
    assert len(whole) >= 2
    torch.manual_seed(1)
    for step, state in enumerate(states):
        loader = pinlane.DataLoader(**options(), **extra)
        loader.load_state_dict(state)
        iterator = iter(loader)
        first = as_lists(itertools.islice(iterator, 1))
        ours = stored(loader.state_dict())
        assert first + as_lists(iterator) == whole[step:], step
        if step % 2 and step < len(whole) - 1:  # the job is stopped again, in the same epoch
            loader = pinlane.DataLoader(**options(), **extra)
            loader.load_state_dict(ours)
            assert as_lists(loader) == whole[step + 1 :], step
            if not isinstance(loader.dataset, OwnIterator):
                assert len(list(loader)) == len(whole)


@pytest.mark.filterwarnings(UNPROVED)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_epoch_goes_on_from_every_step(name, workers):
    check_every_step(CASES[name], workers)


@pytest.mark.filterwarnings(UNPROVED)
@pytest.mark.parametrize("name", ["shuffled", "their sampler", "plain stream"])
def test_a_snapshot_may_be_older_than_the_state(name):
    check_every_step(CASES[name], 2, every=3)


def test_a_streams_snapshot_may_be_older_than_the_state():
    check_every_step(lambda: {"dataset": WithState((9, 9))}, 2, every=4)


@pytest.mark.parametrize("seed", [5, "auto"])
def test_the_new_loader_may_have_a_seed(seed):
    check_every_step(CASES["shuffled"], 0, seed=seed)


@pytest.mark.filterwarnings(UNPROVED)
def test_workers_get_the_seed_that_shuffled_the_stream():
    check_every_step(lambda: {"dataset": ShuffledByWorkerSeed((6, 6))}, 2)


@pytest.mark.parametrize("on_loader", [False, True])
def test_the_epoch_is_the_one_that_is_set_after_loading(on_loader):
    sampler = data.DistributedSampler(ROWS, 1, 0)
    sampler.set_epoch(3)
    whole, states = epoch_with_states(theirs(ROWS, 3, sampler=sampler))
    loader = pinlane.DataLoader(ROWS, 3, sampler=data.DistributedSampler(ROWS, 1, 0), num_workers=1)
    loader.load_state_dict(states[2])
    (loader if on_loader else loader.sampler).set_epoch(3)
    assert as_lists(loader) == whole[2:]


@pytest.mark.parametrize("name", ["generator", "their distributed", "stream with state"])
def test_a_finished_epoch_is_followed_by_a_whole_one(name):
    old = theirs(batch_size=3, **CASES[name]())
    whole = as_lists(old)
    loader = pinlane.DataLoader(batch_size=3, **CASES[name]())
    loader.load_state_dict(old.state_dict())
    batches = as_lists(loader)
    assert sorted(itertools.chain(*batches)) == sorted(itertools.chain(*whole))
    assert (batches != whole) == (name == "generator")


@pytest.mark.filterwarnings(UNPROVED)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_of_datasets_goes_on(shuffled):
    import datasets

    def stream():
        rows = datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(num_shards=2)
        return rows.shuffle(seed=0, buffer_size=4) if shuffled else rows

    def ids(rows):
        return [row["id"] for row in rows]

    check_every_step(lambda: {"dataset": stream(), "collate_fn": ids}, 0)


def test_skipping_that_cannot_be_proved_is_never_silent():
    class Shuffling(data.Sampler):
        def __iter__(self):
            return iter(ROWS)

    for options in ({"dataset": Plain()}, {"dataset": ROWS, "sampler": Shuffling()}):
        loader = pinlane.DataLoader(**options)
        state = state_after(2, **options)
        with pytest.warns(UserWarning, match="torchdata.* cannot prove"):  # noqa: PT031
            loader.load_state_dict(state)
            iter(loader)


class OwnShuffle(data.Sampler):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(ROWS, len(ROWS)))


class OwnShuffleStream(OwnShuffle, data.IterableDataset):
    pass


class GlobalShuffle(data.Sampler):
    def __iter__(self):
        return iter(random.sample(ROWS, len(ROWS)))


@pytest.mark.filterwarnings(UNPROVED, "ignore:Resuming skips")
@pytest.mark.parametrize(
    ("make", "first_epoch_repeats"),
    [
        (lambda: {"dataset": ROWS, "sampler": OwnShuffle()}, True),
        (lambda: {"dataset": OwnShuffleStream()}, True),
        (lambda: {"dataset": ROWS, "sampler": GlobalShuffle()}, False),
        (lambda: {"dataset": ShuffledByWorkerSeed((14,))}, False),
    ],
)
@pytest.mark.parametrize("epoch", [None, 0])
def test_a_count_in_an_order_that_may_not_repeat_is_refused(make, first_epoch_repeats, epoch):
    random.seed(0)
    whole, states = epoch_with_states(theirs(batch_size=3, **make()))
    loader = pinlane.DataLoader(batch_size=3, **make())
    loader.load_state_dict(states[2])
    if epoch is not None:
        loader.set_epoch(epoch)
    if first_epoch_repeats and epoch == 0:
        assert as_lists(loader) == whole[2:]
    else:
        with pytest.raises(ValueError, match=r"torchdata.*lost or repeated.*set_epoch\(0\)"):
            iter(loader)


REFUSED = {
    "batch_size is now 2": ({}, {"batch_size": 2}),
    "has only 4": ({}, {"dataset": ROWS[:4]}),
    "of a map-style": ({}, {"dataset": Plain()}),
    "order that RandomSampler drew": ({"sampler": data.RandomSampler(ROWS)}, {}),
    "SequentialSampler cannot load": ({"shuffle": True}, {"shuffle": False}),
    "list cannot load": ({"dataset": CountingTable()}, {"dataset": ROWS}),
    "no state for WithState": ({"dataset": Plain()}, {"dataset": WithState()}),
    "num_workers was 0 and is now 1": ({"dataset": Plain()}, {"num_workers": 1}),
    "in_order=False": ({"num_workers": 1}, {"in_order": False}),
    "snapshot_every_n_steps": (
        {"dataset": CountingTable(), "num_workers": 1, "snapshot_every_n_steps": 2},
        {},
    ),
    "stream had ended": ({"dataset": Plain((12, 0)), "num_workers": 2, "batch_size": 1}, {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_carried_over_is_refused_by_name(reason):
    was, changes = copy.deepcopy(REFUSED[reason])
    was = {"dataset": ROWS, "batch_size": 3} | was
    state = state_after(4 if "ended" in reason else 3, **was)
    with pytest.raises(ValueError, match=f"StatefulDataLoader: .*{reason}"):
        pinlane.DataLoader(**was | changes).load_state_dict(state)


@pytest.mark.filterwarnings(UNPROVED)
@pytest.mark.parametrize(("kind", "every"), [(Plain, 1), (WithState, None)])
def test_a_worker_that_gave_less_than_its_share_is_noticed(kind, every):
    options = {"num_workers": 2, "snapshot_every_n_steps": every}
    loader = pinlane.DataLoader(kind((9, 1)), **options)
    loader.load_state_dict(state_after(5, kind((9, 1)), **options))
    with pytest.raises(ValueError, match="ended before"):
        list(loader)


@pytest.mark.parametrize("key", ["_sampler_iter_state", "_sampler_iter_yielded", "fetcher_state"])
def test_a_damaged_state_is_refused(key):
    state = state_after(1, ROWS, 3, shuffle=True)
    del state[key]
    with pytest.raises(ValueError, match="StatefulDataLoader is damaged"):
        pinlane.DataLoader(ROWS, 3, shuffle=True).load_state_dict(state)
