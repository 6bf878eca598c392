"""A model that is trained from our loader ends with the weights that torch's loader gives it."""

import pytest
import torch
import torch.distributed as dist

import pinlane

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("default"),  # the compiler and NCCL have warnings of their own
]

FEATURES = 4096  # batches of 1 MiB, which a loader lends


class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return 64 * 12

    def __getitem__(self, index):
        inputs = torch.randn(FEATURES, generator=torch.Generator().manual_seed(index))
        return inputs, inputs[:4] * 2


def train(loader, device, wrap, after_step):
    torch.default_generator.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    forward = wrap(model)
    for _ in range(2):
        for batch in loader:
            inputs, targets = (leaf.to(device, non_blocking=True) for leaf in batch)
            del batch
            optimizer.zero_grad()
            (forward(inputs) - targets).square().mean().backward()
            optimizer.step()
            after_step()
    return [weight.detach().cpu() for weight in model.parameters()]


def assert_trains_alike(device, wrap=lambda model: model, after_step=lambda: None):
    expected = train(torch.utils.data.DataLoader(Pairs(), 64), device, wrap, after_step)
    for options in ({}, {"fence": "current_stream"}, {"device": device}):
        with pinlane.DataLoader(Pairs(), 64, num_workers=2, pin_memory=True, **options) as loader:
            weights = train(loader, device, wrap, after_step)
            assert loader.stats().unpinned_batches == 0
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


def test_eager(device, long_kernel):
    assert_trains_alike(device, after_step=lambda: long_kernel(0.01))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(device, mode):
    """The second mode captures CUDA graphs by itself, while the loader is running."""

    def compiled(model):
        torch.compiler.reset()
        if device.type not in ("cuda", "xpu", "mps"):  # Inductor has no code for other devices
            return torch.compile(model, backend="eager")
        # Without a pool of compiling processes, which takes longer to start than these kernels.
        graphs = mode == "reduce-overhead"
        return torch.compile(model, options={"triton.cudagraphs": graphs, "compile_threads": 1})

    assert_trains_alike(device, compiled)


def test_a_one_rank_process_group(device, long_kernel):
    """NCCL has streams and a watchdog thread of its own, and our fences cover those streams."""
    on_device = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_device else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    pending = []

    def reduce_in_background():
        long_kernel(0.01)
        total = torch.ones(1 << 16, device=device if on_device else "cpu")
        pending.append((dist.all_reduce(total, async_op=True), total))

    try:
        wrap = torch.nn.parallel.DistributedDataParallel if on_device else lambda model: model
        assert_trains_alike(device, wrap, reduce_in_background)
        for work, total in pending:
            work.wait()
            assert total.sum().item() == total.numel()
    finally:
        dist.destroy_process_group()
