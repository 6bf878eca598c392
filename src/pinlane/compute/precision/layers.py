"""The keys, their values and how they inherit. Pure data: nothing here calls torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

ROOT = "all"
BACKENDS = ("cuda", "mkldnn")
OPERATORS = tuple(f"{backend}.{op}" for backend in BACKENDS for op in ("matmul", "conv", "rnn"))
KEYS = (ROOT, *BACKENDS, *OPERATORS)  # parents come first
IMMEDIATE = "miopen.immediate"
CUDNN = ("cuda.conv", "cuda.rnn")

# How the cuDNN operators start: they inherit, and use tf32 where no layer above them is set.
DEFAULT = "default"

# What each of KEYS holds itself, before inheritance.
Layers = Mapping[str, str]


@dataclass(frozen=True)
class Explanation:
    """Why a key has its value. `str()` gives it as a sentence."""

    key: str
    value: str | bool
    layer: Literal["operator", "backend", "all", "default", "flag"]
    source: str | None
    """The key that decided; None where none is set."""
    note: str | None = None

    def __str__(self) -> str:
        origin = f"set by {self.source!r} (layer: {self.layer})" if self.source else "by default"
        return f"{self.key} is {self.value}, {origin}" + (f": {self.note}" if self.note else "")


def check_key(key: str) -> None:
    if key not in (*KEYS, IMMEDIATE):
        raise ValueError(
            f"unknown precision key {key!r}; use one of: {', '.join((*KEYS, IMMEDIATE))}"
        )


def check(key: str, value: object) -> None:
    """Raise ValueError unless the key exists and can have this value."""
    check_key(key)
    if key == IMMEDIATE:
        if not isinstance(value, bool):
            raise ValueError(f"{key} cannot be {value!r}; use one of: True, False")
        return
    good = ("ieee", "tf32", "none") if key.startswith("cuda") else ("ieee", "tf32", "bf16", "none")
    if value not in good:
        raise ValueError(f"{key} cannot be {value!r}; use one of: {', '.join(map(repr, good))}")


def lineage(key: str) -> tuple[str, ...]:
    """Return the key and the keys that it inherits from, most specific first."""
    return tuple(dict.fromkeys((key, key.partition(".")[0], ROOT)))


def decide(layers: Layers, key: str) -> Explanation:
    """Find the most specific layer that is set for the key."""
    source = next((k for k in lineage(key) if layers[k] not in ("none", DEFAULT)), None)
    if source is None:
        if layers[key] == DEFAULT:
            return Explanation(
                key, "tf32", "default", None, "cuDNN may use tf32 unless told not to"
            )
        return Explanation(key, "none", "default", None, "no layer is set, which means ieee")
    layer: Literal["operator", "backend", "all"] = (
        "all" if source == ROOT else "backend" if source in BACKENDS else "operator"
    )
    if key.startswith("cuda") and layers[source] == "bf16":
        return Explanation(key, "none", layer, source, "CUDA has no bf16 mode, so it uses ieee")
    return Explanation(key, layers[source], layer, source)


def resolve(layers: Layers, key: str) -> str:
    """The key's value after inheritance."""
    return str(decide(layers, key).value)


def cudnn_conflict(layers: Layers) -> str | None:
    """Why torch's one legacy flag for cuDNN cannot express `layers`; None if it can."""
    conv, rnn = (resolve(layers, key) for key in CUDNN)
    if (conv == "tf32") == (rnn == "tf32"):
        return None
    return (
        f"cuda.conv is {conv} and cuda.rnn is {rnn}, but torch.backends.cudnn.allow_tf32, which "
        "torch.export reads, is one flag for both. Give both the same value, or make this call "
        "outside the scope."
    )


def matmul_conflict(layers: Layers) -> str | None:
    """Why torch's one legacy level for matmul cannot express `layers`; None if it can."""
    cuda = resolve(layers, "cuda.matmul")
    mkldnn = resolve(layers, "mkldnn.matmul")
    if cuda == "tf32" or mkldnn in ("ieee", "none"):
        return None
    return (
        f"mkldnn.matmul is {mkldnn} and cuda.matmul is {cuda}, but each level of "
        "torch.get_float32_matmul_precision() that lowers the first also means tf32 for the "
        "second. Set cuda.matmul to tf32, or read precision.get('mkldnn.matmul') instead."
    )
