"""`offload` and `restore`: a Module or an Optimizer moves in place."""

import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from pinlane.accelerator import devices
from pinlane.arrays import leaves, swapping, tensors
from pinlane.arrays.nests import Nest
from pinlane.errors import AcceleratorUnavailableError
from pinlane.pinning.kept import KeptBuffers
from pinlane.system import torch_private
from pinlane.system.weak_map import WeakIdentityMap
from pinlane.transfers import in_flight, links, via_torch
from pinlane.transfers.host_copies import host_copies
from pinlane.transfers.staging import Sender
from pinlane.transfers.upload import Upload

T = TypeVar("T", bound=Module | Optimizer)

_CPU = torch.device("cpu")
# They hold on to their parameters' device memory or gradient hooks, and would miss the move.
_WRAPPERS = {
    "torch.nn.parallel": ("DistributedDataParallel",),
    "torch.distributed.fsdp": ("FullyShardedDataParallel", "FSDPModule"),
}


@dataclass
class _Record:
    """What is remembered of an Optimizer, or of one Module without its children."""

    buffers: KeptBuffers
    origins: dict[Hashable, torch.device] = field(default_factory=dict)
    """The device that each tensor came from, by name: one may be replaced while it is offloaded."""


class _Entry(NamedTuple):
    """A tensor, and one of the places that hold it."""

    tensor: torch.Tensor
    owner: Module | Optimizer
    name: Hashable
    """Identifies the tensor within its owner. A gradient has the name of its parameter."""
    default: torch.device = _CPU
    """The device to restore it to if none was recorded when it was offloaded."""
    is_counter: bool = False
    """Whether torch keeps it on the host, whatever its parameter's device."""


_records = WeakIdentityMap[_Record]()
# A tied weight may leave with one Module and return with another, so its origin also goes with its
# pinned storage, by the tensor's id. torch cannot swap a tensor that has a note of its own.
_origins_in = WeakIdentityMap[dict[int, torch.device | None]]()


def offload(obj: T) -> T:
    """Move a Module's or an Optimizer's tensors to pinned memory, in place.

    A Module's are its parameters, their gradients and its buffers. An Optimizer's are its state.
    Each stays the same object, so optimizers, hooks and ties are kept. The call waits for the
    device, and later calls reuse the same buffers. After an error, nothing has moved.

    Args:
        obj: A Module or an Optimizer. Tensors that are on the host already are just pinned.

    Returns:
        `obj` itself.

    Raises:
        OutOfPinnedMemoryError: The limit or the driver allows no more.
        PinlaneError: A graph is being captured, or something holds a tensor that has to be swapped.
        TypeError: `obj` is something else, or is on a device and wrapped in DDP or FSDP.

    Example:
        >>> pinlane.offload(optimizer)
        >>> pinlane.restore(optimizer).step()
    """
    entries = _entries(obj, "offload")
    sources = list({id(entry.tensor): entry.tensor for entry in entries}.values())
    if leaves_device := not all(tensor.is_cpu for tensor in sources):
        _refuse_wrappers(obj)
    # A model and its layers share their buffers, so that either can be moved.
    known = [record for entry in entries if (record := _records.get(entry.owner))]
    buffers = known[0].buffers if known else KeptBuffers()
    copies = host_copies(sources, buffers, snapshot=False)
    for entry in entries:
        if (record := _records.get(entry.owner)) is None:
            _records.add(entry.owner, record := _Record(buffers))
        record.buffers = buffers
        if not entry.tensor.is_cpu:
            record.origins[entry.name] = entry.tensor.device
        elif leaves_device:  # it is on the host on purpose
            record.origins.setdefault(entry.name, _CPU)
    origins = [_origins_beside(t).get(id(t)) if t.is_cpu else t.device for t in sources]
    _swap(entries, list(zip(sources, copies, strict=True)))
    for tensor, origin in zip(sources, origins, strict=True):
        _origins_beside(tensor)[id(tensor)] = origin
    return obj


def restore(obj: T, device: object = None) -> T:
    """Undo `offload`, in place. The copies are queued on the current stream, as by `to_device`.

    Args:
        obj: A Module or an Optimizer. It need not have been offloaded.
        device: As for `to_device`, except that None sends each tensor back where it came from.
            An optimizer's step counts stay on the host, where torch keeps them.

    Returns:
        `obj` itself. Where torch has no device, it stays pinned. After an error, nothing has moved.

    Raises:
        AcceleratorUnavailableError: There is no such device, or it cannot hold torch's tensors.
        PinlaneError: A graph is being captured, or something holds a tensor that has to be swapped.
        TypeError: `obj` is something else, or is wrapped in DDP or FSDP.
        ValueError: `device` is "meta".

    Example:
        >>> logits = pinlane.restore(model)(tokens)
    """
    entries = _entries(obj, "restore")
    named = _torch_device(device)
    moves: dict[torch.device, dict[int, torch.Tensor]] = {}
    for entry in entries:
        if (target := _target(entry, named)) != entry.tensor.device:
            moves.setdefault(target, {})[id(entry.tensor)] = entry.tensor
    if moves:
        _refuse_wrappers(obj)
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for target, moving in moves.items():
        pairs += zip(moving.values(), _copies_on(target, list(moving.values())), strict=True)
    noted = [_origins_beside(entry.tensor) for entry in entries]
    _swap(entries, pairs)
    for entry, origins in zip(entries, noted, strict=True):
        origins.pop(id(entry.tensor), None)
        if record := _records.get(entry.owner):
            record.origins.clear()
    return obj


