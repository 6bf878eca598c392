import pickle
import sys

import numpy as np
import pytest
import torch
from torch.cuda import _memory_viz

import pinlane
from pinlane.memory import foreign
from pinlane.memory.snapshots import dumps, history
from pinlane.system.sizes import MIB
from tests.memory.fakes import address, reserved
from tests.support import locks_much


@pytest.fixture
def recording():
    pinlane.record_history()
    yield
    pinlane.record_history(False)


def block(nbytes):
    return pinlane.empty(nbytes, np.uint8)


def actions(snapshot=None):
    return [event["action"] for event in (snapshot or pinlane.snapshot())["device_traces"][0]]


def one_of_each():
    images = torch.utils.data.TensorDataset(torch.ones(4, MIB // 4))
    loader = pinlane.DataLoader(
        images, 2, num_workers=1, pin_memory=True, persistent_workers=True, prefetch_factor=1
    )
    storage = foreign.adopt(5000, lambda: torch.UntypedStorage(5000))
    return loader, next(iter(loader)), storage, block(100), pinlane.pin_in_place(np.ones(9000))


def test_every_kind_of_holder_is_there_with_its_stack(host, recording):
    loader, *kept = one_of_each()
    segments = pinlane.snapshot()["segments"]
    assert sum(segment["total_size"] for segment in segments) == reserved()
    assert sum(s["requested_size"] for s in segments) == pinlane.memory_stats().requested_bytes
    live = {}
    for segment in segments:
        at = segment["address"]
        for one in segment["blocks"]:
            assert one["address"] == at
            at += one["size"]
            if one["state"] == "active_allocated":
                live[segment["kind"]] = [frame["name"] for frame in one["frames"]]
        assert at == segment["address"] + segment["total_size"]
    assert set(live) == {"allocator", "slots", "in_place", "torch"}
    assert all("one_of_each" in names[:2] for names in live.values())
    loader.close()
    del kept
    pinlane.empty_cache()
    done = actions()
    assert done.count("segment_alloc") == done.count("segment_free") >= 4
    assert done.count("alloc") == done.count("free_completed") >= 4
    assert not history.block_stacks
    assert not history.segment_stacks


def test_the_trace_follows_a_block_through_both_lifetimes(sim, recording):
    array = block(MIB)
    start = address(array)
    sim.read_later(start, MIB)
    del array
    [segment] = pinlane.snapshot()["segments"]
    assert [one["state"] for one in segment["blocks"]] == ["active_awaiting_free"]
    assert (segment["allocated_size"], segment["active_size"]) == (0, MIB)
    assert actions() == ["segment_alloc", "alloc", "free_requested", "snapshot"]
    pinlane.empty_cache()
    *events, _ = pinlane.snapshot()["device_traces"][0]
    assert [event["action"] for event in events[3:]] == ["free_completed", "segment_free"]
    assert {(event["addr"], event["size"]) for event in events} == {(start, MIB)}


def test_inside_a_scope_only_that_pool_shows(host, recording):
    pool, kept = pinlane.MemPool("mine"), [block(MIB)]
    with pinlane.use_mem_pool(pool):
        kept += [block(2 * MIB), pinlane.pin_in_place(np.ones(9))]
        inside = pinlane.snapshot()
    assert inside["segments"] == pool.snapshot()["segments"]
    assert [(s["pool_name"], s["segment_pool_id"]) for s in inside["segments"]] == [
        ("mine", (0, pool.id))
    ] * 2
    assert (actions(inside).count("alloc"), actions().count("alloc")) == (2, 3)


def test_the_trace_is_bounded_and_off_means_empty(host, recording):
    pinlane.record_history(max_entries=10)
    for _ in range(100):
        block(8)
    assert len(actions()) == 11
    assert len(history.block_stacks) == 0
    pinlane.record_history(False)
    assert actions() == []
    with pytest.raises(ValueError, match="max_entries"):
        pinlane.record_history(max_entries=0)
    with pytest.raises(TypeError, match="True or False"):
        pinlane.record_history("all")


def test_no_code_of_the_history_runs_while_it_is_off(host):
    files = set()
    sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
    try:
        block(MIB), pinlane.pin_in_place(np.ones(9))
        pinlane.empty_cache()
    finally:
        sys.setprofile(None)
    assert foreign.__file__.replace("foreign", "allocator") in files
    assert history.__file__ not in files


@locks_much
def test_torchs_viewer_reads_a_dump(host, recording, tmp_path):
    kept = [block(21 * MIB // 2), pinlane.pin_in_place(np.ones(9000))]
    block(MIB)
    pinlane.set_memory_limit(12 * MIB)
    with pytest.raises(MemoryError):
        block(8 * MIB)
    pinlane.dump_snapshot(tmp_path / "dump.pickle")
    content = (tmp_path / "dump.pickle").read_bytes()
    assert content[:2] == b"\x80\x04"
    data = pickle.loads(content)
    assert "segments: 2\ntotal_reserved: 10.6MiB\ntotal_allocated: 10.6MiB" in _memory_viz.segsum(
        data
    )
    assert "raise OutOfMemoryError # 8.0MiB requested, 1.4MiB free" in _memory_viz.trace(data)
    for flame in (_memory_viz.memory, _memory_viz.segments):
        assert f":block {kept[0].nbytes}\n" in flame(data, format_flamegraph=str)
    for plot in (_memory_viz.trace_plot, _memory_viz.segment_plot):
        assert "snapshot.pickle" in plot(data)


def test_a_failed_dump_names_the_path_and_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/dump"):
        pinlane.dump_snapshot(tmp_path / "absent" / "dump")
    with pytest.raises(IsADirectoryError):
        pinlane.dump_snapshot(tmp_path)
    pinlane.dump_snapshot(str(tmp_path / "dump"))
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]
    assert dumps.load(tmp_path / "dump")["segments"] == []
