"""An image from the cache is the image that Pillow would have given."""

import contextlib
import io
import pickle
import threading

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from pinlane.cache.scope import serving
from tests.cache.support import noise


def exif():
    tags = Image.Exif()
    tags[0x0112] = 6  # turned by a quarter
    return tags


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_with_metadata_after_its_pixels():
    data, chunks = encoded(noise(0), "PNG"), io.BytesIO()
    PngImagePlugin.putchunk(chunks, b"tEXt", b"late\0text")
    PngImagePlugin.putchunk(chunks, b"eXIf", exif().tobytes()[6:])
    return data[:-12] + chunks.getvalue() + data[-12:]


def two_frames(kind):
    return encoded(noise(0), kind, save_all=True, append_images=[noise(1)])


KEPT = {
    **{
        f"jpeg {mode}": lambda mode=mode: encoded(noise(0, mode), "JPEG", exif=exif())
        for mode in ("RGB", "L", "CMYK")
    },
    **{
        f"png {mode}": lambda mode=mode: encoded(noise(0, mode), "PNG")
        for mode in ("RGB", "RGBA", "L", "LA", "P")
    },
    "progressive": lambda: encoded(noise(0), "JPEG", progressive=True, icc_profile=b"profile"),
    "one pixel": lambda: encoded(noise(0, size=(1, 1)), "JPEG"),
    "16 bits": lambda: encoded(Image.fromarray(np.asarray(noise(0, "L")) * np.uint16(250)), "PNG"),
    "transparent": lambda: encoded(noise(0, "P"), "PNG", transparency=bytes(range(200))),
    "late metadata": png_with_metadata_after_its_pixels,
    "mpo": lambda: two_frames("MPO"),
    "webp": lambda: encoded(noise(0, "RGBA"), "WEBP", exif=exif(), method=0),
}
NOT_KEPT = {
    "apng": lambda: two_frames("PNG"),
    "gif": lambda: two_frames("GIF"),
    "tiff": lambda: two_frames("TIFF"),
    "bmp": lambda: encoded(noise(0), "BMP"),
    "one bit": lambda: encoded(noise(0, "1"), "PNG"),
}


def facts(image):
    pixels = image.tobytes()
    looks = (type(image), image.mode, image.size, image.format, image.readonly, image.getpalette())
    metadata = (image.info, dict(image.getexif()), getattr(image, "text", None))
    return pixels, looks, metadata, image.convert("RGBA").tobytes() if image.mode != "I;16" else 0


def edited(image):
    """Converting shares the entry between two images, and neither may see the other's edit."""
    copy = image.convert(image.mode)
    copy.paste(0, (0, 0, 1, 1))
    before = facts(image)
    image.paste(1, (0, 0, 1, 1))
    return before, facts(image), facts(copy), facts(image.convert(image.mode))


def loaded(image):
    image.load()
    return facts(image), image.fp is None, facts(pickle.loads(pickle.dumps(image)))


def drafted(image):
    image.draft("L", (50, 50))
    return facts(image)


def last_frame(image):
    first = facts(image)
    image.seek(getattr(image, "n_frames", 1) - 1)
    return first, facts(image)


USES = (loaded, edited, drafted, last_frame, lambda image: facts(ImageOps.exif_transpose(image)))


def use(source, action):
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        return action(image)


@pytest.mark.parametrize("name", [*KEPT, *NOT_KEPT])
def test_a_miss_and_a_hit_are_like_the_original(name, access, tmp_path):
    data = (KEPT | NOT_KEPT)[name]()
    (path := tmp_path / "image").write_bytes(data)
    for action in USES[::-1] if len(name) % 2 else USES:
        for source in (path, data):
            expected = use(source, action)
            with serving(access):
                assert use(source, action) == expected
    access.report()
    with serving(access):
        use(path, loaded)
    assert access.report()[0] == (name in KEPT)


def test_pixels_can_be_written_directly_and_never_reach_the_entry(access):
    data = KEPT["jpeg RGB"]()
    expected = use(data, facts)
    with serving(access):
        for _ in range(3):
            with Image.open(io.BytesIO(data)) as image:
                copy = image.convert("RGB")
                assert facts(image) == expected
                assert copy.tobytes() == expected[0]
                image.load()[0, 0] = copy.load()[0, 0] = (1, 2, 3)


def test_files_are_closed_as_pillow_closes_them(access, tmp_path):
    noise(0).save(path := tmp_path / "image.jpg")
    with serving(access), path.open("rb") as mine:
        for _ in range(2):
            image = Image.open(path)
            its_own = image.fp
            image.convert("RGB")
            Image.open(mine).load()
            assert (its_own.closed, mine.closed) == (True, False)


def outcome(data):
    try:
        return use(data, lambda image: facts(image.convert("RGB")))
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", ["jpeg RGB", "late metadata"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "cut at the end"])
def test_a_damaged_file_raises_or_is_forgiven_as_it_would_be(name, damage, access, monkeypatch):
    data = KEPT[name]()
    half = len(data) // 2
    zeroed = data[:half] + bytes(500) + data[half + 500 :]
    data = {"cut": data[:half], "zeroed": zeroed, "cut at the end": data[:-20]}[damage]
    for forgiving in (True, False, True):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgiving)
        expected = outcome(data)
        assert damage != "cut" or (expected[0] is OSError) != forgiving
        with serving(access):
            assert [outcome(data), outcome(data)] == [expected, expected]


def test_a_png_that_lacks_its_last_bytes_is_the_same_in_every_epoch(access):
    """Pillow forgives a cut in the checksums after the last pixel."""
    whole = KEPT["png RGB"]()
    for data in (whole[:-cut] for cut in (1, 12, 16, 17, 20, 21)):
        expected = outcome(data)
        with serving(access):
            assert [outcome(data), outcome(data)] == [expected, expected]


def test_a_file_that_is_rewritten_while_it_loads_leaves_no_wrong_entry(access, monkeypatch):
    old, new = (encoded(noise(seed), "JPEG") for seed in (0, 1))
    expected = use(old, facts)
    file, find = io.BytesIO(old), access.find

    def rewrite_after_hashing(key):
        file.seek(0)
        file.write(new)
        return find(key)

    monkeypatch.setattr(access, "find", rewrite_after_hashing)
    with serving(access):
        use(file, facts)
        assert use(old, facts) == expected
    assert access.report()[:2] == (1, 1)


def test_a_png_that_is_rewritten_after_it_was_opened_leaves_no_wrong_entry(access, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    old, new = encoded(Image.new("RGB", (260, 200)), "PNG"), KEPT["png RGB"]()
    expected = use(new, facts)
    with serving(access):
        with Image.open(file := io.BytesIO(old)) as image, contextlib.suppress(Exception):
            file.seek(0)
            file.write(new)
            image.load()
        assert use(new, facts) == expected


def test_code_outside_a_fetch_is_left_alone(access):
    data = KEPT["jpeg RGB"]()
    before = (ImageFile.ImageFile.load, Image.Image.convert)
    seen = []
    with serving(access):
        thread = threading.Thread(target=lambda: seen.append(outcome(data)))
        thread.start()
        thread.join()
    assert (ImageFile.ImageFile.load, Image.Image.convert) == before
    assert seen == [outcome(data)]
    assert access.report() == (0, 0, 0, ())
