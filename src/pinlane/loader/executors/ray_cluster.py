"""Finding a Ray cluster, and reserving room on it for workers."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from pinlane.cache.settings import CacheSettings
from pinlane.system.warn import warn

PATIENCE_SECONDS = 5.0
"""For how long Ray may refuse a reservation. Cores that were just given up take a moment."""
_NO_ANSWER_SECONDS = 60.0
_REFUSALS = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")


def connect() -> None:
    """Use the cluster that Ray is connected to or that RAY_ADDRESS names, or else start one."""
    if ray.is_initialized():
        return
    state = random.getstate()  # Ray draws its ports from the program's generator
    on_sigterm = signal.getsignal(signal.SIGTERM)  # which may save a checkpoint; Ray replaces it
    try:
        if os.environ.get("RAY_ADDRESS"):
            ray.init()
            return
        warn(
            "worker_method='ray' is starting a Ray cluster on this machine alone. To use other "
            "machines, set RAY_ADDRESS or call ray.init() first."
        )
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init("local", include_dashboard=False)
    finally:
        random.setstate(state)
        with contextlib.suppress(ValueError, TypeError):  # another thread, or a handler in C
            signal.signal(signal.SIGTERM, on_sigterm)


def is_dead(node_id: str) -> bool:
    return any(node["NodeID"] == node_id and not node["Alive"] for node in ray.nodes())


class Reservation:
    """One worker's resources, as a placement group.

    A bare actor that finds no core waits for ever, and looks just like one that is slow to start.
    A group says when it has been refused. It also keeps the core for a worker's replacement, and
    moves to another node when its own is lost.
    """

    def __init__(self, needs: dict[str, float], labels: Mapping[str, str] | None) -> None:
        selector = [dict(labels)] if labels else None
        self._group = ray.util.placement_group([needs], bundle_label_selector=selector)
        self.strategy = PlacementGroupSchedulingStrategy(self._group, 0)
        self.node_id: str | None = None
        """Where it was at the latest `is_refused`. None while it has no place."""
        self._waiting_since: float | None = None

    def is_refused(self, patience: float) -> bool:
        """Ask Ray. Returns whether it has found no place for `patience` seconds."""
        table = ray.util.placement_group_table(self._group)
        if table["state"] == "CREATED":
            self.node_id = table["bundles_to_node_id"][0]
            self._waiting_since = None
            return False
        self.node_id = None
        self._waiting_since = self._waiting_since or time.monotonic()
        was_refused = table["stats"]["scheduling_state"] in _REFUSALS
        waited = time.monotonic() - self._waiting_since
        return waited >= (patience if was_refused else _NO_ANSWER_SECONDS)

    def release(self) -> None:
        """Give the resources back. That ends the actor which uses them."""
        if ray.is_initialized():  # or else the call would start a cluster
            with contextlib.suppress(Exception):  # the cluster has gone, and the group with it
                ray.util.remove_placement_group(self._group)


class WorkerResources:
    """What `ray_options` ask for each worker, and how much of that the cluster has."""

    def __init__(self, ray_options: Mapping[str, Any] | None) -> None:
        options = {"num_cpus": 1, "enable_task_events": False, **(ray_options or {})}
        self._labels = options.pop("label_selector", None)
        # As forked workers do, all must agree on the hashes of strings, and so on a set's order.
        of_job = ray.get_runtime_context().runtime_env.get("env_vars", {})
        seed = of_job.get("PYTHONHASHSEED") or os.environ.get("PYTHONHASHSEED", "")
        given = dict(options.get("runtime_env") or {})
        variables = {"PYTHONHASHSEED": seed if seed.isdigit() else "0", **given.get("env_vars", {})}
        self.actor_options = options | {"runtime_env": given | {"env_vars": variables}}
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        needs: dict[str, Any] = {name: options.get(option) for name, option in named.items()}
        if kind := options.get("accelerator_type"):
            needs[f"accelerator_type:{kind}"] = 0.001  # as Ray asks for it
        needs |= options.get("resources") or {}
        # Ray refuses an empty reservation.
        self._needs = {name: amount for name, amount in needs.items() if amount} or {"memory": 1}

    def free(self) -> int:
        """Return for about how many more workers there is room."""
        return self._fit(ray.available_resources())

    def reserve(self, count: int, patience: float = PATIENCE_SECONDS) -> list[Reservation]:
        """Reserve room for as many workers as can be had, up to `count`."""
        nodes: list[dict[str, Any]] = ray.nodes()
        possible = sum(self._fit(node["Resources"]) for node in nodes if node["Alive"])
        asked: list[Reservation] = []
        granted: list[Reservation] = []
        try:
            for _ in range(min(count, possible)):
                asked.append(Reservation(self._needs, self._labels))
            waiting = asked
            while waiting := [r for r in waiting if not r.is_refused(patience) and not r.node_id]:
                time.sleep(0.02)
            granted = [reservation for reservation in asked if reservation.node_id]
            return granted
        finally:
            for reservation in set(asked) - set(granted):
                reservation.release()

    def shortage(self) -> str:
        """Return a sentence on what a worker needs, and what the cluster has."""
        total = ray.cluster_resources()
        free = ray.available_resources()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        amounts = "; ".join(
            f"{amount:g} {name} (the cluster has {total.get(name, 0):g}, of which "
            f"{free.get(name, 0):g} free, and its largest node "
            f"{max(node.get(name, 0) for node in nodes):g})"
            for name, amount in self._needs.items()
        )
        labels = f" with the labels {self._labels}" if self._labels else ""
        return (
            f"Each worker needs, on one node{labels}: {amounts}. Add nodes, lower num_workers here "
            "or in the other loaders and ranks, or ask for less in ray_options."
        )

    def _fit(self, resources: Mapping[str, float]) -> int:
        return min(int(resources.get(name, 0) / need + 1e-6) for name, need in self._needs.items())


class CacheKeeper:
    """An actor that holds a node's cache, so that the entries outlast that node's workers."""

    def open(self, settings: CacheSettings) -> None:
        """Make the store. An error is left for the workers, which meet it too, to report."""
        self._store = settings.open()


def keep_cache(keepers: dict[Any, Any], settings: CacheSettings, node_id: str, env: Any) -> Any:
    """See that the node has a keeper. Returns a reference that is ready once its cache is open."""
    if (key := (settings, node_id)) not in keepers:
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        kind = ray.remote(CacheKeeper).options(
            num_cpus=0, scheduling_strategy=here, runtime_env=env
        )
        keepers[key] = kind.remote()
    return keepers[key].open.remote(settings)
