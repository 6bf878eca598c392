"""Run by test_via_torch.py, in a process whose torch has the fake device."""

import weakref

import pytest
import torch

import pinlane
from pinlane.accelerator.fences import fencing
from pinlane.arrays.nests import Nest
from pinlane.transfers import in_flight
from pinlane.transfers.upload import Uploader
from tests.backends.rigs import choice
from tests.support import assert_same

rig = choice.rig


def test_the_fake_shows_a_race_in_plain_torch(rig):
    source = torch.ones(8).pin_memory()
    moved = source.to("lazydev", non_blocking=True)
    source.zero_()
    assert not moved.cpu().any()


def test_many_leaves_arrive_as_tensors_in_one_copy(rig):
    batch, before = [torch.randn(size) for size in range(1, 50)], rig.uploads()
    moved = pinlane.to_device(batch)
    assert rig.uploads() == before + 1
    assert {tensor.device for tensor in moved} == {torch.device("lazydev:0")}
    assert_same([tensor.cpu() for tensor in moved], batch)


def test_downloads_are_pinned_for_torch_too(rig):
    assert pinlane.to_host(torch.ones(2).to("lazydev")).is_pinned()


def test_no_index_means_the_current_device(rig):
    with torch.accelerator.device_index(1):
        assert pinlane.to_device(torch.ones(2), "lazydev").device.index == 1


def test_a_second_device_leaves_the_current_one_and_its_stream_alone(rig):
    stream = torch.accelerator.current_stream()
    uploaded = Uploader(rig.hooks, "lazydev:1").start(torch.ones(2)).finish()
    for moved in (uploaded, pinlane.to_device(torch.ones(2), 1)):
        assert moved.device.index == 1
        assert_same(pinlane.to_host(moved), torch.ones(2))
    assert torch.accelerator.current_stream() == stream


def test_synchronize_waits_for_the_device_that_it_is_given(rig):
    sources = [pinlane.pin_memory(torch.ones(2)) for _ in range(2)]
    moved = [pinlane.to_device(source, index) for index, source in enumerate(sources)]
    pinlane.synchronize("lazydev:1")
    assert len(in_flight.transfers()) == 1
    for source in sources:
        source.zero_()
    assert [tensor.cpu().tolist() for tensor in moved] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("recorded", [True, False])
def test_device_memory_is_not_reused_while_the_users_stream_reads_it(rig, recorded):
    rig.library.lazydev_honour_record_stream(recorded)
    uploader, result = Uploader(rig.hooks, None), torch.empty(999, device="lazydev")
    try:
        result.copy_(uploader.start(torch.ones(999)).finish())  # queued, and its input dropped
        uploader.start(torch.zeros(999))
        uploader.close()
    finally:
        rig.library.lazydev_honour_record_stream(True)
    assert set(result.cpu().tolist()) == {1 if recorded else 0}


def test_the_source_of_a_download_is_not_reused_by_its_own_stream(rig):
    moved, side = pinlane.to_device(torch.ones(777)), torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        back = pinlane.to_host(moved, non_blocking=True)
    del moved
    pinlane.wait(pinlane.to_device(torch.zeros(777)))
    pinlane.wait(back)
    assert back.all()


def test_in_place_work_on_one_leaf_spares_the_others(rig):
    first, second = pinlane.to_device([torch.ones(2), torch.ones(2)])
    first.copy_(torch.zeros(2))
    assert (second.cpu().tolist(), second._version) == ([1, 1], 1)


def test_gradients_flow_both_ways(rig):
    source = torch.ones(3, requires_grad=True)
    (pinlane.to_host(pinlane.to_device(source)) * 2).sum().backward()
    assert_same(source.grad, torch.full((3,), 2.0))


def test_a_strided_view_on_the_device_comes_home(rig):
    source = torch.arange(24.0).view(4, 6)
    assert_same(pinlane.to_host(pinlane.to_device(source)[1:, ::2]), source[1:, ::2])


def test_inference_mode_works(rig):
    with torch.inference_mode():
        assert_same(pinlane.to_host(pinlane.to_device(torch.ones(2))), torch.ones(2))


def test_a_lazily_conjugated_tensor_comes_home_conjugated(rig):
    source = torch.tensor([1 + 2j, 3 - 4j])
    assert_same(pinlane.to_host(pinlane.to_device(source).conj()), source.conj().resolve_conj())


def test_epochs_reuse_the_device_memory_of_earlier_ones(rig):
    addresses = set()
    for _ in range(4):
        addresses.add(Uploader(rig.hooks, None).start(torch.ones(555)).finish().data_ptr())
        pinlane.synchronize()
    assert len(addresses) == 1


def test_copies_to_the_second_device_make_no_context_on_the_first(rig):
    pinlane.synchronize()
    rig.library.lazydev_take_contexts()
    uploader = Uploader(rig.hooks, "lazydev:1")
    pinlane.to_host([uploader.start(torch.ones(2)).finish(), pinlane.to_device(torch.ones(2), 1)])
    uploader.close()
    assert rig.library.lazydev_take_contexts() == 0b10


