import io
import threading
import warnings

import pytest
import torch
from torch import nn

from pinlane.compute.fake import export_for, fake_device, verify_on_cpu
from tests.compute.fake import models


def reload(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def note(program):
    return program.graph_module.meta["custom"]["pinlane"]


def output_devices(program):
    return {str(node.meta["val"].device) for node in program.graph.output_node().args[0]}


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
@pytest.mark.parametrize("build", models.ALL)
def test_a_program_saves_and_loads_with_real_weights(build, device):
    module, args = build()
    before = module.state_dict(keep_vars=True)
    values = {name: value.clone() for name, value in before.items()}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        program = export_for(module, args, device)
    program = reload(program)

    retargeted = note(program)["traced_on"] == "cpu"
    assert ["traced on the CPU" in str(w.message) for w in said] == [True] * retargeted
    assert not retargeted or (build is models.transformer and device != "cuda")
    assert output_devices(program) == {f"{device}:0"}
    torch.testing.assert_close(dict(program.state_dict), values, rtol=0, atol=0)
    verify_on_cpu(program, module, args)

    after = module.state_dict(keep_vars=True)
    assert all(after[name] is before[name] for name in before)
    assert all(p.requires_grad for p in module.parameters())
    torch.testing.assert_close(dict(after), values, rtol=0, atol=0)


def test_a_branch_on_the_device_takes_the_device_side():
    program = export_for(models.Branching(), (torch.zeros(1),), "cuda:1")
    assert note(program) == {"device": "cuda:1", "traced_on": "cuda:1", "reason": None}
    assert [node.args[1] for node in program.graph.nodes if node.op == "call_function"] == [2]


class Placing(nn.Module):
    """Names devices in each way that a graph records."""

    def __init__(self, refuse_device):
        super().__init__()
        self.refuse_device = refuse_device
        self.layer = nn.Linear(4, 4)
        self.constant = torch.rand(4)

    def forward(self, x):
        if self.refuse_device and x.device.type != "cpu" and torch.compiler.is_exporting():
            raise RuntimeError("no fake kernel")
        x = x + self.constant.pin_memory().to(x.device) + torch.tensor([1.0], device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            x = self.layer(x) + torch.ones(4, device="cuda") + torch.arange(4).cuda()
        return x.contiguous()[[1, 0]]


@pytest.mark.filterwarnings("ignore:.*traced on the CPU")
@pytest.mark.parametrize("retargeted", [False, True])
def test_moving_the_weights_is_all_that_the_target_machine_must_do(retargeted):
    module, x = Placing(retargeted), torch.randn(2, 4)
    program = reload(export_for(module, (x,), "cuda"))
    assert note(program)["traced_on"] == ("cpu" if retargeted else "cuda:0")
    assert program.graph.find_nodes(op="call_function", target=torch.ops.aten.contiguous.default)
    (autocast,) = (n for n in program.graph.nodes if "autocast" in str(n.target))
    assert autocast.args[0] == "cuda"
    verify_on_cpu(program, module, (x,))
    runnable = program.module()
    with fake_device("cuda") as device:  # which refuses operands on different devices
        assert runnable.to("cuda")(x.to("cuda")).device == device


def test_retargeting_warns_with_the_reason():
    with pytest.warns(UserWarning, match="retargeted to mps:0.*no fake kernel") as said:
        program = export_for(Placing(refuse_device=True), (torch.randn(2, 4),), "mps")
    assert said[0].filename == __file__
    assert note(program)["reason"] == "RuntimeError: no fake kernel"


def test_keyword_arguments_and_dynamic_shapes():
    module, (x,) = models.transformer()
    batch = {0: torch.export.Dim("batch")}
    program = export_for(
        module,
        (x,),
        "cuda",
        kwargs={"src_key_padding_mask": torch.zeros(2, 5, dtype=torch.bool)},
        dynamic_shapes={"src": batch, "src_key_padding_mask": batch},
    )
    kwargs = {"src_key_padding_mask": torch.arange(5) > torch.arange(7)[:, None]}
    verify_on_cpu(reload(program), module, (torch.randn(7, 5, 16),), kwargs=kwargs)


def test_the_program_keeps_ties_and_owns_its_weights():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = module[0].weight
    weights = export_for(module, (torch.ones(2),), "cuda").state_dict
    assert weights["0.weight"] is weights["1.weight"]
    assert weights["0.weight"].data_ptr() != module[0].weight.data_ptr()


def test_a_training_module_keeps_its_statistics_and_its_inputs():
    module, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2)), -torch.ones(3, 2)
    module.last_loss = module[1].weight.sum()
    verify_on_cpu(export_for(module, (x,), "cuda"), module, (x,))
    assert module.training
    assert module[1].num_batches_tracked == 0
    assert x.sum() == -6


def test_it_works_inside_a_fake_device_block():
    module, (x,) = models.mlp()
    with fake_device("cuda"):
        program = export_for(module, (x.cuda(),), "xpu")
        verify_on_cpu(program, module, (x,))
    assert output_devices(program) == {"xpu:0"}


def test_a_fault_of_the_model_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="same reduction dim"):
        export_for(nn.Linear(2, 2), (torch.ones(1, 3),), "cuda")


def test_bad_arguments_are_named():
    x, locked = torch.ones(2), nn.Linear(2, 2)
    locked.lock = threading.Lock()
    with pytest.raises(ValueError, match="cuda, xpu, mps"):
        export_for(nn.Linear(2, 2), (x,), "tpu")
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        export_for(nn.Linear(2, 2), x, "cuda")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        export_for(torch.sin, (x,), "cuda")
    with pytest.raises(ValueError, match="weight has no values"):
        export_for(nn.Linear(2, 2, device="meta"), (x,), "cuda")
    with pytest.raises(TypeError, match=r"cannot copy Linear.*lock"):
        export_for(locked, (x,), "cuda")


def test_exporting_by_hand_warns_of_fake_weights():
    with fake_device("cuda"), torch.no_grad():
        x = torch.ones(4, device="cuda")
        torch.export.export(nn.ReLU(), (x,))  # it has none
        with pytest.warns(UserWarning, match="weights are fake.*export_for") as said:
            torch.export.export(nn.Linear(4, 4, device="cuda"), (x,))
    assert [warning.filename for warning in said] == [__file__]
