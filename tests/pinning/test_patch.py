"""`patch_torch`."""

import threading
from unittest import mock

import pytest
import torch

import pinlane
from pinlane.compute.fake import fake_device
from pinlane.system import torch_private
from tests.backends.rigs import under
from tests.support import assert_same, run_python


class Tagged(torch.Tensor):
    pass


def is_patched():
    return torch.Tensor.pin_memory is not torch.Tensor.__base__.pin_memory


def test_torchs_methods_go_through_the_hooks_until_exit(sim):
    source = torch.arange(12).view(3, 4).t()
    with pinlane.patch_torch():
        pinned = source.pin_memory()
        assert sim.is_pinned_ptr(pinned.data_ptr())
        assert (pinned.is_pinned(), source.is_pinned()) == (True, False)
        assert pinned.pin_memory() is pinned
        with pinlane.use_accelerator("host"):
            assert not pinned.is_pinned()
    assert_same(pinned, source)
    assert pinned.stride() == source.stride()
    assert not pinned.is_pinned()
    assert not {"pin_memory", "is_pinned"} & set(vars(torch.Tensor))


def test_scopes_nest_and_an_error_undoes_the_patch():
    with pinlane.patch_torch():
        with pytest.raises(KeyError), pinlane.patch_torch():
            raise KeyError
        assert is_patched()
    with pytest.raises(KeyError), pinlane.patch_torch():
        raise KeyError
    assert not is_patched()


def test_scopes_of_two_threads_may_end_in_any_order():
    second = pinlane.patch_torch()
    with pinlane.patch_torch():
        thread = threading.Thread(target=second.__enter__)
        thread.start()
        thread.join()
    assert is_patched()
    second.__exit__(None, None, None)
    assert not is_patched()


def test_somebody_elses_patch_is_put_back(sim):
    with mock.patch.object(torch.Tensor, "is_pinned", return_value="theirs"):
        with pinlane.patch_torch():
            assert torch.ones(2).is_pinned() is False
        assert torch.ones(2).is_pinned() == "theirs"


def test_the_deprecated_device_argument_is_accepted(sim):
    with pinlane.patch_torch():
        with pytest.warns(FutureWarning, match="device argument of pin_memory") as caught:
            pinned = torch.ones(2).pin_memory("cuda")
        with pytest.warns(FutureWarning, match="device argument of is_pinned"):
            assert pinned.is_pinned(device=torch.device("cuda"))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:The device argument")  # torch 2.11's storages pass one
def test_what_torch_builds_on_the_two_methods_follows(sim):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    with pinlane.patch_torch():
        assert torch.ones(4).untyped_storage().pin_memory().is_pinned()
        assert packed.pin_memory().is_pinned()


def test_subclasses_and_gradients_survive(sim):
    weight = torch.nn.Parameter(torch.ones(3))
    with pinlane.patch_torch():
        tagged = torch.ones(3).as_subclass(Tagged).pin_memory()
        assert (type(tagged), tagged.is_pinned()) == (Tagged, True)
        (weight.pin_memory() * 2).sum().backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_tensors_without_host_bytes_are_left_to_torch(sim):
    real = torch.ones(2)
    with pinlane.patch_torch():
        assert not torch.empty(2, device="meta").is_pinned()
        with torch_private.FakeTensorMode(allow_non_fake_inputs=True):
            fake = torch.ones(2)
            assert not real.is_pinned()
        assert not fake.is_pinned()
        assert not pinlane.is_pinned(fake)
        with fake_device("cuda"):
            for source in (torch.ones(2), real):
                assert not source.is_pinned()
                assert source.pin_memory().is_pinned()
            assert pinlane.is_pinned(pinlane.pin_memory(torch.ones(2)))
    assert pinlane.memory_stats().requested_bytes == 0


@pytest.mark.full
def test_compiled_code_gets_the_same_answers():
    code = """
        import pinlane, torch
        compiled = torch.compile(lambda x: x.is_pinned(), backend="eager")
        with pinlane.patch_torch():
            assert compiled(torch.ones(2).pin_memory()) and not compiled(torch.ones(2))
        """
    run_python(code, env={"PINLANE_ACCELERATOR": "sim"})


