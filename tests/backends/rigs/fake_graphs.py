"""A pytest plug-in: the fake torch device of lazydev.py, with a fake of graph capture on top.

It lets tests/gpu run without a GPU. A capture puts `add_` off until a replay, and any device-wide
wait breaks it.
"""

import threading
from contextlib import contextmanager
from unittest import mock

import torch

from tests.backends.rigs.lazydev import Lazydev

_thread = threading.local()


class FakeGraph(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.add_:
            return self._calls.append(args)
        return func(*args, **kwargs or {})

    def replay(self):
        for tensor, amount in self._calls:
            tensor.copy_(tensor.cpu() + amount)


@contextmanager
def capture(graph, stream):
    torch.accelerator.synchronize()
    _thread.capturing = True
    try:
        with mock.patch.object(torch.accelerator, "synchronize") as waits, stream, graph:
            yield
    finally:
        _thread.capturing = False
    assert not waits.called, "the capture was invalidated"


Lazydev()
vars(torch.lazydev).update(
    LAZYDEVGraph=FakeGraph,
    Stream=torch.Stream,
    graph=capture,
    is_current_stream_capturing=lambda: getattr(_thread, "capturing", False),
)
