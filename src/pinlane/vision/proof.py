"""Proving the kernel against the installed Pillow, whose bits change between its versions."""

import functools
import itertools

import numpy as np
from PIL import Image

from pinlane.vision import pixels, report
from pinlane.vision.deferred import DeferredImage, PassOrder


def _horizontal_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    """The rule up to Pillow 12.1."""
    return False


def _tall_images_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    """The rule of the later versions of Pillow 12."""
    return height > 100 * width and new_height < height


def _larger_reduction_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    """The rule of Pillow 13."""
    return height - new_height > max(0, 2 * (width - new_width))


_ORDERS = (_larger_reduction_first, _tall_images_first, _horizontal_first)

# Width and height, before and after. They lie on both sides of each rule's edges.
_SHAPES = (
    (40, 46, 32, 30),
    (40, 47, 32, 30),
    (21, 31, 32, 30),
    (21, 29, 40, 30),
    (4, 400, 9, 399),
    (4, 401, 9, 400),
    (4, 401, 9, 402),
    (4, 901, 3, 40),
    (901, 4, 40, 3),
    (150, 110, 17, 13),
    (33, 20, 33, 45),
    (33, 20, 18, 20),
    (1, 1, 5, 4),
    (23, 19, 1, 1),
    (320, 240, 224, 224),
)


@functools.cache
def pass_order() -> PassOrder | None:
    """The order of passes with which the kernel gives Pillow's bits. None if there is none."""
    if pixels.layout() is not None:
        noise = np.random.default_rng(0).integers(256, size=(903, 903, 3), dtype=np.uint8)
        for order in _ORDERS:
            if all(_agrees(order, noise, shape) for shape in _SHAPES):
                return order
    return None


def prove() -> PassOrder | None:
    """Return the order of passes, or None if fusing is off. A failed proof turns it off."""
    if (order := pass_order()) is None:
        report.turn_off(report.UNPROVED)
    return None if report.why_off() else order


def _agrees(order: PassOrder, noise: np.ndarray, shape: tuple[int, int, int, int]) -> bool:
    width, height = shape[:2]
    colour = Image.fromarray(noise[: height + 2, : width + 2])
    filters = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
    for source, resample in itertools.product((colour, colour.getchannel(0)), filters):
        image = DeferredImage(source, order, DeferredImage.by_kernel)
        result = image.crop((1, 1, width + 1, height + 1)).resize(shape[2:], resample)
        assert isinstance(result, DeferredImage)
        if result.by_kernel().tobytes() != result.by_pillow().tobytes():
            return False
    return True
