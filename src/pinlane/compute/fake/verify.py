"""`verify_on_cpu`: run an exported program's operators on the CPU and compare with eager."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from pinlane.compute.fake.autocast import cuda_autocast
from pinlane.compute.fake.copies import copy_inputs, copy_module, copy_tensor, has_values
from pinlane.compute.fake.graphs import rewrite_devices
from pinlane.compute.fake.mode import tensors
from pinlane.compute.fake.moves import Moves
from pinlane.compute.fake.patches import patched
from pinlane.compute.fake.redirect import CPU, DEVICE_TYPES, Redirect
from pinlane.errors import PinlaneError
from pinlane.system import torch_private

# Both sides run the same CPU kernels, unless the program was decomposed. That reorders sums.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 2e-2,
}


class MismatchError(PinlaneError, AssertionError):
    """An exported program does not compute what its module computes."""


def verify_on_cpu(
    program: ExportedProgram,
    module: Module,
    args: tuple[Any, ...],
    *,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise unless `program` and `module` agree on `args`. Changes none of the three.

    Compares the outputs, and what the call leaves in inputs and buffers.

    Args:
        program: What `export_for` made, or the same loaded from a file.
        module: The module that it was made from.
        args: Positional inputs with real values.
        kwargs: Keyword inputs.
        rtol: The relative tolerance. By default it depends on the dtype.
        atol: The absolute tolerance. By default, the dtype's `rtol` times each tensor's largest
            value.

    Raises:
        PinlaneError: They differ. The error is also an AssertionError, and names the value.
        ValueError: The program's weights or the inputs have no values.

    Example:
        >>> verify_on_cpu(export_for(model, (images,), "cuda"), model, (images,))
    """
    _check_values(program, (args, kwargs))
    with torch_private.unset_fake_temporarily(), torch.no_grad():
        expected = _run(copy_module(module), args, kwargs)
        runnable = _on_cpu(program)
        try:
            actual = _run(runnable, args, kwargs)
        except Exception as error:
            raise MismatchError(f"the module ran, but the program raised: {error}") from error
        for name in dict.fromkeys((*expected, *actual)):
            if name in expected and name in actual:
                _compare(name, actual[name], expected[name], rtol, atol)
            elif name.startswith("output"):
                raise MismatchError(f"only one of the program and the module returns {name}")


def _check_values(program: ExportedProgram, inputs: Any) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be an ExportedProgram, not {type(program).__name__}")
    if not all(map(has_values, tensors((dict(program.state_dict), dict(program.constants))))):
        raise ValueError("the program has fake weights; export_for makes one with real weights")
    if not all(map(has_values, tensors(inputs))):
        raise ValueError("the inputs are meta or fake tensors; verifying needs real values")


def _on_cpu(program: ExportedProgram) -> Module:
    """A runnable copy of the program, in which every accelerator is replaced by the CPU."""
    runnable = program.module()  # deepcopy would drop its checks of the input shapes
    for name, child in list(runnable.named_children()):
        if isinstance(child, torch.fx.GraphModule):  # shared with the program, as the tensors are
            setattr(runnable, name, copy.deepcopy(child))
    moves = Moves()
    for owner in runnable.modules():
        moves.convert(owner, copy_tensor)
    rewrite_devices(runnable, lambda old: CPU if old.type in DEVICE_TYPES else old)
    return runnable


def _run(module: Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Everything that one call produces or may change, by name."""
    args, kwargs = copy_inputs(args, kwargs)
    # The same seed for both sides, for dropout. As export does, a function mode also keeps
    # transformer layers off their fast path, which fills padded positions differently.
    with torch.random.fork_rng(devices=[]), patched(CPU), cuda_autocast("on_cpu"), Redirect():
        torch.default_generator.manual_seed(0)
        output = module(*args, **kwargs)
    found = {f"buffer {name}": buffer for name, buffer in module.named_buffers()}
    nests = {"output": output, "args": args, "kwargs": kwargs}
    leaves = {
        label + torch_private.keystr(path): leaf
        for label, nest in nests.items()
        for path, leaf in torch_private.tree_flatten_with_path(nest)[0]
    }
    return leaves | found


def _compare(name: str, actual: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    """Raise MismatchError unless two values agree within the tolerances."""
    if not isinstance(expected, Tensor | float) or not isinstance(actual, type(expected) | Tensor):
        if isinstance(actual, Tensor) or isinstance(expected, Tensor) or actual != expected:
            raise MismatchError(f"{name} is {actual!r} in the program, {expected!r} in the module")
        return
    values = torch.as_tensor(expected).to_dense()
    tolerance = TOLERANCES.get(values.dtype.to_real(), 0.0)
    if atol is None:
        scaled = tolerance and values.numel()
        atol = tolerance * float(values.abs().nan_to_num(0, 0).max()) if scaled else 0.0
    try:
        torch.testing.assert_close(
            actual, expected, rtol=tolerance if rtol is None else rtol, atol=atol, equal_nan=True
        )
    except (AssertionError, TypeError) as error:
        raise MismatchError(f"the program and the module differ in {name}: {error}") from None