def _swap(entries: list[_Entry], pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    rnns = {id(e.owner): e.owner for e in entries if isinstance(e.owner, torch.nn.RNNBase)}
    with torch_private.without_weak_weights(list(rnns.values())):
        swapping.swap_all(pairs)


def _origins_beside(tensor: torch.Tensor) -> dict[int, torch.device | None]:
    """Return the original device of each offloaded tensor in this tensor's storage, by its id."""
    with torch_private.no_subclass_functions():
        if not (tensor.is_cpu and tensors.is_strided(tensor)):
            return {}
        storage = tensor.untyped_storage()
    if (origins := _origins_in.get(storage)) is None:
        _origins_in.add(storage, origins := {})
    return origins


def _torch_device(device: object) -> torch.device | None:
    """The device that was named, with its index."""
    if device is None:
        return None
    if devices.parse(device)[0] == "meta":
        raise ValueError('restore() keeps every value, and "meta" holds none. Use .to("meta").')
    if isinstance(link := links.link_to(device), via_torch.TorchLink):
        return link.device
    if link is not None and devices.parse(device)[0] is not None:
        raise AcceleratorUnavailableError(
            f"torch does not drive {link.hooks.name}, so Parameters cannot lie there. Use "
            "pinlane.to_device(module.state_dict()) to get the device's own arrays."
        )
    return _CPU


def _target(entry: _Entry, named: torch.device | None) -> torch.device:
    record = _records.get(entry.owner)
    by_name = record.origins.get(entry.name) if record else None
    origin = _origins_beside(entry.tensor).get(id(entry.tensor)) or by_name
    if not entry.tensor.is_cpu:
        return named or entry.tensor.device
    if entry.is_counter and origin in (None, _CPU):
        return _CPU
    return named or origin or entry.default


def _copies_on(device: torch.device, sources: list[torch.Tensor]) -> list[torch.Tensor]:
    if (link := links.link_to(device)) is None:
        return host_copies(sources, KeptBuffers(), snapshot=False)
    in_flight.get_ready(link.hooks)
    with torch.inference_mode(False), torch.no_grad():
        nest = Nest([leaves.bare(tensor) for tensor in sources], links.opener_for(link))
        return list(Upload(Sender(link, link.current_stream()), nest, keep_storages=True).finish())


def _entries(obj: object, function: str) -> list[_Entry]:
    """List the tensors of a Module or an Optimizer, except lazy, meta and fake ones."""
    if not isinstance(obj, Module | Optimizer):
        raise TypeError(
            f"{function}() takes a Module or an Optimizer; got {type(obj).__name__}. "
            "to_host() and to_device() copy anything else."
        )
    entries = list(_of_module(obj) if isinstance(obj, Module) else _of_optimizer(obj))
    return [
        entry
        for entry in entries
        if not (torch.nn.parameter.is_lazy(t := entry.tensor) or t.is_meta or leaves.is_fake(t))
    ]


def _of_module(root: Module) -> Iterator[_Entry]:
    for module in root.modules():
        for name, tensor in torch_private.own_tensors(module).items():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"{type(module).__name__}.{name} is a {type(tensor).__name__}, which cannot "
                    "become a tensor in place. Use pinlane.to_host() to get a copy of the Module."
                )
            yield _Entry(tensor, module, name)
            if tensor.is_leaf and tensor.grad is not None:
                yield _Entry(tensor.grad, module, name)


def _of_optimizer(optimizer: Optimizer) -> Iterator[_Entry]:
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for parameter, state in optimizer.state.items():
        group = groups.get(id(parameter), {})
        counts_on_host = not (group.get("capturable") or group.get("fused"))
        default = parameter.device if isinstance(parameter, torch.Tensor) else _CPU
        for key, value in state.items() if isinstance(state, dict) else [(None, state)]:
            for index, leaf in enumerate(Nest(value, links.open_array).leaves):
                if isinstance(leaf, torch.Tensor) and id(leaf) not in groups:
                    name = id(parameter), key, index
                    yield _Entry(leaf, optimizer, name, default, key == "step" and counts_on_host)


def _refuse_wrappers(obj: Any) -> None:
    kinds = tuple(
        getattr(sys.modules[module], name)
        for module, names in _WRAPPERS.items()
        if module in sys.modules
        for name in names
    )
    for module in obj.modules() if isinstance(obj, Module) else ():
        if isinstance(module, kinds):
            raise TypeError(
                f"A {type(module).__name__} cannot change its device: it would stop averaging "
                "gradients. Move only its optimizer, or move the model before you wrap it."
            )
