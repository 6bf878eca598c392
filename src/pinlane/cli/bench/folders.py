"""Finds the images of a folder as real ones are: with links, hidden folders and broken files."""

import importlib.util
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from pinlane.errors import PinlaneError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".webp", ".tif", ".tiff")
MOST_CHECKED = 2000  # decoding all of a large dataset would take hours


@dataclass(frozen=True)
class FolderCounts:
    """What was found in a folder."""

    images: int
    """Files with an image's suffix, less those known to be unreadable."""
    checked: int
    """How many files were decoded beforehand: all, unless the folder is large."""
    unreadable: int
    unreadable_folders: int
    first_problem: str | None

    def __str__(self) -> str:
        text = f"Found {self.images:,} image{'s' * (self.images != 1)}."
        if self.unreadable:
            text += f" Skipped {self.unreadable:,} unreadable file{'s' * (self.unreadable != 1)}."
        if self.checked < self.images + self.unreadable:
            text += f" Only {self.checked:,} were checked; other unreadable ones are skipped too."
        if self.unreadable_folders:
            text += f" Folders that could not be listed: {self.unreadable_folders:,}."
        return f"{text} {self.first_problem or ''}".strip()


def find_images(folder: Path) -> tuple[list[Path], FolderCounts]:
    """The images under a folder, in a fixed order, and the counts to report."""
    if importlib.util.find_spec("PIL") is None:
        raise PinlaneError("Reading a folder of images needs Pillow: pip install pillow")
    folder_problems: list[str] = []
    files = list(_walk(folder, frozenset(), folder_problems))
    count = min(len(files), MOST_CHECKED)
    checked = [files[position * len(files) // count] for position in range(count)]
    problems = {path: problem for path in checked if (problem := _problem_with(path))}
    first = next(iter([*problems.values(), *folder_problems]), None)
    if len(problems) == count:
        raise PinlaneError(
            f"{click.format_filename(folder)} holds no images that can be read "
            f"({', '.join(IMAGE_SUFFIXES)}; hidden ones are left out). {first or ''}".strip()
        )
    images = [path for path in files if path not in problems]
    return images, FolderCounts(len(images), count, len(problems), len(folder_problems), first)


def _walk(folder: Path, above: frozenset[Path], problems: list[str]) -> Iterator[Path]:
    """Yield the images under a folder. Like ImageFolder it follows links, but not in a loop."""
    if (real := folder.resolve()) in above:
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        problems.append(_cannot_read(folder, error.strerror))
        return
    for path in paths:
        if os.path.isdir(path):
            yield from _walk(path, above | {real}, problems)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
        elif not path.suffix and not os.path.exists(path):  # such as a class on an unmounted disk
            problems.append(_cannot_read(path, "it is a broken link"))


def _problem_with(path: Path) -> str | None:
    """Why the file cannot be decoded; None if it can."""
    from PIL import Image

    if not os.path.isfile(path):  # opening a named pipe would block
        return _cannot_read(path, "it is a broken link, or no ordinary file")
    try:
        # The timings meet the same warnings, and the report shows them.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        return _cannot_read(path, error)
    return None


def _cannot_read(path: Path, reason: object) -> str:
    return click.format_filename(f"Cannot read {path}: {reason}.")
