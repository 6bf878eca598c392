"""Races, and their look-alikes, on every accelerator that can copy."""

import copy
import io
import pickle
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import pinlane
from pinlane import RaceError
from pinlane.transfers.upload import Uploader
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig

READING, FILLING = "that a copy is still reading", "that a copy is still filling"


class Tagged(torch.Tensor):
    pass


def pinned():
    return pinlane.pin_memory(torch.arange(1024.0))


def on_device(source):
    moved = pinlane.to_device(source)
    pinlane.wait(moved)
    return moved


@contextmanager
def watched(rig, stream=None):
    with rig.gate(stream), pinlane.sanitize():
        yield


WRITES = {
    "in place": lambda x: x.add_(1),
    "item": lambda x: x.__setitem__(7, 0),
    "view": lambda x: x.view(32, 32)[:, 3].zero_(),
    "out": lambda x: torch.neg(torch.ones(1024), out=x),
    "foreach": lambda x: torch._foreach_mul_([torch.ones(2), x], 2),
    "subclass": lambda x: x.as_subclass(Tagged).fill_(2),
    "parameter": lambda x: torch.nn.Parameter(x).data.zero_(),
}

READS = {
    "sum": lambda x: x.sum(),
    "item": lambda x: x[3].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "print": repr,
    "cat": lambda x: torch.cat([torch.ones(2), x]),
    "copy": lambda x: torch.empty(1024).copy_(x),
    "subclass": lambda x: x.as_subclass(Tagged) + 1,
    "save": lambda x: torch.save({"x": x}, io.BytesIO()),
    "save storage": lambda x: torch.save(x.untyped_storage(), io.BytesIO()),
    "pickle": lambda x: pickle.dumps([x]),
    "dlpack": np.from_dlpack,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_during_an_upload_is_stopped_before_it_lands(rig, how):
    source = pinned()
    with watched(rig):
        moved = pinlane.to_device(source)
        with pytest.raises(RaceError, match=f"Host write to memory {READING}"):
            WRITES[how](source)
    assert_same(pinlane.to_host(moved), torch.arange(1024.0))


@pytest.mark.parametrize("how", [*READS.values(), WRITES["in place"]], ids=[*READS, "write"])
def test_any_use_during_a_download_is_a_race(rig, how):
    moved = on_device(pinned())
    with watched(rig):
        back = pinlane.to_host(moved, non_blocking=True)
        with pytest.raises(RaceError, match=FILLING):
            how(back)


@pytest.mark.full
def test_safetensors_reads_a_download_although_its_address_is_free(sim):
    safetensors = pytest.importorskip("safetensors.torch")
    moved = on_device(pinned())
    with pinlane.sanitize():
        back = pinlane.to_host(moved, non_blocking=True)
        assert back.data_ptr()
        with pytest.raises(RaceError, match=FILLING):
            safetensors.save({"x": back})
        pinlane.wait(back)
        assert_same(safetensors.load(safetensors.save({"x": back}))["x"], torch.arange(1024.0))


def test_the_error_shows_both_stacks_and_the_missing_wait(rig):
    def send(batch):
        return pinlane.to_device(batch)

    def refill(batch):
        batch.mul_(2)

    source = pinned()
    with watched(rig):
        send(source)
        with pytest.raises(RaceError) as caught:
            refill(source)
    _, began, access, missing = str(caught.value).split("\n\n")
    assert began.endswith("in send\n    return pinlane.to_device(batch)")
    assert access.endswith("in refill\n    batch.mul_(2)")
    assert "aten.mul_" in access
    assert "pinlane.wait" in missing


def through_numpy(source):
    source.numpy()[5] = -1


def in_a_thread(source):
    thread = threading.Thread(target=source.zero_)
    thread.start()
    thread.join()


@pytest.mark.parametrize("write", [through_numpy, in_a_thread])
@pytest.mark.parametrize("ending", ["wait", "synchronize", "vendor's wait", "none"])
def test_a_hidden_write_during_an_upload_is_caught_by_checksum(rig, write, ending):
    source = pinned()
    endings = {
        "wait": lambda: pinlane.wait(source),
        "synchronize": pinlane.synchronize,
        "vendor's wait": rig.finish,
        "none": lambda: None,
    }

    @watched(rig)
    def program():
        pinlane.to_device(source)
        write(source)
        endings[ending]()

    with pytest.raises(RaceError, match=f"(?s){READING}.*checksum"):
        program()


def test_a_hidden_write_during_a_download_is_caught_by_checksum(rig):
    moved = on_device(np.arange(1, 99))
    with watched(rig):
        back = pinlane.to_host(moved, non_blocking=True)
        with pinlane.sanitize(enabled=False):
            np.asarray(back)[3] = 0
        with pytest.raises(RaceError, match=f"(?s){FILLING}.*checksum"):
            pinlane.wait(back)


@pytest.mark.parametrize("shared", ["host", "device"])
@pytest.mark.parametrize("ordered", [False, True])
def test_copies_on_two_streams_need_an_order(rig, shared, ordered):
    first, second, moved = rig.new_stream(), rig.new_stream(), on_device(pinned())

    @watched(rig, first)
    def program():
        with rig.use_stream(first):
            there = pinlane.to_device(pinned())
            back = pinlane.to_host(there, non_blocking=True) if shared == "host" else None
        if ordered:
            rig.order(second, first)
        with rig.use_stream(second):
            if shared == "host":
                return pinlane.to_host(pinlane.to_device(back))
            # pyopencl's and SYCL's arrays are read on the queue that they name.
            return pinlane.to_host(rig.on_stream(there, second))

    if ordered:
        assert program().tolist() == pinlane.to_host(moved).tolist()
    else:
        with pytest.raises(RaceError, match=r"(?s)Unordered copies.*another stream began here"):
            program()


def test_two_streams_may_read_the_same_memory(rig):
    source, side = pinned(), rig.new_stream()
    with watched(rig, side):
        with rig.use_stream(side):
            pinlane.to_device(source)
        assert_same(pinlane.to_host(pinlane.to_device(source)), source)


def test_reads_during_an_upload_are_fine(rig):
    source = pinned()
    with watched(rig):
        moved = pinlane.to_device(source)
        for read in READS.values():
            read(source)
        assert_same(pinlane.to_host(moved), source)


def test_disjoint_bytes_are_fine(rig):
    grid = pinned().view(32, 32)
    with watched(rig):
        moved = pinlane.to_device([grid[1, :8], grid[3, :8]])  # one copy, which spans row 2
        grid[2].zero_()
        grid[:, 8:].zero_()
        grid.numpy()[0] = 0
        assert [row[0] for row in pinlane.to_host(moved)] == [32, 96]


def test_shapes_and_views_of_a_download_are_fine(rig):
    moved = on_device(pinned())
    with watched(rig):
        back = pinlane.to_host(moved, non_blocking=True)
        view = back.detach().view(32, 32).t_()[1:]
        assert torch.zeros_like(view).shape == back.new_empty(31, 32).shape
        assert pinlane.is_pinned(back)
        back.is_pinned()
        pinlane.wait(view)
        assert back.sum() == 1023 * 512


@pytest.mark.parametrize("ending", ["wait", "synchronize", "to_host", "vendor's wait"])
def test_anything_is_fine_after_a_wait(rig, ending):
    source = pinned()
    with watched(rig):
        moved = pinlane.to_device(source)
        alias = source.numpy()
        {
            "wait": lambda: pinlane.wait(source),
            "synchronize": pinlane.synchronize,
            "to_host": lambda: pinlane.to_host(moved),
            "vendor's wait": rig.finish,
        }[ending]()
        alias[:] = 0
        source.add_(1)
    assert pinlane.to_host(moved)[9] == 9


def test_an_unpinned_source_is_free_at_once(rig):
    source = torch.ones(9)
    with watched(rig):
        moved = pinlane.to_device(source)
        source.zero_()
        assert pinlane.to_host(moved).all()


def test_the_uploaders_stream_is_watched_too(rig):
    uploader, source = Uploader(rig.hooks, None), pinned()
    with watched(rig, uploader._stream):
        uploader.start(source).finish()
        with pytest.raises(RaceError, match=READING):
            source.zero_()


def test_inference_mode_hides_nothing(rig):
    with watched(rig), torch.inference_mode():
        source = pinned()
        back = pinlane.to_host(pinlane.to_device(source), non_blocking=True)
        with pytest.raises(RaceError, match=READING):
            source.zero_()
        with pytest.raises(RaceError, match=FILLING):
            back[0].item()


def train(device_argument):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(64, 16), torch.randint(4, (64,)))
    model = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.ReLU(True), torch.nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    options = {"num_workers": 2, "pin_memory": True, "shuffle": True, "device": device_argument}
    with pinlane.DataLoader(data, 8, persistent_workers=True, **options) as loader:
        for batch in (batch for _ in range(3) for batch in loader):
            inputs, labels = pinlane.to_host(pinlane.to_device(batch))
            torch.nn.functional.cross_entropy(model(inputs.mul_(2)), labels).backward()
            pinlane.to_device(model.state_dict())  # never waited for
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("device_argument", [None, pytest.param(0, marks=pytest.mark.full)])
def test_a_whole_training_run_raises_no_alarm_and_learns_the_same(rig, device_argument):
    with watched(rig):
        weights = train(device_argument)
    assert_same(weights, train(device_argument))
