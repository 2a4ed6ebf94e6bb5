"""What the backends for other libraries have in common."""

import fnmatch
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from attntune.backends.backend import Backend
from attntune.backends.base import Config
from attntune.backends.blame import first_line
from attntune.backends.functions import Function
from attntune.errors import BackendError
from attntune.problem import MAX_HEAD_DIM, Problem

# Every library has these. One that is given `quantize` computes in 16 bits, which is allowed.
COMMON_FEATURES = ("grouped", "causal", "scale", "quantize", "cached", "page_size")


class Library(Backend):
    """`build` gives its forward pass, for a race. A backward one is autograd's through that."""

    any_strides = True
    modules: tuple[str, ...]  # the first that is installed is used
    distributions: tuple[str, ...]  # that give its version
    remedy: str  # if it is not installed

    def why_other_pass(self, backward: bool) -> str | None:
        """Here `backward` says that it has both passes."""
        return f"{self.name} has no backward pass" if backward and not self.backward else None

    def is_relevant(self, problem: Problem) -> bool:
        """Whether a race lists it, if only to say why it was not timed."""
        return True

    @functools.cached_property
    def _installed(self) -> str | None:
        roots = {name.partition(".")[0]: name for name in self.modules}
        found = (root for root in roots if root in sys.modules or importlib.util.find_spec(root))
        return roots.get(next(found, ""))

    @property
    def why_missing(self) -> str | None:
        """As far as can be told without importing it."""
        if not ("torch" in sys.modules or importlib.util.find_spec("torch")):
            return "needs PyTorch; run `pip install torch`"
        return None if self._installed else f"not installed; {self.remedy}"

    @functools.cached_property
    def module(self) -> ModuleType:
        if reason := self.why_missing:
            raise BackendError(reason)
        try:
            if importlib.import_module("torch").cuda.is_available():
                return importlib.import_module(self._installed or "")
        except Exception as error:  # a broken install can raise anything
            raise BackendError(f"does not load ({first_line(error)}); {self.remedy}") from None
        raise BackendError("PyTorch cannot use a GPU")

    def version(self) -> str:
        """Imports it. A table's entry holds only for the version that was checked."""
        module = self.module
        for name in self.distributions:
            for installed in importlib.metadata.distributions(name=name):
                return f"{name} {installed.version}"
        return module.__name__

    def label(self, config: Config) -> str:
        """Its name, and the knobs that are off their first values, such as fa3-paged-splits32."""
        words = [self.name]
        for knob, value in config.knobs.items():
            if value != self.knob_values.get(knob, (None,))[0]:
                word = knob if value is True else f"{knob}{value}"
                words.append(value if isinstance(value, str) else word)
        return "-".join(words)

    def is_left_out(self, config: Config, patterns: Sequence[str]) -> bool:
        label = self.label(config)
        return any(fnmatch.fnmatch(label, p + end) for p in patterns for end in ("", "-*"))

    def takes_pages(self, knobs: Any) -> bool:
        """If not, a race gives it a contiguous copy of a paged cache."""
        return True

    def untimed(self, problem: Problem, tensors: dict[str, Any]) -> dict[str, Any]:
        """A race's tensors, after any conversions that the library's users would not repeat."""
        return tensors

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> Function | None:
        """A function that returns these results for `attention()`, or None if it has none."""
        return self.build(knobs, problem, arch) if results == ("out",) else None


class LastResort(Library):
    """One that races only where FlashAttention cannot, and that takes no calls of `attention()`."""

    def is_relevant(self, problem: Problem) -> bool:
        is_wide = problem.head_dim > MAX_HEAD_DIM and problem.served_as != "decode"
        return bool(problem.mask or problem.bias) or (is_wide and not problem.cached)

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if not self.is_relevant(problem):
            return (
                f"is raced only with a mask or a bias, or in a prefill past head dim {MAX_HEAD_DIM}"
            )
        return super().why_refused(problem, arch)

    def version(self) -> str:
        return f"torch {self.module.__version__}"

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> None:
        """A call would have to compile, or to switch SDPA for the whole process."""


def may_serve_calls(problem: Problem) -> bool:
    """Whether a library that passes the check on this problem also keeps our other promises.

    With lengths on the GPU it would not: libraries trust `max_seqlen`, which for us is a hint, and
    read past a sequence's end. Their dropout masks and 8-bit rounding are their own. A race
    with one mask or bias says nothing of another.
    """
    p = problem
    return not (p.ragged or p.cached or p.dropout or p.e4m3 or p.mask or p.bias)


def has_one_length(problem: Problem) -> bool:
    return not problem.ragged and set(problem.key_lengths) == {problem.kv_len}


def output_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result
