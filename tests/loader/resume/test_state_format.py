"""A state survives any checkpoint format, and is refused if it is damaged."""

import copy
import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from pinlane import DataLoader
from tests.loader.datasets import ResumableStream, Table, seed_all
from tests.loader.resume.test_moments import Summing
from tests.loader.resume.test_resuming import Counting, noisy, stored
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("host")

SAMPLES = Path(__file__).parent / "samples"
LOADERS = {
    "plain": lambda: DataLoader(range(7), 2, True),
    "generator": lambda: DataLoader(range(7), None, True, generator=torch.Generator()),
    "tracked": lambda: DataLoader(Table(7, noisy), 2, True, track_rng=True),
    "seeded": lambda: DataLoader(Table(7, noisy), 2, True, seed=1, max_skipped_samples=1),
    "concurrent": lambda: DataLoader(range(7), 2, True, concurrency=2),
    "sharded": lambda: DataLoader(range(14), 2, sampler=DistributedSampler(range(14), 2, 1)),
    "sampler with a state": lambda: DataLoader(range(7), 2, sampler=Counting()),
    "seldom": lambda: DataLoader(Summing(), 2, True, num_workers=1, snapshot_every_n_steps=3),
    "stream": lambda: DataLoader(
        ResumableStream(6, noisy), 2, num_workers=2, persistent_workers=True, track_rng=True
    ),
}


@functools.cache
def saved(name):
    """A state from the middle of the second epoch, and the rest of that epoch."""
    seed_all(0)
    loader = LOADERS[name]()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    return loader.state_dict(), list(batches)


class Holder:
    """Gives a checkpoint a state that was taken earlier."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def through_json(state, loader, folder):
    loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True, allow_nan=False)))


def through_dcp(state, loader, folder):
    dcp.async_save({"loader": Holder(state)}, checkpoint_id=folder).result()
    dcp.load({"loader": loader}, checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("through", [through_json, through_dcp])
@pytest.mark.parametrize("name", LOADERS)
def test_state_survives_a_checkpoint_format(name, through, tmp_path):
    (state, rest), loader = saved(name), LOADERS[name]()
    through(state, loader, tmp_path)
    assert_same(list(loader), rest)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["tracked", "stream"])
def test_distributed_checkpoint_of_a_new_loader_rewinds_a_used_one(name, tmp_path):
    loader = LOADERS[name]()
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    batches = iter(loader)
    first = next(batches)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert_same(next(iter(loader)), first)


def paths(value, path=()):
    """The path of everything inside a state."""
    if isinstance(value, dict | list | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def edited(value, path, edit):
    """A copy with the item at this path edited, or removed if `edit` is None."""
    parts = dict(value) if isinstance(value, dict) else list(value)
    if len(path) > 1:
        parts[path[0]] = edited(value[path[0]], path[1:], edit)
    elif edit is None:
        del parts[path[0]]
    else:
        parts[path[0]] = edit(copy.deepcopy(value[path[0]]))
    return type(value)(parts)


def nudged(value):
    """Another value of the same type, which no check of types or ranges could tell from it."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    return value[:-1] if isinstance(value, str | bytes | list | tuple) else value


JUNK = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2**70,
    0.5,
    "",
    "3",
    b"x",
    [],
    [0],
    {},
    {"x": 1},
    torch.ones(2),
]
EDITS = st.just(None) | st.just(nudged) | st.sampled_from(JUNK).map(lambda junk: lambda _: junk)


@pytest.mark.parametrize("name", ["tracked", "sharded", "sampler with a state", "seldom", "stream"])
@settings(max_examples=150)
@given(data=st.data())
def test_any_edit_is_refused_by_name_or_changes_nothing(name, data):
    state, loader = saved(name)[0], LOADERS[name]()
    path = data.draw(st.sampled_from(list(paths(state))))
    try:
        loader.load_state_dict(edited(state, path, data.draw(EDITS)))
    except ValueError as error:
        # A damaged checksum cannot be told from damage to the key that it covers.
        names = (path[0], *path[3:4]) if path[0] == "sealed" else path[:1]
        assert any(name in str(error) for name in names)  # noqa: PT017
    else:
        assert json.dumps(loader.state_dict()) == json.dumps(state)


def test_an_empty_dict_cannot_be_swapped_for_text():
    edit = edited(saved("stream")[0], ("streams", 0, "began", "counters"), lambda _: "3")
    with pytest.raises(ValueError, match="damaged or was edited, in 'streams'"):
        LOADERS["stream"]().load_state_dict(edit)


@pytest.mark.parametrize("array", [torch.arange(3), np.arange(3), np.int64(3)], ids=type)
def test_array_in_a_datasets_state_is_covered(array):
    data = Summing()
    data.state_dict = lambda: {"total": 0, "array": array}
    loader = DataLoader(data, 2)
    next(iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(copy.deepcopy(state))
    path = ("streams", 0, "now", "dataset", "array")
    with pytest.raises(ValueError, match="damaged or was edited, in 'streams'"):
        loader.load_state_dict(edited(state, path, lambda array: array + 1))


@pytest.mark.parametrize("key", ["ahead", "streams", "sealed"])
@pytest.mark.parametrize("version", [1, 3])
def test_state_that_is_small_only_because_it_shares_its_parts_is_refused(key, version):
    shared, itself = [[]], []
    for _ in range(40):
        shared = [shared, {"again": shared}]
    itself.append(itself)
    for bomb in (shared, itself, ["x" * 2**20] * 10**4, torch.zeros(1).expand(2**40)):
        with pytest.raises(ValueError, match=f"damaged or was edited, in '{key}'"):
            sample_loader().load_state_dict(stored_sample(version)["state"] | {key: bomb})


def test_foreign_and_newer_states_are_refused():
    loader = DataLoader(range(8))
    for state, message in [
        ({"_num_yielded": 3}, "not what pinlane"),
        ([1], "not what pinlane"),
        (loader.state_dict() | {"version": 99}, "Upgrade pinlane"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state)


def sample_loader():
    return DataLoader(
        Table(12, noisy), 2, True, num_workers=2, persistent_workers=True, track_rng=True
    )


def stored_sample(version):
    return torch.load(SAMPLES / f"state-v{version}.pt", weights_only=True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_state_resumes_and_can_be_saved_again(version):
    sample, loader = stored_sample(version), sample_loader()
    assert sample["state"]["version"] == version
    loader.load_state_dict(sample["state"])
    loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    first = next(iter(loader))
    loader.load_state_dict(stored(loader.state_dict()))
    assert_same([first, *loader], sample["remaining"])


def test_state_has_the_stored_samples_version_and_every_key_of_the_first():
    state = sample_loader().state_dict()
    assert state.keys() == stored_sample(state["version"])["state"].keys()
    assert state.keys() >= stored_sample(1)["state"].keys()


def test_version_1_state_with_a_value_of_another_type_is_refused():
    """It has no checksums, so only an edit that breaks its structure can be told."""
    state = stored_sample(1)["state"]
    for path in paths(state):
        with pytest.raises(ValueError, match=rf"{path[0]}|{re.escape(str(path[-1]))} was"):
            sample_loader().load_state_dict(edited(state, path, lambda _: [{"x": "y"}]))


@pytest.mark.parametrize(
    "path", [("streams",), ("streams", 0, "batches"), ("sampler", "position"), ("begun",)]
)
def test_version_1_state_that_contradicts_itself_is_refused(path):
    with pytest.raises(ValueError, match=f"damaged.*{path[0]}"):
        sample_loader().load_state_dict(edited(stored_sample(1)["state"], path, nudged))
