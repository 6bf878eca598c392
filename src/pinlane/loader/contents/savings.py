"""Whether a dataset has work that `fuse_transforms=` or `cache=` could save, for the advice."""

import types
from typing import Any, NamedTuple

from pinlane.cache.functions import is_cached
from pinlane.loader.contents.walk import walk
from pinlane.vision.steps import is_pipeline

_DECODERS = ("PIL.Image", "cv2")
# It decodes through another function, and the walk does not follow torchvision's calls.
_IMAGE_FOLDERS_LOADER = ("torchvision.datasets.folder", "default_loader")


class Savings(NamedTuple):
    """Which of the two options would have something to do."""

    fusing: bool = False
    caching: bool = False


def find_savings(dataset: Any, collate_fn: Any) -> Savings:
    """Look for transform pipelines, and for code that decodes images or is marked `cached`."""
    fusing = caching = False
    for find in walk((dataset, collate_fn), lambda value: is_pipeline(value) or _is_kept(value)):
        fusing = fusing or is_pipeline(find.value)
        caching = caching or _is_kept(find.value)
        if fusing and caching:
            break
    return Savings(fusing, caching)


def _is_kept(value: Any) -> bool:
    """Whether the cache would keep what this function, or this Hugging Face column, gives."""
    kind = type(value)
    if kind is not types.FunctionType:
        return (kind.__module__, kind.__name__) == ("datasets.features.image", "Image")
    names = set(value.__code__.co_names)
    if is_cached(value) or (value.__module__, value.__name__) == _IMAGE_FOLDERS_LOADER:
        return True
    if names.isdisjoint({"open", "imread", "imdecode"}):
        return False
    used = (value.__globals__.get(name) for name in names)
    modules = {each.__name__ for each in used if type(each) is types.ModuleType}
    # A function that imports Pillow itself, or says `PIL.Image.open`, has these among its names.
    return not modules.isdisjoint(_DECODERS) or not names.isdisjoint(("PIL", *_DECODERS))
