"""Workers on a real cluster: a head without CPUs, and two nodes with two each.

test_ray.py runs this file. To run some of it:

    python -m benchmarks.ray.isolation python -m pytest tests/loader/executors/on_ray.py -k node
"""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import types
from unittest import mock

import pytest
import ray
import torch
from ray._private import state

import pinlane
from benchmarks.ray.cluster import add_node, cluster
from benchmarks.ray.isolation import has_own_network
from pinlane.loader.executors import ray as ray_executor
from pinlane.loader.executors import ray_cluster
from pinlane.loader.scheduling import recovery
from pinlane.system import cores
from tests.integrations.launch import LOCAL_AND_QUIET, free_port
from tests.loader.executors import ray_data
from tests.loader.executors.ray_data import Counting, Mixed, Noted
from tests.support import ROOT, assert_same, run_python

PATIENCE = 600
pytestmark = [
    pytest.mark.timeout(2 * PATIENCE),
    # Ray's own, about its log files and subprocesses.
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::FutureWarning:ray"),
]


def until(condition, pause=0.05):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def is_idle():
    """Whether none of our actors lives, and nothing is reserved."""
    ours = [
        a for a in state.actors().values() if a["ActorClassName"] in ("RemoteWorker", "CacheKeeper")
    ]
    return (
        all(actor["State"] == "DEAD" for actor in ours)
        and all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())
        and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
    )


def references():
    """The objects that this process owns or holds."""
    return set(ray._private.worker.global_worker.core_worker.get_all_reference_counts())


@pytest.fixture(scope="module")
def nodes():
    with cluster() as nodes:
        with mock.patch.dict(os.environ, SLURM_PROCID="5"):  # which no worker may see
            add_node(nodes, 2, resources={"first": 1})
            add_node(nodes, 2)
        ray.init()
        yield nodes


@pytest.fixture(autouse=True)
def _idle_cluster(nodes, monkeypatch):
    monkeypatch.setattr(ray_cluster, "_NO_ANSWER_SECONDS", PATIENCE)
    monkeypatch.setattr(ray_executor, "_START_SECONDS", PATIENCE)
    monkeypatch.setattr(recovery, "STALL_SECONDS", PATIENCE)
    until(is_idle)


def on_ray(dataset, batch_size=1, num_workers=1, **options):
    return pinlane.DataLoader(
        dataset, batch_size, num_workers=num_workers, worker_method="ray", **options
    )


def indices(batches):
    """Of `Noted`, whose data must fit them."""
    found = []
    for index, *_, data in batches:
        assert torch.equal(data, index[:, None].expand_as(data))
        found += index.tolist()
    return found


def comparable(batches):
    return [batch | {"sparse": batch["sparse"].to_dense()} for batch in batches]


def in_next_epoch(loader):
    """Write to the shared memory of `Mixed`."""
    loader.dataset.epoch += 1
    loader.dataset.labels += 2
    return loader


def guide_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)[1]


def test_the_guides_example_runs_on_two_nodes_and_leaves_nothing_when_it_is_killed():
    if has_own_network():
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
    before = set(state.actors())
    kill = "import os, sys; sys.stdout.flush(); os.kill(os.getpid(), 9)"
    result = run_python(guide_example() + kill, check=False, timeout=PATIENCE)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert re.search(r"workers +4\n", result.stdout)
    assert "Traceback" not in result.stderr
    workers = [actor for name, actor in state.actors().items() if name not in before]
    assert [actor["ActorClassName"] for actor in workers] == ["RemoteWorker"] * 4
    assert len({actor["Address"]["NodeID"] for actor in workers}) == 2
    until(is_idle)


