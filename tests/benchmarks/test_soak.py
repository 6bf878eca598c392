"""The soak notices wrong batches and growth. CI runs the soak itself."""

import dataclasses

import click
import pytest

from benchmarks.soak.modes import MODES, Blocks, Expected, make_loader
from benchmarks.soak.run import grown


def test_a_batch_of_another_epoch_place_or_block_is_refused(host):
    sampler = Blocks()
    sampler.order = [5, 25]  # the second has a sample that is skipped
    loader = make_loader(MODES["no-workers"], sampler, persistent=False)
    with loader, pytest.warns(RuntimeWarning, match="left index 101 out"):
        _, batch = loader
    right = Expected("no-workers", epoch=0, position=1, block=25)
    right.check(batch)
    for change in ({"epoch": 1}, {"position": 0}, {"block": 5}, {"mode": "tasks"}):
        with pytest.raises(click.ClickException, match="wrong content"):
            dataclasses.replace(right, **change).check(batch)


def test_a_wrong_image_or_cached_result_is_refused(host):
    sampler = Blocks()
    sampler.order = [25]
    with make_loader(MODES["cache"], sampler, persistent=False) as loader:
        (batch,) = loader
    right = Expected("cache", epoch=0, position=0, block=25)
    right.check(batch)
    for name in ("image", "tokens"):
        with pytest.raises(click.ClickException, match="wrong content"):
            right.check(batch | {name: batch[name].flip(0)})


def test_only_growth_after_the_warm_up_counts():
    threads, processes = [3, 9, 20, 20, 9], [3, 3, 3, 3, 4]
    readings = [{"threads": t, "processes": p} for t, p in zip(threads, processes, strict=True)]
    assert grown(readings) == ["processes"]
