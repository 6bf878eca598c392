"""`export_for`: an exported program for a device that this machine need not have."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from pinlane.compute.fake.autocast import cuda_autocast
from pinlane.compute.fake.copies import copy_inputs, copy_module
from pinlane.compute.fake.device import faked
from pinlane.compute.fake.graphs import retarget
from pinlane.compute.fake.mode import FakeDeviceError
from pinlane.compute.fake.patches import patched
from pinlane.compute.fake.redirect import Redirect, parse_device
from pinlane.system import torch_private


def export_for(
    module: Module,
    args: tuple[Any, ...],
    device: torch.device | str,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Export `module` for inference on `device`, leaving it and `args` untouched.

    The program's graph is for `device`; its weights are real copies on the CPU, so it saves and
    loads anywhere. Where torch cannot trace on the fake device, this traces on the CPU, retargets
    the graph and warns.

    Args:
        module: A module with real weights, which `copy.deepcopy` can copy.
        args: Example positional inputs.
        device: "cuda", "xpu" or "mps", with or without an index.
        kwargs: Example keyword inputs.
        dynamic_shapes: As for `torch.export.export`.

    Returns:
        The exported program, without example inputs.

    Raises:
        TypeError: `module` cannot be copied, or `args` is not a tuple.
        ValueError: `device` cannot be faked, or a weight has no values.
        PinlaneError: A CUDA autocast block of the module could not be kept on.

    Example:
        >>> program = export_for(model, (images,), "cuda")
        >>> torch.export.save(program, "model.pt2")
    """
    target = parse_device(device)
    reason = None
    with torch_private.unset_fake_temporarily(), torch.no_grad():
        copy = copy_module(module)
        inputs = copy_inputs(args, kwargs)
        try:
            program = _trace_on_device(copy, inputs, target, dynamic_shapes)
        except Exception as error:
            # A fault of the model's own fails again here, and shows both tracebacks.
            program = _trace_on_cpu(copy_module(module), inputs, target, dynamic_shapes)
            reason = _summary(error)
    program.example_inputs = None  # fake, or on the wrong device
    note = {"device": str(target), "traced_on": "cpu" if reason else str(target), "reason": reason}
    program.graph_module.meta.setdefault("custom", {})["pinlane"] = note
    if reason:
        warnings.warn(
            f"{type(module).__name__} was traced on the CPU and retargeted to {target}, so any "
            "branch on the device took the CPU's side, and what it keeps on the CPU now goes to "
            f"{target}. Tracing on a fake {target} failed: {reason}",
            stacklevel=2,
        )
    return program


def _summary(error: Exception) -> str:
    """Why tracing failed, in one line."""
    if "An unexpected device type" in str(error):  # torch words this as a bug of its own
        return "this build of torch cannot choose a kernel, such as attention's, for the device"
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def _trace_on_device(
    copy: Module, inputs: Any, device: torch.device, dynamic_shapes: Any
) -> ExportedProgram:
    """Export on the fake device, then put the real weights into the program."""
    with faked(device):
        args, kwargs = torch_private.tree_map_only(Tensor, lambda t: t.to(device), inputs)
        program = _export(copy.to(device), args, kwargs, dynamic_shapes)
    real = dict(copy.named_parameters(remove_duplicate=False))  # back, now that the block has ended
    weights: dict[str, Tensor] = {**real, **dict(copy.named_buffers(remove_duplicate=False))}
    for table in (program.state_dict, program.constants):
        for name, value in table.items():
            if isinstance(value, torch_private.FakeTensor):
                if name not in weights:
                    raise FakeDeviceError(f"the constant {name} lost its values on the fake device")
                table[name] = weights[name]
    return program


def _trace_on_cpu(
    copy: Module, inputs: Any, device: torch.device, dynamic_shapes: Any
) -> ExportedProgram:
    with patched(device), cuda_autocast("refuse"), Redirect():
        program = _export(copy, inputs[0], inputs[1], dynamic_shapes)
    retarget(program, device)
    return program


def _export(module: Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    with warnings.catch_warnings():  # torch's RNNs refresh a cache, which its export then reports
        own_cache = r"The tensor attributes? (\S+\._flat_weights\[\d+\],? )+w(as|ere) assigned"
        warnings.filterwarnings("ignore", own_cache, UserWarning)
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
