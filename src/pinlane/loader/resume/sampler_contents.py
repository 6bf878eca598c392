"""What a sampler's order depends on without being in a state: its generators, counters and lists.

A bucketing sampler often owns a `random.Random`, and shuffles a list of its own in place. To draw
an epoch's order again, both must be as they were when that epoch began.
"""

import contextlib
import json
import marshal
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.generators import is_global
from pinlane.loader.contents.walk import attributes
from pinlane.loader.options import Options
from pinlane.loader.replay.holdings import Holdings
from pinlane.loader.sampling.parts import epoch_of, sampler_chain
from pinlane.loader.sampling.read_ahead import ReadAhead
from pinlane.loader.stateful import is_stateful

Contents = dict[str, Any]
"""The samplers' "epochs", "counters", "generators" and "lists", and in "first" the checksums of the
last two when the run began."""

_KINDS = (list, dict, defaultdict, np.ndarray, torch.Tensor)
_SMALL_BYTES = 16384  # a larger list is saved only once it has been seen to change


class SamplerContents:
    """Saves and restores them for one loader. torch's own samplers need nothing."""

    def __init__(self, options: Options) -> None:
        chain = [] if options.fetch.iterable else list(sampler_chain(options.index_sampler))
        self._chain = chain
        self._own = {
            f"sampler {depth}": part
            for depth, part in enumerate(chain)
            if not str(type(part).__module__).startswith(("torch.", "builtins", "numpy"))
        }
        self._dataset = options.fetch.dataset
        self._holdings = Holdings(options.index_sampler, "sampler", leave_out=self._dataset)

    def read_ahead(self, of_torch: list[torch.Generator]) -> ReadAhead | None:
        """Return a record for these generators and the sampler's own, if there are any."""
        if not self._chain or any(map(is_stateful, self._chain)):
            return None
        found = [*of_torch, *(self._holdings.owned().values() if self._own else ())]
        own = {id(generator): generator for generator in found if not is_global(generator)}
        return ReadAhead(list(own.values())) if own else None

    def holds_an_iterator(self) -> bool:
        """Whether a sampler of the user's keeps an iterator, which cannot be put back."""
        held = (value for part in self._own.values() for value in attributes(part).values())
        return any(isinstance(value, Iterator) for value in held)

    def capture(self, earlier: Contents | None) -> Contents | None:
        """Return them as they are now. `earlier` is from the last epoch."""
        if not self._own:
            return None
        generators = self._holdings.save()
        first = {path: _checksum(state) for path, state in generators.items()}
        first |= earlier["first"] if earlier else {}
        lists = {}
        for path, value in self._lists():
            if (data := _bytes_of(value)) is None:
                continue
            checksum = zlib.crc32(data)
            has_changed = first.setdefault(path, checksum) != checksum
            if (has_changed or len(data) <= _SMALL_BYTES) and (text := _text_of(value)):
                lists[path] = [text, has_changed]
        return {
            "epochs": [epoch_of(part) for part in self._chain],
            "counters": self._holdings.counters(),
            "generators": generators,
            "lists": lists,
            "first": first,
        }

    def restore(self, saved: Contents | None, other_rank: bool = False) -> None:
        """Undo `capture`. Another rank's values serve only where both ranks began alike."""
        if not (saved and self._own):
            return
        ours = (self.capture(None) or {})["first"] if other_rank else saved["first"]
        alike = {path for path, checksum in saved["first"].items() if ours.get(path) == checksum}
        for part, epoch in zip(self._chain, saved["epochs"], strict=False):
            if epoch is not None and epoch_of(part) not in (None, epoch):
                part.set_epoch(epoch)
        self._holdings.set_counters(saved["counters"])
        generators = {path: s for path, s in saved["generators"].items() if path in alike}
        if generators.keys() - self._holdings.owned().keys():
            with contextlib.suppress(Exception):  # it may make a generator in its first pass
                next(iter(self._chain[0]))
            self._holdings.set_counters(saved["counters"])
        self._holdings.load(generators)
        for path, value in self._lists():
            if path in saved["lists"] and path in alike:
                text, has_changed = saved["lists"][path]
                wanted = json.loads(text)
                present = json.loads(_text_of(value) or "null")
                # One that only differs from the start is the user's to change.
                is_shuffled = sorted(map(str, _leaves(wanted))) == sorted(
                    map(str, _leaves(present))
                )
                if wanted != present and (has_changed or is_shuffled):
                    self._put(path, value, wanted)

    def _lists(self) -> Iterator[tuple[str, Any]]:
        for name, part in self._own.items():
            for key, value in attributes(part).items():
                if value is not self._dataset and type(value) in _KINDS:
                    yield f"{name}.{key}", value

    def _put(self, path: str, value: Any, wanted: Any) -> None:
        name, _, key = path.partition(".")
        if isinstance(value, torch.Tensor):
            setattr(self._own[name], key, value.new_tensor(wanted))
        elif isinstance(value, np.ndarray):
            setattr(self._own[name], key, np.array(wanted, value.dtype))
        elif isinstance(value, dict):
            for bucket, indices in wanted:
                value[bucket] = indices
        else:
            value[:] = wanted


def _bytes_of(value: Any) -> bytes | None:
    """Return bytes that change when it does, quickly. None unless it could hold indices."""
    try:
        if isinstance(value, torch.Tensor):
            value = value.numpy()
        if isinstance(value, np.ndarray):
            return value.tobytes() if value.dtype.kind in "iu" else None
        return marshal.dumps(list(value.items()) if isinstance(value, dict) else value, 2)
    except (RuntimeError, TypeError, ValueError):
        return None


def _text_of(value: Any) -> str | None:
    """Return it as JSON, or None if it would not come back from that as it is."""
    if isinstance(value, dict):
        value = [[key, indices] for key, indices in value.items()]
    plain = value if isinstance(value, list) else value.tolist()
    try:
        text = json.dumps(plain, separators=(",", ":"), allow_nan=False)
        return text if json.loads(text) == plain else None
    except (TypeError, ValueError):
        return None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _checksum(state: Any) -> int:
    return zlib.crc32(repr(state).encode())
