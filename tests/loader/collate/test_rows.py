"""Large samples are copied to their rows as they are fetched."""

import weakref

import numpy as np
import pytest
import torch

import pinlane
from tests.loader.datasets import Table, filled
from tests.support import assert_same


def reusing(make):
    """Samples that lie in three buffers, used in turn."""
    buffers = [make() for _ in range(3)]

    def sample(index):
        buffers[index % 3][...] = index
        return buffers[index % 3]

    return sample


def sometimes_reusing():
    reused = reusing(lambda: filled(0))
    return lambda index: reused(index) if index % 4 else filled(index)


def views_of(sample, view):
    return lambda index: view(sample(index))


def columns():
    return np.zeros((200, 100), np.int32, order="F")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_reuses_its_buffers_gives_what_torch_gives(host, workers):
    def make():
        samples = [
            reusing(lambda: filled(0)),
            sometimes_reusing(),
            views_of(reusing(lambda: filled(0)), lambda buffer: buffer[5:]),
            views_of(reusing(lambda: filled(0)), torch.Tensor.numpy),
            views_of(reusing(lambda: np.zeros(20_000)), torch.from_numpy),
            views_of(reusing(lambda: np.zeros(20_000)), lambda buffer: {"part": buffer[5:]}),
            views_of(reusing(columns), lambda buffer: buffer.T[3:]),
        ]
        return Table(16, lambda index: [sample(index) for sample in samples])

    ours = pinlane.DataLoader(make(), 8, num_workers=workers, pin_memory=True)
    assert_same(list(ours), list(torch.utils.data.DataLoader(make(), 8)))


@pytest.mark.parametrize("framework", [torch, np])
def test_a_new_sample_is_copied_and_freed_before_the_next_is_fetched(host, framework):
    made = []

    def sample(index):
        assert not any(reference() is not None for reference in made)
        made.append(weakref.ref(image := framework.full((20_000,), index)))
        return image, index

    for images, indices in pinlane.DataLoader(Table(8, sample), 4, pin_memory=True):
        assert torch.equal(images[:, -1], indices)


def test_rows_are_not_copied_a_second_time(host):
    (batch,) = loader = pinlane.DataLoader(Table(8, filled), 8, num_workers=1, pin_memory=True)
    assert pinlane.memory_stats().reserved_bytes < 2 * batch.nbytes
    assert loader.stats().bytes == batch.nbytes
