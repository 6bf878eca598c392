import array
import copy
import ctypes
import io
import mmap
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import pinlane
from pinlane import PinnedArray, from_dlpack, is_pinned, storage_use_count
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("host")

V1 = {"max_version": (1, 0)}
READ_ONLY, IS_COPIED = 1, 2
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def field(capsule, offset, kind=ctypes.c_uint32):
    """A field of DLManagedTensorVersioned, by its offset in dlpack.h."""
    return kind.from_address(_pointer(capsule, b"dltensor_versioned") + offset)


def flags(capsule):
    return field(capsule, 24, ctypes.c_uint64).value


def address(x):
    return np.asarray(x).ctypes.data


def requested():
    return pinlane.memory_stats().requested_bytes


def pinned_range(writeable=True):
    result = pinlane.pin_memory(np.arange(12.0))
    result.flags.writeable = writeable
    return result


class Producer:
    """A framework that pinlane does not know."""

    def __init__(self, source, device=(1, 0)):
        self.source, self.device = source, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        self.options = options
        return self.source.__dlpack__(**options)


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


@pytest.mark.parametrize(
    "name",
    "bool uint8 int16 uint32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn".split(),  # noqa: SIM905
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_goes_from_torch_and_back(name, shape):
    tensor = (torch.rand(shape) * 9).to(getattr(torch, name)).t()
    pinned = from_dlpack(tensor)
    assert (str(pinned.dtype), pinned.shape) == (name, tuple(tensor.shape))
    assert is_pinned(pinned)
    for back in (torch.from_dlpack(pinned), torch.from_dlpack(pinned.__dlpack__())):
        assert back.dtype == tensor.dtype
        assert back.tolist() == tensor.tolist()


def test_numpy_never_takes_bfloat16_for_numbers():
    assert np.asarray(from_dlpack(torch.ones(3, dtype=torch.bfloat16))).dtype == "V2"


@pytest.mark.parametrize(
    "produce",
    [lambda x: x, Producer, LegacyProducer, torch.from_numpy, from_dlpack, np.ndarray.__dlpack__],
)
def test_it_copies_only_when_it_must(produce):
    pinned, plain = pinned_range().reshape(3, 4)[:, ::2], np.arange(6.0)
    for shared in (from_dlpack(produce(pinned)), from_dlpack(produce(pinned), copy=False)):
        assert (address(shared), shared.strides) == (address(pinned), pinned.strides)
        assert not shared.readonly
    for source, result in [
        (pinned, from_dlpack(produce(pinned), copy=True)),
        (plain, from_dlpack(produce(plain), device=torch.device("cpu"))),
    ]:
        assert is_pinned(result)
        assert address(result) != address(source)
        np.testing.assert_array_equal(np.from_dlpack(result), source, strict=True)


def test_a_refused_capsule_stays_usable_and_a_used_one_is_refused():
    capsule = to_dlpack(torch.arange(3))
    with pytest.raises(BufferError, match="not pinned for host"):
        from_dlpack(capsule, copy=False)
    assert np.asarray(from_dlpack(capsule)).tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="consumed already"):
        from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="consumed only once"):
        torch.from_dlpack(capsule)


@pytest.mark.parametrize("options", [{}, V1])
@pytest.mark.parametrize("consume", [lambda capsule: capsule, torch.from_dlpack, from_dlpack])
def test_a_capsule_holds_its_block_exactly_as_long_as_needed(options, consume):
    kept = consume(from_dlpack(np.arange(12.0)).__dlpack__(**options))
    assert requested() == 96
    del kept
    assert requested() == 0


def test_an_unknown_major_version_is_refused_and_still_freed():
    source = np.arange(3)
    alive, capsule = weakref.ref(source), source.__dlpack__(**V1)
    field(capsule, 4).value = 99
    assert pinlane.pin_memory(capsule).shape == (3,)  # a later minor version is fine
    field(capsule, 0).value = 2
    with pytest.raises(BufferError, match=r"DLPack 2\.99"):
        from_dlpack(capsule)
    del source, capsule
    assert alive() is None


@pytest.mark.parametrize(("device_type", "accepted"), [(3, True), (11, True), (2, False)])
def test_a_vendors_host_memory_is_accepted_and_its_device_memory_is_not(device_type, accepted):
    capsule = pinned_range().__dlpack__(**V1)
    field(capsule, 40).value = device_type
    if accepted:
        assert torch.from_dlpack(from_dlpack(capsule, copy=False)).sum() == 66
    else:
        with pytest.raises(BufferError, match="on a device"):
            from_dlpack(capsule)


