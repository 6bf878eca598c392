"""The devices that torch drives: the host, meta, fake tensors, and a fake with real streams."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import pinlane
from pinlane.transfers.upload import Uploader
from tests.backends.rigs.choice import rerun
from tests.support import assert_same


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("device", [None, "cpu", torch.device("cpu"), 0])
def test_on_the_host_nothing_moves(host, device):
    batch = {"x": torch.ones(2), "y": np.ones(2)}
    assert pinlane.to_device(batch, device) is batch
    assert not Uploader(host, device).moves
    pinlane.wait(batch)
    pinlane.synchronize(device)


def test_to_host_pins_what_is_on_the_host_already(host):
    batch = {"x": torch.ones(2), "y": np.ones(2)}
    back = pinlane.to_host(batch)
    assert_same(back, batch)
    assert pinlane.is_pinned(back)


def test_leaves_are_laid_out_as_torch_would(host):
    base = torch.ones(4, 6)
    batch = [base.t(), base[:, 1:], base[:1].expand(4, 6), base.t()[::2], torch.ones(0)]
    for moved, source in zip(pinlane.to_device(batch, "meta"), batch, strict=True):
        assert (moved.device.type, moved.shape) == ("meta", source.shape)
        assert moved.stride() == source.to("meta").stride()


def test_every_kind_of_tensor_arrives_as_its_kind(host):
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.note = "kept"
    batch = [tagged, torch.eye(3).to_sparse(), TwoTensor(torch.ones(2), torch.ones(2))]
    moved = pinlane.to_device(batch, "meta")
    assert [(type(t), t.layout, t.is_meta) for t in moved] == [
        (type(t), t.layout, True) for t in batch
    ]
    assert moved[0].note == "kept"


def test_a_jagged_tensor_keeps_its_shape(host):
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    moved = pinlane.to_device(ragged, "meta")
    assert (moved.is_meta, moved.shape) == (True, ragged.shape)


def test_numpy_arrays_become_tensors(host):
    moved = pinlane.to_device(np.ones((2, 3), np.int16).T, "meta")
    assert (moved.dtype, moved.shape, moved.stride()) == (torch.int16, (3, 2), (1, 3))
    with pytest.raises(TypeError, match="astype"):
        pinlane.to_device(np.ones(2, np.longdouble), "meta")


def test_fake_tensors_move_without_a_driver(host):
    with FakeTensorMode(), torch.no_grad():
        moved = pinlane.to_device({"x": torch.ones(2)}, "cuda:0")["x"]
        pinlane.wait(moved)
    assert moved.device == torch.device("cuda:0")


@pytest.mark.parametrize(("device", "error"), [(1.5, TypeError), ("cuda:x", ValueError)])
def test_nonsense_for_a_device_is_refused(host, device, error):
    with pytest.raises(error, match="device must be"):
        pinlane.to_device(torch.ones(2), device)


@pytest.mark.full
def test_on_a_fake_device_with_torchs_own_streams():
    rerun(
        "lazydev",
        "tests/transfers/test_transfers.py",
        "tests/transfers/on_lazydev.py",
        "tests/transfers/test_into.py",
        "tests/transfers/test_small_floats.py",
        "tests/transfers/test_staging.py",
        "tests/transfers/test_offload.py",
        "tests/integrations/test_dcp.py",
        "tests/arrays",
        "tests/backends/test_devices_with_loader.py",
    )
