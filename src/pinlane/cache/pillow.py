"""Serving Pillow's decoded pixels from the cache.

`Image.open` runs as always, so the image has its own class, mode, palette and metadata. Only the
step in `load()` that turns the file's bytes into pixels is replaced. Its key is a hash of those
bytes and of the decoder's settings, so an entry cannot go stale.
"""

import contextlib
import functools
import importlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pinlane.cache.access import CacheAccess, current
from pinlane.cache.keys import digest
from pinlane.cache.store import Bytes, Entry
from pinlane.system import installed
from pinlane.system.sizes import MIB

Hooks = list[tuple[Any, str, Callable[[Any], Any]]]

_PIXEL_BYTES = {"L": 1, "P": 1, "I;16": 2}
_PIXEL_BYTES |= dict.fromkeys(("LA", "I", "RGB", "RGBA", "CMYK", "YCbCr"), 4)
_MOST_METADATA = 16 * MIB


def hooks(access: CacheAccess) -> Hooks:
    """What to replace during a fetch: an owner, a name, and what makes the replacement."""
    if (decoders := _decoders()) is None:
        return []
    if not decoders.is_supported:
        access.warn("The cache keeps Pillow's images from version 11 on: pip install -U pillow")
        return []
    return decoders.hooks


@functools.cache
def _decoders() -> "_Decoders | None":
    """Pillow is imported here, because some datasets import it only in their first sample."""
    return _Decoders() if installed.has("PIL") else None


