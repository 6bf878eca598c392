"""A real Ray cluster of several nodes on this machine."""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import MIB
from benchmarks.ray.isolation import is_isolated

SETTINGS = {
    # A removed node is noticed at once, and one that is only slow is not taken for dead.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 30_000,
    "worker_register_timeout_seconds": 600,
    "agent_register_timeout_ms": 600_000,
    "memory_monitor_refresh_ms": 0,  # it would kill workers for other programs' use of memory
    "worker_niceness": 0,  # at Ray's 15, workers hardly run beside other tests
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}
_AGENT_PORTS = (
    *("metrics_agent_port", "metrics_export_port"),
    *("dashboard_agent_listen_port", "runtime_env_agent_port"),
)


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


# Below the range from which the system gives out ports, so that nothing takes one meanwhile.
_free_ports = filter(_is_free, range(20000 + os.getpid() % 100 * 100, 32000))


def agent_ports() -> dict[str, int]:
    """Unless its agents' ports are given, a node dies if they take over 15 seconds to start."""
    _tell_raylets_the_listen_port()
    return {name: next(_free_ports) for name in _AGENT_PORTS}


@functools.cache
def _tell_raylets_the_listen_port() -> None:
    """Ray gives that one port only to the agent, so the raylet would still wait for it."""
    from ray._private import services

    start = services.start_ray_process

    def start_with_port(command: list[str], kind: str, *arguments: Any, **options: Any) -> Any:
        if kind == "raylet" and (port := re.search(r"--listen-port=(\d+)", " ".join(command))):
            command = [*command, f"--dashboard_agent_listen_port={port[1]}"]
        return start(command, kind, *arguments, **options)

    services.start_ray_process = start_with_port


@contextlib.contextmanager
def cluster(store_bytes: int = 100 * MIB, **settings: Any) -> Iterator[Any]:
    """Start a head without CPUs, for the trainer. RAY_ADDRESS names it while it runs."""
    if not is_isolated():
        raise RuntimeError("Start Ray only through `python -m benchmarks.ray.isolation`.")
    os.environ["RAY_raylet_start_wait_time_s"] = "300"  # noqa: SIM112
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "600"
    import ray
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        add_node(nodes, 0, store_bytes, include_dashboard=False, _system_config=SETTINGS | settings)
        os.environ["RAY_ADDRESS"] = nodes.address
        yield nodes
    finally:
        os.environ.pop("RAY_ADDRESS", None)
        ray.shutdown()
        nodes.shutdown()


def add_node(nodes: Any, cpus: int, store_bytes: int = 100 * MIB, **options: Any) -> Any:
    """Add a node, and wait for it for longer than Ray would."""
    options |= agent_ports()
    node = nodes.add_node(wait=False, num_cpus=cpus, object_store_memory=store_bytes, **options)
    nodes.wait_for_nodes(timeout=300)
    return node


@contextlib.contextmanager
def on_core(number: int) -> Iterator[None]:
    """Keep this thread, and the processes that it starts, on one of the cores that it may use."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[number % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
