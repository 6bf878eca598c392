"""Every private torch name that pinlane touches, resolved on first use.

`torch_private.storage_use_count` is `torch._C._storage_Use_Count`, and so on. A test resolves the
whole table, so a torch release that moves a name fails there and is fixed here.
"""

import importlib
import pkgutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pinlane.errors import PinlaneError

NAMES = {
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "fake_mode_key": "torch._C:_TorchDispatchModeKey.FAKE",
    "dispatch_depth": "torch._C:_len_torch_dispatch_stack",
    "function_mode": "torch.overrides:_get_current_function_mode",
    "functorch_is_active": "torch._C:_are_functorch_transforms_active",
    "collate_module": "torch.utils.data._utils:collate",
    "profiler_enabled": "torch.autograd:_profiler_enabled",
    "BaseIterator": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "get_iterator": "torch.utils.data:DataLoader._get_iterator",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    "no_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "make_subclass": "torch:Tensor._make_subclass",
    "can_set_data": "torch:_has_compatible_shallow_copy_type",
    "is_view": "torch:Tensor._is_view",
    "unpatched_is_pinned": "torch._C:TensorBase.is_pinned",
    "unpatched_empty": "torch._C:_VariableFunctions.empty",
    "register_script_builtin": "torch.jit._builtins:_register_builtin",
    "coo_indices": "torch:Tensor._indices",
    "coo_values": "torch:Tensor._values",
    "jagged_sizes": "torch.nested._internal.nested_tensor:_tensor_symint_registry",
    "jagged_view": "torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths",
    "jagged_min": "torch.nested._internal.nested_tensor:NestedTensor._maybe_min_seqlen.fget",
    "jagged_max": "torch.nested._internal.nested_tensor:NestedTensor._maybe_max_seqlen.fget",
    "collate": "torch.utils.data._utils.collate:collate",
    "default_collate_fn_map": "torch.utils.data._utils.collate:default_collate_fn_map",
    "destroy_library": "torch.library:Library._destroy",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise.default",
    "storage_handle": "torch._C:StorageBase._cdata.__get__",
    "share_by_descriptor": "torch:UntypedStorage._share_fd_cpu_",
    "share_by_name": "torch:UntypedStorage._share_filename_cpu_",
    "shared_descriptor": "torch:UntypedStorage._get_shared_fd",
    "map_shared": "torch:UntypedStorage._new_shared_fd_cpu",
    "view_base": "torch._C:TensorBase._base.__get__",
    "version": "torch._C:TensorBase._version.__get__",
    "tensor_use_count": "torch._C:TensorBase._use_count",
    "storage_taggers": "torch.serialization:_package_registry",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "op_schema": "torch._C:_get_schema",
    "OpOverload": "torch._ops:OpOverload",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "tree_flatten_with_path": "torch.utils._pytree:tree_flatten_with_path",
    "keystr": "torch.utils._pytree:keystr",
    "parse_to": "torch._C._nn:_parse_to",
    "mirror_autograd_meta": "torch:_mirror_autograd_meta_to",
    "global_forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "global_forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
    "module_apply": "torch.nn:Module._apply",
    "get_fp32_precision": "torch._C:_get_fp32_precision_getter",
    "set_fp32_precision": "torch._C:_set_fp32_precision_setter",
    "set_cudnn_allow_tf32": "torch._C:_set_cudnn_allow_tf32",
    "get_nnpack_enabled": "torch._C:_get_nnpack_enabled",
}

PRECISION_KEYWORD = "_fp32_precision"  # of torch.backends.cudnn.set_flags


def owner_and_attribute(name: str) -> tuple[Any, str]:
    """Where a name of the table lives, for code that replaces it."""
    module, _, path = NAMES[name].partition(":")
    parents, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{parents}"), attribute


def untyped(storage: Any) -> Any:
    """Return a TypedStorage's untyped storage, without the public accessors' warning."""
    return storage._untyped_storage


def typed(storage: Any, dtype: Any) -> Any:
    """Wrap an untyped storage in a TypedStorage, without torch's deprecation warning."""
    wrap = pkgutil.resolve_name("torch:TypedStorage")
    return wrap(wrap_storage=storage, dtype=dtype, _internal=True)


def own_tensors(module: Any) -> dict[str, Any]:
    """Return a module's own parameters and buffers by name, even if they are unhashable."""
    return {
        n: t for n, t in (*module._parameters.items(), *module._buffers.items()) if t is not None
    }


def forward_hooks(module: Any) -> Any:
    """A module's own forward hooks or pre-hooks, if it has any."""
    return module._forward_hooks or module._forward_pre_hooks


def reattach_hooks(tensor: Any) -> None:
    """Register a tensor's hooks with autograd again, since `swap_tensors` disconnects them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


@contextmanager
def without_weak_weights(rnns: list[Any]) -> Iterator[None]:
    """Drop the RNNs' weak references to their weights for a block: they stop `swap_tensors`."""
    try:
        for rnn in rnns:
            rnn._flat_weight_refs = []
        yield
    finally:
        for rnn in rnns:
            weights = rnn._flat_weights
            rnn._flat_weight_refs = [None if w is None else weakref.ref(w) for w in weights]


def apply_to(module: Any, convert: Any) -> None:
    """Replace each of a module's tensors by `convert(tensor)`, as `module.to` does."""
    module._apply(convert)


def auto_collation(loader: Any) -> bool:
    return bool(loader._auto_collation)


def index_sampler(loader: Any) -> Any:
    return loader._index_sampler


def reported_length(loader: Any) -> Any:
    return loader._IterableDataset_len_called


def forget_persistent_iterator(loader: Any) -> None:
    """Make the next `iter()` start new workers. The old ones end with their iterator."""
    loader._iterator = None


def set_worker_info(**fields: Any) -> None:
    """Set what `get_worker_info()` returns, for which torch has no public way."""
    worker = pkgutil.resolve_name("torch.utils.data._utils:worker")
    worker._worker_info = worker.WorkerInfo(**fields)


def xpu_registration() -> Any:
    """The module that registers existing memory for Intel GPUs. None before torch 2.16."""
    try:
        return importlib.import_module("torch.xpu._pin_memory_utils")
    except ModuleNotFoundError:
        return None


def set_autocast_block_enabled(block: Any, enabled: bool) -> None:
    """Overrule what the constructor of a `torch.autocast` decided."""
    block._enabled = enabled


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        value = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise PinlaneError(
            f"pinlane needs {NAMES[name]}, which the installed torch does not have. "
            "Install torch 2.11 to 2.16, or upgrade pinlane."
        ) from error
    globals()[name] = value
    return value
