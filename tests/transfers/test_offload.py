"""`offload` and `restore`. On `sim` and OpenCL torch has no device, so they only pin."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import pinlane
from pinlane.arrays import swapping
from tests.backends.rigs import choice
from tests.support import ROOT, assert_same
from tests.test_docs import examples

rig = choice.rig
OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "nadam": torch.optim.NAdam,
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
}


@pytest.fixture(params=["as it is", "as CUDA"] if choice.CHOSEN == "lazydev" else [None])
def device(request, rig):
    """torch lets `.data` go between the host and CUDA, but not an out-of-tree device."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if request.param == "as CUDA":
            library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
        yield torch.device("lazydev:0" if request.param else "cpu")


class Net(torch.nn.Module):
    def __init__(self, device, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.register_buffer("seen", torch.zeros(width))
        self.to(device)
        self.last.weight = self.first.weight
        self.register_buffer("row", self.first.weight.detach()[1])
        self.register_buffer("ones", torch.ones(width).to(device).expand(4, width))

    def forward(self, x):
        self.seen += x.detach()[0]
        return self.last(self.first(x).tanh()) * self.ones


def step(model, optimizer, number=0, between=lambda: None):
    x = torch.full((4, len(model.seen)), number + 1.0).to(model.seen.device)
    loss = model(x).square().sum()
    loss.backward()
    between()
    optimizer.step()
    optimizer.zero_grad(set_to_none=number % 2)
    return loss


def on_host(nest):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), nest)


def everything(model):
    return [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]


def trained(device, width=8):
    model = Net(device, width)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_with_offloads_equals_training_without(device, name):
    def train(offloading):
        def cycle():
            for obj in (model, optimizer) if offloading else ():
                assert pinlane.offload(obj) is obj
            assert pinlane.is_pinned(everything(model)) == offloading
            for obj in (optimizer, model) if offloading else ():
                assert pinlane.restore(obj) is obj

        model, losses = Net(device), []
        optimizer = OPTIMIZERS[name](model.parameters())
        for number in range(4):
            losses.append(step(model, optimizer, number, cycle))
            cycle()
        state = optimizer.state_dict()["state"]
        devices = [str(t.device) for one in state.values() for t in one.values()]
        return on_host([losses, dict(model.state_dict()), state]), devices

    assert_same(train(True), train(False))


def test_objects_ties_and_hooks_are_kept(device):
    model, optimizer = trained(device)
    weight, calls = model.first.weight, []
    weight.note = "kept"
    weight.register_hook(lambda gradient: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("accumulated"))
    before = everything(model)
    for move, where in ((pinlane.offload, torch.device("cpu")), (pinlane.restore, device)):
        move(model)
        assert list(map(id, everything(model))) == list(map(id, before))
        assert {tensor.device for tensor in before} == {where}
        assert (type(weight), weight.requires_grad) == (torch.nn.Parameter, True)
        assert model.row.data_ptr() == weight[1].data_ptr()
    step(model, optimizer)
    assert (weight.note, calls) == ("kept", ["gradient", "accumulated"])


def test_the_old_memory_is_freed(device):
    model, optimizer = trained(device)
    state = [tensor for one in optimizer.state.values() for tensor in one.values()]
    storages = [weakref.ref(t.untyped_storage()) for t in everything(model) + state]
    gc.disable()
    try:
        pinlane.offload(model), pinlane.offload(optimizer)
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


def test_cycles_reuse_their_buffers_with_no_driver_call(device):
    (model, optimizer), seen = trained(device, 512), []
    for _ in range(4):
        pinlane.offload(model), pinlane.offload(optimizer)
        stats = pinlane.memory_stats()
        addresses = sorted(tensor.data_ptr() for tensor in everything(model))
        seen.append((stats.driver_allocations, stats.driver_frees, addresses))
        pinlane.restore(model), pinlane.restore(optimizer)
        step(model, optimizer)
    assert seen == seen[:1] * 4


def test_layers_of_an_offloaded_model_move_by_themselves(device):
    model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(3)]).to(device)
    x = torch.ones(4).to(device)
    with torch.inference_mode():
        expected = model(x)
        pinlane.offload(model)
        before = pinlane.memory_stats().requested_bytes
        for layer in model:
            x = pinlane.restore(layer)(x)
            pinlane.offload(layer)
    assert_same(x.cpu(), expected.cpu())
    assert pinlane.memory_stats().requested_bytes == before
    pinlane.restore(model)(torch.ones(4).to(device)).sum().backward()


@pytest.mark.parametrize("leaving", [["last"], ["last", "first"]])
def test_a_tied_weight_leaves_with_one_layer_and_returns_with_another(device, leaving):
    model = Net(device)
    for name in leaving:
        pinlane.offload(getattr(model, name))
    assert {p.device for p in pinlane.restore(model.first).parameters()} == {device}
    pinlane.restore(pinlane.offload(model), "cpu")
    assert pinlane.restore(model).first.weight.is_cpu


def test_an_rnn_moves_and_still_notices_a_new_weight(device):
    model = torch.nn.LSTM(2, 2).to(device)
    expected = on_host(dict(model.state_dict()))
    assert pinlane.is_pinned(list(pinlane.offload(model).parameters()))
    assert {weight.device for weight in pinlane.restore(model).all_weights[0]} == {device}
    assert_same(on_host(dict(model.state_dict())), expected)
    assert not model._weights_have_changed()
    model._parameters["bias_hh_l0"] = torch.nn.Parameter(torch.ones(8))
    assert model._weights_have_changed()


