"""The loader's spans in torch.profiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def in_span(name: str, work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` inside a span. That costs ten microseconds, so use it only while profiling."""
    with torch.profiler.record_function(name):
        return work(*arguments)
