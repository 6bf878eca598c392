"""Workers on a real cluster: a head without CPUs, and two nodes with two each.

test_ray.py runs this file. To run some of it:

    python -m benchmarks.ray.isolation python -m pytest tests/loader/executors/on_ray.py -k node
"""

import os
import re
import socket
import subprocess
import sys
import time
import types

import pytest
import ray
import torch
from ray._private import state

import pinlane
from benchmarks.ray.cluster import add_node, cluster
from benchmarks.ray.isolation import has_own_network
from pinlane.loader.executors import ray_cluster
from pinlane.loader.scheduling import recovery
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


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_idle():
    """Whether none of our actors lives, and nothing is reserved. Ray Train keeps some for good."""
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
        add_node(nodes, 2, resources={"first": 2})
        add_node(nodes, 2)
        ray.init()
        yield nodes


@pytest.fixture(autouse=True)
def _idle_cluster(nodes, monkeypatch):
    monkeypatch.setattr(ray_cluster, "_NO_ANSWER_SECONDS", PATIENCE)
    monkeypatch.setattr(recovery, "STALL_SECONDS", PATIENCE)
    until(is_idle)


def on_ray(dataset, batch_size=1, num_workers=1, **options):
    return pinlane.DataLoader(
        dataset, batch_size, num_workers=num_workers, worker_method="ray", **options
    )


def indices(batches):
    """Of `Noted`, whose data must fit them."""
    found = []
    for index, _, data in batches:
        assert torch.equal(data, index[:, None].expand_as(data))
        found += index.tolist()
    return found


def comparable(batches):
    return [batch | {"sparse": batch["sparse"].to_dense()} for batch in batches]


def guide_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)[1]


def test_the_guides_example_runs_on_two_nodes():
    if has_own_network():
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
    before = set(state.actors())
    result = run_python(guide_example(), timeout=PATIENCE)
    assert re.search(r"workers +4\n", result.stdout)
    assert "Traceback" not in result.stderr
    workers = [actor for name, actor in state.actors().items() if name not in before]
    assert [actor["ActorClassName"] for actor in workers] == ["RemoteWorker"] * 4
    assert len({actor["Address"]["NodeID"] for actor in workers}) == 2


@pytest.mark.filterwarnings("ignore:.*[Ss]kip", "ignore:.*left out")
def test_batches_and_states_are_those_of_local_workers(host):
    options = {"shuffle": True, "collate_fn": ray_data.ragged, "pin_memory": True}
    options |= {"worker_init_fn": ray_data.set_offset, "max_skipped_samples": 1}
    torch.manual_seed(0)
    local = pinlane.DataLoader(Mixed(), 4, num_workers=1, seed="auto", **options)
    expected = [comparable(local), comparable(local)]
    assert expected[0][0]["offset"][0] == 1000

    torch.manual_seed(0)
    with on_ray(Mixed(), 4, 2, persistent_workers=True, **options) as loader:
        assert_same(comparable(loader), expected[0])
        batches = iter(loader)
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
    loader = on_ray(Mixed(), 4, **options)
    loader.load_state_dict(local.state_dict())
    assert_same(comparable(loader), expected[1][4:])


def test_streams_are_those_of_local_workers_also_when_one_dies(tmp_path):
    expected = list(pinlane.DataLoader(Counting(), 2, num_workers=2, seed=0))
    loader = on_ray(Counting(tmp_path / "died"), 2, 2, seed=0, max_worker_restarts=1)
    with pytest.warns(RuntimeWarning, match="Restart 1 of 1"):
        assert_same(list(loader), expected)


def test_concurrent_batches_overtake_a_held_one_on_their_way_to_the_device(sim, tmp_path):
    dataset = Noted(tmp_path, 12, held_from=11)
    options = {"sampler": range(11, -1, -1), "concurrency": 4, "in_order": False, "device": "cpu"}
    batches = iter(on_ray(dataset, **options))
    first = indices([next(batches), next(batches)])
    (tmp_path / "go").touch()
    assert 11 not in first
    assert sorted(first + indices(batches)) == list(range(12))