@pytest.mark.filterwarnings("ignore:.*[Ss]kip", "ignore:.*left out")
def test_batches_and_states_are_those_of_local_workers(host, monkeypatch):
    monkeypatch.setattr(ray_data, "scale", 3)
    options = {"shuffle": True, "collate_fn": ray_data.ragged, "pin_memory": True}
    options |= {"worker_init_fn": ray_data.set_offset, "max_skipped_samples": 1}
    torch.manual_seed(0)
    local = pinlane.DataLoader(Mixed(), 4, num_workers=1, seed="auto", **options)
    expected = [comparable(local), comparable(in_next_epoch(local))]
    assert [expected[1][0][key][0] for key in ("offset", "epoch", "label")] == [1000, 1, 2]

    torch.manual_seed(0)
    with on_ray(Mixed(), 4, 2, persistent_workers=True, **options) as loader:
        assert_same(comparable(loader), expected[0])
        batches = iter(in_next_epoch(loader))
        begun = [next(batches) for _ in range(3)]
        assert all(pinlane.is_pinned(batch["image"]) for batch in begun)
        saved = loader.state_dict()
        assert_same(comparable([*begun, *batches]), expected[1])
        stats = loader.stats()
        assert (stats.batches, list(stats.skipped)) == (24, [13, 13])
        assert len({worker.pid for worker in stats.workers} - {0}) == 2

    local.load_state_dict(saved)
    batches = iter(local)
    assert_same(comparable([next(batches)]), expected[1][3:4])
    loader = in_next_epoch(on_ray(Mixed(), 4, **options))
    loader.load_state_dict(local.state_dict())
    assert_same(comparable(loader), expected[1][4:])


def test_streams_are_those_of_local_workers_also_when_one_dies(tmp_path):
    expected = list(pinlane.DataLoader(Counting(), 2, num_workers=2, seed=0))
    loader = on_ray(Counting(tmp_path / "died"), 2, 2, seed=0, max_worker_restarts=1)
    with pytest.warns(RuntimeWarning, match="Restart 1 of 1"):
        assert_same(list(loader), expected)


def test_concurrent_batches_overtake_a_held_one_on_their_way_to_the_device(sim, tmp_path):
    dataset = Noted(tmp_path, 100, held_from=99)
    options = {"sampler": range(99, -1, -1), "concurrency": 4, "in_order": False, "device": "cpu"}
    batches = iter(on_ray(dataset, **options))
    first = indices([next(batches), next(batches)])
    dataset.step += 1  # the batches that are asked for from now on must show it
    (tmp_path / "go").touch()
    assert 99 not in first
    rest = sorted(batches, key=lambda batch: batch[0])
    assert sorted(first + indices(rest)) == list(range(100))
    assert [step for _, _, step, *_ in rest[:20]] == [1] * 20


def test_a_removed_nodes_batches_come_once_with_room_elsewhere_and_without(nodes, tmp_path):
    def read_until_one_comes_from(node):
        until(lambda: seen.append(next(batches)) or seen[-1][1][0] == node.node_id, pause=0)

    doomed = add_node(nodes, 1, resources={"first": 1})
    until(lambda: ray.available_resources().get("first") == 2)
    dataset = Noted(tmp_path, 10**6, held_from=10, seconds=0.02)
    wanted = {"resources": {"first": 1}}
    batches = iter(on_ray(dataset, 1, 2, max_worker_restarts=2, ray_options=wanted))
    spare = add_node(nodes, 1, resources={"first": 1})
    seen = [next(batches) for _ in range(10)]
    assert doomed.node_id in {node for _, (node,), *_ in seen}
    nodes.remove_node(doomed, allow_graceful=False)  # Ray notices that only later
    dataset.step += 1  # the replacement starts from the first pickle, and must still get this
    (tmp_path / "go").touch()
    with pytest.warns(RuntimeWarning, match="Restart 1 of 2"):
        read_until_one_comes_from(spare)
    assert seen[-1][2] == 1
    assert len({int(batch[3]) for batch in seen}) == 1  # all three workers hash strings alike

    nodes.remove_node(spare, allow_graceful=False)
    with pytest.warns(RuntimeWarning) as warned:
        until(lambda: seen.append(next(batches)) or len(batches._workers) == 1, pause=0)
    assert ["Restart 2 of 2" in str(each.message) for each in warned] == [True, False]
    assert "goes on with 1 workers" in str(warned[1].message)
    seen += [next(batches) for _ in range(20)]
    assert indices(seen) == list(range(len(seen)))


