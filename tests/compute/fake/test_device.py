import copy
import threading

import pytest
import torch
from torch import nn

import pinlane
from pinlane.compute.fake import fake_device
from pinlane.errors import PinlaneError
from tests.compute.fake import models
from tests.support import run_python

CUDA = torch.device("cuda:0")

# torch itself says this of any RNN that it exports.
pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes self._flat_weights")


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
@pytest.mark.parametrize("build", models.ALL)
def test_a_model_moves_runs_and_exports(build, name):
    module, (x,) = build()
    expected = module(x)
    with fake_device("cuda"), torch.no_grad():
        result = module.to(name)(x.to(name))
        program = torch.export.export(module, (x.to(name),))
        assert {p.device for p in module.parameters()} == {CUDA}
    if build is models.lstm:
        result, expected = result[0], expected[0]
    assert (result.device, result.shape, result.dtype) == (CUDA, expected.shape, expected.dtype)
    assert program.graph.output_node().args[0][0].meta["val"].device == CUDA


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        (lambda x: x.to("cuda"), "cuda:1"),
        (lambda x: x.to(device=torch.device("cuda"), dtype=torch.half), "cuda:1"),
        (lambda x: x.to("cuda:0"), "cuda:0"),
        (lambda x: x.to(2), "cuda:2"),
        (lambda x: x.cuda(), "cuda:1"),
        (lambda x: x.cuda(3).cuda(), "cuda:3"),
        (lambda x: x.cuda().cpu(), "cpu"),
        (lambda x: torch.tensor([1.0], device="cuda"), "cuda:1"),
        (lambda x: nn.Linear(2, 2, device="cuda").weight, "cuda:1"),
        (lambda x: nn.Linear(2, 2).half().cuda().weight, "cuda:1"),
    ],
)
def test_no_index_means_the_faked_one(move, expected):
    x = torch.ones(2)
    with fake_device("cuda:1") as device:
        assert device == torch.device("cuda:1")
        assert move(x).device == torch.device(expected)


@pytest.mark.parametrize("bad", ["cpu", "meta", "gpu", "cuda:x", 0, None])
def test_a_bad_device_lists_the_good_ones(bad):
    with pytest.raises(ValueError, match="cuda, xpu, mps"), fake_device(bad):
        pass


def test_pinning_follows_the_storage():
    x = torch.ones(2, 3)
    with fake_device("cuda"):
        pinned = x.pin_memory()
        assert (pinned.device.type, pinned.shape) == ("cpu", x.shape)
        assert pinned.is_pinned()
        assert pinned[0].is_pinned()
        assert pinned.pin_memory() is pinned
        assert torch.empty(2, pin_memory=True).is_pinned()
        assert not x.is_pinned()
        assert not pinned.clone().is_pinned()
        with pytest.raises(RuntimeError, match="only CPU tensors"):
            x.cuda().pin_memory()


@pytest.mark.parametrize("name", ["cuda", "xpu:1", "mps"])
def test_pinlane_pins_and_moves_a_batch(name):
    batch = {"image": torch.ones(2, 3), "label": [torch.arange(2)]}
    with fake_device(name) as device:
        pinned = pinlane.pin_memory(batch)
        assert pinlane.is_pinned(pinned)
        assert not pinlane.is_pinned(batch)
        for moved in (pinlane.to_device(pinned), pinlane.to_device(batch, name)):
            assert moved["image"].device == moved["label"][0].device == device


@pytest.mark.parametrize("build", models.ALL)
def test_a_module_gets_its_real_weights_back_even_after_an_error(build):
    module, args = build()
    before, expected = module.state_dict(keep_vars=True), module(*args)

    def fail():
        with fake_device("cuda"):
            module.to("cuda").half()
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert all(value is before[name] for name, value in module.state_dict(keep_vars=True).items())
    assert all(p.requires_grad for p in module.parameters())
    torch.testing.assert_close(module(*args), expected, rtol=0, atol=0)


def test_tied_weights_stay_tied():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = module[0].weight
    with fake_device("cuda"):
        assert module.cuda()[0].weight is module[1].weight
        twin = copy.deepcopy(module)
        assert twin[0].weight is twin[1].weight is not module[0].weight