def test_a_model_that_was_made_in_inference_mode_moves_too(device):
    with torch.inference_mode():
        model = torch.nn.Linear(2, 2, device="cpu").to(device)
        expected = on_host(dict(model.state_dict()))
        assert pinlane.is_pinned(pinlane.offload(model))
    assert_same(on_host(dict(pinlane.restore(model).state_dict())), expected)


@pytest.mark.parametrize("part", [0, 1])
def test_at_the_limit_nothing_moves_and_nothing_stays_pinned(device, part):
    objects = trained(device, 1024)
    pinlane.set_memory_limit("6MiB")
    with pytest.raises(pinlane.OutOfPinnedMemoryError):
        pinlane.offload(objects[part])
    pinlane.synchronize()
    assert pinlane.memory_stats().requested_bytes == 0
    assert {tensor.device for tensor in everything(objects[0])} == {device}
    expected = trained(device, 1024)
    assert_same(step(*objects).cpu(), step(*expected).cpu())


@pytest.mark.parametrize("after", [False, True])
def test_an_interrupt_halfway_puts_everything_back(device, monkeypatch, after):
    (model, optimizer), swap, calls = trained(device), swapping._swap, []
    addresses = [tensor.data_ptr() for tensor in everything(model)]

    def interrupted(tensor, data):
        calls.append(None)
        if len(calls) != 4 or after:
            swap(tensor, data)
        if len(calls) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(swapping, "_swap", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pinlane.offload(model)
    assert [tensor.data_ptr() for tensor in everything(model)] == addresses
    assert_same(step(model, optimizer).cpu(), step(*trained(device)).cpu())


def test_state_that_is_loaded_while_offloaded_is_restored(device):
    model, optimizer = trained(device)
    saved = copy.deepcopy(on_host(optimizer.state_dict()))
    pinlane.offload(model), pinlane.offload(optimizer)
    optimizer.load_state_dict(saved)
    pinlane.restore(optimizer), pinlane.restore(model)
    state = optimizer.state[model.first.weight]
    assert (state["exp_avg"].device, state["step"].device.type) == (device, "cpu")


def test_a_model_from_the_host_goes_only_to_a_device_that_is_named(device):
    model, optimizer = trained("cpu")
    assert pinlane.is_pinned(pinlane.restore(pinlane.offload(model)))
    pinlane.restore(model, 0), pinlane.restore(optimizer, 0)
    assert {tensor.device for tensor in everything(model)} == {device}
    assert optimizer.state[model.first.weight]["step"].is_cpu
    assert_same(step(model, optimizer).cpu(), step(*trained(device)).cpu())
    assert pinlane.restore(model, "cpu").seen.is_cpu


def test_weights_of_a_file_keep_their_alignment_on_the_host_and_are_aligned_on_a_device(device):
    file = torch.arange(64.0)
    for move in (lambda model: model, pinlane.offload):
        model = move(torch.nn.ParameterList([file[2:9], file[9:20]]))
        assert [p.data_ptr() % 64 for p in model] == [8, 36]
        moved = pinlane.restore(model, 0)
        assert [p.data_ptr() % 64 for p in moved] == ([8, 36] if moved[0].is_cpu else [0, 0])
        assert_same(torch.cat([p.detach().cpu() for p in moved]), file[2:20])


def test_sparse_gradients_wrappers_and_tensors_without_bytes(host):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True), torch.nn.LazyLinear(2))
    model[0](torch.tensor([1])).sum().backward()
    model.pair = torch.nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    model.register_buffer("meta", torch.ones(2, device="meta"))
    pinlane.restore(pinlane.offload(model))
    assert pinlane.is_pinned([model[0].weight, model[0].weight.grad, model.pair.a, model.pair.b])
    assert model[0].weight.grad.to_dense()[1].tolist() == [1, 1]
    assert isinstance(model.pair, torch.nn.Parameter)
    assert model.meta.is_meta


def test_what_cannot_move_in_place_is_refused(sim):
    with pytest.raises(TypeError, match="a Module or an Optimizer; got dict"):
        pinlane.offload({})
    with pytest.raises(TypeError, match=r"Linear\.weight is a SimArray"):
        pinlane.offload(pinlane.to_device(torch.nn.Linear(2, 2)))
    with pytest.raises(pinlane.AcceleratorUnavailableError, match="torch does not drive sim"):
        pinlane.restore(torch.nn.Linear(2, 2), "sim")
    with pytest.raises(ValueError, match="holds none"):
        pinlane.restore(torch.nn.Linear(2, 2), "meta")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_guide_runs_on_each_device(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(ROOT / "docs/offloading.md"), names := {})
    assert names["model"][0].weight.device == device


@pytest.mark.full
def test_a_pretrained_model_trains_to_the_same_bits(device):
    transformers = pytest.importorskip("transformers")
    tokens = torch.tensor([[101, 9231, 7228, 3638, 2003, 3435, 102]])

    def train(offloading):
        name, options = "sentence-transformers/all-MiniLM-L6-v2", {"attn_implementation": "eager"}
        model = transformers.AutoModel.from_pretrained(name, **options).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for _ in range(2):
            model(tokens.to(device)).pooler_output.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for obj in (model, optimizer) if offloading else ():
                pinlane.restore(pinlane.offload(obj))
        return on_host(dict(model.state_dict()))

    ours, theirs = train(True), train(False)
    assert [name for name in theirs if not torch.equal(ours[name], theirs[name])] == []