class _Decoders:
    """The replacements for the installed Pillow."""

    def __init__(self) -> None:
        from PIL import Image, ImageFile

        self._image: Any = Image
        self._image_file = ImageFile
        self.is_supported = int(self._image.__version__.partition(".")[0]) >= 11
        self.hooks: Hooks = [
            (ImageFile.ImageFile, "load", functools.cache(self._wrap_load)),
            (Image.Image, "convert", functools.cache(self._wrap_convert)),
        ]
        with contextlib.suppress(ImportError):  # built without WebP
            webp = importlib.import_module("PIL._webp")
            self.hooks.append((webp, "WebPAnimDecoder", functools.cache(_wrap_webp)))

    def _wrap_load(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        def load(image: Any) -> Any:
            if (access := current()) is not None and getattr(image, "tile", None):
                self._load(image, access, original)
            return original(image)

        return load

    def _wrap_convert(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Converting to the same mode is a copy, and a second view of the entry is a cheaper one.

        That holds only for an image that is loaded in this very call, and so cannot be edited.
        """

        @functools.wraps(original)
        def convert(image: Any, mode: Any = None, *more: Any, **named: Any) -> Any:
            is_copy = mode == image.mode != "P" and not (more or named)
            if is_copy and _is_fresh(image) and (access := current()) is not None:
                load = getattr(self._image_file.ImageFile.load, "__wrapped__", None)
                if load and (entry := self._load(image, access, load)):
                    copy = image._new(image.im)
                    self._set_pixels(image, access.store.read(entry))
                    return copy
                if load:
                    load(image)  # not through the replacement, which would count a second miss
            return original(image, mode, *more, **named)

        return convert

    def _load(self, image: Any, access: CacheAccess, decode: Callable[[Any], Any]) -> Entry | None:
        """Load the image if it is of a kind that is kept. Returns its entry, if it now has one."""
        if not _is_fresh(image) or (data := _encoded_bytes(image)) is None:
            if image.tile[0][0] != "raw":  # which has nothing to decode
                access.count(hit=False)
            return None
        settings = self._settings(image)
        key = digest(settings, data)
        entry = access.find(key)
        nbytes = _PIXEL_BYTES[image.mode] * image.width * image.height
        # From the very bytes that were hashed, even if the file is being rewritten.
        with _reading_from(image, data):
            if entry is not None:
                self._set_pixels(image, access.store.read(entry))
                _finish_loading(image)
                return entry
            if not access.store.has_room(nbytes) or _is_cut_png(data):
                decode(image)
                return None
            forgiving = self._image_file.LOAD_TRUNCATED_IMAGES
            self._set_pixels(image, pixels := np.zeros(nbytes, np.uint8))
            core = image.im
            decode(image)
        is_as_keyed = image.im is core and forgiving == self._image_file.LOAD_TRUNCATED_IMAGES
        return access.store.add(key, [pixels]) if is_as_keyed else None

    def _settings(self, image: Any) -> bytes:
        """All that decides the pixels, apart from the file.

        `draft()` changes most of it, and `open()` may have read it from an older file.
        """
        tiles = list(map(tuple, image.tile))
        first_chunk = getattr(getattr(image, "png", None), "im_idat", None)  # its length
        flags = (self._image_file.LOAD_TRUNCATED_IMAGES, image.info.get("interlace"), first_chunk)
        return repr(("PIL", image.mode, image.size, tiles, image.decoderconfig, flags)).encode()

    def _set_pixels(self, image: Any, pixels: Bytes) -> None:
        layout = (image.mode, _PIXEL_BYTES[image.mode] * image.width, 1)
        image.im = self._image.core.map_buffer(pixels, image.size, "raw", 0, layout)


_KEPT_CLASSES = {
    ("PIL.JpegImagePlugin", "JpegImageFile"),
    ("PIL.MpoImagePlugin", "MpoImageFile"),  # what many cameras' JPEGs open as
    ("PIL.PngImagePlugin", "PngImageFile"),
}


def _is_fresh(image: Any) -> bool:
    """Whether this is a JPEG or a still PNG with no pixels yet, and of no subclass."""
    kind = type(image)
    return (
        (kind.__module__, kind.__name__) in _KEPT_CLASSES
        and image._im is None
        and len(image.tile) == 1
        and image.mode in _PIXEL_BYTES
        and getattr(getattr(image, "png", None), "im_n_frames", None) is None
    )


def _encoded_bytes(image: Any) -> bytes | None:
    """The whole file. None if it cannot be read, for Pillow to say why, or if it is an archive."""
    file = image.fp
    try:
        file.seek(0, io.SEEK_END)
        nbytes = file.tell()
        if nbytes > 8 * image.width * image.height + _MOST_METADATA:
            return None
        file.seek(0)
        data = file.read(nbytes)
    except Exception:
        return None
    return data if isinstance(data, bytes) and len(data) == nbytes else None


def _is_cut_png(data: bytes) -> bool:
    """Whether this is a PNG file that ends within a chunk.

    Pillow may forgive that while it decodes, but not when it skips the pixels, as on a hit.
    """
    if not data.startswith(b"\x89PNG"):
        return False
    at = 8  # after the signature; a chunk is its length, its type, its data and a checksum
    while at < len(data) and data[at + 4 : at + 8] != b"IEND":
        at += 12 + int.from_bytes(data[at : at + 4])
    return at > len(data)


@contextlib.contextmanager
def _reading_from(image: Any, data: bytes) -> Iterator[None]:
    """Have the image read `data` in place of its file, which is closed if the stand-in is."""
    file = image.fp
    stand_in = io.BytesIO(data)
    places = ((image, "fp"), (image, "_fp"), (getattr(image, "png", None), "fp"))
    try:
        for owner, name in places:
            if getattr(owner, name, None) is file:
                setattr(owner, name, stand_in)
        yield
    finally:
        for owner, name in places:
            if getattr(owner, name, None) is stand_in:
                setattr(owner, name, file)
        if stand_in.closed:
            file.close()


def _finish_loading(image: Any) -> None:
    """What `ImageFile.load` does around decoding. A PNG reads the metadata after its pixels."""
    image.map = None
    image.load_prepare()
    image.fp.seek(image.tile[0][2])
    image.tile = []
    image.readonly = 0
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None


def _wrap_webp(original: Callable[..., Any]) -> Callable[..., Any]:
    def make_decoder(data: bytes) -> Any:
        decoder = original(data)
        is_still = decoder.get_info()[-2] == 1
        return _StillWebP(decoder, data) if is_still and current() is not None else decoder

    return make_decoder


class _StillWebP:
    """Stands in for the decoder of a WebP file that has one frame."""

    def __init__(self, decoder: Any, data: bytes) -> None:
        self._decoder = decoder
        self._data = data

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_decoder"), name)

    def get_next(self) -> Any:
        if (access := current()) is None:
            return self._decoder.get_next()
        return access.get_or_make(digest(b"WebP", self._data), self._decoder.get_next)
