"""Reading and extending untuned and results files.

Files only ever grow, by one write of whole lines. An interrupted run therefore leaves what was
there, and several processes can share a file: at worst a line is repeated, which reads the same.
"""

import codecs
import csv
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pinlane.compute.tunable.gemm import Gemm
from pinlane.errors import PinlaneError

DEFAULT = "Default"
# A file that states no version is in torch's own layout, which is version 1.
FORMAT_KEY = "PINLANE_FORMAT"
FORMAT_VERSION = "1"
# torch refuses a validator that it does not know but skips a comment, so this one is a comment.
GPU_KEY = "GPU_NAME"

_GPU_COMMENT = f"# {GPU_KEY}: "
_DELIMITER = re.compile(r"[,;\t|]")
_OLDER_SIZES = re.compile(r"[ntc]{2}(_[0-9]+){3}(_B_[0-9]+)?")
_WIDE_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True, order=True)
class KernelChoice:
    """The kernel chosen for one GEMM. Choices compare by time, so `min` gives the faster."""

    time_ms: float
    solution: str
    line: int = field(default=0, compare=False)


class Validator(NamedTuple):
    """The value of one fact about the hardware or versions, and the line that states it."""

    value: str
    line: int


@dataclass(frozen=True)
class Results:
    """The contents of a results file."""

    path: Path
    validators: dict[str, Validator]
    choices: dict[Gemm, KernelChoice]

    def check(self, expected: Mapping[str, str]) -> None:
        """Refuse results that come from other hardware or versions."""
        absent = [key for key in expected if key not in self.validators and key != GPU_KEY]
        faults = []
        for key, (value, line) in self.validators.items():
            if value != expected.get(key):
                here = repr(expected[key]) if key in expected else "does not apply"
                faults.append(f"{key} is {value!r} (line {line}) but {here} here")
        if absent:
            faults.append(f"it has no Validator line for {', '.join(absent)}")
        if faults:
            raise PinlaneError(
                f"{self.path} was tuned for another setup: {'; '.join(faults)}. "
                "Tune again here, into a new results file."
            )


def line_error(path: Path, line: int, problem: object) -> PinlaneError:
    return PinlaneError(f"{path}, line {line}: {problem}. Correct or delete that line.")


def read_untuned(path: Path) -> list[Gemm]:
    """The distinct GEMMs of an untuned file, in the order of their first lines."""
    gemms: dict[Gemm, None] = {}
    rows = list(_rows(path))
    if all(fields[0] != "Validator" for _, fields in rows):
        _refuse_older_spelling(path, rows, "was recorded with another setup")
    for line, fields in rows:
        try:
            if fields[:2] == ["Validator", FORMAT_KEY]:
                continue
            if fields[0] == "Validator":
                raise PinlaneError(
                    f"{path}, line {line}: this is a results file, where an untuned file is needed."
                )
            # With PYTORCH_TUNABLEOP_BLAS_LOG, torch describes the call after the two fields.
            if len(fields) != 2 and not (fields[2:] and fields[2].startswith("BLAS_PARAMS")):
                raise ValueError(f"expected 'operator,sizes', found {','.join(fields)[:200]!r}")
            gemms[Gemm.parse(*fields[:2])] = None
        except ValueError as error:
            raise line_error(path, line, error) from None
    return list(gemms)


def read_results(path: Path, check_setup: Callable[[Results], object] | None = None) -> Results:
    """Read a results file. Where merged files name two kernels for one GEMM, the faster is taken.

    `check_setup` sees the validators before any GEMM is read, because another version of torch
    may spell all of them in another way.
    """
    results = Results(path, {}, {})
    rows = list(_rows(path))
    for line, fields in rows:
        if fields[0] == "Validator":
            _add_validator(results, line, fields)
    if check_setup is not None and results.validators:
        check_setup(results)
    _refuse_older_spelling(path, rows, "was tuned for another setup")
    for line, fields in rows:
        if fields[0] != "Validator":
            try:
                gemm, choice = _parse_choice(line, fields)
            except ValueError as error:
                raise line_error(path, line, error) from None
            results.choices[gemm] = min(results.choices.get(gemm, choice), choice)
    return results