def test_a_model_can_be_built_in_the_block():
    with fake_device("cuda"), torch.no_grad():
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval().cuda()
        assert encoder(torch.ones(1, 3, 8).cuda()).device == CUDA


def test_blocks_nest():
    with fake_device("cuda"):
        outer = torch.ones(2, device="cuda")
        with fake_device("xpu:1"):
            assert torch.accelerator.current_accelerator().type == "xpu"
            assert outer.to("xpu").device == torch.device("xpu:1")
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert outer[0].device == CUDA


def test_other_threads_see_the_real_machine():
    module, seen = nn.Linear(2, 2), []
    accelerator = torch.accelerator.current_accelerator()

    def train():
        module.double()(torch.ones(2, dtype=torch.float64)).sum().backward()
        seen.extend([module.bias.grad.tolist(), torch.accelerator.current_accelerator()])

    with fake_device("mps"):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert seen == [[1.0, 1.0], accelerator]
    assert module.weight.dtype == torch.float64


def test_questions_about_weights_need_no_no_grad():
    with fake_device("cuda"):
        weight = nn.Linear(2, 3).cuda().weight
        assert weight.requires_grad
        assert weight.size() == weight.detach().shape == torch.zeros_like(weight).shape == (3, 2)
        assert (weight > 0).dtype == torch.bool
        with pytest.raises(PinlaneError, match=r"torch\.no_grad\(\)"):
            weight * 2


WOULD_ABORT = """
import pytest, torch
from torch.export.passes import move_to_device_pass
from pinlane.compute.fake import fake_device

class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)

double = Double.apply if torch.__version__ < "2.14" else lambda x: Double.apply(x)
module, on_cpu = torch.nn.Linear(4, 4), torch.ones(4, requires_grad=True)
scripted = getattr(torch.jit, "script", lambda same: same)(torch.nn.Linear(4, 4))  # gone in 2.16
with fake_device("cuda"):
    module.cuda(), scripted.cuda()
    x = torch.ones(4, 4, device="cuda")
    with torch.no_grad():
        program = torch.export.export(module, (x,))
    for call in [
        "module(x)",
        "module.weight[0]",
        "module.weight.cpu()",
        "on_cpu.to('cuda')",
        "x.clone().add_(module.weight)",
        "x.clone().__setitem__(0, module.bias)",
        "module.weight.backward(x)",
        "torch.export.export(module, (x,))",
        "move_to_device_pass(program, 'cuda:1')",
        "double(module.weight)",
        "scripted(module.weight)",
        "torch.vmap(torch.sin)(module.weight)",
        "torch.func.grad(torch.sum)(x)",
    ]:
        print(call, flush=True)
        with pytest.raises(RuntimeError, match="no_grad"):
            eval(call)
    if hasattr(torch.jit, "script"):
        assert scripted(x).is_cuda
    assert torch.no_grad()(double)(module.weight).is_cuda
    assert "addmm" in str(program.run_decompositions().graph)
    escaped = module.weight
assert (escaped * 2).is_cuda
assert "addmm" in str(program.run_decompositions().graph)
"""


@pytest.mark.full
def test_what_would_abort_the_process_raises_or_works():
    run_python(WOULD_ABORT)


LEAVES_NO_TRACE = """
import sys, torch, torch._dynamo, pinlane
assert "pinlane.compute" not in sys.modules

def state():
    owners = [torch.Tensor, torch._subclasses.FakeTensor, torch.nn.Module, torch.accelerator,
              torch.autograd.Function, torch.autograd.Function.__base__, torch.ScriptMethod]
    return ([dict(vars(owner)) for owner in owners], torch._mirror_autograd_meta_to,
            torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision,
            torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack())

before = state()
import pinlane.compute.fake, pinlane.compute.precision
assert state() == before
with pinlane.compute.fake.fake_device("cuda"):
    assert state() != before
assert state() == before
"""


@pytest.mark.full
def test_torch_is_changed_only_while_a_block_is_open():
    run_python(LEAVES_NO_TRACE)
