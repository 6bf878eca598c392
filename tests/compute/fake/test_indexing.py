"""The mended methods are plain operators, so on real tensors they must equal torch's own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pinlane.compute.fake import fake_device, indexing

SHAPE = (3, 3, 3, 3)

bounds = st.none() | st.integers(-4, 4)
positions = st.lists(st.integers(-3, 2), min_size=2, max_size=2)
masks = st.lists(st.booleans(), min_size=3, max_size=3)
items = st.one_of(
    st.integers(-4, 3),
    st.none(),
    st.booleans(),
    st.builds(slice, bounds, bounds, st.none() | st.integers(-1, 2)),
    positions,
    positions.map(torch.tensor),
    positions.map(np.array),
    st.integers(-3, 2).map(torch.tensor),
    masks,
    masks.map(torch.tensor),
    st.sampled_from([[], torch.eye(3, dtype=torch.bool), torch.tensor([[0], [2]]), np.int64(1)]),
)


@st.composite
def indices(draw):
    parts = draw(st.lists(items, max_size=5))
    if draw(st.booleans()):
        parts.insert(draw(st.integers(0, len(parts))), ...)
    return parts[0] if len(parts) == 1 and draw(st.booleans()) else tuple(parts)


def source():
    return torch.arange(81.0).view(SHAPE)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(indices())
def test_reading_and_writing_equal_torch(index):
    expected, actual = source(), source()
    try:
        selected = expected[index]
    except (IndexError, ValueError) as error:
        with pytest.raises(type(error)):
            indexing.getitem(actual, index)
        return
    assert torch.equal(indexing.getitem(actual, index), selected)
    for value in (-1, selected[None] * 2):
        expected[index] = value
        indexing.setitem(actual, index, value)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[1, ..., ::2, None],
        lambda x: x[[0, 1], :, [1, 2]],
        lambda x: x.transpose(0, 1).contiguous(),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: ~(x > 0),
        lambda x: x.clone().copy_(x[0]),
        lambda x: x.new_tensor([1, 2]),
        lambda x: x.new_tensor([1, 2], dtype=torch.int8),
    ],
)
def test_a_fake_result_is_laid_out_as_the_real_one(call):
    x = source()
    real = call(x)
    with fake_device("xpu") as device:
        fake = call(x.to("xpu"))
    assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)
    assert fake.device == device
