"""An image that records its crops, flips and resize, for the kernel to do them all at once.

A known step is called with such an image in place of the real one. So the step's own code draws
its random numbers, works out its sizes and raises its errors, whatever its version.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from pinlane.vision import kernel, pixels

PassOrder = Callable[[int, int, int, int], bool]
"""Whether Pillow resizes vertically first, from the old width and height and the new ones."""

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
_LONGEST = 1 << 24
_NO_TABLE = np.empty(0, np.uint8)


class Axis(NamedTuple):
    """What happens along the width or the height.

    `length` pixels of the source, from `start` on, are resized to `resized`. Of those, `count` are
    kept, from `first` on. A step of -1 counts backwards, and is a flip.
    """

    start: int
    step: int
    length: int
    resized: int
    first: int
    out_step: int
    count: int  # type: ignore[assignment]

    def cropped(self, begin: int, end: int) -> "Axis":
        start, step, length, resized, first, out_step, _ = self
        return Axis(start, step, length, resized, first + begin * out_step, out_step, end - begin)

    def flipped(self) -> "Axis":
        start, step, length, resized, first, out_step, count = self
        return Axis(start, step, length, resized, first + (count - 1) * out_step, -out_step, count)

    def resized_to(self, size: int) -> "Axis":
        """Only for an axis that has not been resized yet."""
        start = self.start + self.first * self.step
        return Axis(start, self.step * self.out_step, self.count, size, 0, 1, size)


def why_not_deferred(image: Any) -> str:
    """Why the kernel cannot take this input of a step. Empty if it can."""
    kind = type(image)
    plain = Image.Image
    if not isinstance(image, plain):
        return f"its input is {_described(image)}, not a Pillow image"
    if not (
        kind.crop is plain.crop
        and kind.resize is plain.resize
        and kind.transpose is plain.transpose
    ):
        return f"its input is a {kind.__name__}, which has methods of its own"
    if image.mode not in pixels.CHANNELS:
        return f"the image's mode is {image.mode}, not RGB or L"
    width, height = image.size
    # Past its limit, Pillow's crop warns or raises.
    if not 0 < width * height <= (Image.MAX_IMAGE_PIXELS or 1 << 48) or max(image.size) > _LONGEST:
        return "the image is empty or very large"
    return ""


def _described(value: Any) -> str:
    """Not by the class's name where that misleads: v2's tensors are called `Image` too."""
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return "an array" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


class DeferredImage(Image.Image):
    """A source image, and what is still to be done to it. It never leaves the known steps.

    A method that cannot be recorded does the work so far, and returns a real image.
    """

    palette = pyaccess = _exif = None
    readonly = 0

    def __init__(
        self,
        source: Image.Image,
        order: PassOrder,
        finish: "Callable[[DeferredImage], Image.Image]",
    ) -> None:
        """`finish` turns a deferred image into a real one, when a step needs that."""
        width, height = self._size = source.size
        self._mode = source.mode
        self.info = source.info
        self.source = source
        self.calls: tuple[tuple[Any, ...], ...] = ()
        """The name and the arguments of each method that was recorded."""
        self._x = Axis(0, 1, width, width, 0, 1, width)
        self._y = Axis(0, 1, height, height, 0, 1, height)
        self._resample = 0
        self._order = order
        self._finish = finish
        self._real: Image.Image | None = None

    def crop(self, box: Any = None) -> Image.Image:
        if self.is_loaded() and type(box) is tuple and tuple(map(type, box)) == (int,) * 4:
            left, top, right, bottom = box
            if 0 <= left < right <= self._size[0] and 0 <= top < bottom <= self._size[1]:
                axes = self._x.cropped(left, right), self._y.cropped(top, bottom)
                return self._then(("crop", box), *axes)
        return self.real().crop(box)

    def transpose(self, method: Any) -> Image.Image:
        if self.is_loaded() and method == Image.Transpose.FLIP_LEFT_RIGHT:
            return self._then(("transpose", method), self._x.flipped(), self._y)
        if self.is_loaded() and method == Image.Transpose.FLIP_TOP_BOTTOM:
            return self._then(("transpose", method), self._x, self._y.flipped())
        return self.real().transpose(method)

    def resize(self, size: Any, resample: Any = None, *more: Any, **named: Any) -> Image.Image:
        is_usual = resample in _FILTERS and not (more or named) and type(size) is tuple
        if not (
            is_usual
            and tuple(map(type, size)) == (int, int)
            and 0 < min(size) <= max(size) <= _LONGEST
            and self.is_loaded()
        ):
            return self.real().resize(size, resample, *more, **named)
        if self._resample:  # Pillow rounds after each resize
            return DeferredImage(self.real(), self._order, self._finish).resize(size, resample)
        axes = self._x.resized_to(size[0]), self._y.resized_to(size[1])
        image = self._then(("resize", size, resample), *axes)
        image._resample = int(resample)
        return image

    def load(self) -> Any:
        return self.real().load()

    @property  # type: ignore[misc]
    def im(self) -> Any:
        self.load()
        return self.real().im

    def is_loaded(self) -> bool:
        """Decode the source, just where Pillow would. False if that changed its size or mode."""
        if self.calls:
            return True
        self.source.load()
        core = self.source.im  # what the kernel reads, whatever the image says of itself
        is_same = self.source.size == self._size and self.source.mode == self._mode
        return is_same and core.size == self._size and core.mode == self._mode

    @property
    def is_resized(self) -> bool:
        return bool(self._resample)

    def real(self) -> Image.Image:
        """The image that the steps so far would have returned."""
        if self._real is None:
            self._real = self._finish(self) if self.calls else self.source
        return self._real

    def by_pillow(self) -> Image.Image:
        """Make the recorded calls on the source."""
        image = self.source
        for name, *arguments in self.calls:
            image = getattr(image, name)(*arguments)
        return image

    def by_kernel(self) -> Image.Image:
        """The same result as `by_pillow`."""
        image = Image.new(self._mode, self._size, None)
        image.info = self.info.copy()
        self.render((*pixels.rows_of(image.im)[:3], 0, 0, 0), 0, _NO_TABLE)
        return image

    def render(self, target: tuple[int, ...], nbytes: int, table: Any) -> None:
        """Run the kernel. See `kernel.render` for the arguments."""
        x = self._x
        y = self._y
        core = self.source.im  # keeps the pixels, even if another thread closes the image
        vertical_first = self._order(x.length, y.length, x.resized, y.resized)
        resample = self._resample or int(Image.Resampling.BILINEAR)
        source = pixels.rows_of(core)
        kernel.render(source, tuple(x), tuple(y), resample, vertical_first, target, nbytes, table)

    def _then(self, call: tuple[Any, ...], x: Axis, y: Axis) -> "DeferredImage":
        image = object.__new__(DeferredImage)
        calls = (*self.calls, call)
        vars(image).update(vars(self), calls=calls, _x=x, _y=y, _size=(x[6], y[6]), _real=None)
        return image
