"""What is looked into, what is left alone, and what is refused."""

import collections
import logging
import types

import numpy as np
import pytest
import torch

import pinlane

CALLS = [pinlane.pin_memory, pinlane.is_pinned, pinlane.pin_in_place, pinlane.unpin]
CALLS += [pinlane.to_device, pinlane.to_host, pinlane.wait]


def there_and_back(obj):
    return pinlane.to_host(pinlane.to_device(obj))


@pytest.mark.parametrize("name", ["Generator", "Logger", "RandomState", "SeedSequence"])
def test_a_class_is_not_skipped_for_its_name(sim, name):
    obj = type(name, (), {})()
    obj.data = torch.ones(3)
    assert not pinlane.is_pinned([obj, pinlane.empty(1, "u1")])
    assert pinlane.is_pinned(pinlane.pin_memory(obj).data)


def test_real_generators_and_loggers_are_shared(sim):
    others = [np.random.default_rng(), np.random.RandomState(), torch.Generator(), logging.root]
    pinned = pinlane.pin_memory([torch.ones(2), *others])
    assert list(map(id, pinned[1:])) == list(map(id, others))
    assert pinlane.is_pinned(pinned)


class InLists(collections.abc.Mapping):
    def __init__(self, pairs):
        self.names, self.found = list(pairs), list(pairs.values())

    def __getitem__(self, key):
        return self.found[list(map(id, self.names)).index(id(key))]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap, InLists]
MAPPINGS += [types.MappingProxyType, lambda pairs: collections.defaultdict(dict, pairs)]


@pytest.mark.parametrize("copy", [pinlane.pin_memory, pinlane.to_host, there_and_back])
@pytest.mark.parametrize("kind", MAPPINGS)
def test_the_keys_of_any_mapping_keep_their_identity(sim, kind, copy):
    key = torch.ones(2)
    mapping, again = copy([kind({key: {"step": torch.ones(1)}}), key])
    assert next(iter(mapping)) is key
    assert pinlane.is_pinned(mapping[key]["step"])
    assert pinlane.is_pinned(again)


@pytest.mark.parametrize("copy", [pinlane.pin_memory, pinlane.to_host, there_and_back])
def test_dict_views_are_looked_into(sim, copy):
    source = {"w": torch.ones(2)}
    assert not pinlane.is_pinned(source.values())
    assert [pinlane.is_pinned(value) for value in copy(source.values())] == [True]
    assert pinlane.is_pinned(dict(copy(source.items()))["w"])


@pytest.mark.parametrize("call", CALLS)
def test_iterators_are_refused_and_not_used_up(sim, call):
    model = torch.nn.Linear(2, 2)
    for iterator in (model.parameters(), map(torch.ones, [1, 2]), zip("ab", "cd", strict=True)):
        for obj in (iterator, {"params": [iterator]}):
            with pytest.raises(TypeError, match=rf"{call.__name__}\(\).*list\(\)"):
                call(obj)
        assert len(list(iterator)) == 2
