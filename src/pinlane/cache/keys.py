"""Keys: 16 bytes that differ whenever a result could, and are the same in every process."""

import dataclasses
import enum
import os
import stat
import sys
import types
from typing import Any

import numpy as np

from pinlane.cache.values import as_array

_PLAIN = (type(None), bool, int, float, complex, range, type(...))
_LONGEST_PATH = 4096
_MOST_FILES = 2000
_large_folders: set[tuple[int, int]] = set()


def digest(*parts: Any) -> bytes:
    """The hash of some buffers. Only the last may be of a length that its content does not tell."""
    import xxhash  # here, so that a program without a cache never loads it

    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


def file_identity(path: Any) -> tuple[int, ...] | None:
    """What changes when a file is replaced or edited. None if there is no such file."""
    try:
        return _identity(os.stat(path))
    except (OSError, ValueError):
        return None


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def describe_code(value: Any) -> Any:
    """Compiled code as plain data, so that a function that is defined anew has other keys."""
    if isinstance(value, types.CodeType):
        constants = list(map(describe_code, value.co_consts))
        return value.co_code, value.co_exceptiontable, value.co_names, constants
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


class UnkeyableError(TypeError):
    """An argument has no sound key. The message ends the sentence "The argument ..."."""


class Arguments:
    """Turns arguments into plain data whose `repr` tells any two apart that could differ."""

    def __init__(self) -> None:
        self.changed_ns = 0
        """When the newest of the files that they name was last changed."""

    def describe(self, value: Any) -> Any:
        """Raises UnkeyableError for an object that may hold more than can be seen."""
        kind = type(value)
        name = kind.__qualname__
        if kind in _PLAIN:
            return value
        if kind in (str, bytes, np.str_, np.bytes_):
            return name, value if len(value) < 256 else _hash_text(value), self._file(value)
        if isinstance(value, os.PathLike):
            return name, os.fspath(value), self._file(os.fspath(value), is_path=True)
        if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return name, list(map(self.describe, value))
        if kind is dict:
            return name, list(map(self.describe, value.items()))
        if kind in (set, frozenset):
            return name, sorted(repr(self.describe(item)) for item in value)
        if kind is slice:
            return name, self.describe((value.start, value.stop, value.step))
        if isinstance(value, enum.Enum):
            return name, value.name, self.describe(value.value)
        if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
            return name, self.describe(getattr(value, "__dict__", {}) | fields)
        return name, self._describe_array(value)

    def _describe_array(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, np.dtype) or (torch and isinstance(value, torch.dtype)):
            return repr(value)
        if isinstance(value, type) and value.__module__ in ("numpy", "builtins"):
            return repr(value)
        is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
        array = np.asarray(value) if is_numpy else as_array(value)
        if array is None or array.dtype.hasobject:
            raise UnkeyableError(
                f"is or holds a {type(value).__qualname__}, which the cache cannot tell apart from "
                "another. Pass what it is made from: numbers, strings, bytes, paths, arrays or CPU "
                "tensors, or tuples, lists, dicts or frozen dataclasses of those."
            )
        if array.dtype.kind in "SU":  # they may name files
            return repr(value.dtype), self.describe(array.tolist())
        return repr(value.dtype), array.shape, digest(array.tobytes())

    def _file(self, path: str | bytes, is_path: bool = False) -> Any:
        """The identity of the file that a string names, or of all files in a folder; or None."""
        if len(path) > _LONGEST_PATH:
            return None
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        if not stat.S_ISDIR(status.st_mode):
            return self._note(status)
        text = os.fsdecode(path)
        if not is_path and not text.strip("./"):  # punctuation
            return None
        if (status.st_dev, status.st_ino) not in _large_folders:
            if (files := self._files_in(text)) is not None:
                return files
            _large_folders.add((status.st_dev, status.st_ino))
        if is_path or os.sep in text:
            raise UnkeyableError(
                f"names the folder {text!r}, which has more than {_MOST_FILES:,} files, too many "
                "to watch for changes. Pass the path of the file that the function reads."
            )
        return status.st_dev, status.st_ino  # a word such as "train", which is a folder by chance

    def _files_in(self, folder: str) -> list[Any] | None:
        """None if there are too many."""
        found: list[Any] = []
        folders = [folder]
        while folders:
            try:
                with os.scandir(folders.pop()) as entries:
                    for entry in entries:
                        if len(found) == _MOST_FILES:
                            return None
                        if entry.is_dir():
                            folders.append(entry.path)
                        found.append((entry.path, entry.is_file() and self._note(entry.stat())))
            except OSError as error:  # the function cannot list it either
                found.append((str(error), False))
        return sorted(found)

    def _note(self, status: os.stat_result) -> tuple[int, ...]:
        self.changed_ns = max(self.changed_ns, status.st_ctime_ns)
        return _identity(status)


def _hash_text(text: str | bytes) -> tuple[bytes]:
    return (digest(text.encode(errors="surrogatepass") if isinstance(text, str) else text),)
