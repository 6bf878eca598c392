"""Crop, resize, flip and a table of values in one pass, with the arithmetic of Pillow's resize.

Pillow resizes 8-bit images in two passes of integer sums, and rounds to a byte after each. So the
same weights in the same order of passes give the same bits. The vertical pass blends whole rows.
The horizontal pass transposes 16 rows at a time, and then does just the same.

Importing this module compiles it, or loads the code from Numba's cache on disk. Only `render` and
`look_up` are called from outside. They release the GIL, and check their arguments first.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from pinlane.vision.vectors import (
    FRACTION_BITS,
    HAS_PERMUTES,
    LANES,
    blend,
    permute_channel,
    pointer,
    prefetch,
    transpose,
)

F = TypeVar("F", bound=Callable[..., Any])

_BICUBIC = 3  # Pillow's number for the filter
_LINE = 4 * LANES  # bytes of one vector, and of a cache line
_LONGEST = 1 << 24  # Pillow passes sizes as 32-bit floats, which are exact up to here


def _inner(function: F) -> F:
    return cast(F, numba.njit(error_model="numpy", no_cpython_wrapper=True)(function))


def _entry(signature: str) -> Callable[[F], F]:
    def compile_now(function: F) -> F:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
        try:
            return cast(F, numba.njit(signature, cache=True, **options)(function))
        except (RuntimeError, OSError):  # no folder can be written to, or the disk is full
            return cast(F, numba.njit(signature, **options)(function))

    return compile_now


@_inner
def _filter(x: float, resample: int) -> float:
    x = abs(x)
    if resample != _BICUBIC:
        return 1.0 - x if x < 1.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@_inner
def _weights(axis: Any, resample: int) -> Any:
    """For each output: the first source pixel that it reads, and the weights from there on.

    All outputs get equally many weights, padded with zeros, so that the loop over them is
    predictable. Also returns the range of source pixels that are read.
    """
    start, step, length, resized, first, out_step, count = axis
    scale = length / resized
    stretch = max(scale, 1.0)
    support = (2.0 if resample == _BICUBIC else 1.0) * stretch
    inverse = 1.0 / stretch
    taps = 1
    lows = np.empty(count, np.int64)
    highs = np.empty(count, np.int64)
    for out in range(count):
        place = first + out * out_step
        lows[out] = place
        highs[out] = place + 1
        if length != resized:
            center = (place + 0.5) * scale
            lows[out] = max(int(center - support + 0.5), 0)
            highs[out] = min(int(center + support + 0.5), length)
        taps = max(taps, highs[out] - lows[out])

    weights = np.empty((count, taps), np.int32)
    exact = np.empty(taps, np.float64)
    begin = _LONGEST
    end = 0
    for out in range(count):
        low = lows[out]
        used = highs[out] - low
        center = (first + out * out_step + 0.5) * scale
        total = 0.0
        for tap in range(used):
            exact[tap] = _filter((tap + low - center + 0.5) * inverse, resample)
            total += exact[tap]
        padding = max(low + taps - length, 0)  # goes in front, where the image would end first
        for tap in range(taps):
            weight = 0
            if 0 <= tap - padding < used and total != 0.0:
                share = exact[tap - padding] / total * (1 << FRACTION_BITS)
                weight = int(share - 0.5 if share < 0 else share + 0.5)
            weights[out, tap if step > 0 else taps - 1 - tap] = weight
        low -= padding
        lows[out] = start + low if step > 0 else start - (low + taps - 1)
        begin = min(begin, lows[out])
        end = max(end, lows[out] + taps)
    return lows, weights, begin, end


@_inner
def _scratch(rows: int, width: int) -> Any:
    """Memory for rows of four-byte pixels, each rounded up to whole vectors.

    The array begins with a table of the rows' addresses, and the rows follow it.
    """
    stride = (width + LANES - 1) // LANES * _LINE
    memory = np.empty(rows + (rows * stride + _LINE) // 8, np.int64)
    base = (np.int64(memory.ctypes.data) + 8 * rows + _LINE - 1) // _LINE * _LINE
    for row in range(rows):
        memory[row] = base + row * stride
    return memory


@_inner
def _address(array: Any) -> Any:
    return np.int64(array.ctypes.data)


@_inner
def _keep(arrays: Any) -> int:
    """Numba frees an array after its last use, and does not count uses of its address."""
    return len(arrays)


@_inner
def _vertical(target: int, rows: int, begin: int, end: int, weights: int, taps: int) -> None:
    """Blend columns `begin` to `end` of some rows into one. That is at least one vector."""
    for column in range(begin, end, LANES):
        offset = 4 * min(column, end - LANES)  # the last vector overlaps the one before it
        blend((target + offset - 4 * begin, rows, offset, weights, taps))


@_inner
def _horizontal(
    targets: int, rows: int, begin: int, end: int, lows: Any, weights: Any, work: Any, ahead: int
) -> None:
    """Resize columns `begin` to `end` of 16 rows. `lows` counts from `begin`.

    Columns are transposed just before they are needed, and so stay in the fastest cache.
    Meanwhile the 16 rows at `ahead`, if any, are fetched from memory.
    """
    columns, results = work
    count, taps = weights.shape
    is_flipped = lows[0] > lows[count - 1]
    ready = begin
    for number in range(count):
        out = count - 1 - number if is_flipped else number
        while ready < begin + lows[out] + taps:
            at = min(ready, end - LANES)
            transpose((columns + 8 * (at - begin), 0, rows, 4 * at))
            ready = at + LANES
            for row in range(LANES if ahead else 0):
                prefetch((pointer(ahead, np.int64)[row] + 4 * at,))
        lane = out % LANES
        result = pointer(results, np.int64)[lane]
        blend((result, columns + 8 * lows[out], 0, _address(weights) + 4 * taps * out, taps))
        if number == count - 1 or lane == (0 if is_flipped else LANES - 1):
            transpose((targets, 4 * (out - lane), results, 0))


@_inner
def _look_up_pixels(out: Any, table: Any, row: int, count: int, channels: int, steps: Any) -> None:
    pixels = pointer(row, np.uint8)
    channel_step, pixel_step = steps
    if channels == 1:
        for x in range(count):
            out[x * pixel_step] = table[pixels[4 * x]]
        return
    for x in range(count):
        red = table[pixels[4 * x]]
        green = table[256 + np.int64(pixels[4 * x + 1])]
        blue = table[512 + np.int64(pixels[4 * x + 2])]
        out[x * pixel_step] = red
        out[x * pixel_step + channel_step] = green
        out[x * pixel_step + 2 * channel_step] = blue


@_inner
def _write_row(target: Any, y: int, row: int, channels: int, table: int, size: int) -> None:
    """Write a row of pixels through the table, or without one as it is into an image."""
    address, width, _, channel_step, pixel_step, row_step = target
    steps = (channel_step, pixel_step)
    out = address + y * row_step * size
    if HAS_PERMUTES and size == 4 and pixel_step == 1:
        for channel in range(channels):
            plane = out + 4 * channel * channel_step
            permute_channel((plane, row, width // LANES, 8 * channel, table + 1024 * channel))
        done = width // LANES * LANES  # the rest goes value by value
        out += 4 * done
        row += 4 * done
        width -= done
    if table == 0:
        out = pointer(address, np.int64)[y]
        for x in range(width if channels == 3 else 0):
            pointer(out, np.uint32)[x] = pointer(row, np.uint32)[x]
        for x in range(width if channels == 1 else 0):
            pointer(out, np.uint8)[x] = pointer(row, np.uint8)[4 * x]
    elif size == 1:
        _look_up_pixels(
            pointer(out, np.uint8), pointer(table, np.uint8), row, width, channels, steps
        )
    elif size == 2:
        _look_up_pixels(
            pointer(out, np.int16), pointer(table, np.int16), row, width, channels, steps
        )
    else:
        _look_up_pixels(
            pointer(out, np.int32), pointer(table, np.int32), row, width, channels, steps
        )


@_inner
def _copy_row(target: int, row: int, left: int, count: int, channels: int) -> None:
    """Copy pixels of an image's row, as four bytes each."""
    out = pointer(target, np.uint32)
    if channels == 3:
        for x in range(count):
            out[x] = pointer(row + 4 * left, np.uint32)[x]
    else:
        for x in range(count):
            out[x] = pointer(row + left, np.uint8)[x] * np.uint32(0x01010101)


