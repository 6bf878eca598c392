"""Each kind of generator can be found, seeded, saved and restored in place."""

import json
import random
import types

import numpy as np
import pytest
import torch

from pinlane.loader.contents.generators import seeder, stream_mark
from pinlane.loader.replay.holdings import Holdings


def of_numpy(bits):
    return lambda seed: np.random.Generator(bits(seed)), lambda g: g.random(dtype=np.float32)


KINDS = {
    "Random": (random.Random, lambda g: g.gauss()),
    "RandomState": (np.random.RandomState, lambda g: g.normal()),
    "RandomState(PCG64)": (
        lambda s: np.random.RandomState(np.random.PCG64(s)),
        lambda g: g.normal(),
    ),
    "PCG64": of_numpy(np.random.PCG64),
    "PCG64DXSM": of_numpy(np.random.PCG64DXSM),
    "MT19937": of_numpy(np.random.MT19937),
    "Philox": of_numpy(np.random.Philox),
    "SFC64": of_numpy(np.random.SFC64),
    "bits": (np.random.PCG64, lambda g: g.random_raw()),
    "spawn": (np.random.default_rng, lambda g: g.spawn(1)[0].random()),
    "SeedSequence": (np.random.SeedSequence, lambda g: int(g.spawn(1)[0].generate_state(1)[0])),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed or torch.Generator().seed()),
        lambda g: torch.randn((), generator=g).item(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_survives_json_and_fits_another_copy(kind):
    make, draw = KINDS[kind]
    one, other = (types.SimpleNamespace(rng=make(seed)) for seed in (None, 2))
    draw(one.rng)
    states = json.loads(json.dumps(Holdings(one).save()))
    assert Holdings(other).load(states | {"dataset.gone": 0}) == {"dataset.gone": 0}
    assert stream_mark(one.rng) == stream_mark(other.rng) != stream_mark(make(3))
    assert [draw(one.rng) for _ in range(3)] == [draw(other.rng) for _ in range(3)]


@pytest.mark.parametrize("kind", KINDS)
def test_draws_depend_only_on_the_seed(kind):
    make, draw = KINDS[kind]

    def draws(seeds):
        generator = make(None)
        seed_with = seeder(generator)
        return {seed: (seed_with(seed), draw(generator))[1] for seed in seeds}

    seeds = [0, 2, 4, 2**32 - 1]
    assert draws(seeds) == draws(reversed(seeds))
    assert len(set(draws(seeds).values())) == 4


def test_neighbouring_seeds_give_unrelated_draws():
    generator = np.random.default_rng()
    seed_with = seeder(generator)
    rows = np.array([(seed_with(seed), generator.random(2))[1] for seed in range(4000)])
    columns = [rows[1:, 0], rows[1:, 1], rows[:-1, 0]]
    assert np.abs(np.corrcoef(columns) - np.eye(3)).max() < 0.06
    assert np.histogram(rows[:, 0], 10, (0, 1))[0].min() > 330


def test_a_sequence_that_serves_as_a_fixed_seed_stays_one():
    sequence = np.random.SeedSequence(7)
    seeder(sequence)(123)
    assert sequence.entropy == 7
    assert np.random.default_rng(sequence).random() == np.random.default_rng(7).random()


def test_global_and_stateless_generators_are_nobodys():
    held = [random.random, np.random.rand, torch.default_generator, random.SystemRandom()]
    assert list(Holdings([*held, np.random.default_rng().normal]).owned()) == [
        "dataset[4].__self__"
    ]
