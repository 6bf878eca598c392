"""The stager of `torch.distributed.checkpoint.async_save`."""

import gc
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import pinlane
from pinlane.integrations.dcp import Stager
from tests.backends.rigs import choice
from tests.support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
rig = choice.rig


def state(value, size=1000):
    weight = torch.full((size,), float(value))
    return {"model": {"embed": weight, "head": weight.view(-1)}, "groups": [{"lr": value}]}


def load(folder):
    dcp.load(loaded := state(-1), checkpoint_id=folder)
    return loaded


def test_saves_share_their_buffers_and_store_ties_once(rig, tmp_path):
    stager, seen = Stager(), []
    for step in range(5):
        moved = pinlane.to_device(state(step))
        pinlane.synchronize()
        before = pinlane.memory_stats().driver_allocations
        dcp.async_save(moved, checkpoint_id=tmp_path / str(step), async_stager=stager).result()
        stats = pinlane.memory_stats()
        seen.append((stats.requested_bytes, stats.driver_allocations - before))
    assert seen[1:] == [(4000, 0)] * 4
    assert_same([load(tmp_path / str(step)) for step in range(5)], list(map(state, range(5))))
    stager.close()
    assert pinlane.memory_stats().requested_bytes == 0


@pytest.mark.parametrize("prepare", [lambda nest: nest, pinlane.pin_memory])
def test_it_is_a_snapshot_of_everything(rig, prepare):
    def more():
        return {"array": np.ones(3), "sparse": torch.eye(2).to_sparse(), "none": torch.ones(0)}

    source = prepare(state(1) | more())
    staged = Stager().stage(source)
    for array in (source["model"]["embed"], source["array"], source["sparse"].values()):
        array += 1
    source["groups"][0]["lr"] = 2
    assert_same(staged, state(1) | more())
    assert pinlane.is_pinned(staged)


class Held(dcp.DefaultSavePlanner):
    def __init__(self, go):
        super().__init__()
        self.go = go

    def create_local_plan(self):
        assert self.go.wait(60)
        return super().create_local_plan()


def test_a_save_that_is_still_being_written_is_not_overwritten(rig, tmp_path):
    stager, go = Stager(), threading.Event()
    options = {"async_stager": stager, "planner": Held(go)}
    first = dcp.async_save(state(1), checkpoint_id=tmp_path / "1", **options)
    dcp.async_save(state(2), checkpoint_id=tmp_path / "2", async_stager=stager).result()
    go.set()
    first.result()
    assert_same([load(tmp_path / "1"), load(tmp_path / "2")], [state(1), state(2)])


def test_it_keeps_to_the_limit_and_follows_a_change_of_sizes(rig):
    stager = Stager()
    pinlane.set_memory_limit("6MiB")
    kept = stager.stage(state(1, 1 << 20))
    with pytest.raises(pinlane.OutOfPinnedMemoryError, match="earlier save"):
        stager.stage(state(2, 1 << 20))
    assert_same(kept, state(1, 1 << 20))
    del kept
    assert_same(stager.stage(state(3, 5 << 18)), state(3, 5 << 18))
    assert pinlane.memory_stats().requested_bytes == 5 << 20


def test_a_failed_save_leaves_its_buffers_to_the_next(rig, tmp_path):
    stager, source = Stager(), state(1, 1 << 20)
    pinlane.set_memory_limit("6MiB")
    (tmp_path / "file").touch()
    gc.disable()
    try:
        assert dcp.async_save(
            source, checkpoint_id=tmp_path / "file" / "1", async_stager=stager
        ).exception()
        assert_same(stager.stage(source), source)
    finally:
        gc.enable()


@pytest.mark.full
def test_sharded_tensors_and_a_writer_process():
    code = """
        import pinlane, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed._shard import sharded_tensor, sharding_spec
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from pinlane.integrations.dcp import Stager

        if __name__ == "__main__":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            weight = distribute_tensor(torch.zeros(4, 4), init_device_mesh("cpu", (1,)), [Shard(0)])
            stager = Stager()
            assert pinlane.is_pinned(stager.stage({"w": weight})["w"].to_local())
            old = sharded_tensor.zeros(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 4)
            staged = stager.stage({"old": old})["old"]
            old.local_tensor().add_(1)
            assert not staged.local_tensor().any()
            for step, kind in enumerate([*AsyncCheckpointerType] * 2):
                options = {"async_stager": stager, "async_checkpointer_type": kind}
                saving = dcp.async_save({"w": weight}, checkpoint_id=str(step), **options)
                weight += 1
                saving.result()
            for step in range(4):
                dcp.load({"w": weight}, checkpoint_id=str(step))
                assert weight.to_local().unique().tolist() == [step]
            dist.destroy_process_group()
        """
    run_python(code, env={"PINLANE_ACCELERATOR": "sim", "MASTER_ADDR": "127.0.0.1"}, timeout=280)
