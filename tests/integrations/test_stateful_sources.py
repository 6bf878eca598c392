"""torchdata's samplers and a streaming `datasets` table, resumed from every step."""

import os

import pytest
import torch

import pinlane
from tests.integrations.launch import flat
from tests.integrations.programs.common import SAMPLES, ids
from tests.loader.resume.every_step import check_exact, of_dataset
from tests.loader.resume.test_resuming import WORKERS, stored

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("host")]


def run(loader, set_epoch, first_epoch=0):
    """The batches of up to three epochs, and (epoch, step, state) all through the first two."""
    epochs, states = [], []
    for epoch in range(first_epoch, 3):
        set_epoch(loader, epoch)
        states.append((epoch, 0, loader.state_dict()))
        epochs.append([])
        for batch in loader:
            epochs[-1].append(ids(batch["id"] if isinstance(batch, dict) else batch))
            states.append((epoch, len(epochs[-1]), loader.state_dict()))
    loader.close()
    return epochs, [state for state in states if state[0] < 2]


def check_every_step(make, set_epoch):
    torch.manual_seed(0)
    whole, states = run(make(), set_epoch)
    for epoch, step, state in states:
        torch.manual_seed(1)
        loader = make()
        loader.load_state_dict(stored(state))
        resumed, _ = run(loader, set_epoch, epoch)
        assert resumed == [whole[epoch][step:], *whole[epoch + 1 :]], (epoch, step)
    return whole


def leave_epoch(loader, epoch):
    pass


def set_sampler_epoch(loader, epoch):
    getattr(loader.batch_sampler, "sampler", loader.sampler).set_epoch(epoch)


def set_dataset_epoch(loader, epoch):
    loader.dataset.set_epoch(epoch)


def batched(sampler, batching, size):
    from torchdata.stateful_dataloader.sampler import BatchSampler

    if batching == "torchdata":
        return {"batch_sampler": BatchSampler(sampler, size, False)}
    return {"sampler": sampler, "batch_size": size}


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("size", [8, 10])
@pytest.mark.parametrize("batching", ["torch", "torchdata"])
def test_torchdata_random_sampler(batching, size, options):
    from torchdata.stateful_dataloader.sampler import RandomSampler

    def make():
        order = batched(RandomSampler(range(SAMPLES)), batching, size)
        return pinlane.DataLoader(range(SAMPLES), pin_memory=True, **order, **options)

    whole = check_every_step(make, leave_epoch)
    assert [sorted(flat(epoch)) for epoch in whole] == [list(range(SAMPLES))] * 3
    assert whole[0] != whole[1]


@pytest.mark.parametrize("options", WORKERS[:2])
@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize("batching", ["torch", "torchdata"])
def test_torchdata_distributed_sampler(batching, size, options):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def on_rank(rank):
        def make():
            order = batched(StatefulDistributedSampler(range(SAMPLES), 2, rank), batching, size)
            return pinlane.DataLoader(range(SAMPLES), pin_memory=True, **order, **options)

        return check_every_step(make, set_sampler_epoch)

    for first, second in zip(on_rank(0), on_rank(1), strict=True):
        assert sorted(flat(first + second)) == list(range(SAMPLES))


def stream():
    import datasets

    table = datasets.Dataset.from_dict({"id": range(SAMPLES)})
    return table.to_iterable_dataset(num_shards=4).map(lambda row: {"half": row["id"] / 2})


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize("set_epoch", [set_dataset_epoch, leave_epoch])
def test_streaming_table(set_epoch, size, options):
    whole = check_every_step(
        lambda: pinlane.DataLoader(stream(), size, pin_memory=True, **options), set_epoch
    )
    assert [sorted(flat(epoch)) for epoch in whole] == [list(range(SAMPLES))] * 3


@pytest.mark.parametrize("options", WORKERS)
def test_streaming_table_goes_back_to_the_saved_epoch(options):
    with pinlane.DataLoader(stream(), 6, pin_memory=True, **options) as loader:
        loader.dataset.set_epoch(2)
        batches = iter(loader)
        next(batches)
        state, rest = stored(loader.state_dict()), [ids(batch["id"]) for batch in batches]
    with pinlane.DataLoader(stream(), 6, pin_memory=True, **options) as loader:
        loader.load_state_dict(state)
        assert [ids(batch["id"]) for batch in loader] == rest


@pytest.mark.parametrize("options", WORKERS)
def test_shuffled_streaming_table_loses_nothing_from_its_buffer(options):
    def make():
        shuffled = stream().shuffle(seed=0, buffer_size=10, max_buffer_input_shards=1)
        return pinlane.DataLoader(shuffled, 7, snapshot_every_n_steps=1, **options)

    whole = check_exact(make, of_dataset, every=2 if options else 1)
    assert sorted(flat(batch["id"] for _, batch in whole)) == sorted([*range(SAMPLES)] * 3)


def test_restarted_worker_of_a_shuffled_table_loses_nothing():
    calls = torch.multiprocessing.Value("i", 0)

    def collate(rows):
        with calls.get_lock():
            calls.value += 1
            dies = calls.value == 5
        return os._exit(1) if dies else [row["id"] for row in rows]

    def epoch(**options):
        shuffled = stream().shuffle(seed=0, buffer_size=10)
        return list(pinlane.DataLoader(shuffled, 2, num_workers=2, collate_fn=collate, **options))

    with pytest.warns(RuntimeWarning, match="Restart 1"):
        restarted = epoch(max_worker_restarts=1)
    assert restarted == epoch()


class Chained(torch.utils.data.IterableDataset):
    """Forwards the states of two streams, of which the second is read late."""

    def __init__(self):
        self.parts = {"first": stream(), "second": stream()}

    def __iter__(self):
        for number, part in enumerate(self.parts.values()):
            yield from (row["id"] + number * SAMPLES for row in part)

    def set_epoch(self, epoch):
        for part in self.parts.values():
            part.set_epoch(epoch)

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize("saved_after", [1, 3, 5])
def test_wrapped_streams_have_whole_epochs_after_a_resume(saved_after, epoch, options):
    with pinlane.DataLoader(Chained(), 10, **options) as loader:
        loader.dataset.set_epoch(epoch)
        batches = iter(loader)
        seen = flat(next(batches).tolist() for _ in range(saved_after))
        state = stored(loader.state_dict())
    with pinlane.DataLoader(Chained(), 10, **options) as loader:
        loader.load_state_dict(state)
        rest, *later = (flat(batch.tolist() for batch in loader) for _ in range(3))
    assert [sorted(each) for each in (seen + rest, *later)] == [list(range(2 * SAMPLES))] * 3