def test_errors_name_the_node_a_timeout_shows_the_stack_and_a_death_ends_the_epoch(tmp_path):
    def outcome(timeout_with=None):
        """The next batch or error. An overloaded worker may time out any number of times."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                return next(batches)
            except pinlane.WorkerError as error:
                text = str(error)
                has_started = "pid" in text  # before that, there must be no timeout
                is_awaited = timeout_with and timeout_with in text
                if is_awaited or not (has_started and "timed out" in text):
                    raise

    traps = {1: ray_data.read_missing_file, 3: ray_data.count_a_step, 4: ray_data.hang}
    batches = iter(on_ray(Noted(tmp_path, 8, traps=traps), timeout=0.2))
    assert indices([outcome()]) == [0]
    with pytest.raises(FileNotFoundError) as caught:
        outcome()
    report = "\n".join(caught.value.__notes__)
    assert re.search(r"index 1\b.*On the Ray node .*same absolute path", report, re.S)
    assert indices([outcome()]) == [2]
    with pytest.raises(pinlane.WorkerError, match=r"wrote to dataset\.step, which is in shared"):
        outcome()
    with pytest.raises(pinlane.WorkerError, match=r"(?s)timed out.*in hang"):
        outcome(timeout_with="in hang")
    (worker,) = batches._workers
    worker.kill()
    worker.join()
    with pytest.raises(
        pinlane.WorkerError, match=r"was lost.*Ray node.*indices \[4\](?s:.*)Pass max"
    ):
        outcome()


def test_a_missing_module_is_reported_with_the_remedy(monkeypatch):
    module = types.ModuleType("only_on_the_trainer")
    module.Rows = type("Rows", (list,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(ModuleNotFoundError, match="only_on_the_trainer") as caught:
        next(iter(on_ray(module.Rows([1]))))
    assert re.search("On the Ray node .*working_dir", caught.value.__notes__[0])


def test_with_too_few_cores_a_slow_trainer_and_a_break(tmp_path):
    with pytest.raises(pinlane.WorkerError, match=r"room for 0 .* 1 tape \(the cluster has 0"):
        iter(on_ray(range(4), ray_options={"resources": {"tape": 1}}))
    with pytest.raises(pinlane.WorkerError, match=r"3 CPU .* its largest node 2\)"):
        iter(on_ray(range(4), ray_options={"num_cpus": 3}))
    with pytest.raises(pinlane.WorkerError, match=r"room for 4 of .* 5 workers, and it needs all"):
        iter(on_ray(Counting(), 1, 5))
    until(is_idle)
    before = references()
    taken = ray.util.placement_group([{"CPU": 2}, {"CPU": 1}])
    until(lambda: ray.available_resources().get("CPU") == 1)
    loader = on_ray(Noted(tmp_path, 1000), 1, 200, prefetch_factor=3)
    with pytest.warns(RuntimeWarning, match="room for 1 of this loader's 200 workers"):
        batches = iter(loader)
    with pytest.raises(pinlane.WorkerError, match=r"room for 0 .* 1 CPU \(the cluster has 4"):
        iter(on_ray(range(4)))
    assert indices(next(batches) for _ in range(20)) == list(range(20))
    until((tmp_path / "20").exists)
    del batches  # as a `break` does
    ray.util.remove_placement_group(taken)
    until(is_idle)
    until(lambda: references() <= before)
    assert len(list(tmp_path.iterdir())) <= 20 + 3


def test_a_nodes_cache_outlasts_its_workers_until_close():
    options = {"cache": "1MiB", "ray_options": {"resources": {"first": 1}}}
    with on_ray(ray_data.Squares(), 4, **options) as loader:
        assert_same(list(loader), list(loader))
        assert (loader.stats().cache_misses, loader.stats().cache_hits) == (8, 8)
    until(is_idle)


def test_auto_grows_within_the_free_cores_and_shrinks(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "share", lambda: 1)  # so that it begins with one worker
    loader = on_ray(Noted(tmp_path, 10**6, seconds=0.1), 1, "auto", ray_options={"num_cpus": 2})
    batches = iter(loader)
    executor = batches._scheduler.executor
    seen = []

    def has_settled_at(count):
        seen.extend(indices([next(batches)]))
        assert loader.num_workers <= 2
        return len(executor.workers) == count and executor.is_settled()

    # What the loader would choose depends on the machine's load.
    batches._scheduler._sizing._scaler.choose = lambda count, interval: wanted
    assert len(executor.workers) == 1
    wanted = 9
    until(lambda: has_settled_at(2))
    wanted = 1
    until(lambda: has_settled_at(1))
    until(lambda: ray.available_resources().get("CPU") == 2)
    assert seen == list(range(len(seen)))


RANKS = """
import dataclasses, functools, os, torch
import torch.distributed as dist
from torch.utils import data

