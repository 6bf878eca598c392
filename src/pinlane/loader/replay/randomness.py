"""The state of Python's, NumPy's and torch's generators, as plain data."""

import base64
import contextlib
import random
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.generators import bytes_as_text, words_as_text

RngState = dict[str, Any]
"""What `capture` returns. Its bytes are in Base64, so that JSON can hold it."""


def seed_worker(base_seed: int, worker: int) -> None:
    """Seed the global generators exactly as torch's workers do."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def draw_seed(generator: torch.Generator | None) -> int:
    """The one draw that torch's loader makes for each iterator."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def capture(generators: Sequence[torch.Generator] = ()) -> RngState:
    """The three global generators, and any others."""
    version, words, gauss = random.getstate()
    return {
        "python": [version, words_as_text(words), gauss],
        "numpy": _plain(np.random.get_state(legacy=False)),
        "torch": [
            as_text(g.get_state().numpy().tobytes()) for g in (torch.default_generator, *generators)
        ],
    }


def restore(
    state: RngState, generators: Sequence[torch.Generator] = (), but: Collection[str] = ()
) -> None:
    """Undo `capture`, except for the keys in `but`."""
    if "python" not in but:
        random.setstate(_of_python(state))
    if "numpy" not in but:
        np.random.set_state(_arrays(state["numpy"]))
    if "torch" not in but:
        for generator, data in zip(
            (torch.default_generator, *generators), state["torch"], strict=False
        ):
            generator.set_state(_tensor(data))


def restore_others(state: RngState, generators: Sequence[torch.Generator]) -> None:
    """Undo `capture` for all but the global generators."""
    for generator, data in zip(generators, state["torch"][1:], strict=False):
        if generator is not torch.default_generator:
            generator.set_state(_tensor(data))


@contextlib.contextmanager
def finding_those_set() -> Iterator[set[str]]:
    """Gives a set that gains the key of each global generator whose state the block sets."""
    before = capture()
    names = set[str]()
    # Without these draws, setting a generator to the state that it has would go unseen.
    random.random(), np.random.random(), torch.rand((), device="cpu")
    moved = capture()
    try:
        yield names
    finally:
        names.update(name for name, state in capture().items() if state != moved[name])
        restore(before, but=names)


def same_globals(one: RngState, other: RngState) -> bool:
    return bool(
        one["python"] == other["python"]
        and one["numpy"] == other["numpy"]
        and one["torch"][0] == other["torch"][0]
    )


def as_text(value: Any) -> Any:
    """The value with its bytes in Base64."""
    if isinstance(value, bytes):
        return bytes_as_text(value)
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    return [as_text(item) for item in value] if isinstance(value, list) else value


def is_valid(state: Any) -> bool:
    """Whether `restore` would take it, once it is text. No global generator changes."""
    try:
        state = as_text(state)
        random.Random().setstate(_of_python(state))
        bits = getattr(np.random, state["numpy"]["bit_generator"])()
        np.random.RandomState(bits).set_state(_arrays(state["numpy"]))
        torch.Generator().set_state(_tensor(state["torch"][0]))
        has_gauss = isinstance(state["python"][2], float | None)  # `setstate` takes anything
        return has_gauss and all(len(_tensor(data)) for data in state["torch"])
    except Exception:
        return False


def _of_python(state: RngState) -> tuple[Any, ...]:
    version, text, gauss = state["python"]
    words = base64.b64decode(text)
    return version, struct.unpack(f"<{len(words) // 4}I", words), gauss


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [value.dtype.str, as_text(value.tobytes())] if isinstance(value, np.ndarray) else value


def _arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arrays(item) for key, item in value.items()}
    return np.frombuffer(base64.b64decode(value[1]), value[0]) if isinstance(value, list) else value
