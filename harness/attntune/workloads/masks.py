"""A study names a mask by one of these patterns, as in `mask = "documents(12)"`.

A problem's FLOPs count the pairs that its mask keeps. Its bytes count any bias and every key, kept
or not. No time includes building the mask.

The host never sees what a call's mask keeps. So all patterns of one shape share a table entry, as
do biases with different axes. For the same reason, a recorded study has `padding(0.5)` and
`"1,h,q,k"` in their place: edit those to match your program.
"""

import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from attntune.errors import InputError, suggestion
from attntune.problem import Problem
from attntune.workloads import values

# The tuner's check reads a mask as booleans, so these bound its memory and the time to count it.
MAX_BOOLEANS, MAX_ROWS = 1 << 32, 1 << 24
_BOOLEANS_AT_ONCE = 1 << 24
_SMALLEST_BLOCK = 16

Indices = Any  # NumPy's arrays, or PyTorch's tensors


def _share(text: str) -> float:
    if not 0 < (share := values.fraction(text)) <= 1:
        raise InputError(f"{text!r} is not a share above 0 and up to 1. Write it like 0.2 or 20%.")
    return share


def _count_from_zero(text: str) -> int:
    return 0 if text.strip() == "0" else values.count(text)


def _uniform(count: int) -> NDArray[np.float64]:
    """From 0 to 1. Python's generator gives the same numbers in every version, unlike NumPy's."""
    return np.frombuffer(random.Random(0).randbytes(4 * count), "<u4").astype(np.float64) / 2**32


