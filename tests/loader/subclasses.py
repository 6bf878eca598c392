"""Subclasses that use torch's private names as real libraries do, over either base class."""

import multiprocessing.context
import queue
import threading

import torch


def wrapping(base):
    """Like PyG's NodeLoader: it wraps the iterator, and passes on `_reset` alone."""

    class Doubled:
        def __init__(self, inner):
            self.inner, self._reset = inner, inner._reset

        def __iter__(self):
            return self

        def __next__(self):
            return 2 * next(self.inner)

    class Wrapping(base):
        def _get_iterator(self):
            return Doubled(super()._get_iterator())

    return Wrapping


class _Thread(threading.Thread):
    pid = property(id)

    def run(self):
        try:
            super().run()
        finally:
            torch.utils.data._utils.worker._worker_info = None


class _Queue(queue.Queue):
    close = cancel_join_thread = lambda self: None


class Threads(multiprocessing.context.SpawnContext):
    """Like MONAI's context for thread workers. Use it in a process of its own: torch's workers
    install signal handlers."""

    Process, Queue = _Thread, _Queue


def newer_init():
    """torch's constructor with one more argument, as a later release might have it."""
    import inspect

    original = torch.utils.data.DataLoader.__init__

    def __init__(self, *arguments, novelty="off", **options):
        self.novelty = novelty
        original(self, *arguments, **options)

    signature = inspect.signature(original)
    novelty = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default="off")
    __init__.__signature__ = signature.replace(parameters=[*signature.parameters.values(), novelty])
    return __init__
