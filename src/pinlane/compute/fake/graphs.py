"""Rewrite the devices that an exported graph names. Nothing here asks a device anything."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import GraphModule, Node

from pinlane.compute.fake.redirect import CPU
from pinlane.system import torch_private


def rewrite_devices(root: torch.nn.Module, place: Callable[[torch.device], torch.device]) -> None:
    """Pass each device argument, in nested graphs too, through `place`."""

    def rewrite(value: Any) -> Any:
        return place(value) if isinstance(value, torch.device) else value

    for module in _graph_modules(root):
        for node in module.graph.nodes:
            node.args = tuple(map(rewrite, node.args))
            node.kwargs = {name: rewrite(value) for name, value in node.kwargs.items()}
            if node.target is torch.ops.higher_order.wrap_with_autocast:  # names a type, as text
                node.update_arg(0, place(torch.device(node.args[0])).type)
        module.recompile()


def retarget(program: ExportedProgram, device: torch.device) -> None:
    """Make a program that was traced on the CPU one for `device`."""

    def move(value: Tensor) -> Tensor:
        with value.fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            return value.to(device) if value.device == CPU else value

    constants = _move_constants(program)
    rewrite_devices(program.graph_module, lambda old: device if old == CPU else old)
    for module in _graph_modules(program.graph_module):
        for node in module.graph.nodes:
            if "val" in node.meta and node not in constants:
                node.meta["val"] = torch_private.tree_map_only(Tensor, move, node.meta["val"])
    program.validate()


def _move_constants(program: ExportedProgram) -> list[Node]:
    """Make the graph move its constants to the device: `module.to` leaves them on the CPU."""
    graph = program.graph
    specs = program.graph_signature.input_specs
    inputs = graph.find_nodes(op="placeholder")
    constants = [
        node
        for node, spec in zip(inputs, specs, strict=True)
        if spec.kind == InputKind.CONSTANT_TENSOR
    ]
    for constant in constants:
        with graph.inserting_after(inputs[-1]):
            moved = graph.call_function(torch.ops.aten.to.dtype_layout, kwargs={"device": CPU})
        constant.replace_all_uses_with(moved)
        for output in program.graph_signature.output_specs:
            if output.arg.name == constant.name:
                output.arg = TensorArgument(moved.name)
        moved.args = (constant,)
        moved.meta = {"val": constant.meta["val"]}
    return constants


def _graph_modules(root: torch.nn.Module) -> Iterator[GraphModule]:
    return (module for module in root.modules() if isinstance(module, GraphModule))
