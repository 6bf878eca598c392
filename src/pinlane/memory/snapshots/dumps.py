"""Snapshot files. They are pickles, since torch's viewers want that, of plain data only."""

import os
import pickle
import pickletools
import shlex
import threading
from pathlib import Path
from typing import Any

from pinlane.errors import PinlaneError
from pinlane.memory import pools
from pinlane.memory.budget import budget
from pinlane.memory.snapshots.build import Snapshot, plain
from pinlane.system.sizes import MIB, format_size

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 * MIB


def dump_snapshot(path: str | os.PathLike[str]) -> None:
    """Write `snapshot()` to a file, for `pinlane snapshot` or torch's memory viewers.

    Args:
        path: The file. An older one is replaced only once the new one is whole.

    Raises:
        OSError: The file cannot be written.

    Example:
        >>> pinlane.dump_snapshot("pinned.pickle")
    """
    data = pools.snapshot()
    header = {"version": FORMAT_VERSION, "limit_bytes": plain(budget.limit)}
    write_whole(Path(path), pickle.dumps({"pinlane": header, **data}, protocol=4))


def write_whole(path: Path, content: bytes) -> None:
    """Write a file, so that a failure leaves an older one as it was."""
    if path.exists() and not path.is_file():  # a pipe or device must not be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def load(path: Path, max_bytes: int | None = MAX_FILE_BYTES) -> Snapshot:
    """Read a dump without running any code. Only its header is checked here."""
    try:
        with path.open("rb") as file:
            content = bytearray()
            while (max_bytes is None or len(content) <= max_bytes) and (chunk := file.read(MIB)):
                content += chunk
    except OSError as error:
        raise PinlaneError(f"Cannot read {path}: {error.strerror}.") from error
    if _is_from_torch(content):
        raise PinlaneError(
            f"{path} is one of torch's own snapshots, of device memory. Read it with: "
            f"python -m torch.cuda._memory_viz stats {shlex.quote(str(path))}"
        )
    if max_bytes is not None and len(content) > max_bytes:
        raise PinlaneError(
            f"{path} is larger than {format_size(max_bytes)}. Raise --max-size, or record fewer "
            "events with record_history(max_entries=...)."
        )
    try:
        data: Any = _plain_data(bytes(content)) if content.startswith(pickle.PROTO) else None
    except (ValueError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise damaged(path, str(error)) from error
    header = data.get("pinlane") if isinstance(data, dict) else None
    if not isinstance(header, dict) or type(header.get("version")) is not int:
        raise PinlaneError(f"{path} is not a file that pinlane.dump_snapshot() wrote.")
    if header["version"] != FORMAT_VERSION:
        raise PinlaneError(
            f"{path} has snapshot format {header['version']}, and this pinlane reads format "
            f"{FORMAT_VERSION}. Upgrade pinlane."
        )
    result: Snapshot = data
    return result


def _is_from_torch(content: bytearray) -> bool:
    """Whether a pickle has torch's keys and none of ours. Its beginning is enough to tell."""
    header = pickle.SHORT_BINUNICODE + b"\x07pinlane"
    return (
        content.startswith(pickle.PROTO)
        and (b"segment_type" in content or b"device_traces" in content)
        and not (header in content or b"pool_name" in content)
    )


def damaged(path: Path, why: str) -> PinlaneError:
    """The error for a file that cannot be understood."""
    return PinlaneError(
        f"{path} is damaged, or is not a snapshot: {why[:200]}. "
        "Copy it again as a binary file, or write a new one with pinlane.dump_snapshot()."
    )


_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKES = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_TAKES_TO_MARK = {"APPENDS", "SETITEMS", "TUPLE"}


def _plain_data(content: bytes) -> Any:
    """Unpickle numbers, text, lists and dicts with text keys. Tuples become lists.

    A restricted `pickle.Unpickler` would run no code either, but a few bytes can make it allocate
    gigabytes for its memo, or overflow the C stack in the hash of a nested key.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    texts: dict[Any, Any] = {}
    containers_left = 100 + len(content) // 6  # a dump spends more bytes than this on each
    for opcode, argument, _ in pickletools.genops(content):
        name = opcode.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])  # type: ignore[index]
        elif name in _VALUES:
            stack.append(argument)
        elif name in ("SHORT_BINUNICODE", "BINUNICODE"):
            # Equal texts become one object. Otherwise each use of a long key would compare it.
            stack.append(texts.setdefault(argument, argument))
        elif name == "MEMOIZE":
            memo.append(stack[-1])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
            containers_left -= 1
        elif name in _TAKES or name in _TAKES_TO_MARK:
            _gather(stack, name, len(stack) - _TAKES[name] if name in _TAKES else marks.pop())
            containers_left -= name.startswith("TUPLE")
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it holds more than plain data (pickle's {name}), which is never run")
        if containers_left < 0:
            raise ValueError("it unpacks to far more than its size")
    return stack[-1]


def _gather(stack: list[Any], name: str, start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if name.startswith("TUPLE"):
        stack.append(items)
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(type(key) is str for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise ValueError("a key is not text")
