import collections
import dataclasses
import gc
import io
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pinlane
from pinlane import is_pinned, pin_memory
from tests.support import assert_same, locked_bytes, run_python

pytestmark = pytest.mark.usefixtures("host")

DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 "  # noqa: SIM905
    "complex64 complex128 float8_e4m3fn".split()
]
Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    data: object
    name: str


class Plain:
    def __init__(self, data):
        self.data, self.lock = data, threading.Lock()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bytes(dtype):
    source = torch.arange(12).reshape(3, 4).to(dtype)
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert not is_pinned(source)
    assert pinned.dtype == dtype
    assert torch.equal(pinned.view(torch.uint8), source.view(torch.uint8))


@pytest.mark.parametrize(
    "source",
    [
        torch.empty(0, 3),
        torch.empty(3, 0, dtype=torch.bfloat16),
        torch.tensor(3.5),
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.rand(2, 1, 4, 5).to(memory_format=torch.channels_last),
        torch.arange(4.0)[None].expand(1000, 4),
        torch.rand(10, 10)[2:8:2, 3:].T,
        torch.rand(5, dtype=torch.complex64).conj(),
        torch.rand(5, dtype=torch.complex64).conj().imag,
        torch.frombuffer(bytearray(range(41)), dtype=torch.int32, offset=1),
    ],
)
def test_layouts_keep_values_and_strides(source):
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert pinned.stride() == source.stride()
    assert_same(pinned, source)


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_have_every_part_pinned(layout):
    blocks = {"blocksize": (2, 2)} if layout[0] == "b" else {}
    source = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert is_pinned(pinned.values())
    assert not is_pinned(source)
    assert_same(pinned, source)


def test_jagged_tensor_keeps_its_shape_and_pins_its_offsets():
    source = torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(4, 3)], layout=torch.jagged)
    pinned = pin_memory(source)
    assert pinned.shape == source.shape
    assert is_pinned([pinned.values(), pinned.offsets()])
    assert_same(pinned.to_padded_tensor(0), source.to_padded_tensor(0))


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_strided_nested_tensors():
    quantized = torch.quantize_per_tensor(torch.rand(8), 0.1, 3, torch.quint8)
    nested = torch.nested.nested_tensor([torch.rand(2), torch.rand(4)])
    pinned = pin_memory([quantized, nested])
    assert is_pinned(pinned)
    assert torch.equal(pinned[0], quantized)
    assert_same(pinned[1].unbind(), nested.unbind())


def test_subclass_keeps_its_attributes_and_pins_those_that_are_arrays():
    source = torch.rand(4).as_subclass(Tagged)
    source.unit, source.mask = "m", torch.ones(4)
    pinned = pin_memory(source)
    assert (type(pinned), pinned.unit) == (Tagged, "m")
    assert is_pinned(pinned.mask)
    assert is_pinned(pinned)
    assert torch.equal(pinned, source)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: x.as_subclass(Tagged),
        lambda x: x.to_sparse(),
        lambda x: torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3])),
    ],
)
def test_gradients_flow_to_the_source(wrap):
    leaf = torch.nn.Parameter(torch.rand(3, 2) + 1)
    source = wrap(leaf * 1)
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert type(pinned) is type(source)
    dense = pinned.values() if pinned.is_nested else pinned.to_dense()
    (dense * 2).sum().backward()
    assert_same(leaf.grad, torch.full((3, 2), 2.0))


def test_parameter_follows_torch_with_and_without_grad_mode():
    parameter = torch.nn.Parameter(torch.rand(3))
    assert pin_memory(parameter).grad_fn is not None
    with torch.no_grad():
        assert not pin_memory(parameter).requires_grad


@given(st.lists(st.tuples(st.slices(6), st.slices(8), st.booleans()), min_size=1, max_size=4))
def test_numpy_views_keep_strides_and_aliasing(cuts):
    base = np.arange(48, dtype=np.float32).reshape(6, 8)
    views = [base[rows, columns].T if flip else base[rows, columns] for rows, columns, flip in cuts]
    pinned = pin_memory(views)
    assert is_pinned(pinned)
    assert [view.strides for view in pinned] == [view.strides for view in views]
    views[0][...] = pinned[0][...] = -1
    assert_same(pinned, views)


@pytest.mark.parametrize(
    "source",
    [
        np.array(["a", "bc"]),
        np.array([(1, 2.0)], dtype=[("a", ">i4"), ("b", "f8")]),
        np.array(["2020-01-01"], dtype="datetime64[D]"),
        np.ma.masked_array([1, 2, 3], [False, True, False]),
        np.broadcast_to(np.arange(3), (5, 3)),
        np.array(7),
    ],
)
def test_other_numpy_arrays(source):
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert type(pinned) is type(source)
    assert pinned.tolist() == source.tolist()


def test_ties_survive_across_dtypes_and_frameworks():
    base = torch.zeros(16)
    same, again, tail, raw, array = pin_memory(
        [base, base, base[5:], base.view(torch.uint8)[3:], base.numpy()]
    )
    assert same is again
    same.fill_(1)
    assert tail.untyped_storage().data_ptr() == same.untyped_storage().data_ptr()
    assert tail.sum() == 11
    assert array.sum() == 16
    assert_same(raw, torch.ones(16).view(torch.uint8)[3:])


