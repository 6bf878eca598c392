"""Every private torch name that pinlane touches, resolved on first use.

`torch_private.storage_use_count` is `torch._C._storage_Use_Count`, and so on. A test resolves the
whole table, so a torch release that moves a name fails there and is mended here.
"""

import pkgutil
from typing import Any

from pinlane.errors import PinlaneError

NAMES = {
    "collate": "torch.utils.data._utils.collate:collate",
    "default_collate_fn_map": "torch.utils.data._utils.collate:default_collate_fn_map",
    "destroy_library": "torch.library:Library._destroy",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise.default",
    "storage_use_count": "torch._C:_storage_Use_Count",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        value = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise PinlaneError(
            f"pinlane needs {NAMES[name]}, which the installed torch does not have. "
            "Install torch 2.11 to 2.14, or upgrade pinlane."
        ) from error
    globals()[name] = value
    return value
