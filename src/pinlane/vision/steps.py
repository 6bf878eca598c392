"""The steps and pipelines that are known. Classes are named, so that no library is imported."""

import functools
import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch

from pinlane.system import torch_private

_V1 = "torchvision.transforms.transforms"
_V2 = "torchvision.transforms.v2"
_TIMM = "timm.data.transforms"
_PRESET = ("torchvision.transforms._presets", "ImageClassification")  # weights.transforms()

PIPELINES = {
    (_V1, "Compose"): "__call__",
    (f"{_V2}._container", "Compose"): "forward",
    _PRESET: "forward",
    ("torch.nn.modules.container", "Sequential"): "forward",
}
"""Classes that call their steps in order, and the method that does it."""

_PRESET_SETTINGS = ("resize_size", "crop_size", "mean", "std", "interpolation", "antialias")

_GEOMETRY = {
    *(
        (module, name)
        for module in (_V1, f"{_V2}._geometry")
        for name in (
            "CenterCrop",
            "RandomCrop",
            "RandomHorizontalFlip",
            "RandomResizedCrop",
            "RandomVerticalFlip",
            "Resize",
        )
    ),
    (_TIMM, "CenterCropOrPad"),
    (_TIMM, "RandomCropOrPad"),
    (_TIMM, "RandomResizedCropAndInterpolation"),
    (_TIMM, "ResizeKeepRatio"),
}

_TAIL = {
    (_V1, "ConvertImageDtype"): ("dtype",),
    (_V1, "Normalize"): ("mean", "std", "inplace"),
    (_V1, "PILToTensor"): (),
    (_V1, "ToTensor"): (),
    (f"{_V2}._deprecated", "ToTensor"): (),
    (f"{_V2}._misc", "ConvertImageDtype"): ("dtype",),
    (f"{_V2}._misc", "Normalize"): ("mean", "std", "inplace"),
    (f"{_V2}._misc", "ToDtype"): ("dtype", "scale"),
    (f"{_V2}._type_conversion", "PILToTensor"): (),
    (f"{_V2}._type_conversion", "ToImage"): (),
    (f"{_V2}._type_conversion", "ToPureTensor"): (),
    (_TIMM, "MaybePILToTensor"): (),
    (_TIMM, "MaybeToTensor"): (),
    (_TIMM, "ToNumpy"): (),
    (_TIMM, "ToTensor"): ("dtype",),
}


class Kind(NamedTuple):
    """What can be done with a step."""

    role: Literal["geometry", "tail", "pipeline", "other"]
    """Geometry crops, resizes or flips. A tail step maps each value of a channel to a new one."""
    settings: tuple[str, ...] = ()
    """The attributes that a tail step's result depends on."""
    reason: str = ""
    """Why an "other" step must run as written."""


_ALTERED = Kind("other", reason="it has a hook, or a method was replaced")


def kind_of(step: Any) -> Kind:
    """Classify a step as it is now."""
    kind = _kind_of_class(type(step))
    if kind.role != "other" and isinstance(step, torch.nn.Module):
        own = vars(step)
        if "forward" in own or "transform" in own or _has_hooks(step):
            return _ALTERED
    return kind


def name_of(step: Any) -> str:
    """The name of a step's class, or of a function."""
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def is_pipeline(value: Any) -> bool:
    """Whether this is a pipeline with at least one step that could be fused."""
    return kind_of(value).role == "pipeline" and any(
        kind_of(step).role != "other" for step in steps_of(value)
    )


def steps_of(pipeline: Any) -> list[Any]:
    """A pipeline's steps in order, with those of pipelines inside it."""
    if type(pipeline).__name__ == _PRESET[1]:
        settings = (getattr(pipeline, name) for name in _PRESET_SETTINGS)
        return list(_preset_steps(*(tuple(x) if type(x) is list else x for x in settings)))
    steps = []
    for step in pipeline if type(pipeline) is torch.nn.Sequential else pipeline.transforms:
        if _kind_of_class(type(step)).role == "pipeline" == kind_of(step).role:
            steps += steps_of(step)
        else:
            steps.append(step)
    return steps


@functools.lru_cache(maxsize=16)
def _preset_steps(resize: Any, crop: Any, mean: Any, std: Any, mode: Any, antialias: Any) -> Any:
    """The steps that do what the preset's `forward` does by calling functions."""
    v1 = importlib.import_module(_V1)
    return (
        v1.Resize(resize, mode, antialias=antialias),
        v1.CenterCrop(crop),
        importlib.import_module(_V2).PILToTensor(),  # v2's lets a tensor pass, as the preset does
        v1.ConvertImageDtype(torch.float),
        v1.Normalize(mean, std),
    )


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        torch_private.forward_hooks(module)
        or torch_private.global_forward_hooks
        or torch_private.global_forward_pre_hooks
    )


def _classify(cls: type) -> Kind:
    name = cls.__module__, cls.__qualname__
    if name in _GEOMETRY:
        return Kind("geometry")
    if name in _TAIL:
        return Kind("tail", _TAIL[name])
    if name in PIPELINES:
        return Kind("pipeline")
    for base in cls.__mro__[1:]:
        if _kind_of_class(base).role != "other":
            return Kind("other", reason=f"it is a subclass of {base.__name__}")
    return Kind("other", reason="the kernel has no such step")


_kind_of_class: Callable[[type], Kind] = functools.lru_cache(maxsize=256)(_classify)