@pytest.mark.parametrize("room", [True, False], ids=["elsewhere", "nowhere"])
def test_a_removed_nodes_batches_come_once(nodes, tmp_path, room):
    doomed = add_node(nodes, 1, resources={"first": 1})
    until(lambda: ray.available_resources().get("first") == 3)
    taken = ray.util.placement_group([{"CPU": 1, "first": 1.5}])  # fits only on the first node
    assert taken.wait(PATIENCE)
    wanted = {"resources": {"first": 0.5}, "num_cpus": 1}
    dataset = Noted(tmp_path, 40, held_from=10)
    batches = iter(on_ray(dataset, 1, 2, max_worker_restarts=2, ray_options=wanted))
    seen = [next(batches) for _ in range(10)]
    assert doomed.node_id in {node for _, (node,), _ in seen}
    if room:
        ray.util.remove_placement_group(taken)
        until(lambda: ray.available_resources().get("first") == 2)
    nodes.remove_node(doomed, allow_graceful=False)
    until(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
    (tmp_path / "go").touch()
    with pytest.warns(RuntimeWarning) as warned:
        seen += batches
    assert indices(seen) == list(range(40))
    said = " ".join(str(each.message) for each in warned)
    assert "Restart 1 of 2" in said
    assert ("goes on with 1 workers" in said) == (not room)
    ray.util.remove_placement_group(taken)


def test_errors_name_the_node_and_a_death_ends_the_epoch(tmp_path):
    traps = {1: ray_data.read_missing_file}
    loader = on_ray(Noted(tmp_path, 8, held_from=3, traps=traps))
    batches = iter(loader)
    next(batches)
    with pytest.raises(FileNotFoundError) as caught:
        next(batches)
    report = "\n".join(caught.value.__notes__)
    assert re.search(r"index 1\b.*On the Ray node .*same absolute path", report, re.S)
    assert indices([next(batches)]) == [2]
    (worker,) = batches._workers
    worker.kill()
    worker.join()
    with pytest.raises(pinlane.WorkerError, match=r"was lost.*Ray node.*indices \[3\]"):
        next(batches)


def test_a_missing_module_is_reported_with_the_remedy(monkeypatch):
    module = types.ModuleType("only_on_the_trainer")
    module.Rows = type("Rows", (list,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(ModuleNotFoundError, match="only_on_the_trainer") as caught:
        next(iter(on_ray(module.Rows([1]))))
    assert re.search("On the Ray node .*working_dir", caught.value.__notes__[0])


def test_a_timeout_shows_where_the_worker_is_stuck(tmp_path):
    batches = iter(on_ray(Noted(tmp_path, 2, traps={0: ray_data.hang}), timeout=0.2))
    until((tmp_path / "0").exists)

    def shows_the_stack():  # an overloaded worker may not answer in time
        with pytest.raises(pinlane.WorkerError, match="timed out") as caught:
            next(batches)
        return "in hang" in str(caught.value)

    until(shows_the_stack)


def test_with_too_few_cores(tmp_path):
    with pytest.raises(pinlane.WorkerError, match=r"room for 0 .* 1 tape \(the cluster has 0"):
        iter(on_ray(range(4), ray_options={"resources": {"tape": 1}}))
    with pytest.raises(pinlane.WorkerError, match=r"room for 4 of .* 5 workers, and it needs all"):
        iter(on_ray(Counting(), 1, 5))
    until(is_idle)
    taken = ray.util.placement_group([{"CPU": 2}, {"CPU": 1}])
    assert taken.wait(PATIENCE)
    with pytest.warns(RuntimeWarning, match="room for 1 of this loader's 200 workers"):
        batches = iter(on_ray(Noted(tmp_path, 20), 1, 200))
    with pytest.raises(pinlane.WorkerError, match=r"room for 0 .* 1 CPU \(the cluster has 4"):
        iter(on_ray(range(4)))
    assert indices(batches) == list(range(20))
    ray.util.remove_placement_group(taken)


def test_a_slow_trainer_bounds_the_work_and_break_leaves_nothing(tmp_path):
    before = references()
    loader = on_ray(Noted(tmp_path, 1000), prefetch_factor=3)
    for _ in loader:
        until((tmp_path / "1").exists)
        break
    until(is_idle)
    until(lambda: references() <= before)
    assert len(list(tmp_path.iterdir())) <= 4


def test_a_nodes_cache_outlasts_its_workers_until_close():
    options = {"cache": "1MiB", "ray_options": {"resources": {"first": 1}}}
    with on_ray(ray_data.Squares(), 4, **options) as loader:
        assert_same(list(loader), list(loader))
        assert (loader.stats().cache_misses, loader.stats().cache_hits) == (8, 8)
    until(is_idle)


def test_auto_grows_within_the_free_cores_and_shrinks(tmp_path):
    loader = on_ray(Noted(tmp_path, 10**6, seconds=0.1), 1, "auto", ray_options={"num_cpus": 1})
    batches = iter(loader)
    executor = batches._scheduler.executor
    seen = []

    def has_settled_at(count):
        seen.extend(indices([next(batches)]))
        assert loader.num_workers <= 4
        return len(executor.workers) == count and executor.is_settled()

    # What the loader would choose depends on the machine's load.
    batches._scheduler._sizing._scaler.choose = lambda count, interval: wanted
    wanted = 9
    until(lambda: has_settled_at(4))
    wanted = 1
    until(lambda: has_settled_at(1))
    until(lambda: ray.available_resources().get("CPU") == 3)
    assert seen == list(range(len(seen)))


KILLED = """
import os, signal, pinlane
batches = iter(pinlane.DataLoader(range(100), num_workers=1, worker_method="ray"))
print(next(batches), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_trainer_leaves_nothing():
    result = run_python(KILLED, check=False, timeout=PATIENCE)
    assert "tensor([0])" in result.stdout, result.stderr
    until(is_idle)


RANKS = """
import dataclasses, os, torch
from torch.utils import data

@dataclasses.dataclass
class Batch:
    rank: str
    parent: int
    values: list

def collate(values):
    return Batch(os.environ["RANK"], os.getppid(), values)

sampler = data.DistributedSampler(range(8), 2, int(os.environ["RANK"]), shuffle=False)
(batch,) = data.DataLoader(range(8), 4, sampler=sampler, num_workers=1, collate_fn=collate)
assert type(batch) is Batch and batch.parent != os.getpid()
print(f"rank {batch.rank} has {batch.values}")
"""


def test_pinlane_run_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    ours = ["-m", "pinlane", "run", "--worker-method", "ray", "--ray-options", '{"num_cpus": 2}']
    command = [sys.executable, *torchrun, f"--master-port={free_port()}", *ours, "train.py"]
    env = os.environ | LOCAL_AND_QUIET
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rank 0 has [0, 2, 4, 6]" in result.stdout
    assert "rank 1 has [1, 3, 5, 7]" in result.stdout


TRAIN = """
import os, ray.train.torch, pinlane
from pinlane.integrations.ray import prepare_data_loader

def train():
    loader = pinlane.DataLoader(range(8), 4, num_workers=1, worker_method="ray")
    assert [b.tolist() for b in prepare_data_loader(loader)] == [[0, 1, 2, 3], [4, 5, 6, 7]]

ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=1),
    run_config=ray.train.RunConfig(storage_path=os.getcwd()),
).fit()
"""


def test_inside_a_ray_train_worker():
    run_python(TRAIN, env=LOCAL_AND_QUIET, timeout=PATIENCE)


ALONE = """
import os, random, pinlane, ray
del os.environ["RAY_USAGE_STATS_ENABLED"]
running = os.environ.pop("RAY_ADDRESS")
real_init = ray.init

def fake_init(address, **options):
    # A node that ray.init() starts dies on a busy machine, so the tests' cluster stands in.
    assert (address, os.environ["RAY_USAGE_STATS_ENABLED"]) == ("local", "0")
    random.random()  # as for its ports
    return real_init(running, **options)

ray.init = fake_init
before = random.getstate()
loader = pinlane.DataLoader(range(4), 2, num_workers=1, worker_method="ray", seed=0)
assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
assert random.getstate() == before
left_running = iter(loader)
"""


def test_without_a_cluster_it_asks_for_a_local_one_and_says_so_once():
    env = {"PYTHONWARNINGS": "always"}
    result = run_python(ALONE, env=env, timeout=PATIENCE)
    assert result.stderr.count("is starting a Ray cluster on this machine") == 1
