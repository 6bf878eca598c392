"""Byte counts as people type and read them."""

import operator
import re
from decimal import Decimal
from typing import Any

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
ALIGNMENT_BYTES = 64  # of every block and array that pinlane places, as of torch's own

_SIZE = re.compile(r"(\d[\d_]*\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?")


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def format_size(nbytes: float) -> str:
    """A byte count in binary units, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < KIB:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= KIB
    return f"{nbytes:.1f} TiB"


def parse_limit(value: Any, setting: str) -> int | None:
    """Bytes, or None for "unlimited". `GB` is decimal; `GiB` and `G` are binary, as in ulimit."""
    problem = (
        f"{setting} must be a number of bytes, a size such as '4GiB', '4 gb' or '512M', "
        f"or 'unlimited'; got {value!r}"
    )
    if not isinstance(value, str):
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(problem)
        if value < 0:
            raise ValueError(problem)
        return operator.index(value)
    text = value.strip().lower()
    if text == "unlimited":
        return None
    match = _SIZE.fullmatch(text)
    if match is None or (match[2] is None and "." in match[1]):
        raise ValueError(problem)
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(Decimal(number) * base ** (" kmgt".index(prefix or " ")))