@_inner
def _write_crop(source: Any, x_axis: Any, y_axis: Any, target: Any, table: int, size: int) -> None:
    """Write an image that is neither resized nor mirrored, and so needs no pass."""
    rows, _, _, channels = source
    x_start, x_step, _, _, x_first, _, width = x_axis
    start, step, _, _, first, out_step, height = y_axis
    copy = _scratch(1, width)
    for y in range(height):
        row = pointer(rows, np.int64)[start + (first + y * out_step) * step]
        _copy_row(copy[0], row, x_start + x_first * x_step, width, channels)
        _write_row(target, y, copy[0], channels, table, size)
    _keep((copy,))


@_inner
def _is_inside(first: int, step: int, count: int, limit: int) -> bool:
    last = first + (count - 1) * step
    return abs(step) == 1 and count > 0 and 0 <= min(first, last) <= max(first, last) < limit


@_inner
def _fits(axis: Any, source: int, target: int) -> bool:
    start, step, length, resized, first, out_step, count = axis
    return (
        max(source, length, resized, count) <= _LONGEST
        and count == target
        and _is_inside(start, step, length, source)
        and _is_inside(first, out_step, count, resized)
    )


@_inner
def _has_room(target: Any, channels: int, table: Any, size: int, nbytes: int) -> bool:
    _, width, height, channel_step, pixel_step, row_step = target
    last = (channels - 1) * channel_step + (width - 1) * pixel_step + (height - 1) * row_step
    return (
        (size == 1 or size == 2 or size == 4)
        and len(table) == 256 * channels * size
        and min(channel_step, pixel_step, row_step) >= 0
        and (last + 1) * size <= nbytes
    )


