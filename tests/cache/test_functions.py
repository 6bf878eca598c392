"""`@pinlane.cached`: what it tells apart, what it gives back, and what it refuses."""

import asyncio
import collections
import dataclasses
import functools
import os
import random
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import pinlane
from pinlane.cache import keys
from pinlane.cache.scope import serving
from tests.support import assert_same

SCALE = 2
RNG = np.random.default_rng(0)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    size: object


@pinlane.cached
def shown(value, other=0):
    return repr((value, other))


@pinlane.cached
def read(path, name=None):
    return (Path(path, name) if name else Path(path)).read_bytes()


def test_outside_a_fetch_it_is_only_called():
    assert shown(anything := object()) == repr((anything, 0))


def test_arguments_that_differ_never_share_a_result(access):
    arguments = [
        *(None, 0, 0.0, -0.0, False, 1, True, 1.0, 1j, "1", b"1", Path("1"), "x" * 999, "x" * 998),
        *((1,), [1], {1}, frozenset({1}), {1: 2}, {1: 2.0}, [(1, 2)], (1, 2), Pair(1, 2), "\ud800"),
        *(range(2), slice(2), Frozen(1), Frozen(1.0), np.int64(1), np.int32(1), np.float32(1)),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, np.int64), np.eye(2), np.eye(2)[::-1]),
        *(torch.zeros(2), torch.zeros(2).int(), torch.zeros(2).bfloat16(), torch.tensor(1), "a\0"),
        *(np.array(["a"]), np.array(["b"]), np.str_("1"), np.float32, np.dtype("f4"), torch.half),
    ]
    with serving(access):
        for _ in range(2):
            assert [shown(each) for each in arguments] == [repr((each, 0)) for each in arguments]
        assert shown(value=1, other=0) == "(1, 0)"
    assert access.report()[:2] == (len(arguments) + 1, len(arguments))


@pinlane.cached
def sample(length):
    tokens = np.arange(length)
    volume = np.arange(length * 6.0).reshape(length, 2, 3)
    ids = torch.arange(length)
    return {
        "inputs": tokens[:-1],
        "targets": tokens[1:],
        "permuted": volume.copy().transpose(2, 0, 1),
        "reversed": volume.copy()[::-1],
        "crop": volume[:, :1, 1:],
        "tensors": [ids, ids[2:], torch.ones(0), torch.ones(2, 3).bfloat16().T, ids > 1],
        "others": (torch.tensor(1j), "text", np.array(["a"], object), np.float32(2), np.array(3)),
    }


@pytest.mark.parametrize("length", [5, 50_000])
def test_results_keep_their_layout_and_sharing_and_may_be_edited(access, length):
    def edited():
        result = sample(length)
        result["inputs"] += 1
        result["tensors"][0] *= 2
        strides = [result[name].strides for name in ("permuted", "reversed")]
        return result, strides, result["tensors"][3].stride()

    expected = edited()
    with serving(access):
        for _ in range(3):
            assert_same(edited(), expected)
    assert access.report()[:2] == (2, 1)


def test_a_file_that_is_replaced_or_edited_in_place_is_read_again(access, tmp_path):
    path = tmp_path / "file"
    calls = [(path,), (str(path),), (tmp_path, "file")]
    with serving(access):
        for number in range(4):
            content = b"%d" % number
            if number < 3:  # the same size, inode and modification time
                path.write_bytes(content)
                os.utime(path, ns=(0, 0))
            else:
                (tmp_path / "new").write_bytes(content)
                os.replace(tmp_path / "new", path)
            assert {read(*call) for call in calls * 2} == {content}


@pinlane.cached
def read_then_rewrite(path):
    before = path.read_text()
    path.write_text(before + "x")
    return before


@pinlane.cached
def pop(items):
    return items.pop()


def test_a_call_during_which_its_arguments_change_is_not_kept(access, tmp_path):
    (path := tmp_path / "file").write_text("")
    with serving(access):
        assert [read_then_rewrite(path) for _ in range(2)] == ["", "x"]
        for items in ([1, 2], [1, 2]):
            assert (pop(items), items) == (2, [1])
    assert access.store.used_bytes == 0


@pinlane.cached
def scaled(number):
    return [number * SCALE for _ in range(1)]


def test_a_changed_setting_or_definition_is_obeyed(access, monkeypatch):
    with serving(access):
        assert scaled(1) == [2]
        monkeypatch.setitem(globals(), "SCALE", 3)
        assert scaled(1) == [3]
        for step in (1, 2):  # as when a notebook's cell is run again
            exec(f"def step(x): return x + {step}", cell := {"__name__": "a_notebook"})
            function = pinlane.cached(cell["step"])
            assert function(0) == cloudpickle.loads(cloudpickle.dumps(function))(0) == step
    assert access.report()[:2] == (2, 4)


