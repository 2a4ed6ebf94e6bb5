"""A parsed TOML file that keeps the place of each value, so that an error can name its line."""

import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from attntune.errors import InputError, suggestion

T = TypeVar("T")
Address = tuple[str | int, ...]

MAX_KEY_PARTS = 32  # tomllib's time and memory grow with their square
# The quantifiers are possessive, so that no line takes longer than its length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_KEY_PARTS - 1}}}")
_HEADER = re.compile(r"\s*+(\[\[?)\s*+([A-Za-z_\"'][^\]=,]*+)\]")
_ASSIGNMENT = re.compile(r"([\w.\"' \t-]++)=")


@dataclass(frozen=True)
class Node:
    value: object
    address: Address
    path: Path
    lines: dict[Address, int]

    @property
    def place(self) -> str:
        """Such as `study.toml:12: workload 2, dtype`."""
        prefixes = (self.address[:end] for end in range(len(self.address), 0, -1))
        line = next((f":{self.lines[p]}" for p in prefixes if p in self.lines), "")
        steps = "".join(f" {s + 1}" if isinstance(s, int) else f", {s}" for s in self.address)
        return f"{self.path}{line}" + (f": {steps[2:]}" if steps else "")

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def parse(self, parser: Callable[[object], T]) -> T:
        with self.locating_errors():
            return parser(self.value)

    def parse_each(self, parser: Callable[[object], T], *, of_lists: bool = False) -> list[T]:
        """One value or a list of them, without repeats. With `of_lists`, a value is a list too."""
        items = self.value if isinstance(self.value, list) else [self.value]
        if of_lists and items and not isinstance(items[0], list):
            items = [self.value]
        if not items:
            raise self.error("the list is empty. Give at least one value.")
        with self.locating_errors():
            return list(dict.fromkeys(map(parser, items)))

    def table(self, keys: Collection[str] | None = None) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise self.error(f"expected a table of keys, and found {self.value!r}.")
        children = {key: self._child(key, value) for key, value in self.value.items()}
        for key, child in children.items():
            if keys is not None and key not in keys:
                raise child.error(f"unknown key {key!r}. {suggestion(key, keys)}")
        return children

    def tables(self) -> list["Node"]:
        """The tables of a `[[list]]`, or the one `[table]`."""
        if not isinstance(self.value, list):
            return [self]
        return [self._child(index, value) for index, value in enumerate(self.value)]

    def _child(self, step: str | int, value: object) -> "Node":
        return Node(value, (*self.address, step), self.path, self.lines)


def parse_document(text: str, path: Path) -> Node:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if deep := _DEEP_KEY.search(text):
        number = text.count("\n", 0, deep.start()) + 1
        raise InputError(f"{path}:{number}: a key is over the limit of {MAX_KEY_PARTS} parts.")
    try:
        return Node(tomllib.loads(text), (), path, _index_lines(text))
    except (ValueError, RecursionError) as error:
        found = re.search(r"line (\d+)", str(error))
        place = f"{path}:{found[1]}" if found else path
        line = f" in {text.split(chr(10))[int(found[1]) - 1].strip()[:80]!r}" if found else ""
        raise InputError(
            f"{place}: not valid TOML: {error}{line}. Text goes in straight quotes, "
            'like "bf16" or "8k", and true and false are lower case.'
        ) from None


def _index_lines(text: str) -> dict[Address, int]:
    """tomllib keeps no positions, so this finds headers and keys with regular expressions."""
    lines: dict[Address, int] = {}
    last_index: dict[str, int] = {}
    section: Address = ()

    def steps(dotted: str) -> list[str]:
        return [step.strip().strip("\"'") for step in dotted.split(".", MAX_KEY_PARTS)]

    for number, line in enumerate(text.split("\n"), start=1):
        if header := _HEADER.match(line):
            first, *rest = steps(header[2])
            if header[1] == "[[" and not rest:
                last_index[first] = last_index.get(first, -1) + 1
            section = (first, last_index[first], *rest) if first in last_index else (first, *rest)
            address = section
        elif assignment := _ASSIGNMENT.match(line):
            address = (*section, *steps(assignment[1]))
        else:
            continue
        for end in range(1, len(address) + 1):
            lines.setdefault(address[:end], number)
    return lines