@_entry(
    "void(UniTuple(i8, 4), UniTuple(i8, 7), UniTuple(i8, 7), i8, b1, UniTuple(i8, 6), i8, u1[::1])"
)
def render(
    source: Any,
    x_axis: Any,
    y_axis: Any,
    resample: int,
    vertical_first: bool,
    target: Any,
    nbytes: int,
    table: Any,
) -> None:
    """Compute a cropped, resized and flipped image.

    Args:
        source: The address of a Pillow image's table of rows, its width, height and channels.
        x_axis: An `Axis`, as a plain tuple.
        y_axis: Likewise.
        resample: Pillow's number for the filter.
        vertical_first: The order of the two passes.
        target: An address, a width and a height, and the strides of a channel, a pixel and a row.
        nbytes: How much memory there is at that address.
        table: The bytes of 256 values for each channel. If it is empty, the target is a Pillow
            image of the source's mode, and its address is that of its table of rows.
    """
    rows, width, height, channels = source
    out_width = target[1]
    out_height = target[2]
    if not (_fits(x_axis, width, out_width) and _fits(y_axis, height, out_height)):
        raise IndexError("The crop lies outside the image, or does not have the target's size.")
    size = len(table) // (256 * channels) if channels == 1 or channels == 3 else -1
    if size < 0 or (len(table) > 0 and not _has_room(target, channels, table, size, nbytes)):
        raise IndexError("The target or the table is too small.")
    values = _address(table) if len(table) else 0

    if x_axis[2] == x_axis[3] and y_axis[2] == y_axis[3] and x_axis[1] == x_axis[5]:
        _write_crop(source, x_axis, y_axis, target, values, size)
        return

    x_lows, x_weights, left, right = _weights(x_axis, resample)
    y_lows, y_weights, top, bottom = _weights(y_axis, resample)
    taps = y_weights.shape[1]

    # The passes read whole vectors of four-byte pixels, so other sources are copied to such.
    is_copied = channels == 1 or width < LANES
    copy = _scratch(bottom - top if is_copied else 0, right - left)
    if is_copied:
        for y in range(top, bottom):
            row = pointer(rows, np.int64)[y]
            _copy_row(copy[y - top], row, left, right - left, channels)
        rows = _address(copy) - 8 * top
        origin = left
        begin = 0
    else:
        begin = origin = min(left, width - LANES)
    span = max(right - origin, LANES)
    end = begin + span
    for x in range(out_width):
        x_lows[x] -= origin

    ring = _scratch(x_weights.shape[1] + LANES, LANES)
    columns = np.empty(span, np.int64)
    for x in range(span):
        columns[x] = ring[x % (x_weights.shape[1] + LANES)]
    results = _scratch(LANES, LANES)
    work = (_address(columns), _address(results))
    strip = _scratch(LANES, out_width)
    padded = (out_width + LANES - 1) // LANES * LANES
    if vertical_first:
        between = _scratch(LANES, span)
    else:
        between = _scratch((bottom - top + LANES - 1) // LANES * LANES, out_width)
        inputs = np.empty(bottom - top + 2 * LANES, np.int64)  # the last row fills the last blocks
        for y in range(len(inputs)):
            inputs[y] = pointer(rows, np.int64)[min(top + y, bottom - 1)]
        for y in range(0, bottom - top, LANES):
            block = _address(inputs) + 8 * y
            targets = _address(between) + 8 * y
            _horizontal(targets, block, begin, end, x_lows, x_weights, work, block + 8 * LANES)
        _keep((inputs,))

    for first in range(0, out_height, LANES):
        last = min(first + LANES, out_height)
        for y in range(first, last):
            weights = _address(y_weights) + 4 * taps * y
            if vertical_first:
                _vertical(between[y - first], rows + 8 * y_lows[y], begin, end, weights, taps)
            else:
                block = _address(between) + 8 * (y_lows[y] - top)
                _vertical(strip[0], block, 0, padded, weights, taps)
                _write_row(target, y, strip[0], channels, values, size)
        if vertical_first:
            _horizontal(_address(strip), _address(between), 0, span, x_lows, x_weights, work, 0)
            for y in range(first, last):
                _write_row(target, y, strip[y - first], channels, values, size)
    _keep((copy, ring, columns, results, strip, between, y_weights))


@_inner
def _look_up_planes(out: Any, table: Any, source: Any, target: Any) -> None:
    _, width, _, channel_step, pixel_step, row_step = target
    for y in range(source.shape[1]):
        for channel in range(source.shape[0]):
            start = channel * channel_step + y * row_step
            for x in range(width):
                out[start + x * pixel_step] = table[256 * channel + source[channel, y, x]]


@_entry("void(u1[:, :, :], UniTuple(i8, 6), i8, u1[::1])")
def look_up(source: Any, target: Any, nbytes: int, table: Any) -> None:
    """Put an array of channels, rows and columns through a table. The rest is as in `render`."""
    channels, height, width = source.shape
    size = len(table) // (256 * max(channels, 1))
    if width != target[1] or height != target[2]:
        raise IndexError("The image does not have the target's size.")
    if not _has_room(target, channels, table, size, nbytes):
        raise IndexError("The target or the table is too small.")
    out = target[0]
    values = _address(table)
    if size == 1:
        _look_up_planes(pointer(out, np.uint8), pointer(values, np.uint8), source, target)
    elif size == 2:
        _look_up_planes(pointer(out, np.int16), pointer(values, np.int16), source, target)
    else:
        _look_up_planes(pointer(out, np.int32), pointer(values, np.int32), source, target)
