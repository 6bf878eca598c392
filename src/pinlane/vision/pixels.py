"""Where a Pillow image keeps its pixels, so that the kernel can use them without a copy.

`Image.getim()` gives C extensions the image's struct. Its table of rows serves every image: one in
several blocks, one with padded rows, and one that is mapped over other memory. Pillow's Arrow
export serves none of these.
"""

import ctypes
import functools
from typing import Any

from PIL import Image

CHANNELS = {"RGB": 3, "L": 1}
"""The modes that the kernel knows."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _struct(mode: Any) -> Any:
    """The start of `ImagingMemoryInstance`, from Pillow's Imaging.h."""
    integers = ("type", "depth", "bands", "width", "height")
    pointers = ("palette", "rows8", "rows32", "rows", "block", "blocks")
    fields = [
        ("mode", mode),
        *((name, ctypes.c_int) for name in integers),
        *((name, ctypes.c_size_t) for name in pointers),
        ("pixel_bytes", ctypes.c_int),
        ("row_bytes", ctypes.c_int),
    ]
    return type("Imaging", (ctypes.Structure,), {"_fields_": fields})


@functools.cache
def layout() -> tuple[Any, bytes] | None:
    """The installed Pillow's struct and the name of its capsule. None if it is not one we know."""
    image = Image.new("RGB", (5, 7))
    capsule = image.getim()
    name = _capsule_name(capsule)
    for mode in (ctypes.c_int, ctypes.c_char * 7):  # newer versions number their modes
        struct = _struct(mode)
        found = struct.from_address(_capsule_pointer(capsule, name))
        sizes = (found.bands, found.width, found.height, found.pixel_bytes, found.row_bytes)
        if sizes == (3, 5, 7, 4, 20) and found.rows == found.rows32 != 0 == found.rows8:
            return struct, name
    return None


def rows_of(core: Any) -> tuple[int, int, int, int]:
    """The address of the table of rows, the width, the height and the channels of `image.im`.

    The caller must hold `core` for as long as it uses the address.
    """
    known = layout()
    assert known is not None
    struct, name = known
    found = struct.from_address(_capsule_pointer(core.ptr, name))
    if (found.bands, found.pixel_bytes) not in ((3, 4), (1, 1)):
        raise ValueError(f"The kernel cannot read an image of mode {core.mode}.")
    return found.rows, found.width, found.height, found.bands
