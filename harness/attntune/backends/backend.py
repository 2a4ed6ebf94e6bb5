"""The one interface for whatever computes attention: our kernels, a user's, or another library."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from attntune.backends.base import Config, KnobValue, spell
from attntune.backends.blame import blaming
from attntune.errors import InputError, suggestion
from attntune.problem import FEATURES, Problem
from attntune.workloads.values import SWITCHES

KnobValues = dict[str, tuple[KnobValue, ...]]


class Backend(ABC):
    """Something that computes attention. Subclass it to tune a kernel of your own.

    `attntune new-kernel` writes a working example. In the methods, `knobs` has an attribute for
    each knob, and `arch` is a name such as `"sm_90"`. `problem` has `dtype`, `batch`, `seqlen`,
    `kv_len`, `heads`, `kv_heads`, `head_dim`, `value_dim`, `softmax_scale`, `causal`, `window`,
    `softcap` and `page_size`, with the meanings of `attention()`. Where lengths are on the GPU,
    `seqlen` and `kv_len` are only bounds on them.

    Attributes:
        name: What studies, runs and tables call it. A file may define several backends.
        features: The features that it supports, such as `"causal"`. It gets no problem with any
            other.
        knobs: Each knob's values, in order. They are whole numbers, booleans or strings, with at
            most 200,000 combinations.
        cuda_source: A `.cu` file beside the backend's own file. `build` then returns a
            `CudaKernel`.
        backward: Whether it computes the gradients instead of the output.
        any_strides: Whether its function takes q, k and v that are not contiguous. Their last
            stride is still 1, and their rows are aligned to 16 bytes.
    """

    name: str
    features: Collection[str] = ()
    knobs: Mapping[str, Sequence[KnobValue]] = {}
    cuda_source: str | None = None
    backward = False
    any_strides = False

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        """Returns why it cannot take a problem whose features it supports, or `None` if it can."""
        return None

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        """Returns why these knobs cannot work on the problem, or `None` if they may."""
        return None

    @abstractmethod
    def build(self, knobs: Any, problem: Problem, arch: str) -> Any:
        """Returns a `CudaKernel`, or a function of PyTorch's tensors that launches the kernel.

        The function takes its tensors by name, shaped as `attention()` takes them. If it has a
        parameter `out`, it writes there, which lets the check catch a stray store. If it has `lse`,
        it always writes the LSE too. Otherwise it returns `out` or `(out, lse)`. A backward
        function also takes `out`, `lse` and `d_out`, and writes or returns `dq`, `dk` and `dv`.

        Besides `q`, `k` and `v`, features add these tensors:

        - `alibi` and `sinks` add `alibi_slopes` and `sinks`, as float32 `[heads]`.
        - `ragged` adds `cu_seqlens_q`, and `cu_seqlens_k` unless there is a cache.
        - `cached` adds `kv_lens`, and `page_size` adds `page_table`.
        - `draft_mask` adds `draft_mask`. Such problems are raced, but their calls stay with
          attntune's kernels.

        A backend gets no seed and no scales of 8-bit tensors. So it cannot pass the check with
        dropout, an int8 cache or an e4m3 output. It cannot take a mask or a bias either.

        The function is timed in a CUDA graph, so it must launch on PyTorch's current stream and
        never wait for the GPU. It may compile in `build` or at its first call, for up to 5 minutes.
        To compile ahead, processes that see no GPU call `build`, and then the function on tensors
        without memory. That helps Triton, and any compiler that works without a GPU and has a cache
        on disk.
        """

    # The rest is how attntune asks. A user's backend overrides none of it.

    _files: tuple[Path, ...] = ()  # a user's Python sources, on which exceptions are blamed

    @functools.cached_property
    def knob_values(self) -> KnobValues:
        return {name: tuple(values) for name, values in self.knobs.items()}

    @property
    def searched_values(self) -> KnobValues:
        return self.knob_values

    def knobs_of(self, config: Config) -> Any:
        return SimpleNamespace(**config.knobs)

    def specialization(self, problem: Problem, arch: str) -> Hashable:
        """Problems for which this is equal have the same legal configs, and the same builds."""
        return (problem, arch)

    def why_unsupported(self, features: Collection[str]) -> str | None:
        missing = [FEATURES[name].title for name in features if name not in self.features]
        return f"{self.name} does not support {' or '.join(missing)}" if missing else None

    def why_other_pass(self, backward: bool) -> str | None:
        if self.backward == backward:
            return None
        return f"{self.name} is {'' if self.backward else 'not '}for the backward pass"

    def why_not_taken(self, problem: Problem, arch: str) -> str | None:
        """A sentence that starts with its name, if no config of it computes the problem."""
        reason = self.why_other_pass(problem.op == "backward")
        if reason := reason or self.why_unsupported(problem.features):
            return reason
        if problem.packed_kv and (self.cuda_source or not self.any_strides):
            return f"{self.name} takes only contiguous K and V, and not packed_kv"
        with blaming(self._files):
            reason = self.why_refused(problem, arch)
        return f"{self.name} {reason}" if reason else None

    def why_not_legal(self, config: Config, problem: Problem, arch: str) -> str | None:
        try:
            reason = self.why_infeasible(self.knobs_of(config), problem, arch)
        except Exception:  # entering `blaming` for each of a space's configs would be slow
            with blaming(self._files):
                raise
        return str(reason) if reason else None

    def built(self, config: Config, problem: Problem, arch: str) -> Any:
        with blaming(self._files):
            return self.build(self.knobs_of(config), problem, arch)

    def configs(self, values: KnobValues | None = None) -> list[Config]:
        """Every combination of these values, or of its own, legal or not."""
        values = self.searched_values if values is None else values
        points = itertools.product(*values.values())
        return [Config(self.name, dict(zip(values, point, strict=True))) for point in points]

    def starts(self, problem: Problem, arch: str) -> Sequence[Config]:
        """Where a search begins: by default at the first legal config."""
        legal = (c for c in self.configs() if not self.why_not_legal(c, problem, arch))
        return list(itertools.islice(legal, 1))

    def parse_knob(self, name: str, value: object) -> KnobValue:
        """The declared value that a person's spelling means. Nothing else reaches the compiler."""
        declared = self.knob_values
        if name not in declared:
            raise InputError(f"{self.name} has no knob {name!r}. {suggestion(name, declared)}")
        values = {spell(option).lower(): option for option in declared[name]}
        text = spell(value).strip().lower()
        if isinstance(declared[name][0], bool):
            text = spell(SWITCHES.get(text, text))
        if text not in values:
            raise InputError(f"{name} cannot be {spell(value)!r}. {suggestion(text, values)}")
        return values[text]

    def complete(self, knobs: Mapping[str, object], problem: Problem, arch: str) -> Config:
        """Its first config for the problem, with these knobs changed."""
        changed = {name: self.parse_knob(name, value) for name, value in knobs.items()}
        first = (self.starts(problem, arch) or self.configs())[0]
        return Config(self.name, first.knobs | changed)
