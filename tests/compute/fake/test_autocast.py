"""A CUDA autocast block stays on in an exported program, or the export is refused."""

import io
import warnings

import pytest
import torch
from torch import nn

from pinlane import PinlaneError
from pinlane.compute.fake import export_for, fake_device, verify_on_cpu

X = torch.linspace(-1, 1, 8).reshape(2, 4)
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="torch leaves the block on")


class Mixed(nn.Linear):
    def __init__(self, dtype=None, traces_on_device=True):
        super().__init__(4, 4)
        self.dtype, self.traces_on_device = dtype, traces_on_device

    def forward(self, x):
        if x.is_cuda and not self.traces_on_device:
            raise RuntimeError("no fake kernel")
        with torch.autocast("cuda", self.dtype):
            return super().forward(x)


def output_dtype(program):
    return program.graph.output_node().args[0][0].meta["val"].dtype


@pytest.mark.parametrize(("asked", "dtype"), [(torch.bfloat16,) * 2, (None, torch.float16)])
def test_the_block_is_on_in_the_saved_program(asked, dtype):
    module, file = Mixed(asked), io.BytesIO()
    torch.export.save(export_for(module, (X,), "cuda"), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    (block,) = (node for node in program.graph.nodes if "autocast" in str(node.target))
    assert (*block.args[:3], output_dtype(program)) == ("cuda", dtype, True, dtype)
    verify_on_cpu(program, module, (X,))


def test_a_trace_on_the_cpu_refuses_the_block():
    with pytest.raises(PinlaneError, match="CUDA autocast block"):
        export_for(Mixed(traces_on_device=False), (X,), "cuda")


@without_cuda
def test_a_decorator_is_refused_unless_it_switches_autocast_off():
    with warnings.catch_warnings(action="ignore"):

        class On(nn.Linear):
            @torch.autocast("cuda")
            def forward(self, x):
                return super().forward(x)

    class Off(nn.Linear):
        @torch.autocast("cuda", enabled=False)
        def forward(self, x):
            return super().forward(x)

    with pytest.raises(PinlaneError, match="made before the export"):
        export_for(On(4, 4), (X,), "cuda")
    assert output_dtype(export_for(Off(4, 4), (X,), "cuda")) == torch.float32


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
def test_the_block_is_on_inside_fake_device_with_trainable_weights(device):
    with fake_device(device), torch.no_grad(), torch.autocast(device, torch.float16):
        assert nn.Linear(4, 4).to(device)(X.to(device)).dtype == torch.float16
