"""Real torch with a strict fake device, which has streams and events and defers its copies.

It needs g++, and cannot be uninstalled, so use it in a process of its own.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("lazydev.cpp")


def _build():
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__file__.encode() + torch.__version__.encode())
    library = Path(tempfile.gettempdir()) / f"lazydev-{key.hexdigest()[:12]}.so"
    if not library.exists():
        root, partial = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(["g++", *flags, SOURCE, "-o", partial, "-lc10", "-ltorch_cpu"], check=True)
        partial.rename(library)
    return library


@cache
def _install():
    library = ctypes.CDLL(str(_build()))
    torch.utils.rename_privateuse1_backend("lazydev")
    module = types.ModuleType("torch.lazydev")
    module.__dict__.update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module("lazydev", module)
    library.lazydev_install()
    return library


class Lazydev:
    name = "torch"

    def __init__(self):
        self.library = _install()

    def uploads(self):
        return self.library.lazydev_uploads()

    def gate(self, stream=None):
        return nullcontext()  # nothing runs anyway until something waits

    def new_stream(self):
        return torch.Stream()

    def use_stream(self, stream):
        return stream

    def on_stream(self, array, stream):
        return array

    def order(self, later, earlier):
        later.wait_stream(earlier)

    def finish(self):
        """A wait through the vendor's own API, which pinlane cannot see."""
        torch.accelerator.synchronize()