@under("torch")
def test_the_torch_back_end_does_not_recurse(rig):
    with pinlane.patch_torch():
        assert not torch.ones(8).is_pinned()
        pinned = torch.ones(8).pin_memory()
        assert pinned.is_pinned()
        assert pinlane.memory_stats().requested_bytes == pinned.nbytes
        assert torch.empty(4, pin_memory=True).is_pinned()
        stock = torch.utils.data.DataLoader(torch.arange(8), 4, num_workers=1, pin_memory=True)
        batches = list(stock)
        assert pinlane.memory_stats().requested_bytes == pinned.nbytes + 8 * 8
    assert all(tensor.is_pinned() for tensor in (pinned, *batches))


FACTORIES = {
    "empty": lambda **options: torch.empty(3, 1, 2, dtype=torch.half, **options).fill_(1),
    "no items": lambda **options: torch.empty(0, 2, **options),
    "format": lambda **o: torch.empty(2, 3, 2, 2, memory_format=torch.channels_last, **o).zero_(),
    "strided": lambda **options: torch.empty_strided((2, 2), (8, 2), **options).zero_(),
    "like": lambda **options: torch.ones_like(torch.ones(2, 3).t(), **options),
    "random": lambda **o: torch.randn(5, generator=torch.Generator().manual_seed(1), **o),
    "tensor": lambda **options: torch.tensor([[1, 2]], **options),
    "arange": lambda **options: torch.arange(7, **options),
    "fft": lambda **options: torch.fft.rfftfreq(6, **options),
    "gradient": lambda **options: torch.zeros(4, requires_grad=True, **options),
    "method": lambda **options: torch.ones(2).long().new_full((3,), 7, **options),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_factories_pin_through_the_hooks(sim, name):
    expected = FACTORIES[name]()
    with pinlane.patch_torch():
        made = FACTORIES[name](pin_memory=True)
        assert not pinlane.is_pinned(FACTORIES[name](pin_memory=False))
    assert pinlane.is_pinned(made)
    assert_same(made, expected)
    assert (made.stride(), made.requires_grad) == (expected.stride(), expected.requires_grad)
    assert made.is_leaf


def test_factories_keep_to_the_limit_on_any_thread_until_exit(host):
    original, errors = torch.empty, []

    def too_much():
        with pytest.raises(pinlane.OutOfPinnedMemoryError) as caught:
            torch.empty(64 << 20, dtype=torch.uint8, pin_memory=True)
        errors.append(caught.type)

    pinlane.set_memory_limit("1MiB")
    with pinlane.patch_torch():
        thread = threading.Thread(target=too_much)
        thread.start()
        thread.join()
    assert errors == [pinlane.OutOfPinnedMemoryError]
    assert torch.empty is original
    assert "new_empty" not in vars(torch.Tensor)


@pytest.mark.full
@pytest.mark.parametrize("first", ["inside", "outside"])
def test_torchs_tables_of_factories_work_wherever_they_were_built(first):
    code = f"""
        import pickle, pinlane, torch

        def make(x):
            return torch.zeros(2) + torch.arange(2) + x.new_ones(2) + torch.tensor([1.0, 1.0])

        def check():
            with torch.device("meta"):
                assert torch.empty(2).is_meta
            torch.compiler.reset()
            x = torch.ones(1)
            assert torch.compile(make, backend="aot_eager", fullgraph=True)(x).tolist() == [2, 3]
            assert torch.jit.script(make)(x).tolist() == [2, 3]
            assert pickle.loads(pickle.dumps(torch.zeros))(1).tolist() == [0]

        if {first == "outside"}:
            check()
        with pinlane.patch_torch():
            check()
            pinning = torch.compile(lambda: torch.ones(2, pin_memory=True), backend="eager")
            assert pinlane.is_pinned(pinning())
        check()
        """
    run_python(code, env={"PINLANE_ACCELERATOR": "sim"})
