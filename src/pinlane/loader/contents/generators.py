"""The random generators that an object owns: finding, seeding, saving and restoring them.

The three global generators belong to no object, and are never among them.
"""

import base64
import functools
import random
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pinlane.loader.contents.walk import Find, walk

_KINDS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
    torch.Generator,
)
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_ODD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # spreads a seed over PCG's 128 bits
_MASK_128 = 2**128 - 1


def is_global(value: object) -> bool:
    """Whether this is the generator behind `random`, `np.random` or `torch.rand`."""
    return any(value is generator for generator in _GLOBAL)


def is_generator(value: object) -> bool:
    """Whether this is a Python, NumPy or torch generator with a state, and not a global one."""
    kind = type(value)
    # `issubclass` with NumPy's classes runs none of the user's code, unlike `isinstance`.
    return issubclass(kind, _KINDS) and not (
        issubclass(kind, random.SystemRandom) or is_global(value)
    )


def find(
    root: object, name: str = "dataset", enter: Callable[[Find], bool] | None = None
) -> Iterator[Find]:
    """Yield the generators inside an object. `name` and `enter` are those of `walk`."""
    return walk(root, is_generator, name=name, enter=functools.partial(_may, enter))


def _may(enter: Callable[[Find], bool] | None, find: Find) -> bool:
    return not issubclass(type(find.value), _KINDS) and (enter is None or enter(find))


def get_state(generator: Any) -> Any:
    """Return all that `set_state` needs. It is quick, but is not plain data."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.SeedSequence):
        return generator.state | {"pool": generator.pool.copy()}
    bits = getattr(generator, "bit_generator", generator)
    sequence = _sequence_of(bits)
    return {"bits": bits.state, "sequence": None if sequence is None else get_state(sequence)}


def set_state(generator: Any, state: Any) -> None:
    """Undo `get_state`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.SeedSequence):
        # Its attributes are read-only, but its constructor can run again.
        generator.__init__(**{k: v for k, v in state.items() if k != "pool"})  # type: ignore[misc]
        generator.pool[:] = state["pool"]
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = state["bits"]
        if state["sequence"] is not None and (sequence := _sequence_of(bits)) is not None:
            set_state(sequence, state["sequence"])


def stream_mark(generator: Any) -> str:
    """Return text that is equal for two generators if they will give the same numbers."""
    state = get_state(generator)
    return repr(as_plain(state.get("bits", state) if isinstance(state, dict) else state))


def twin_mark(find: Find) -> str:
    """Return text that is equal for generators that are to give the same numbers.

    Albumentations gives one seed to every step of a pipeline, and the steps then drift apart. If
    they got the same numbers for each sample, all would be applied together or none. So there only
    steps of one kind stay in step.
    """
    kinds = (k for k in type(find.holder).__mro__ if k.__module__.startswith("albumentations."))
    return stream_mark(find.value) + next(kinds, object).__name__


def seeder(generator: Any) -> Callable[[int], object]:
    """Return the quickest function that seeds this generator with a 32-bit number."""
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    if isinstance(generator, np.random.SeedSequence):
        return functools.partial(_seed_children, generator)
    if isinstance(generator, np.random.RandomState):
        kind = generator.get_state(legacy=False)["bit_generator"]
        if kind == "MT19937":
            return generator.seed
        return lambda seed: generator.set_state(
            np.random.RandomState(getattr(np.random, kind)(seed)).get_state(legacy=False)
        )
    bits = getattr(generator, "bit_generator", generator)
    seed_bits = _bit_seeder(bits)
    if (sequence := _sequence_of(bits)) is None:
        return seed_bits
    entropy = [0]

    def seed_with_children(seed: int) -> None:
        """`spawn()` reads the sequence, not the state. Changing its list is nearly free."""
        seed_bits(seed)
        entropy[0] = seed
        if sequence.n_children_spawned or sequence.entropy is not entropy:
            pool = sequence.pool
            sequence.__init__(entropy, pool_size=len(pool))  # type: ignore[misc]
            sequence.pool[:] = pool

    return seed_with_children


def _bit_seeder(bits: Any) -> Callable[[int], object]:
    if type(bits) not in (np.random.PCG64, np.random.PCG64DXSM):
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    state = bits.state | {"has_uint32": 0, "uinteger": 0}

    def seed_pcg(seed: int) -> None:
        """Five times as quick as making a new PCG64."""
        mixed = (seed + 1) * _ODD & _MASK_128
        mixed = (mixed ^ mixed >> 64) * _ODD & _MASK_128
        state["state"] = {"state": mixed, "inc": (mixed ^ mixed >> 61) * _ODD & _MASK_128 | 1}
        bits.state = state

    return seed_pcg


def _seed_children(sequence: np.random.SeedSequence, seed: int) -> None:
    """Change only what `spawn()` gives. A dataset may also use the sequence as a fixed seed."""
    state = get_state(sequence) | {"n_children_spawned": seed >> 1}
    if isinstance(state["entropy"], int) and state["entropy"] >> 96:  # the system chose it
        state["entropy"] = 0
    set_state(sequence, state)


def _sequence_of(bits: Any) -> np.random.SeedSequence | None:
    sequence = bits.seed_seq
    return sequence if isinstance(sequence, np.random.SeedSequence) else None


@functools.lru_cache(8)  # most generators have not moved since they were last saved
def bytes_as_text(data: bytes) -> str:
    """Return a generator's bytes in Base64."""
    return base64.b64encode(data).decode()


def words_as_text(words: tuple[int, ...]) -> str:
    """Return the words of Python's Mersenne Twister in Base64."""
    return bytes_as_text(struct.Struct(f"<{len(words)}I").pack(*words))


def as_plain(value: Any) -> Any:
    """Tuples, arrays and tensors become dicts with one key, which names their type."""
    if value is None or type(value) in (str, float) or (type(value) is int and abs(value) < 2**53):
        return value
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        if len(value) == 625:  # Python's Mersenne Twister
            return {"words": words_as_text(value)}
        return {"tuple": [as_plain(item) for item in value]}
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, bytes_as_text(value.tobytes())]}
    if isinstance(value, torch.Tensor):
        return {"tensor": as_plain(value.numpy())}
    if isinstance(value, list | range):
        return [as_plain(item) for item in value]
    if isinstance(value, int | np.integer):  # not every reader of JSON keeps 128 bits
        return int(value) if abs(int(value)) < 2**53 else {"integer": str(value)}
    return value


def from_plain(value: Any) -> Any:
    """Undo `as_plain`."""
    match value:
        case {"tensor": array}:
            return torch.from_numpy(from_plain(array))
        case {"array": [dtype, text]}:
            return np.frombuffer(base64.b64decode(text), dtype).copy()
        case {"words": text}:
            return struct.unpack("<625I", base64.b64decode(text))
        case {"tuple": parts}:
            return tuple(from_plain(parts))
        case {"integer": text}:
            return int(text)
        case dict():
            return {key: from_plain(item) for key, item in value.items()}
        case list():
            return [from_plain(item) for item in value]
    return value