def test_a_producer_on_a_device_is_asked_for_the_host():
    producer = Producer(np.arange(3), device=(2, 0))
    assert not is_pinned(producer)
    with pytest.raises(ValueError, match="only host memory"):
        pinlane.pin_memory([producer])
    assert is_pinned(from_dlpack(producer))
    assert producer.options["dl_device"] == (1, 0)


@pytest.mark.parametrize(
    ("version", "name"), [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")]
)
def test_max_version_picks_the_capsule(version, name):
    assert f'"{name}"' in repr(from_dlpack(np.ones(1)).__dlpack__(max_version=version))


def test_the_export_honours_its_options():
    pinned = from_dlpack(np.arange(3))
    assert flags(pinned.__dlpack__(**V1, dl_device=(1, 0), stream=-1, copy=False)) == 0
    assert flags(pinned.__dlpack__(**V1, copy=True)) == IS_COPIED
    copied = np.from_dlpack(pinned, copy=True)
    assert is_pinned(copied)
    assert address(copied) != address(pinned)
    with pytest.raises(BufferError, match="to_device"):
        pinned.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream"):
        pinned.__dlpack__(stream=1)


def test_an_export_waits_for_the_download_that_fills_it(sim):
    filling = pinlane.to_host(pinlane.to_device(np.arange(1, 9)), non_blocking=True)
    assert torch.from_dlpack(from_dlpack(filling)).tolist() == list(range(1, 9))


@pytest.mark.parametrize("produce", [lambda x: x, Producer])
def test_read_only_memory_is_flagged_or_copied(produce):
    source = pinned_range(writeable=False)
    shared = from_dlpack(produce(source), copy=False)
    assert shared.readonly
    assert flags(shared.__dlpack__(**V1)) == READ_ONLY
    assert not np.from_dlpack(shared).flags.writeable
    torch.from_dlpack(shared.__dlpack__()).zero_()
    assert source.sum() == 66
    with pytest.raises(BufferError, match="read-only"):
        shared.__dlpack__(copy=False)
    assert not from_dlpack(produce(np.frombuffer(b"12345678"))).readonly


@pytest.mark.parametrize("produce", [lambda x: x, Producer])
@pytest.mark.parametrize("source", [pinned_range, lambda: np.arange(12.0)])
def test_negative_strides_never_reach_torch(produce, source):
    backwards = source().reshape(3, 4)[::-1, ::-2]
    assert torch.from_dlpack(from_dlpack(produce(backwards))).tolist() == backwards.tolist()


def test_an_export_that_must_copy_says_so():
    backwards = from_dlpack(pinned_range()[::-1], copy=False)
    assert flags(backwards.__dlpack__(**V1)) == IS_COPIED
    with pytest.raises(BufferError, match="negative"):
        backwards.__dlpack__(copy=False)
    assert torch.from_dlpack(from_dlpack(np.arange(3, dtype=">i4"))).tolist() == [0, 1, 2]


def test_lazy_signs_of_tensors_are_applied():
    tensor = pinlane.pin_memory(torch.tensor([1 + 2j])).conj()
    assert np.asarray(from_dlpack(tensor)).tolist() == [1 - 2j]
    assert np.asarray(from_dlpack(tensor.imag)).tolist() == [-2]
    with pytest.raises(BufferError, match="needs a copy"):
        from_dlpack(tensor.imag, copy=False)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="got list"):
        from_dlpack([1])
    with pytest.raises(BufferError, match="'cuda'"):
        from_dlpack(np.ones(1), device="cuda")
    with pytest.raises(BufferError, match="detach"):
        from_dlpack(torch.ones(1, requires_grad=True))
    with pytest.raises(TypeError, match="from_dlpack"):
        PinnedArray(np.ones(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_is_pinned_too(clone):
    original = from_dlpack(torch.ones(3, dtype=torch.bfloat16))
    result = clone(original)
    assert is_pinned(result)
    assert address(result) != address(original)
    assert torch.equal(torch.from_dlpack(result), torch.from_dlpack(original))


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"\1\2\3",
        lambda: bytearray(b"\1\2\3"),
        lambda: memoryview(b"\3\2\1")[::-1],
        lambda: array.array("d", [1, 2, 3]),
        lambda: (ctypes.c_int16 * 3)(1, 2, 3),
        lambda: io.BytesIO(b"\1\2\3").getbuffer(),
        lambda: Producer(torch.tensor([1, 2, 3], dtype=torch.bfloat16)),
        lambda: LegacyProducer(np.array([1, 2, 3])),
    ],
)
def test_pin_memory_takes_any_dlpack_or_buffer_object(make):
    source = make()
    pinned = pinlane.pin_memory(source)
    assert not is_pinned(source)
    assert type(pinned) is PinnedArray
    assert is_pinned(pinned)
    assert pinlane.pin_memory(pinned) is pinned
    assert torch.from_dlpack(pinned).tolist() == [1, 2, 3]


