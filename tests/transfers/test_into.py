"""`out=` on `to_device` and `to_host`."""

import dataclasses
import re

import numpy as np
import pytest
import torch

import pinlane
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig


@dataclasses.dataclass
class State:
    weights: dict
    step: int


def state(step):
    tied = torch.randn(5, 3)
    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    weights = {"a": tied, "b": tied[:], "more": (image, torch.empty(0), torch.randn(7).bfloat16())}
    return State(weights, step)


@pytest.mark.parametrize("prepare", [lambda nest: nest, pinlane.pin_memory])
def test_buffers_are_reused_both_ways(rig, prepare):
    moved = pinlane.to_device(state(0))
    back = pinlane.to_host(moved)
    arrays = moved.weights["a"], back.weights["a"]
    for step in (1, 2):
        source = prepare(state(step))
        with rig.gate():
            assert pinlane.to_device(source, out=moved) is moved
            before = pinlane.memory_stats().requested_bytes
            assert pinlane.to_host(moved, non_blocking=True, out=back) is back
            assert pinlane.memory_stats().requested_bytes <= before
            pinlane.wait(back)
        assert_same(back, source)
    assert moved.weights["a"] is arrays[0]
    assert back.weights["a"] is arrays[1]


@pytest.mark.parametrize(
    "layout", [torch.t, lambda t: t.t().contiguous(), lambda t: t.repeat(2, 2)[::2, :4].t()]
)
def test_source_and_target_may_have_any_strides(rig, layout):
    source, moved = layout(torch.randn(3, 4)), pinlane.to_device(torch.zeros(4, 3))
    for out in (torch.zeros(3, 4).t(), pinlane.empty((4, 6), torch.float32)[:, ::2]):
        assert_same(pinlane.to_host(pinlane.to_device(source, out=moved), out=out), source)


def test_numpy_arrays_and_tensors_fill_each_other(rig):
    moved = pinlane.to_device(np.arange(6.0)[::-1], out=pinlane.to_device(np.zeros(6)))
    for out in (pinlane.empty(6, "f8"), pinlane.empty(6, torch.float64), np.zeros(6)[::-1]):
        assert pinlane.to_host(moved, out=out).tolist() == [5, 4, 3, 2, 1, 0]


def test_without_a_device_the_arrays_are_still_copied(host):
    source, out = state(1), state(0)
    assert_same(pinlane.to_device(source, out=out), source)
    assert_same(pinlane.to_host(source, out=state(0)), source)
    assert out.weights["a"].data_ptr() != source.weights["a"].data_ptr()


def test_a_module_is_filled_in_place(rig):
    source, out = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    source(torch.randn(4, 3))
    source.weight.data += 1
    weight = out.weight
    pinlane.to_host(pinlane.to_device(source), out=out)
    assert out.weight is weight
    assert_same(dict(out.state_dict()), dict(source.state_dict()))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            [torch.zeros(3)],
            "out['y'][0] has shape (3,) and dtype float32, but its source has shape",
        ),
        ([torch.zeros(2).long()], "dtype int64, but its source has shape (2,) and dtype float32"),
        ([], "out['y'][0] is missing"),
        ([torch.zeros(2)] * 2, "out['y'][1] has no source"),
        ([None], "out['y'][0] is a NoneType"),
        ([torch.zeros(1).expand(2)], "is expanded"),
        ([np.frombuffer(bytes(8), "f4")], "is read-only"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_copied(rig, bad, message):
    moved = pinlane.to_device({"step": 1, "x": torch.ones(2), "y": [torch.ones(2)]})
    out = {"step": 0, "x": torch.zeros(2), "y": bad}
    with pytest.raises(ValueError, match=re.escape(message)):
        pinlane.to_host(moved, out=out)
    pinlane.synchronize()
    assert (out["step"], out["x"].tolist()) == (0, [0, 0])


def test_a_tied_target_needs_tied_sources(rig):
    with pytest.raises(ValueError, match=r"out\[1\] is tied to out\[0\]"):
        pinlane.to_host(pinlane.to_device([torch.ones(2), torch.ones(2)]), out=[torch.ones(2)] * 2)


def test_the_target_must_be_on_the_right_side(rig):
    moved = pinlane.to_device(torch.ones(2))
    with pytest.raises(ValueError, match="must be on the device"):
        pinlane.to_device(torch.ones(2), out=torch.ones(2))
    with pytest.raises(ValueError, match="must be on the host"):
        pinlane.to_host(moved, out=moved)


def test_autograd_notices_the_write(rig):
    out = pinlane.empty(2, torch.float32).fill_(1)
    loss = (torch.ones(2, requires_grad=True) * out).sum()
    pinlane.to_host(pinlane.to_device(torch.zeros(2)), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overlapping_targets_need_overlapping_sources(rig):
    whole, out = torch.arange(6.0), pinlane.empty(6, torch.float32).zero_()
    apart = pinlane.to_device([torch.ones(4), torch.ones(4)])
    with pytest.raises(ValueError, match=r"out\[0\] shares memory with out\[1\], but"):
        pinlane.to_host(apart, out=[out[:4], out[2:]])
    assert not out.any()
    moved = pinlane.to_device([whole[:4], whole[2:]])
    with pytest.raises(ValueError, match="but their sources do not"):
        pinlane.to_device([torch.ones(4), torch.ones(4)], out=moved)
    pinlane.to_host(moved, out=[out[:4], out[2:]])
    assert_same(out, whole)


def test_interleaved_targets_do_not_overlap(rig):
    out = torch.zeros(2, 20)
    moved = pinlane.to_device([torch.full((2,), float(column)) for column in range(20)])
    pinlane.to_host(moved, out=list(out.unbind(1)))
    assert_same(out, torch.arange(20.0).repeat(2, 1))
    with pytest.raises(ValueError, match="shares memory"):
        pinlane.to_host(moved[:2], out=[out[:, 0], out[1, :2]])


def test_a_target_may_not_be_another_arrays_source(host):
    first, second = torch.ones(2), torch.zeros(2)
    with pytest.raises(ValueError, match="shares memory with the source of out"):
        pinlane.to_host([first, second], out=[second, first])
    same = [first, first[1:], second]
    assert [t.tolist() for t in pinlane.to_host(same, out=same)] == [[1, 1], [1], [0, 0]]