def test_a_batch_that_is_due_during_a_capture_leaves_the_capture_alone(rig, monkeypatch):
    uploader = Uploader(rig.hooks, None)
    uploads = [uploader.start(torch.ones(2).pin_memory()) for _ in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(fencing(rig.hooks), "_is_capturing", lambda: True)
        patch.setattr(fencing(rig.hooks), "has_capture", True)
        for call in (uploads[0].finish, lambda: uploader.start(torch.ones(2))):
            with pytest.raises(pinlane.PinlaneError, match="being captured"):
                call()
        uploader.close()
    assert not any(upload.fence.done() for upload in uploads)


def test_small_sources_share_a_staging_block_only_once_it_has_been_read(rig):
    moved = [pinlane.to_device(torch.full((9,), value)) for value in range(3)]
    before = pinlane.memory_stats().driver_allocations
    for value in range(3, 6):
        moved.append(pinlane.to_device(torch.full((9,), value)))
        rig.finish()
    moved.append(pinlane.to_device(torch.full((3, 3), 6)))
    assert pinlane.memory_stats().driver_allocations == before + 2
    assert [tensor.cpu().unique().item() for tensor in moved] == list(range(7))
    assert moved[-1].shape == (3, 3)
    assert pinlane.memory_stats().requested_bytes == 0


def test_a_state_dict_that_is_kept_is_not_overwritten_by_the_next_offload(rig):
    model = pinlane.offload(torch.nn.Linear(2, 2).to("lazydev"))
    kept = model.state_dict()
    expected = kept["weight"].clone()
    pinlane.restore(model).weight.data += 1
    assert_same(pinlane.offload(model).weight.detach(), expected + 1)
    assert_same(kept["weight"], expected)


def test_a_restored_models_buffers_make_way_at_the_limit(rig):
    first, second = (torch.nn.Linear(1024, 1024).to("lazydev") for _ in range(2))
    pinlane.set_memory_limit("6MiB")
    pinlane.restore(pinlane.offload(first))
    assert pinlane.is_pinned(pinlane.offload(second))


def test_a_model_larger_than_the_limit_is_restored_from_the_heap(rig):
    model = torch.nn.Linear(1024, 2048)
    expected = model.weight.detach().clone()
    pinlane.set_memory_limit("2MiB")
    assert_same(pinlane.restore(model, "lazydev:1").weight.detach().cpu(), expected)


def test_a_tensor_that_torch_cannot_swap_is_named_and_nothing_moves(rig):
    model = torch.nn.Linear(2, 3).to("lazydev")
    held = weakref.ref(model.bias)
    with pytest.raises(pinlane.PinlaneError, match=r"shape \(3,\).*weak reference"):
        pinlane.offload(model)
    assert model.weight.device == held().device == torch.device("lazydev:0")


def test_a_distributed_wrapper_is_refused(rig):
    model = torch.nn.Linear(2, 2).to("lazydev")
    kind = torch.nn.parallel.DistributedDataParallel
    wrapper = kind.__new__(kind)  # the fake device has no process group
    torch.nn.Module.__init__(wrapper)
    wrapper.module = model
    with pytest.raises(TypeError, match="stop averaging gradients"):
        pinlane.offload(wrapper)


def test_saved_activations_keep_to_the_limit(rig):
    def gradient():
        x = torch.ones(1 << 19).to("lazydev").requires_grad_()
        with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="lazydev"):
            loss = (x * x).sum()
        held = pinlane.memory_stats().requested_bytes
        loss.backward()
        return held, set(x.grad.cpu().tolist())

    with pinlane.patch_torch():
        assert gradient() == (4 << 20, {2})
        pinlane.set_memory_limit("1MiB")
        with pytest.raises(pinlane.OutOfPinnedMemoryError):
            gradient()


def test_weights_that_lie_in_one_storage_are_restored_into_one(rig):
    flat = torch.arange(20.0).to("lazydev")
    model = pinlane.restore(pinlane.offload(torch.nn.ParameterList([flat[:7], flat[7:]])))
    assert model[0].untyped_storage() is model[1].untyped_storage() is not flat.untyped_storage()
    assert_same(model[1].detach().cpu(), torch.arange(7.0, 20.0))


@pytest.mark.parametrize("prepare", [torch.clone, torch.Tensor.pin_memory, pinlane.pin_memory])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_one_plain_tensor_needs_no_nest(rig, monkeypatch, prepare, non_blocking):
    expected = torch.randn(2, 3, 1, 1).as_strided((2, 3, 1, 1), (3, 1, 3, 3))
    source = prepare(expected)
    with monkeypatch.context() as patch:
        patch.delattr(Nest, "__init__")
        moved = pinlane.to_device(source)
        assert not in_flight.transfers()[-1].fence.done()
        del source
        back = pinlane.to_host(moved, non_blocking)
    pinlane.wait(back)
    assert_same(back, expected)
    assert back.stride() == moved.stride() == expected.stride()
