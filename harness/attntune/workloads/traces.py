"""Reading a request trace: CSV or JSON Lines of prompt and output lengths, a row at a time."""

import codecs
import csv
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray

from attntune.errors import InputError
from attntune.problem import MAX_LENGTH

Lengths = NDArray[np.int64]
Row = tuple[int, Any, Any]  # a line's number, and its prompt and output cells

_HEADER_LINES, _MAX_CELL_CHARS = 50, 1 << 30
_UNIT = "(?:tokens?|toks?|seq|sequence|len|lens|length|size|count)"
# A column is known by its earliest pattern: `prompt` may be text beside `prompt_tokens`.
_COLUMNS = {
    role: [
        re.compile(f"(?:n|num|numberof|total)?{name}")
        for name in (f"(?:{sure}){_UNIT}+|tokens(?:{sure})", f"(?:{likely}){_UNIT}+", f"(?:{sure})")
    ]
    for role, sure, likely in (
        ("prompt", "prompt|input|prefill|isl|in", "context|ctx|request|query|source"),
        (
            "output",
            "output|completion|generated|generation|gen|response|decode|osl|out",
            "answer|reply|new|target",
        ),
    )
}
_BLANKS = ("", "none", "null", "nan", "na", "n/a", "#n/a", "-")
_SUMMARY = re.compile(r"\s*(grand |sub)?(totals?|sum|average|mean|median)\W*", re.IGNORECASE)
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_DECIMAL = re.compile(r"\+?\d+([.,]\d*)?([eE]\+?\d+)?")


@dataclass(frozen=True)
class Trace:
    prompts: Lengths
    outputs: Lengths | None  # None if the file has no such column
    skipped: int  # requests that lack a length


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as raw:
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            file = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors="replace")
            head = list(itertools.islice(file, _HEADER_LINES))
            is_json = any(line.lstrip().startswith("{") for line in head[:5])
            names, rows = (_json_rows if is_json else _csv_rows)(head, file)
            return _collect(names, rows)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Look for a stray quote.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _column(role: str, names: Sequence[str]) -> int | None:
    words = [re.sub(r"^\w+\.|[^a-z0-9]", "", name.lower()) for name in names]
    for pattern in _COLUMNS[role]:
        found = [index for index, word in enumerate(words) if pattern.fullmatch(word)]
        if len(found) > 1:
            both = " and ".join(repr(names[index]) for index in found[:2])
            raise InputError(f"{both} could each be the {role} length. Rename or remove one.")
        if found:
            return found[0]
    return None


def _no_lengths(found: str) -> InputError:
    return InputError(
        f"no column of prompt lengths was found in {found.strip()[:120]!r}. Save the trace as CSV "
        "or JSON Lines, with columns named prompt_tokens and output_tokens."
    )


def _csv_rows(head: list[str], rest: Iterable[str]) -> tuple[list[str], Iterator[Row]]:
    """The header is the first line that names both lengths, else the first that names one."""
    csv.field_size_limit(_MAX_CELL_CHARS)  # a cell may hold a whole prompt
    headers = []
    for (index, line), delimiter in itertools.product(enumerate(head), ",;\t|"):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if (prompt := _column("prompt", names)) is not None:
            headers.append((index, delimiter, names, prompt, _column("output", names)))
            if headers[-1][-1] is not None:
                break
    if not headers:
        raise _no_lengths(next((line for line in head if line.strip()), ""))
    start, delimiter, names, prompt, output = min(headers, key=lambda header: header[-1] is None)

    def rows() -> Iterator[Row]:
        lines = itertools.chain(head[start + 1 :], rest)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        width = len(names)
        for cells in reader:
            line = start + 1 + reader.line_num
            if not cells or cells == names or _is_comment(cells, prompt):
                continue
            if not cells[0][:1].isdigit() and _SUMMARY.fullmatch(cells[0]):
                continue
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"line {line} has {len(cells)} cells under a header of {width}. "
                        f"Put quotes round any cell that holds {delimiter!r}."
                    )
                cells += [""] * width
            yield line, cells[prompt], None if output is None else cells[output]

    return [names[index] for index in (prompt, output) if index is not None], rows()


