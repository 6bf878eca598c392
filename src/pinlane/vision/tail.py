"""A pipeline's tail, such as ToTensor and Normalize, as a table of 256 values for each channel.

The table is made by running the user's own steps on an image that has every value. It is kept
under the steps' settings, so a step that is edited gets a new one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.overrides import has_torch_function_unary

from pinlane.system import torch_private
from pinlane.vision import kernel, pixels
from pinlane.vision.deferred import DeferredImage
from pinlane.vision.steps import Kind

Place = Callable[[tuple[int, int, int], Any], torch.Tensor | None]
"""Gives contiguous memory of this shape for a result that is like this example, or None."""

_MOST_TABLES = 64
_PLAIN = frozenset({float, int, bool, str, type(None), torch.dtype, np.float32, np.float64})
_tables: dict[Any, "Table | str"] = {}


class Table(NamedTuple):
    """What a tail makes of each value, and in what form it returns its result."""

    values: np.ndarray
    """The bytes of 256 values for each channel."""
    example: Any
    """A small result: a tensor, a `tv_tensors.Image` or a NumPy array."""
    dtype: torch.dtype
    channels: int
    is_interleaved: bool
    """Whether the channels of a pixel lie side by side in memory, as PILToTensor leaves them."""

    def apply(self, source: Any, place: Place | None) -> Any:
        """The tail's result, or its values in the memory that `place` gives."""
        array = None if type(source) is DeferredImage else _channels_first(source)
        width, height = source.size if array is None else array.shape[:0:-1]
        shape = (self.channels, height, width)
        out = row = place(shape, self.example) if place else None
        if out is None:
            out = self._empty(source, shape)
        channel_step, row_step, pixel_step = out.stride()
        target = (out.data_ptr(), width, height, channel_step, pixel_step, row_step)
        if array is None:
            source.render(target, out.nbytes, self.values)
        else:
            kernel.look_up(array, target, out.nbytes, self.values)
        kind = type(self.example)
        if row is not None or kind is torch.Tensor:
            return out
        return out.numpy() if kind is np.ndarray else out.as_subclass(kind)

    def _empty(self, source: Any, shape: tuple[int, int, int]) -> torch.Tensor:
        """Memory with the strides that the steps would have given their result."""
        if isinstance(source, torch.Tensor):
            return torch.empty_like(source.as_subclass(torch.Tensor), dtype=self.dtype)
        if self.is_interleaved:
            channels, _, width = shape
            return torch.empty_strided(shape, (1, width * channels, channels), dtype=self.dtype)
        return torch.empty(shape, dtype=self.dtype)


def table_for(steps: Sequence[Any], kinds: Sequence[Kind], source: Any) -> Table | str:
    """The table of these tail steps for such a source, or the reason why there is none."""
    if has_torch_function_unary(0) or torch_private.dispatch_depth():
        return "a default device or another mode of torch is set"
    if (form := _form(source)) is None:
        return "its input is not one image of 8-bit values"
    try:
        settings = [
            _frozen(getattr(step, name))
            for step, kind in zip(steps, kinds, strict=True)
            for name in kind.settings
        ]
    except (TypeError, AttributeError):
        return "its settings are not one number for each channel"
    key = (form, torch.get_default_dtype(), *map(type, steps), *settings)
    if (table := _tables.get(key)) is None:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(steps, *form)
    return table


def are_same(ours: Any, theirs: Any) -> bool:
    """Whether two results have the same shape, dtype and bits."""
    if not isinstance(theirs, torch.Tensor | np.ndarray):
        return False
    first, second = (torch.as_tensor(x).as_subclass(torch.Tensor) for x in (ours, theirs))
    return (
        first.shape == second.shape
        and first.dtype == second.dtype
        and np.array_equal(_bytes(first), _bytes(second))
    )


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()


def _form(source: Any) -> tuple[type, int] | None:
    """The type and the number of channels of a source that the kernel can read."""
    kind = type(source)
    if kind is DeferredImage:
        return (Image.Image, pixels.CHANNELS[source.mode]) if source.is_loaded() else None
    if kind is np.ndarray:
        is_usual = source.dtype == np.uint8 and source.ndim == 3 and source.flags.writeable
        # torch refuses negative strides, and so must we.
        fits = is_usual and source.size and min(source.strides) > 0 and source.shape[2] <= 4
        return (kind, source.shape[2]) if fits else None
    if _is_plain_tensor(kind):
        plain = source.as_subclass(torch.Tensor) if kind is not torch.Tensor else source
        is_dense = plain.is_cpu and plain.layout is torch.strided and not plain.is_nested
        is_usual = is_dense and plain.dtype is torch.uint8 and plain.ndim == 3
        return (kind, len(plain)) if is_usual and plain.numel() and len(plain) <= 4 else None
    return None


def _is_plain_tensor(kind: type) -> bool:
    return kind is torch.Tensor or (
        kind.__name__ == "Image" and kind.__module__.startswith("torchvision.tv_tensors")
    )


def _channels_first(source: Any) -> Any:
    if type(source) is np.ndarray:
        return source.transpose(2, 0, 1)
    return source.as_subclass(torch.Tensor).numpy()


def _frozen(setting: Any) -> Any:
    """A setting's value as a key. Raises TypeError if it could differ from pixel to pixel."""
    kind = type(setting)
    if kind in _PLAIN:
        return setting
    if (kind is list or kind is tuple) and _PLAIN.issuperset(map(type, setting)):
        return tuple(setting)
    if kind is dict:
        return tuple(setting.items())
    is_array = kind is np.ndarray or (kind is torch.Tensor and not setting.requires_grad)
    if is_array and setting.ndim == 1:
        return setting.dtype, *setting.tolist()
    if is_array and (setting.ndim == 0 or setting.shape[1:] == (1, 1)):
        return setting.dtype, setting.shape, *setting.reshape(-1).tolist()
    raise TypeError


def _make_table(steps: Sequence[Any], kind: type, channels: int) -> Table | str:
    # The first row makes the table. The second is shuffled, to show that nothing else matters.
    shuffled = (np.arange(256)[:, None] * (2 * np.arange(channels) + 37) + 11) % 256
    ramp = np.stack([np.sort(shuffled, axis=0), shuffled]).astype(np.uint8)
    result: Any = ramp.copy()
    if kind is Image.Image:
        result = Image.fromarray(ramp if channels == 3 else ramp[..., 0])
    elif kind is not np.ndarray:
        result = torch.from_numpy(result).permute(2, 0, 1).contiguous().as_subclass(kind)
    try:
        for step in steps:
            result = step(result)
    except Exception:  # the steps will raise it again, for the real sample
        return "it refuses such an input"
    if type(result) is not np.ndarray and not _is_plain_tensor(type(result)):
        return "it does not make a tensor of such an input"
    if kind is not Image.Image and type(result) is np.ndarray:
        return "its input is not a Pillow image"
    tensor = torch.as_tensor(result).as_subclass(torch.Tensor)
    if kind is not Image.Image and tensor.dtype is torch.uint8:
        return "it changes no value"  # and its result may be a view of its input
    if tensor.shape != (channels, 2, 256) or tensor.itemsize > 4:
        return "it changes the number of channels, or makes 64-bit values"
    if not are_same(tensor[:, 0].gather(1, torch.from_numpy(shuffled).T), tensor[:, 1]):
        return "its result for a value depends on other values"
    return Table(_bytes(tensor[:, 0]), result, tensor.dtype, channels, tensor.stride(0) == 1)
