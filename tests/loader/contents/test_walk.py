"""The walk finds objects wherever a dataset keeps them, at a bounded cost."""

import collections
import functools
import itertools
import threading
import types

import numpy as np
import pytest

from pinlane.loader.contents.walk import Link, walk


class Prize:
    def method(self):
        return self


class Box:
    def __init__(self, **held):
        vars(self).update(held)


class Slotted:
    __slots__ = ("empty", "held")

    def __init__(self, held):
        self.held = held


def suspended(prize):
    while True:
        yield prize


def looping(items):
    for item in items():  # noqa: UP028
        yield item


def started(generator):
    next(generator)
    return generator


def in_local(prize):
    local = threading.local()
    local.held = prize
    return local


def paths(root, **options):
    return [find.path for find in walk(root, Prize, **options)]


@pytest.mark.parametrize(
    ("keep", "path"),
    [
        (lambda p: Box(a=[1, (2, {"k": p})]), ".a[1][1]['k']"),
        (Slotted, ".held"),
        (lambda p: {p}, ".<item 0>"),
        (lambda p: {Box(): p}, ".<item 0>"),
        (lambda p: collections.deque([0, p]), "[1]"),
        (lambda p: np.array([[None, None], [p, None]]), "[2]"),
        (lambda p: functools.partial(print, file=p), ".keywords['file']"),
        (lambda p: p.method, ".__self__"),
        (lambda p: [p].append, ".__self__[0]"),
        (lambda p: lambda: p, ".<closure p>"),
        (lambda p: lambda x=p: x, ".__defaults__[0]"),
        (suspended, ".<local prize>"),
        (lambda p: types.SimpleNamespace(a=p), ".a"),
        (in_local, ".held"),
        (lambda p: [0] * 100_000 + [p], "[100000]"),
        (lambda p: [Box()] * 1000 + [p] + [Box()] * 1000, "[1000]"),
    ],
)
def test_finds_and_names(keep, path):
    prize = Prize()
    (find,) = walk(keep(prize), Prize)
    assert find.value is prize
    assert find.path == "dataset" + path
    assert not find.is_static


def test_finds_inside_iterators():
    assert len(paths(itertools.cycle([Prize()]))) == 1
    assert len(paths(map(Prize().method, [1]))) == 1
    assert len(paths(started(looping(lambda: map(id, suspended(Prize())))))) == 1


NAMED, IN_HELPER, ONLY_IN_INIT, same_as_attribute = Prize(), Prize(), Prize(), Prize()
settings = types.ModuleType("settings")
settings.named, settings.unnamed = Prize(), Prize()


def helper():
    return [IN_HELPER for _ in range(1)]


class Base:
    shared = Prize()


class Naming(Base):
    def __init__(self):
        self.same_as_attribute = id(ONLY_IN_INIT)

    def __getitem__(self, index):
        return NAMED, helper(), settings.named, self.same_as_attribute


def test_finds_what_the_code_names():
    found = list(walk(Naming(), Prize))
    here = [f"{__name__}.{name}" for name in ("NAMED", "IN_HELPER", "Base.shared")]
    assert {find.path for find in found} == {*here, "settings.named"}
    assert all(find.is_static for find in found)


def test_runs_no_code_of_the_users():
    def fail(*args):
        raise AssertionError("the walk ran the user's code")

    class Touchy(dict):
        __getattribute__ = __iter__ = __len__ = __repr__ = __eq__ = items = fail
        __class__ = size = property(fail)

    assert paths(Touchy(a=Prize())) == ["dataset['a']"]


def test_repeats_holders_and_not_entering():
    prize = Prize()
    root = Box(a=prize, b=[prize])
    root.cycle = root
    assert paths(root) == ["dataset.a"]
    found = [(f.holder, f.link, f.key) for f in walk(root, Prize, repeats=True)]
    assert found == [(root, Link.ATTRIBUTE, "a"), (root.b, Link.ITEM, 0)]
    assert paths(root, repeats=True, enter=lambda find: find.key != "b") == ["dataset.a"]


def test_a_long_container_is_sampled_unless_it_holds_something_wanted():
    looked = []
    records = [{"box": [index]} for index in range(50_000)]
    assert list(walk(records, looked.append)) == []
    assert len(looked) < 200
    assert len(paths([Box(a=Prize()) for _ in range(5000)], repeats=True)) == 5000


def test_a_large_tree_does_not_hide_the_transforms():
    tree = [[[[] for _ in range(40)] for _ in range(40)] for _ in range(40)]
    looked = []
    root = Box(tree=tree, transform=Box(steps=[Box(steps=[Box(rng=Prize())])]))
    assert len(list(walk(root, lambda value: looked.append(1) or type(value) is Prize))) == 1
    assert len(looked) < 25_000
