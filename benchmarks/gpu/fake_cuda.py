"""A fake of `torch.cuda` on the CPU, for rehearsing the training rows without a GPU."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeGraph(TorchDispatchMode):
    """Records operators and replays them on the same tensors, as a CUDA graph does.

    Like a real capture, it refuses an operator whose result the host would have to wait for.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            raise RuntimeError(f"{operator} waits for the device, which breaks a graph capture.")
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for operator, args, kwargs, captured in self._calls:
            fresh = tree_leaves(operator(*args, **kwargs))
            for old, new in zip(tree_leaves(captured), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


@contextlib.contextmanager
def _capture(graph: FakeGraph) -> Iterator[None]:
    with graph:
        yield


_FAKES = {
    "CUDAGraph": FakeGraph,
    "graph": _capture,
    "Stream": torch.cpu.Stream,
    "current_stream": torch.cpu.current_stream,
    "stream": torch.cpu.stream,
    "synchronize": torch.cpu.synchronize,
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda: None,
    "max_memory_reserved": lambda: 0,
}


class FakeCuda:
    """Each call must also fit the name and the signature that the real `torch.cuda` has."""

    def __getattr__(self, name: str) -> Any:
        signature = inspect.signature(getattr(torch.cuda, name))
        fake = _FAKES[name]

        def checked(*args: Any, **kwargs: Any) -> Any:
            signature.bind(*args, **kwargs)
            return fake(*args, **kwargs)

        return checked
