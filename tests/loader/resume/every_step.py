"""Compares a run that is resumed twice with the unbroken run, from every step."""

import itertools

import torch

from tests.loader.datasets import seed_all
from tests.loader.resume.test_resuming import stored


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(part) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(part) for part in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def moments(loader, first_epoch, epochs, set_epoch):
    """Yield (epoch, batch) wherever a training loop could save. Elsewhere the batch is None."""
    for epoch in range(first_epoch, epochs):
        yield epoch, None
        if set_epoch is not None:
            set_epoch(loader, epoch)
        batches = iter(loader)
        yield epoch, None
        for batch in batches:
            yield epoch, plain(batch)


def run(make, set_epoch, epochs, saved=(0, {}), stop=None, saves=False):
    """Run a script that seeds once. Returns its batches, and (batches so far, (epoch, state))."""
    seed_all(0)
    batches, states = [], []
    with make() as loader:
        loader.load_state_dict(stored(saved[1]))
        steps = moments(loader, saved[0], epochs, set_epoch)
        for epoch, batch in itertools.islice(steps, stop):
            if batch is not None:
                batches.append((epoch, batch))
            if saves:
                states.append((len(batches), (epoch, loader.state_dict())))
    return batches, states


def resumed_runs(make, set_epoch=None, epochs=3, every=1):
    """Yield the unbroken run, then one that is resumed at each step and again soon after."""
    whole, states = run(make, set_epoch, epochs, saves=True)
    yield whole
    early = [state for state in states if state[1][0] < epochs - 1]
    for number, (count, saved) in enumerate(early[::every]):
        middle, later = run(make, set_epoch, epochs, saved, stop=2 + number % 3, saves=True)
        yield whole[:count] + middle + run(make, set_epoch, epochs, later[-1][1])[0]


def check_exact(make, set_epoch=None, **options):
    whole, *others = resumed_runs(make, set_epoch, **options)
    assert others
    for number, other in enumerate(others):
        assert other == whole, number
    return whole


def of_sampler(loader, epoch):
    getattr(loader.batch_sampler, "sampler", loader.batch_sampler).set_epoch(epoch)


def of_dataset(loader, epoch):
    loader.dataset.set_epoch(epoch)


def of_loader(loader, epoch):
    loader.set_epoch(epoch)
