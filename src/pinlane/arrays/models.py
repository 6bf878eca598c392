"""Nests that hold Modules or Optimizers, whose copies must be able to train."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from pinlane.arrays import tensors
from pinlane.arrays.nests import CLOSED, Keys, Nest, Opener, Reduction
from pinlane.system import torch_private
from pinlane.system.weak_map import WeakIdentityMap

_vendor_weights = WeakIdentityMap[Callable[[Any], Any]]()
"""For a vendor's device array that stands for a weight: how to make it one again on the host."""


class ModelNest(Nest):
    """A nest whose Modules get weights of their own, with no graph that leads to the originals.

    An Optimizer follows the parameters of the Modules in the nest, and keeps all others.
    """

    def __init__(self, root: Any, opener: Opener, modules: Sequence[Module]) -> None:
        """`modules` must be known first, since a parameter may be met before its Module."""
        parts = {id(part): part for module in modules for part in module.modules()}.values()
        weights = {id(t) for part in parts for t in torch_private.own_tensors(part).values()}
        self._weights = _WeightOpener(opener, weights)
        super().__init__(root, self._weights)

    def replace(self, leaves: Sequence[Any]) -> Any:
        restored = list(leaves)
        for index, (old, new) in enumerate(zip(self.leaves, leaves, strict=True)):
            if isinstance(new, torch.Tensor) and (restore := _vendor_weights.get(old)):
                restored[index] = restore(new)
        return super().replace(restored)

    def _open(self, obj: Any, reduction: Reduction | None, keys: Keys | None) -> None:
        weights = self._weights
        if isinstance(obj, Optimizer):
            parameters = [p for group in obj.param_groups for p in group["params"]]
            keys = Keys({id(p): p for p in parameters if id(p) not in weights.ids}, {})
            weights.states.add(id(obj.state))
        is_module = isinstance(obj, Module)
        weights.depth += is_module
        super()._open(obj, reduction, keys)
        weights.depth -= is_module
        if is_module:
            # Copied with it although they hold no arrays. Otherwise `eval()` or a new hook on the
            # copy would change the original too.
            tables = [value for value in vars(obj).values() if isinstance(value, dict | set)]
            self._parents[id(obj)] += [
                id(part)
                for part in (*tables, *obj.children())
                if type(part) is dict or id(part) in self._opened
            ]


class _WeightOpener:
    """An opener that treats weights and optimizer states itself, and leaves the rest to another."""

    def __init__(self, opener: Opener, ids: set[int]) -> None:
        self.ids = ids
        self.states: set[int] = set()
        self.depth = 0
        """How many Modules the walk is inside. There, every tensor is a weight."""
        self._opener = opener

    def __call__(self, obj: Any) -> Reduction | None:
        if id(obj) in self.states:  # its keys must stay those of `param_groups`
            return defaultdict, (dict, list(obj.items()))
        if isinstance(obj, torch.Tensor) and (self.depth or id(obj) in self.ids):
            is_parameter = isinstance(obj, Parameter) and not tensors.is_wrapper(obj)
            if (obj.requires_grad or is_parameter) and not isinstance(
                obj, torch_private.FakeTensor
            ):
                with torch_private.no_subclass_functions():
                    data = obj.detach()
                trains = obj.requires_grad and obj.is_leaf
                return _weight, (type(obj), trains, dict(vars(obj)), data)
        return self._opener(obj)


def open_compiled(obj: Any) -> Reduction:
    """Open a TorchScript or FX module, whose own pickle hides its weights or traces it again."""
    if isinstance(obj, torch.fx.Graph):
        return CLOSED
    if isinstance(obj, torch.fx.GraphModule):
        return object.__new__, (type(obj),), vars(obj)
    weights = dict(obj.named_parameters(remove_duplicate=False))
    weights.update(obj.named_buffers(remove_duplicate=False))
    return partial(_script_module, obj), (weights,)


def _script_module(original: Module, weights: dict[str, Any]) -> Module:
    module = copy.deepcopy(original)
    parts = dict(module.named_modules(remove_duplicate=False))
    for path, weight in weights.items():
        owner, _, name = path.rpartition(".")
        setattr(parts[owner], name, weight)
    return module


def _weight(kind: type, requires_grad: bool, attributes: dict[str, Any], data: Any) -> Any:
    if not isinstance(data, torch.Tensor):
        _vendor_weights.add(data, partial(_weight, kind, requires_grad, attributes))
        return data
    weight = data if type(data) is kind else torch_private.make_subclass(kind, data)
    for name, value in attributes.items():
        vars(weight).setdefault(name, value)
    return weight.requires_grad_(requires_grad)