CHANGED_GLOBALS = [
    ("S = {'size': [1]}", "S['size'][0]", "S['size'][0] = 2"),
    ("S = argparse.Namespace(size=1)", "S.size", "S.size = 2"),
    ("class S: size = 1", "S.size", "S.size = 2"),
    ("class B: size = 1\nclass C(B): ...\nS = C()", "S.size", "B.size = 2"),
    ("S = types.ModuleType('settings'); S.size = 1", "S.size", "S.size = 2"),
    ("S = np.ones((3, 2)).T", "S.max()", "S[1, 1] = 2"),
    ("S = torch.ones(10**5)", "S.max().item()", "S *= 2"),
    ("S = [1, 2] + [0] * 10**5", "S[0]", "S[:2] = 2, 1"),
    ("S = {'a'}", "len(S)", "S.add('b')"),
    ("S = pathlib.Path('a')", "len(S.name)", "S = pathlib.Path('ab')"),
    ("S = functools.partial(max, 1)", "S(0)", "S = functools.partial(max, 2)"),
    ("S = torch.nn.Sequential(torch.nn.Flatten(1))", "S[0].start_dim", "S[0].start_dim = 2"),
    ("S = 1\ndef helper(): return S or helper()", "helper()", "S = 2"),
    ("S = 1\n@pinlane.cached\ndef helper(): return S", "helper()", "S = 2"),
    ("def helper(): return 1", "helper()", "def helper(): return 2"),
    ("S = [1]; S.append(S)", "S[0]", "S[0] = 2"),
]


def run_cell(setting, result):
    """Return the globals of a notebook that has this setting, and a cached function `read`."""
    cell = {"__name__": "a_notebook"}
    exec("import argparse, functools, pathlib, types, numpy as np, torch, pinlane", cell)
    exec(f"{setting}\n@pinlane.cached\ndef read(index=0): return {result}", cell)
    return cell


@pytest.mark.parametrize(("setting", "result", "change"), CHANGED_GLOBALS)
def test_a_changed_global_is_obeyed(access, setting, result, change):
    cell = run_cell(setting, result)
    with serving(access):
        assert [cell["read"](), cell["read"]()] == [1, 1]
        exec(change, cell)
        assert [cell["read"](), cell["read"]()] == [2, 2]
    assert access.report()[0] == 2


def test_a_global_that_the_function_changes_does_not_defeat_the_cache(access):
    cell = run_cell("calls = []", "calls.append(index) or index")
    with serving(access):
        assert [cell["read"](index) for index in (0, 1, 0, 1)] == [0, 1, 0, 1]
    assert cell["calls"] == [0, 1]


@pytest.mark.parametrize(
    ("generator", "draw"),
    [("np.random.default_rng(0)", "S.random()"), ("torch.Generator()", "S.manual_seed(1) and 0")],
)
def test_a_helpers_generator_is_watched(access, generator, draw):
    cell = run_cell(f"S = {generator}\ndef helper(index): return index and {draw}", "helper(index)")
    with serving(access):
        for index in (0, 0, 1):
            cell["read"](index)
    hits, misses, _, (warning,) = access.report()
    assert (hits, misses) == (1, 2)
    assert "Move the random steps out" in warning


@pinlane.cached
def draw(library):
    return {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(1)}[
        library
    ]()


@pytest.mark.parametrize("library", ["python", "numpy", "torch"])
def test_random_draws_are_not_frozen(access, library):
    with serving(access):
        draw(library)
    hits, misses, nbytes, (warning,) = access.report()
    assert (hits, misses, nbytes) == (0, 1, 0)
    assert "Move the random steps out" in warning


def test_an_async_function_is_awaited_once(access):
    @pinlane.cached
    async def download(url):
        await asyncio.sleep(0)
        return url.encode()

    with serving(access):
        assert [asyncio.run(download("a")) for _ in range(2)] == [b"a", b"a"]
    assert access.report()[:2] == (1, 1)


def test_functions_that_may_depend_on_more_are_refused():
    offset = 1

    class Dataset:
        def load(self, index): ...

    def generator():
        yield

    refused = {
        "a method's result": Dataset.load,
        "its object": Dataset().load,
        "closure over offset": lambda x: x + offset,
        "directly above": torch.no_grad()(generator),
        "Return a list": generator,
        "differs in every epoch": lambda: pinlane.sample_seed(),
        "it is a partial": functools.partial(max, 1),
    }
    for message, function in refused.items():
        with pytest.raises(TypeError, match=message):
            pinlane.cached(function)


@pinlane.cached
def unpicklable():
    return lambda: None


def test_arguments_and_results_that_cannot_be_kept_are_refused(access, tmp_path, monkeypatch):
    odd = (object(), [random.Random()], np.array([None]), torch.ones(1).requires_grad_(), len)
    monkeypatch.setattr(keys, "_MOST_FILES", 1)
    monkeypatch.setattr(keys, "_large_folders", set())
    for name in "ab":
        (tmp_path / name).touch()
    with serving(access):
        for value in odd:
            with pytest.raises(TypeError, match=r"'other' of the cached .* Pass what it is made"):
                shown(0, value)
        with pytest.raises(TypeError, match="Pass the path of the file"):
            read(tmp_path, "a")
        with pytest.raises(TypeError, match="uses the random generator RNG"):
            pinlane.cached(lambda: RNG.random())()
        with pytest.raises(TypeError, match="cannot be pickled"):
            unpicklable()