def test_a_slice_pins_and_saves_only_its_own_bytes():
    label, _ = pin_memory([torch.zeros(1 << 20)[:4], torch.zeros(100)])
    file = io.BytesIO()
    torch.save(label, file)
    assert label.untyped_storage().nbytes() == 16
    assert file.tell() < 4096


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"a": [x, "text", None], 3: (x + 1,)},
        lambda x: collections.OrderedDict(a=x),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: collections.UserDict(a=x),
        lambda x: types.MappingProxyType({"a": x}),
        lambda x: Pair(x, 2),
        lambda x: x.max(0),
    ],
)
def test_containers_keep_their_types(wrap):
    source = wrap(torch.rand(3))
    pinned = pin_memory(source)
    assert is_pinned(pinned)
    assert not is_pinned(source)
    assert_same(pinned, source)


def test_user_classes_keep_state_and_cycles_and_share_the_rest():
    source = Plain(Record(collections.deque([torch.rand(3)], maxlen=2), "name"))
    source.me, source.words = [source], ["a"]
    pinned = pin_memory(source)
    assert is_pinned(pinned.data.data[0])
    assert not is_pinned(source)
    assert (pinned.data.name, pinned.data.data.maxlen) == ("name", 2)
    assert pinned.me[0] is pinned
    assert pinned.lock is source.lock
    assert pinned.words is source.words


def test_what_is_pinned_is_returned_as_it_is():
    pinned = pin_memory({"a": torch.rand(3), "b": np.ones(3)})
    assert pin_memory(pinned) is pinned


def test_is_pinned_needs_array_data_and_all_of_it():
    assert not is_pinned({"text": "a"})
    assert not is_pinned(torch.empty(0))
    assert not is_pinned([pin_memory(torch.rand(3)), torch.rand(3)])
    assert not is_pinned(torch.empty(3, device="meta"))


@pytest.mark.parametrize("function", [pin_memory, is_pinned])
def test_device_argument_warns_once_at_the_callers_line(function):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        function([torch.rand(2), torch.rand(2)], device="cuda")
    assert [(w.category, w.filename) for w in seen] == [(FutureWarning, __file__)]


def test_tensor_on_a_device_is_refused():
    with pytest.raises(ValueError, match=r"on meta.*to_host"):
        pin_memory({"a": torch.empty(3, device="meta")})


def test_empty_gives_the_framework_of_its_dtype_and_really_locks():
    before = locked_bytes()
    tensor, array = pinlane.empty((512, 1024), torch.bfloat16), pinlane.empty(7, "int16")
    assert (tensor.shape, tensor.dtype) == ((512, 1024), torch.bfloat16)
    assert (array.shape, array.dtype) == ((7,), np.int16)
    assert is_pinned([tensor, array])
    assert locked_bytes() - before >= tensor.nbytes


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [((-1,), "f4", ValueError), ((1.5,), "f4", TypeError), (3, object, TypeError)],
)
def test_empty_refuses_nonsense(shape, dtype, error):
    with pytest.raises(error, match=r"shape|dtype"):
        pinlane.empty(shape, dtype)


@pytest.mark.parametrize(
    "alias",
    [torch.Tensor.detach, torch.Tensor.numpy, lambda x: x.data, lambda x: x.view(torch.int32)],
)
def test_an_alias_keeps_the_block(alias):
    kept = alias(pin_memory(torch.zeros(64)))
    gc.collect()
    for _ in range(4):
        pinlane.empty(64, torch.float32).fill_(1)
    assert not kept.any()


def test_refusal_names_the_size_the_limit_and_the_fix_without_torch():
    result = run_python("""
        import os, resource, sys
        import numpy as np, pinlane
        small = pinlane.pin_memory(np.ones(10))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4 << 20, 4 << 20))
        if os.geteuid() == 0:
            os.setuid(65534)
        try:
            pinlane.pin_memory(np.ones(2 << 20))
        except pinlane.OutOfPinnedMemoryError as error:
            print(error)
        assert pinlane.is_pinned(pinlane.pin_memory(np.ones(1 << 17)))
        assert "torch" not in sys.modules
    """)
    assert all(part in result.stdout for part in ("16.0 MiB", "4.0 MiB", "ulimit -l"))


def pin_both_ways(samples):
    tensor = torch.stack(samples)
    copies = [pinlane.pin_memory(tensor), pinlane.pin_memory([tensor])[0]]
    return copies, [(copy is tensor, pinlane.is_pinned(copy)) for copy in copies]


def test_in_a_worker_a_tensor_and_a_nest_are_both_pinned_by_the_trainer(sim):
    data = torch.arange(8.0).view(4, 2)
    options = {"num_workers": 1, "pin_memory": True, "collate_fn": pin_both_ways}
    [(copies, in_worker)] = pinlane.DataLoader(data, 4, **options)
    assert list(map(tuple, in_worker)) == [(False, False)] * 2
    assert pinlane.is_pinned(copies)
    assert_same(copies, [data, data])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_tensor_is_copied_whole_with_any_number_of_threads(threads):
    source = torch.arange(300_001, dtype=torch.int32)[1:].view(3, 1, -1)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same([pin_memory(source), *pin_memory([source])], [source, source])
    finally:
        torch.set_num_threads(before)
