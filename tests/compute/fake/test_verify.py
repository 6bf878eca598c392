import pytest
import torch
from torch import nn

from pinlane.compute.fake import export_for, fake_device, verify_on_cpu
from pinlane.errors import PinlaneError
from tests.compute.fake import models


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def check(exported, eager, **options):
    args = (torch.linspace(1, 2, 4),)
    verify_on_cpu(export_for(Call(exported), args, "cuda"), Call(eager), args, **options)


def test_a_changed_weight_is_a_mismatch():
    module, args = models.mlp()
    program = export_for(module, args, "cuda")
    verify_on_cpu(program, module, args)
    program.state_dict["2.bias"][1] += 1e-3
    with pytest.raises(PinlaneError, match=r"(?s)differ in output.*absolute difference: 0\.00"):
        verify_on_cpu(program, module, args)
    verify_on_cpu(program, module, args, atol=1e-2)


def test_a_branch_on_the_device_is_a_mismatch():
    module, args = models.Branching(), (torch.zeros(2),)
    with pytest.raises(AssertionError, match="differ in output"):
        verify_on_cpu(export_for(module, args, "cuda"), module, args)


@pytest.mark.parametrize(
    ("exported", "eager", "named"),
    [
        (lambda m, x: x * 1e-9, lambda m, x: x * 2e-9, "output"),
        (lambda m, x: x * torch.nan, lambda m, x: x + 0, "output"),
        (lambda m, x: x.double(), lambda m, x: x + 0, "dtype"),
        (lambda m, x: x[None], lambda m, x: x + 0, "shape"),
        (lambda m, x: x.long() + 10**7, lambda m, x: x.long() + 10**7 + 1, "output"),
        (lambda m, x: {"a": x + 1}, lambda m, x: {"a": x + 2}, r"output\['a'\]"),
        (lambda m, x: (x + 1, 1), lambda m, x: (x + 1, 2), r"output\[1\] is 1"),
        (lambda m, x: (x + 1,), lambda m, x: (x + 1, x), r"returns output\[1\]"),
        (lambda m, x: x.add_(1) * 0, lambda m, x: x * 0, r"args\[0\]"),
        (lambda m, x: x + 0 * m.calls.add_(1), lambda m, x: x + 0, "buffer calls"),
    ],
)
def test_each_kind_of_difference_is_named(exported, eager, named):
    with pytest.raises(PinlaneError, match=named):
        check(exported, eager)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: nn.functional.dropout(x.repeat(16)),
        lambda m, x: x[[0]] * torch.tensor(2, device=x.device) + torch.tensor(1.0).to(x.device),
        lambda m, x: torch.as_tensor(x, device=x.device) + x.new_tensor(3),
        lambda m, x: torch.cond(x.sum() > 0, lambda x: x + x.new_ones(4), torch.neg, (x,)),
        lambda m, x: (x.log() / 0, x[:0], x > 1, None, "text", 1.5),
        lambda m, x: (x[x > 1.5], torch.nonzero(x), x.nonzero(as_tuple=True), x.sum().item()),
    ],
)
def test_equal_code_agrees_and_the_random_state_is_kept(function):
    state = torch.get_rng_state()
    check(function, function)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_program_is_left_as_it_was():
    module, args = (
        Call(lambda m, x: x + torch.ones(4, device=x.device) + m.calls.add_(1)),
        (torch.ones(4),),
    )
    program = export_for(module, args, "cuda")
    graph = str(program.graph)
    verify_on_cpu(program, module, args)
    assert "cuda" in graph
    assert str(program.graph) == graph
    assert program.state_dict["calls"] == module.calls == 0


def test_inputs_that_the_program_refuses_are_a_mismatch():
    module, args = models.mlp()
    with pytest.raises(PinlaneError, match="the program raised"):
        verify_on_cpu(export_for(module, args, "cuda"), module, (torch.ones(5, 8),))


def test_what_has_no_values_is_refused():
    module, (x,) = models.mlp()
    with fake_device("cuda"), torch.no_grad():
        hollow = torch.export.export(module.cuda(), (x.cuda(),))
    with pytest.raises(ValueError, match="fake weights; export_for"):
        verify_on_cpu(hollow, module, (x,))
    with pytest.raises(ValueError, match="needs real values"):
        verify_on_cpu(export_for(module, (x,), "cuda"), module, (x.to("meta"),))