def _is_comment(cells: list[str], prompt: int) -> bool:
    """A request's id may start with # too."""
    return cells[0][:1] == "#" and not "".join(cells[prompt : prompt + 1])[:1].isdigit()


def _json_rows(head: list[str], rest: Iterable[str]) -> tuple[list[str], Iterator[Row]]:
    """The lengths may be one level down, as in an API response's `usage`."""
    for _, record in _records(head):
        paths = [("", key) for key in record]
        paths += [(key, k) for key, part in record.items() if isinstance(part, dict) for k in part]
        names = [f"{outer}.{key}".removeprefix(".") for outer, key in paths]
        if (prompt := _column("prompt", names)) is not None:
            output = _column("output", names)
            break
    else:
        raise _no_lengths(next(line for line in head if line.strip()))

    def cell(record: dict[str, Any], outer: str, key: str) -> Any:
        table = record.get(outer) if outer else record
        return table.get(key) if isinstance(table, dict) else None

    def rows() -> Iterator[Row]:
        first, second = paths[prompt], None if output is None else paths[output]
        for line, record in _records(itertools.chain(head, rest)):
            # False marks a request without its prompt, where None would be an empty row.
            found = cell(record, *first)
            yield line, False if found is None else found, second and cell(record, *second)

    return [names[index] for index in (prompt, output) if index is not None], rows()


def _records(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, start=1):
        try:
            record = pydantic_core.from_json(line)  # a few times faster than the json module
        except ValueError:
            if not line.strip(" \t\n\x1a") or line.startswith(("#", "//")):
                continue
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"line {number} is not a whole JSON object: {line.strip()[:60]!r}. "
                "Write one request on each line."
            )
        yield number, record


class _Counts:
    """One column. Its numbers are whole, so 1.032 and 1,032 can only be 1032."""

    def __init__(self, name: str) -> None:
        self.name, self.values = name, array("q")
        self._unclear: list[str] = []  # such as 1.000, which may be 1

    def parse(self, cell: Any, line: int) -> int | None:
        if type(cell) is int and 0 <= cell <= MAX_LENGTH:
            return cell
        text = str(cell).strip()
        if text.isdecimal() and len(text) < 9:
            return int(text)
        if cell is False or text.lower() in _BLANKS:
            return None
        if not isinstance(cell, float) and (grouped := _GROUPED.fullmatch(text)):
            if len(text) < 8 and text.endswith((".000", ",000")):
                self._unclear.append(text)
            amount = float(grouped[1].replace(grouped[2], ""))
        else:
            amount = float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else math.nan
        if not (amount.is_integer() and amount <= MAX_LENGTH):
            raise InputError(
                f"line {line}: {self.name} is {text[:40]!r}, which is not a count of tokens. "
                "Write a whole number, or remove the row."
            )
        return int(amount)

    def finish(self) -> Lengths:
        if len(self._unclear) >= np.count_nonzero(self.values) > 0:
            raise InputError(
                f"{self.name} holds only numbers like {self._unclear[0]}, which may have decimals "
                "or thousands. Write them as plain digits."
            )
        return np.asarray(self.values, dtype=np.int64)


def _collect(names: list[str], rows: Iterator[Row]) -> Trace:
    prompts, outputs = _Counts(names[0]), _Counts(names[-1])
    has_outputs, skipped = len(names) > 1, 0
    for line, prompt_cell, output_cell in rows:
        prompt, output = prompts.parse(prompt_cell, line), outputs.parse(output_cell, line)
        if prompt and (output is not None or not has_outputs):
            prompts.values.append(prompt)
            outputs.values.append(output or 0)
        elif prompt is not None or output is not None or prompt_cell is False:
            skipped += 1
    if not prompts.values:
        raise InputError(f"no row gives {' and '.join(names)}. Give a trace with requests in it.")
    return Trace(prompts.finish(), outputs.finish() if has_outputs else None, skipped)
