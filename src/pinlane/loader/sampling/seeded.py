"""Random generators of a sampler's own, so that its order and the trainer's draws stay apart."""

import contextlib
import dis
import random
import re
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import data

from pinlane.errors import PinlaneError
from pinlane.loader.contents.generators import is_global
from pinlane.loader.contents.walk import walk
from pinlane.loader.sampling.parts import sampler_chain
from pinlane.loader.sampling.seeds import derive, fingerprint, global_seeds, may_swap_globals
from pinlane.system import torch_private

_DRAW_AT_ONCE = tuple(
    kind.__iter__
    for kind in (
        *(data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
        *(data.SubsetRandomSampler, data.WeightedRandomSampler, list, tuple, range),
    )
)
"""Samplers that use no global generator but torch's, and that for their first index only."""
_DRAWING = re.compile(
    r"rand(n|int|perm)?(_like)?|multinomial|poisson|binomial|(bernoulli|normal)_?"
    r"|(random|uniform|exponential|geometric|cauchy|log_normal)_|_standard_gamma|_sample_dirichlet"
)
"""The functions of torch that take a generator."""


def draws_at_once(sampler: Any) -> bool:
    """Whether the sampler is known to leave the global generators alone after its first batch."""
    return all(getattr(type(p), "__iter__", None) in _DRAW_AT_ONCE for p in sampler_chain(sampler))


class _Redirect(TorchFunctionMode):
    """Makes this thread's calls of torch draw from other generators. No other thread notices."""

    def __init__(self, instead: dict[torch.Generator, torch.Generator]) -> None:
        super().__init__()
        self._instead = instead

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _DRAWING.fullmatch(getattr(func, "__name__", "")) and _can_redirect(args, kwargs):
            given = kwargs.get("generator") or torch.default_generator
            kwargs = kwargs | {"generator": self._instead.get(given, given)}
        return func(*args, **kwargs)


def end_redirects() -> None:
    """Give this thread's draws back to torch's own generators.

    Ctrl-C can skip the end of any `with` block, so this is called after every exception too.
    """
    while isinstance(mode := torch_private.function_mode(), _Redirect):
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _can_redirect(args: Any, kwargs: dict[str, Any]) -> bool:
    """Not a draw from an accelerator's default generator, which no seed of ours stands in for."""
    devices = [kwargs.get("device"), *(getattr(argument, "device", None) for argument in args)]
    return kwargs.get("generator") is not None or all(
        device is None or torch.device(device).type == "cpu" for device in devices
    )


class SamplerGenerators:
    """A context in which a sampler draws from private generators, on whichever thread it runs.

    torch's own samplers are handed those. Any other sampler may use the global generators in any
    way, so their states are swapped, which is safe only on the trainer's thread.
    """

    def __init__(self, sampler: Any, dataset: Any, others: Sequence[torch.Generator]) -> None:
        """`others` are private too, beside the three global generators."""
        self._sampler = sampler
        self._dataset = dataset
        self._is_torchs = draws_at_once(sampler)
        self._python = random.Random(0)
        self._numpy: Any = 0  # a seed, or a state
        self._torch = {g: torch.Generator(g.device) for g in (torch.default_generator, *others)}
        self._undo = contextlib.ExitStack()
        self._is_checked = False
        self._holds_default = torch.default_generator in others

    def seed_order(self, seed: int, loader_generator: torch.Generator | None) -> None:
        """Make the order depend only on `seed`, and on how a sampler's own generator was seeded."""
        self.seed_globals(*global_seeds(seed))
        for generator, private in self._torch.items():
            if generator not in (loader_generator, torch.default_generator):
                # Ranks often differ only in the seed of their sampler's own generator.
                private.manual_seed(derive(seed, generator.initial_seed()))
            elif generator is not torch.default_generator or self._holds_default:
                private.manual_seed(seed)

    def seed_globals(self, of_python: int, of_numpy: int, of_torch: int) -> None:
        """Seed what stands in for the three global generators."""
        self._python.seed(of_python)
        self._numpy = of_numpy
        self._torch[torch.default_generator].manual_seed(of_torch)

    def __enter__(self) -> None:
        swapped = dict(self._torch)
        self._undo = contextlib.ExitStack()  # without what an interrupt has left in the last one
        if self._is_torchs or not may_swap_globals():
            self._refuse_other_globals()
            # A sampler of another kind may also seed or read a generator of its own.
            names = list(swapped) if self._is_torchs else [torch.default_generator]
            self._undo.callback(end_redirects)
            mode = _Redirect({name: swapped.pop(name) for name in names})
            mode.__enter__()  # type: ignore[no-untyped-call]
        else:
            self._undo.callback(self._swap_globals)
            self._swap_globals()
        if swapped:
            self._undo.callback(_swap, swapped)
            _swap(swapped)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _swap_globals(self) -> None:
        python = random.getstate()
        random.setstate(self._python.getstate())
        self._python.setstate(python)
        numpy = np.random.get_state(legacy=False)
        if isinstance(self._numpy, int):
            np.random.seed(self._numpy)
        else:
            np.random.set_state(self._numpy)
        self._numpy = numpy

    def _refuse_other_globals(self) -> None:
        """Only torch's draws can be redirected for one thread."""
        if self._is_torchs or self._is_checked:
            return
        found = walk(
            self._sampler, _may_draw, name="sampler", enter=lambda f: f.value is not self._dataset
        )
        for find in found:
            raise PinlaneError(
                f"seed= cannot run this sampler on the thread {threading.current_thread().name!r}: "
                f"{find.path} may draw from Python's or NumPy's global generator, and seeding that "
                "would change other threads' draws. Iterate the loader on the main thread, or let "
                "the sampler draw with torch."
            )
        self._is_checked = True


class PrivateAfterFirstBatch:
    """For seed="auto". The first batch is drawn as torch draws it, and later ones in private.

    Otherwise a sampler that draws as it goes would take turns with the trainer's dropout, and its
    order would depend on how far the loader reads ahead.
    """

    def __init__(self, sampler: Any, dataset: Any, salt: int) -> None:
        self._private = SamplerGenerators(sampler, dataset, ())
        self._salt = salt
        self._has_drawn = False

    def __enter__(self) -> None:
        if self._has_drawn:
            self._private.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._private.__exit__()
        if not self._has_drawn:
            self._has_drawn = True
            # Each follows its own kind: ranks may agree on one generator and not on the others.
            states = fingerprint()
            self._private.seed_globals(*(derive(self._salt, state) >> 31 for state in states))


def _swap(pairs: dict[torch.Generator, torch.Generator]) -> None:
    for one, other in pairs.items():
        state = one.get_state()
        one.set_state(other.get_state())
        other.set_state(state)


def _may_draw(value: Any) -> bool:
    """Whether this is Python's or NumPy's global generator, or code that can reach one."""
    if type(value) is not types.FunctionType:
        return is_global(value) and value is not torch.default_generator
    codes = [value.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        held: Any = None  # what the instructions so far have loaded, as in `np.random.shuffle`
        for step in dis.get_instructions(code):
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if held is random or held is np.random:
                if not (
                    is_attribute and (step.argval[0].isupper() or step.argval == "default_rng")
                ):
                    return True
            elif step.opname == "IMPORT_NAME" and step.argval.split(".")[0] in ("random", "numpy"):
                return True
            if step.opname == "LOAD_GLOBAL":
                held = value.__globals__.get(step.argval)
            else:
                held = np.random if held is np and step.argval == "random" else None
    return False
