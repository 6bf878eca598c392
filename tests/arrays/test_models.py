"""A copy of a Module can train, and owes nothing to the original."""

import gc
import weakref

import pytest
import torch

import pinlane
from tests.backends.rigs import choice
from tests.support import assert_same

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone in torch 2.16")
rig = choice.rig
COPIES = [pinlane.pin_memory, pinlane.to_host, lambda m: pinlane.to_host(pinlane.to_device(m))]


def tied_model():
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
    )
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("copy", COPIES)
def test_weights_are_leaf_parameters_with_their_ties_and_flags(rig, copy, grad):
    model = tied_model()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    original = weakref.ref(model[0].weight)
    with torch.set_grad_enabled(grad):
        model = copy({"model": model})["model"]
    pinlane.synchronize()
    gc.collect()
    assert original() is None
    assert {(type(p), p.is_leaf) for p in model.parameters()} == {(torch.nn.Parameter, True)}
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False]
    assert model[2].weight is model[0].weight
    assert pinlane.is_pinned(model)
    assert_same(dict(model.state_dict()), expected)


def test_a_copy_has_its_own_mode_and_hooks(host):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    copy = pinlane.pin_memory(model).eval()
    copy.register_forward_hook(lambda *_: "hooked")
    assert model[1].training
    assert isinstance(model(torch.ones(2)), torch.Tensor)


@pytest.mark.parametrize("with_model", [True, False])
def test_adam_goes_on_where_it_was(host, with_model):
    def step(model, optimizer):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    if with_model:
        optimizer, model = pinlane.pin_memory([optimizer, model])
    else:
        optimizer = pinlane.pin_memory(optimizer)
    step(model, optimizer)
    assert len(optimizer.state) == 2
    assert optimizer.state[model.weight]["step"] == 2
    assert pinlane.is_pinned(optimizer.state[model.weight])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, inputs: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(lambda model, inputs: torch.jit.trace(model, inputs), marks=needs_torchscript),
        lambda model, inputs: torch.fx.symbolic_trace(model),
        lambda model, inputs: torch.export.export(model, inputs).module(),
    ],
)
def test_torchscript_and_fx_modules_are_copied_like_any_other(sim, convert):
    inputs = (torch.tensor([1, 2]),)
    original = convert(tied_model().eval(), inputs)
    pinned = pinlane.pin_memory(original)
    assert pinlane.is_pinned(pinned)
    assert pinlane.is_pinned(pinned.state_dict())
    assert not pinlane.is_pinned([original, pinned])
    assert torch.equal(pinned(*inputs), original(*inputs))
    assert pinlane.is_pinned(pinlane.to_host(original).state_dict())
    pinned(*inputs).sum().backward()
    assert next(pinned.parameters()).grad is not None
    assert next(original.parameters()).grad is None
