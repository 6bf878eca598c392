"""Offloading, `out=`, staging and checkpoints, with the device busy."""

import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

import pinlane
from pinlane.integrations.dcp import Stager
from tests.support import assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:torch.distributed is")]
MIB = 1 << 20


def tied_model(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(3)]).to(device)
    model[2].weight = model[0].weight
    return model


def test_training_with_offloads_equals_training_without(device, long_kernel):
    def train(offloading):
        model, calls = tied_model(device), []
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            long_kernel(0.02)
            model(torch.ones(8, 512).to(device)).square().sum().backward()
            optimizer.step()
            for obj in (model, optimizer) if offloading else ():
                pinlane.restore(pinlane.offload(obj))
            calls.append(pinlane.memory_stats().driver_allocations)
        assert len(set(calls)) == 1
        return [parameter.detach().cpu() for parameter in model.parameters()]

    assert_same(train(True), train(False))


def test_offloading_frees_device_memory(device):
    def allocated():
        return torch.accelerator.memory_allocated() if device.type in ("cuda", "xpu") else None

    model = tied_model(device)
    storages, before = [weakref.ref(p.untyped_storage()) for p in model.parameters()], allocated()
    assert pinlane.is_pinned(pinlane.offload(model))
    assert [storage() for storage in storages] == [None] * 5
    assert before is None or allocated() <= before - 2 * MIB


def test_pages_go_out_and_come_back_in_stream_order(device, long_kernel):
    pages, page = torch.zeros(2, MIB).to(device), pinlane.empty(MIB, torch.float32).zero_()
    long_kernel()
    pages[0].fill_(1)
    pinlane.to_host(pages[0], non_blocking=True, out=page)
    pages[0].fill_(2)
    pinlane.to_device(page, out=pages[1])
    assert [row.unique().tolist() for row in pages.cpu()] == [[2], [1]]


def test_a_reserve_serves_pages_with_no_driver_call(device, long_kernel):
    pool, page = pinlane.MemPool("kv cache", limit="2MiB"), torch.zeros(MIB // 4).to(device)
    pool.reserve("2MiB")
    with pinlane.use_mem_pool(pool):
        for value in range(4):
            long_kernel(0.02)
            page = pinlane.to_device(pinlane.to_host(page + 1, non_blocking=True))
            assert page.cpu().unique().tolist() == [value + 1]
    pinlane.empty_cache()
    assert (pool.stats().driver_allocations, pool.stats().reserved_bytes) == (1, 2 * MIB)


def test_a_source_larger_than_the_limit_arrives(device, long_kernel):
    source = torch.arange(8 * MIB, dtype=torch.int32)
    pinlane.set_memory_limit("8MiB")
    long_kernel()
    assert_same(pinlane.to_device(source).cpu(), source)


def test_saved_activations_keep_to_the_limit(device):
    x = torch.ones(MIB).to(device).requires_grad_()
    with pinlane.patch_torch(), torch.autograd.graph.save_on_cpu(True, device.type):
        (x * x).sum().backward()
        assert x.grad.cpu().unique().tolist() == [2]
        pinlane.set_memory_limit("1MiB")
        with pytest.raises(pinlane.OutOfPinnedMemoryError):
            (x * x).sum()


def test_bfloat16_arrays_of_numpy_arrive(device):
    array = torch.arange(8).numpy().astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert_same(pinlane.to_device(array).cpu(), torch.arange(8).bfloat16())


def test_a_checkpoint_has_the_weights_of_its_own_step(device, long_kernel, tmp_path):
    state, stager = tied_model(device).state_dict(), Stager()
    expected = {name: tensor.cpu() + 1 for name, tensor in state.items() if "bias" in name}
    long_kernel()
    for name in expected:
        state[name] += 1
    saving = dcp.async_save(state, checkpoint_id=tmp_path, async_stager=stager)
    for tensor in state.values():
        tensor.zero_()
    saving.result()
    loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_same(loaded, expected)