class Pattern(ABC):
    """A pattern at one problem's sizes. As for `causal`, query i sits at key i + kv_len - q_len."""

    example: ClassVar[str]
    parameters: ClassVar[tuple[Callable[[str], Any], ...]]

    def __init__(self, problem: Problem, *arguments: Any) -> None:
        self.problem, self.shift = problem, problem.kv_len - problem.seqlen
        self.shape: tuple[int, ...] = self._shape()
        self._require_within_limits()
        self.tables = SimpleNamespace()  # the arrays that `keeps` looks things up in
        self._set_up(*arguments)

    def _shape(self) -> tuple[int, ...]:
        return (1, 1, self.problem.seqlen, self.problem.kv_len)

    def _require_within_limits(self) -> None:
        if math.prod(self.shape) > MAX_BOOLEANS or self.shape[0] * self.problem.seqlen > MAX_ROWS:
            raise InputError(
                f"a study's mask is limited to {MAX_BOOLEANS:,} pairs and {MAX_ROWS:,} queries. "
                "Tune it at a shorter length."
            )

    @abstractmethod
    def _set_up(self, *arguments: Any) -> None: ...

    @abstractmethod
    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        """The rule, for NumPy or, given `tables` as tensors, for FlexAttention."""

    @abstractmethod
    def _kept_below(self, i: Indices, j: Indices) -> Any:
        """How many of the keys below j each query keeps, with any other axes in front."""

    def pairs(self) -> int:
        """Those that the pattern, `causal` and `window` all keep, as `Problem.pairs` counts."""
        problem, i = self.problem, np.arange(self.problem.seqlen)
        left, right = problem.sides
        begin, end = (
            (i + self.shift + side).clip(0, problem.kv_len) for side in (-left, right + 1)
        )
        kept = self._kept_below(i, end) - self._kept_below(i, begin)
        if not kept.any():
            raise InputError(f"the mask {problem.mask} leaves no query any key.")
        return max(int(kept.sum()) * problem.batch // math.prod(self.shape[:2]), 1)

    def pieces(self) -> Iterator[NDArray[np.bool_]]:
        """The booleans of `shape` in their order, some rows at a time."""
        batch, heads, rows, columns = self.shape
        step, j = max(_BOOLEANS_AT_ONCE // columns, 1), np.arange(columns, dtype=np.int32)
        for b, h, band in np.ndindex(batch, heads, -(-rows // step)):
            i = np.arange(band * step, min((band + 1) * step, rows), dtype=np.int32)[:, None]
            yield np.broadcast_to(self.keeps(self.tables, b, h, i, j), (len(i), columns))


class Documents(Pattern):
    """So many documents of uneven lengths are packed together. A query sees only its own."""

    example, parameters = "documents(12)", (values.count,)

    def _set_up(self, *arguments: int) -> None:
        (count,), keys = arguments, self.problem.kv_len
        if count > keys:
            raise InputError(f"{count:,} documents do not fit in {keys:,} keys.")
        shares = np.cumsum(0.25 + _uniform(count))
        ends = np.rint(shares / shares[-1] * (keys - count)).astype(int) + np.arange(1, count + 1)
        self._bounds = np.concatenate(([0], ends))
        self.tables.of_key = np.repeat(np.arange(count, dtype=np.int32), np.diff(self._bounds))
        positions = (np.arange(self.problem.seqlen) + self.shift).clip(0)
        self.tables.of_query = self.tables.of_key[positions]

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        return tables.of_query[i] == tables.of_key[j]

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        document = self.tables.of_query[i]
        return j.clip(self._bounds[document], self._bounds[document + 1]) - self._bounds[document]


class Prefix(Pattern):
    """A query sees the first so many keys, and those up to itself. `prefix(0)` is a causal mask."""

    example, parameters = "prefix(1000)", (_count_from_zero,)

    def _set_up(self, *arguments: int) -> None:
        self._length = min(arguments[0], self.problem.kv_len)

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        return (j < self._length) | (j <= i + self.shift)

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        return np.minimum(j, np.maximum(self._length, i + self.shift + 1))


class Neighbourhood(Pattern):
    """The keys are the pixels of an image, here 128 wide.

    A query sees a square round itself, here 13 x 13, which is moved inside at the edges.
    """

    example, parameters = "neighbourhood(128, 13)", (values.count, values.count)

    def _set_up(self, *arguments: int) -> None:
        self._width, self._side = width, side = arguments
        self._height, rest = divmod(self.problem.kv_len, width)
        if rest or side > min(width, self._height):
            raise InputError(
                f"{self.problem.kv_len:,} keys are no image that is {width:,} wide and holds a "
                f"square of {side:,}."
            )
        # Looked up, since FlexAttention has no `clip` on FlashAttention-4's kernels.
        y, x = np.divmod(np.arange(self.problem.seqlen, dtype=np.int32) + self.shift, width)
        self.tables.top = (y - side // 2).clip(0, self._height - side)
        self.tables.left = (x - side // 2).clip(0, width - side)

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        top, left, y, x = tables.top[i], tables.left[i], j // self._width, j % self._width
        return (y >= top) & (y < top + self._side) & (x >= left) & (x < left + self._side)

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        top, left, side = self.tables.top[i], self.tables.left[i], self._side
        y, x = np.divmod(j, self._width)
        in_own_row = (y >= top) * (y < top + side) * (x - left).clip(0, side)
        return (y - top).clip(0, side) * side + in_own_row


class Blocks(Pattern):
    """Keeps a random share of the square blocks, here 128 x 128, and those on the diagonal."""

    example, parameters = "blocks(20%, 128)", (_share, values.count)

    def _set_up(self, *arguments: Any) -> None:
        share, self._size = arguments
        if self._size < _SMALLEST_BLOCK:
            raise InputError(f"a block has a side of at least {_SMALLEST_BLOCK}.")
        down, across = (size // self._size + 1 for size in self.shape[2:])
        self.tables.kept = kept = _uniform(down * across).reshape(down, across) < share
        rows = np.arange(down)
        kept[rows, (rows + self.shift // self._size).clip(0, across - 1)] = True

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        return tables.kept[i // self._size, j // self._size]

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        kept, at = self.tables.kept, (i // self._size, j // self._size)
        return (kept.cumsum(1) - kept)[at] * self._size + kept[at] * (j % self._size)


class Padding(Pattern):
    """Each sequence keeps its first keys: a random number of them, from this share up to all."""

    example, parameters = "padding(50%)", (_share,)

    def _shape(self) -> tuple[int, ...]:
        return (self.problem.batch, 1, 1, self.problem.kv_len)

    def _set_up(self, *arguments: float) -> None:
        shares = arguments[0] + (1 - arguments[0]) * _uniform(self.problem.batch)
        self.tables.lengths = np.ceil(shares * self.problem.kv_len).astype(np.int32)

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        return j < tables.lengths[b]

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        return np.minimum(j, self.tables.lengths[:, None])


class File(Pattern):
    """The booleans that `numpy.save` wrote, which broadcast as in a call.

    The path is relative to the study's folder.
    """

    example, parameters = "file(mask.npy)", (str.strip,)

    def _set_up(self, *arguments: str) -> None:
        (path,), p = arguments, self.problem
        try:
            kept = np.lib.format.open_memmap(path, mode="r")
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, EOFError, OverflowError, TokenError):
            raise InputError(
                f"{path} is no .npy file of booleans, or is damaged. Write it with numpy.save."
            ) from None
        self.shape = (1,) * (4 - kept.ndim) + kept.shape
        scores = (p.batch, p.heads, p.seqlen, p.kv_len)
        sizes = zip(self.shape, scores, strict=False)
        if kept.dtype != bool or kept.ndim > 4 or any(n not in (1, whole) for n, whole in sizes):
            raise InputError(
                f"{path} holds {kept.dtype} {kept.shape}. It needs booleans that broadcast to "
                f"{scores}, which is [batch, heads, seqlen, kv_len]."
            )
        self._require_within_limits()
        self.tables.kept = np.asarray(kept).reshape(self.shape)

    def keeps(self, tables: Any, b: Indices, h: Indices, i: Indices, j: Indices) -> Any:
        return tables.kept[
            tuple(x * (n > 1) for x, n in zip((b, h, i, j), self.shape, strict=True))
        ]

    def _kept_below(self, i: Indices, j: Indices) -> Any:
        kept = np.broadcast_to(self.tables.kept, (*self.shape[:2], len(i), self.problem.kv_len))
        return np.array([np.count_nonzero(kept[:, :, row, : j[row]]) for row in i])


PATTERNS: dict[str, type[Pattern]] = {
    kind.example.partition("(")[0]: kind
    for kind in (Documents, Prefix, Neighbourhood, Blocks, Padding, File)
}


def _parsed(text: str) -> tuple[str, list[Any]]:
    name, bracket, rest = text.strip().partition("(")
    name = name.strip().lower().replace("neighborhood", "neighbourhood")
    if name == "causal":
        raise InputError('write causal = true or, for the same as a mask, "prefix(0)".')
    if name not in PATTERNS:
        raise InputError(f"{text!r} is not a mask pattern. {suggestion(name, PATTERNS)}")
    kind = PATTERNS[name]
    parts = [rest[:-1]] if kind is File else re.split(r"[,;]", rest[:-1])
    if not (bracket and rest.endswith(")")) or len(parts) != len(kind.parameters):
        raise InputError(f'{text!r} does not have the form of "{kind.example}".')
    return name, [parse(part) for parse, part in zip(kind.parameters, parts, strict=True)]


def spelled(value: object) -> str | None:
    """One of the mask patterns, or `"none"`."""
    # All spellings of a pattern give the same text, so that equal problems compare equal.
    if values.is_off(value):
        return None
    name, arguments = _parsed(str(value))
    return f"{name}({', '.join(map(str, arguments))})"


def beside(mask: str, study: Path) -> str:
    """A file's path counts from its study's folder."""
    name, arguments = _parsed(mask)
    if name != "file":
        return mask
    return f"file({(study.parent / Path(arguments[0]).expanduser()).absolute()})"


def pattern_of(problem: Problem) -> Pattern:
    name, arguments = _parsed(problem.mask or "")
    return PATTERNS[name](problem, *arguments)