def test_in_a_nest_plain_values_and_pinned_objects_stay():
    stay = [b"raw", "text", np.float32(1), np.bytes_(b"x"), Producer(pinned_range())]
    with mmap.mmap(-1, 8) as mapped:  # which can close again at once
        result = pinlane.pin_memory({"stay": stay, "go": [mapped, bytearray(2)]})
    assert result["stay"] is stay
    assert [type(item) for item in result["go"]] == [PinnedArray] * 2
    assert is_pinned(result)


def test_a_pinned_array_is_pinned_again_for_another_accelerator():
    on_host = from_dlpack(np.arange(3))
    with pinlane.use_accelerator("sim"):
        assert not is_pinned(on_host)
        assert is_pinned(pinlane.pin_memory(on_host))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pinned_array_can_go_to_a_device(sim, dtype):
    tensor = torch.arange(3, dtype=dtype)
    on_device = pinlane.to_device({"x": from_dlpack(tensor)})["x"]
    assert sim.view_of(on_device) is not None
    assert torch.equal(torch.as_tensor(pinlane.to_host(on_device)), tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(8),
        lambda: pinlane.empty(8, torch.bfloat16),
        lambda: pinlane.empty(8, np.float32),
        lambda: pinlane.pin_memory([np.ones(8), np.ones(8)]),
        lambda: pinlane.pin_memory([torch.ones(8), torch.ones(8)]),
        lambda: pinlane.pin_in_place(torch.ones(8)),
    ],
)
def test_storage_use_count_follows_views(make):
    made = make()
    first = made[0] if isinstance(made, list) else made  # its neighbour in the block lives on
    same_object = [first, first]
    assert storage_use_count(same_object[0]) == 1
    views = [first[1:], first.reshape(2, 4)[0]]
    assert [storage_use_count(x) for x in (first, *views)] == [3, 3, 3]
    del views
    assert storage_use_count(first) == 1


def test_storage_use_count_follows_views_across_frameworks():
    tensor = pinlane.empty(8, torch.float32)
    views = [tensor.numpy(), from_dlpack(tensor)]
    assert [storage_use_count(x) for x in (tensor, *views)] == [3, 3, 3]
    pinned = from_dlpack(np.ones(8))
    views = [torch.from_dlpack(pinned), np.from_dlpack(pinned), from_dlpack(pinned)]
    assert (storage_use_count(tensor), storage_use_count(pinned)) == (1, 4)
    with pytest.raises(ValueError, match="did not allocate"):
        storage_use_count(np.ones(8))
    with pytest.raises(TypeError, match="got list"):
        storage_use_count(views)


def test_a_subinterpreter_gets_a_clear_error():
    result = run_python("""
        import _testcapi, pinlane

        assert _testcapi.run_in_subinterp("import pinlane") == -1
        assert pinlane.is_pinned(pinlane.empty(1, "u1"))
    """)
    assert "ImportError: pinlane cannot be imported in a subinterpreter" in result.stderr


@pytest.mark.full
def test_jax_in_both_directions():
    run_python(
        """
        import gc, jax.numpy as jnp, numpy as np, pinlane, torch

        for dtype in (jnp.float32, jnp.bfloat16, jnp.int8, jnp.bool_, jnp.float8_e5m2):
            source = jnp.arange(6).reshape(2, 3).astype(dtype)
            assert not pinlane.is_pinned(source)
            for pinned in (pinlane.from_dlpack(source), pinlane.pin_memory({"x": source})["x"]):
                back = jnp.from_dlpack(pinned)
                assert back.dtype == dtype and back.tolist() == source.tolist()
                assert torch.from_dlpack(pinned).tolist() == source.tolist()
                assert back.unsafe_buffer_pointer() == np.asarray(pinned).ctypes.data
                assert pinlane.is_pinned(back) and pinlane.pin_memory(back) is back
        del pinned
        assert pinlane.memory_stats().requested_bytes == back.nbytes
        del back
        gc.collect()
        assert pinlane.memory_stats().requested_bytes == 0

        backwards = pinlane.from_dlpack(pinlane.pin_memory(np.arange(3, dtype="f4"))[::-1])
        assert jnp.from_dlpack(backwards).tolist() == [2, 1, 0]
        in_place = pinlane.pin_in_place(jnp.ones(9000))
        pinlane.empty_cache()
        assert pinlane.is_pinned(in_place)
        """,
        env={"JAX_PLATFORMS": "cpu"},
    )
