"""What a peer provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attntune.problem import Problem

Tensors = dict[str, Any]  # a problem's extras, as PyTorch's
# From q, k and v in the problem's four-axis shapes to the output, in any shape. On a backward
# problem autograd runs through it, so it must reshape by views alone.
Forward = Callable[[Any, Any, Any], Any]


class RefusedError(RuntimeError):
    """The peer does not take this problem."""


@dataclass(frozen=True)
class Way:
    """One way to call a peer. `bind` does all planning, which is not timed, or else refuses."""

    name: str
    bind: Callable[[Problem, Tensors], Forward]
    unpaged: bool = False  # whether it is given a contiguous copy of a paged cache


@dataclass(frozen=True)
class Peer:
    """Its time on a problem is that of its fastest way."""

    name: str
    version: str | None = None
    ways: tuple[Way, ...] = ()
    why_missing: str | None = None
    paged_only: bool = False


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise RefusedError(reason)


def refuse_features(problem: Problem, *features: str) -> None:
    for feature in features:
        refuse_if(getattr(problem, feature), f"this interface takes no {feature}")


def has_one_length(problem: Problem) -> bool:
    return not problem.ragged and len(set(problem.key_lengths)) == 1
