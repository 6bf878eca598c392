"""Gives a worker on another machine its trainer's rank, as a forked worker inherits it."""

import os
import re
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from pinlane.errors import WorkerError
from pinlane.loader.resume.epoch import World, world

# What torchrun, Lightning, Slurm, MPI and their like tell a process of its place in the job.
_VARIABLES = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE|NNODES|NUM_NODES)|PL_(GLOBAL_SEED|SEED_WORKERS)"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|NTASKS_PER_NODE)"
    r"|(\w+_COMM_WORLD|PMI|HOROVOD)_(LOCAL_)?SIZE"
)
_COLLECTIVES = re.compile(r"_?(all|barrier|broadcast|gather|monitored|recv|reduce|scatter|send).*")
_BACKEND = "pinlane_worker"


class Rank(NamedTuple):
    """All that a dataset can ask to find its shard."""

    variables: dict[str, str]
    group: World | None
    """None if there is no process group."""

    @classmethod
    def here(cls) -> "Rank":
        has_group = dist.is_available() and dist.is_initialized()
        variables = {name: os.environ[name] for name in filter(_VARIABLES.fullmatch, os.environ)}
        return cls(variables, world() if has_group else None)

    def assume(self) -> None:
        """Make this process answer as the trainer does."""
        if (own := self.here()) == self:
            return
        for name in own.variables:  # such as those of the Slurm step that started the node
            del os.environ[name]
        os.environ.update(self.variables)
        if self.group is not None and own.group is None:
            size, rank = self.group
            dist.Backend.register_backend(_BACKEND, _silent_group, devices=["cpu"])
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(_BACKEND, store=store, rank=rank, world_size=size)


def _silent_group(store: Any, rank: int, size: int, timeout: Any) -> Any:
    """Return a process group that knows its rank and size, and refuses to communicate."""
    methods = dict.fromkeys(filter(_COLLECTIVES.fullmatch, dir(dist.ProcessGroup)), _refuse)
    return type("SilentGroup", (dist.ProcessGroup,), methods)(rank, size)


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise WorkerError(
        "A worker on Ray knows its trainer's rank, but cannot communicate with the other ranks. "
        "Make this call of torch.distributed in the trainer, and keep its result in the dataset."
    )