@dataclasses.dataclass
class Batch:
    rank: str
    world: tuple
    parent: int
    values: list

@functools.cache
def total(n):
    return n and n + total(n - 1)

def collate(values):
    assert os.environ["PYTHONHASHSEED"] == "7"
    assert total(3) == 6 and total.cache_info().currsize == 4
    world = dist.get_rank(), dist.get_world_size(), os.environ.get("SLURM_PROCID")
    return Batch(os.environ["RANK"], world, os.getppid(), values)

dist.init_process_group("gloo")
sampler = data.DistributedSampler(range(8), shuffle=False)
(batch,) = data.DataLoader(range(8), 4, sampler=sampler, num_workers=1, collate_fn=collate)
assert type(batch) is Batch and batch.parent != os.getpid()
assert batch.world == (dist.get_rank(), 2, None)
print(f"rank {batch.rank} has {batch.values}")
dist.barrier()
dist.destroy_process_group()
"""


def test_pinlane_run_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ours = ["-m", "pinlane", "run", "--worker-method", "ray", "--ray-options", '{"num_cpus": 2}']
    command = [sys.executable, *torchrun, f"--master-port={free_port()}", *ours, "train.py"]
    env = os.environ | LOCAL_AND_QUIET | {"PYTHONHASHSEED": "7"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rank 0 has [0, 2, 4, 6]" in result.stdout
    assert "rank 1 has [1, 3, 5, 7]" in result.stdout


ALONE = """
import functools, os, random, signal, pinlane, ray
from ray._private import parameter
from benchmarks.ray.cluster import SETTINGS, agent_ports

# The cluster is real. These only keep it alive on an overloaded machine.
parameter.RayParams.__init__ = functools.partialmethod(
    lambda self, init, **given: init(self, **given | agent_ports() | {"_system_config": SETTINGS}),
    parameter.RayParams.__init__,
)
running = os.environ.pop("RAY_ADDRESS")
real_init = ray.init

def init(*arguments, **options):
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    return real_init(*arguments, **options)

ray.init = init
del os.environ["RAY_USAGE_STATS_ENABLED"]
before = random.getstate()
signals = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
loader = pinlane.DataLoader(range(4), 2, num_workers=1, worker_method="ray", seed=0)
assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
assert random.getstate() == before
signal.raise_signal(signal.SIGTERM)
assert signals == [signal.SIGTERM]
assert len(ray.nodes()) == 1 and ray.get_runtime_context().gcs_address != running
left_running = iter(loader)
"""


def test_without_a_cluster_it_starts_a_local_one_and_says_so_once():
    env = {"PYTHONWARNINGS": "always"}
    result = run_python(ALONE, env=env, timeout=PATIENCE)
    assert result.stderr.count("is starting a Ray cluster on this machine") == 1
