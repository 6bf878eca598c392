"""Device-agnostic pinned memory, and a drop-in PyTorch DataLoader built on it.

Importing this package loads neither torch nor a driver.
"""
# ruff: noqa: E402

import importlib
from typing import TYPE_CHECKING

from pinlane.system import installed as _installed
from pinlane.system import interpreter as _interpreter

_interpreter.require_main()

from pinlane import hooks as hooks
from pinlane.accelerator.current import current_accelerator, use_accelerator
from pinlane.accelerator.facts import (
    DeviceInfo,
    ProcessInfo,
    ProcessList,
    device_info,
    is_bf16_supported,
    list_processes,
    mem_get_info,
)
from pinlane.accelerator.hooks import AcceleratorHooks
from pinlane.accelerator.registry import register_accelerator
from pinlane.cache.functions import cached
from pinlane.errors import (
    AcceleratorUnavailableError,
    OutOfPinnedMemoryError,
    PinlaneError,
    RaceError,
    WorkerError,
)
from pinlane.memory.budget import MemoryStats, empty_cache, memory_stats, set_memory_limit
from pinlane.memory.pools import MemPool, snapshot, use_mem_pool
from pinlane.memory.snapshots.dumps import dump_snapshot
from pinlane.memory.snapshots.history import record_history
from pinlane.pinning.dlpack import PinnedArray, from_dlpack
from pinlane.pinning.in_place import pin_in_place, unpin
from pinlane.pinning.owners import storage_use_count
from pinlane.pinning.pin import empty, is_pinned, pin_memory
from pinlane.sanitizer import sanitize
from pinlane.transfers.api import synchronize, to_device, to_host, wait

if TYPE_CHECKING:
    from pinlane.checking.api import check
    from pinlane.checking.report import CheckReport, Finding
    from pinlane.integrations.adoption import adopt, install, loader_stats
    from pinlane.loader.dataloader import DataLoader
    from pinlane.loader.sampling.seeds import sample_seed
    from pinlane.loader.shared_list import SharedList
    from pinlane.loader.stats import LoaderStats, SlowSample, WorkerStats
    from pinlane.pinning.patch import patch_torch
    from pinlane.transfers.offload import offload, restore

__version__ = "0.3.0"

_NEED_TORCH = {
    "CheckReport": "pinlane.checking.report",
    "DataLoader": "pinlane.loader.dataloader",
    "Finding": "pinlane.checking.report",
    "LoaderStats": "pinlane.loader.stats",
    "SharedList": "pinlane.loader.shared_list",
    "SlowSample": "pinlane.loader.stats",
    "WorkerStats": "pinlane.loader.stats",
    "adopt": "pinlane.integrations.adoption",
    "check": "pinlane.checking.api",
    "install": "pinlane.integrations.adoption",
    "loader_stats": "pinlane.integrations.adoption",
    "offload": "pinlane.transfers.offload",
    "patch_torch": "pinlane.pinning.patch",
    "restore": "pinlane.transfers.offload",
    "sample_seed": "pinlane.loader.sampling.seeds",
}

__all__ = [
    "AcceleratorHooks",
    "AcceleratorUnavailableError",
    "CheckReport",
    "DataLoader",
    "DeviceInfo",
    "Finding",
    "LoaderStats",
    "MemPool",
    "MemoryStats",
    "OutOfPinnedMemoryError",
    "PinlaneError",
    "PinnedArray",
    "ProcessInfo",
    "ProcessList",
    "RaceError",
    "SharedList",
    "SlowSample",
    "WorkerError",
    "WorkerStats",
    "adopt",
    "cached",
    "check",
    "current_accelerator",
    "device_info",
    "dump_snapshot",
    "empty",
    "empty_cache",
    "from_dlpack",
    "install",
    "is_bf16_supported",
    "is_pinned",
    "list_processes",
    "loader_stats",
    "mem_get_info",
    "memory_stats",
    "offload",
    "patch_torch",
    "pin_in_place",
    "pin_memory",
    "record_history",
    "register_accelerator",
    "restore",
    "sample_seed",
    "sanitize",
    "set_memory_limit",
    "snapshot",
    "storage_use_count",
    "synchronize",
    "to_device",
    "to_host",
    "unpin",
    "use_accelerator",
    "use_mem_pool",
    "wait",
]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module 'pinlane' has no attribute {name!r}")
        _installed.require_torch(f"pinlane.{name}")
        value = globals()[name] = getattr(importlib.import_module(_NEED_TORCH[name]), name)
        return value


def __dir__() -> list[str]:
    # `help` reads every name that is listed here.
    return sorted(name for name in __all__ if name not in _NEED_TORCH or _installed.has("torch"))