def _refuse_older_spelling(path: Path, rows: list[tuple[int, list[str]]], verdict: str) -> None:
    """Blame the whole file, not its first line, if no GEMM in it has leading dimensions."""
    sizes = ["".join(fields[1:2]) for _, fields in rows if fields[0] != "Validator"]
    if sizes and all(_OLDER_SIZES.fullmatch(text) for text in sizes):
        raise PinlaneError(
            f"{path} {verdict}: its sizes, such as {sizes[0][:100]!r}, have no leading dimensions, "
            "as in older versions of torch. Record and tune again here, into new files."
        )


def _add_validator(results: Results, line: int, fields: list[str]) -> None:
    if len(fields) != 3:
        problem = f"expected 'Validator,KEY,value', found {','.join(fields)[:200]!r}"
        raise line_error(results.path, line, problem)
    _, key, value = fields
    earlier, earlier_line = results.validators.setdefault(key, Validator(value, line))
    if earlier != value:
        raise PinlaneError(
            f"{results.path}, line {line}: {key} is {value!r}, but {earlier!r} on line "
            f"{earlier_line}. Results from different setups cannot be merged."
        )


def _parse_choice(line: int, fields: list[str]) -> tuple[Gemm, KernelChoice]:
    fields = fields[:4] if fields[4:] and fields[4].startswith("BLAS_PARAMS") else fields
    if len(fields) not in (3, 4) or not fields[2]:
        hint = " (is this an untuned file?)" if len(fields) == 2 else ""
        raise ValueError(
            f"expected 'operator,sizes,kernel,time', found {','.join(fields)[:200]!r}{hint}"
        )
    gemm = Gemm.parse(*fields[:2])
    # The time is optional, as in torch. Nobody writes thousands of milliseconds with a separator,
    # so a comma is a spreadsheet's decimal mark.
    text = fields[3] if len(fields) == 4 else "0"
    try:
        time_ms = float(text.replace(",", "."))
    except ValueError:
        time_ms = math.nan
    if not time_ms >= 0:
        raise ValueError(f"{text!r} is not a time in milliseconds")
    return gemm, KernelChoice(time_ms, fields[2], line)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and fields of each line that has any."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PinlaneError(f"Cannot read {path}: {error.strerror}.") from error
    text = data.decode(_WIDE_ENCODINGS.get(data[:2], "utf-8"), errors="replace")
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        line = unicodedata.normalize("NFKC", raw).replace("\ufeff", "").strip()
        try:
            fields = _fields(line)
        except csv.Error as error:
            raise line_error(path, number, error) from None
        if fields[:2] == ["Validator", FORMAT_KEY] and fields[2:] != [FORMAT_VERSION]:
            raise PinlaneError(
                f"{path}, line {number}: {FORMAT_KEY} is {','.join(fields[2:])!r}, but this "
                f"pinlane reads format {FORMAT_VERSION}. Upgrade pinlane, or make the file again."
            )
        if fields:
            yield number, fields


def _fields(line: str) -> list[str]:
    """The cells of one line; none for a blank line or a comment."""
    # Merged files may change style midway, so each line has its own delimiter.
    delimiter = match[0] if (match := _DELIMITER.search(line)) else ","
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    fields = [cell.strip() for cell in cells]
    # A spreadsheet pads every row to the width of the widest.
    while fields and not fields[-1]:
        fields.pop()
    if fields and fields[0].startswith(_GPU_COMMENT):
        return ["Validator", GPU_KEY, fields[0].removeprefix(_GPU_COMMENT)]
    return [] if fields and fields[0].startswith(("#", "sep=")) else fields


def validator_lines(validators: Mapping[str, str]) -> list[str]:
    return [
        f"{_GPU_COMMENT}{value}" if key == GPU_KEY else f"Validator,{key},{value}"
        for key, value in validators.items()
    ]


def result_line(gemm: Gemm, choice: KernelChoice) -> str:
    return f"{gemm},{choice.solution},{choice.time_ms:.6g}"


def append(path: Path, lines: Iterable[str]) -> None:
    """Add all of `lines` or none, in the file's own encoding. A missing file is created."""
    text = "".join(f"{line}\n" for line in lines)
    try:
        with path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            encoding = _WIDE_ENCODINGS.get(file.read(2), "utf-8")
            file.seek(max(0, size - 2))
            if text and size and not file.read(2).endswith("\n".encode(encoding)):
                text = "\n" + text
            data = text.encode(encoding)
            if (written := file.write(data)) < len(data):
                file.truncate(file.tell() - written)
                raise PinlaneError(f"Cannot write {path}: the disk or the quota is full.")
    except OSError as error:
        raise PinlaneError(f"Cannot write {path}: {error.strerror}.") from error
