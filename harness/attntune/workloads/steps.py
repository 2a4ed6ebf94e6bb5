"""A server's steps, and a small weighted sample that stands for any number of them."""

import random
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from attntune.problem import MAX_DECODE_TOKENS, PAGE_SIZES, Problem, Sizes, entry_sizes, size_class

MAX_STEPS = 32  # in a study, which a tune then searches all together
# A decode's sizes recur exactly and a mixed step's do not, so a decode is more worth a place.
_DECODE_FAVOUR = 6
_FLOPS_PER_BYTE, _LAUNCH_BYTES = 200, 12_000_000

Lengths = NDArray[np.int64]
Hints = tuple[int, int]  # max_seqlen_q and max_seqlen_k


def rough_cost(read_bytes: int, flops: int) -> float:
    """A figure roughly in proportion to a call's time, for weighting samples and searches."""
    return _LAUNCH_BYTES + read_bytes + flops / _FLOPS_PER_BYTE


def layer_of(problem: Problem) -> Problem:
    """The problem without its sizes."""
    unsized = {"batch": 1, "seqlen": 1, "kv_len": 1, "seqlens": None, "kv_lens": None}
    return replace(problem, op="prefill", tokens=None, **unsized)  # type: ignore[arg-type]


class Step:
    """One layer's call on a ragged batch, with the real lengths."""

    __slots__ = ("cost", "kv_lens", "layer", "q_lens", "sizes")

    def __init__(
        self, layer: Problem, q_lens: Lengths, kv_lens: Lengths, hints: Hints = (0, 0)
    ) -> None:
        """The `hints` are those that a CUDA graph was captured with."""
        self.layer, self.q_lens, self.kv_lens = layer, q_lens, kv_lens
        seqlen, kv_len = max(int(q_lens.max()), hints[0]), max(int(kv_lens.max()), hints[1])
        self.sizes: Sizes = (len(q_lens), seqlen, kv_len, int(q_lens.sum()))

        reach = self._reach
        keys = int(np.minimum(kv_lens, q_lens + reach).sum())
        pairs = int(q_lens @ np.minimum(kv_lens - (q_lens // 2) * layer.causal, reach))
        dims = layer.head_dim + layer.value_dim
        key_bytes = layer.kv_heads * dims * layer.kv_element_bytes
        self.cost = rough_cost(keys * key_bytes, 2 * layer.heads * dims * max(pairs, 0))

    @property
    def _reach(self) -> int:
        """How many keys a query sees at most."""
        return sum(self.layer.sides) + 1

    @staticmethod
    def of(problem: Problem) -> "Step":
        lengths = np.array(problem.query_lengths), np.array(problem.key_lengths)
        return Step(layer_of(problem), *lengths, (problem.seqlen, problem.kv_len))

    @property
    def decodes(self) -> bool:
        return self.layer.cached and self.sizes[1] <= MAX_DECODE_TOKENS

    @property
    def problem(self) -> Problem:
        batch, seqlen, kv_len, tokens = self.sizes
        is_dense = self.decodes and tokens == batch * seqlen  # the table knows both forms as one
        return replace(
            self.layer,
            op="decode" if self.decodes else "prefill",
            batch=batch,
            seqlen=seqlen,
            kv_len=kv_len,
            seqlens=None if is_dense else tuple(self.q_lens.tolist()),
            kv_lens=tuple(self._kept_kv_lens.tolist()),
        )

    @property
    def _kept_kv_lens(self) -> Lengths:
        """Without the pages before a window, which a server has freed and no kernel reads.

        A tune allocates every page of a problem, and many copies of one that reads little.
        """
        unseen = np.maximum(self.kv_lens - self.q_lens - self._reach, 0)
        dropped: Lengths = unseen // PAGE_SIZES[-1] * PAGE_SIZES[-1]
        return self.kv_lens - dropped

    @property
    def name(self) -> str:
        """Such as `mixed-b8-t900-kv3000`: the kind, the batch, its tokens and mean context."""
        batch, longest, _, tokens = self.sizes
        mixed = self.layer.cached and self.q_lens.min() <= MAX_DECODE_TOKENS
        context = self._kept_kv_lens.sum() // max(np.count_nonzero(self.kv_lens), 1)
        words = (
            "decode" if self.decodes else "mixed" if mixed else "prefill",
            f"b{batch}" + (f"-t{tokens}" if tokens != batch else ""),
            f"kv{context}" if self.layer.cached else f"s{longest}",
            f"w{sum(self.layer.window) + 1}" if self.layer.window else "",
        )
        return "-".join(filter(None, words))


WeightedSteps = list[tuple[Step, float]]  # each with the calls that it stands for


@dataclass
class _Group:
    step: Step
    cost: float  # of all its calls


class StepSample:
    """Similar steps form a group, for which one of them stands.

    That one is drawn with a chance in proportion to its share of the group's cost, and is weighted
    to cost as much as the whole group. The sample's weighted time is thus an unbiased estimate of
    the real one, however rough the costs are, and samples can be added to one another.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)
        # The steps of one size class would compete for one choice of the table.
        self._groups: dict[tuple[Problem, Sizes], _Group] = {}

    def add(self, step: Step, calls: float) -> None:
        key = (step.layer, size_class(entry_sizes(step.sizes, keys_are_hinted=True)))
        self._join(self._groups.setdefault(key, _Group(step, 0)), step, calls * step.cost)

    def _join(self, group: _Group, step: Step, cost: float) -> None:
        group.cost += cost
        if self._random.random() * group.cost < cost:
            group.step = step

    def weighted(self, most: int | None = None) -> WeightedSteps:
        """At most `most` steps, the costliest first.

        Each layer keeps a decode and a prefill, even if that makes more.
        """
        groups = [replace(group) for group in self._groups.values()]
        if most is not None and len(groups) > most:
            groups = self._merged(groups, most)
        groups.sort(key=lambda group: -group.cost)
        return [(group.step, group.cost / group.step.cost) for group in groups]

    def _merged(self, groups: list[_Group], most: int) -> list[_Group]:
        """Merges the cheapest group into the nearest of its kind, until `most` are left."""
        numbers: dict[tuple[Problem, bool], int] = {}
        steps = [group.step for group in groups]
        kinds = np.array([numbers.setdefault((s.layer, s.decodes), len(numbers)) for s in steps])
        places = np.log2(np.array([(*step.sizes, step.cost) for step in steps]))
        favour = np.array([_DECODE_FAVOUR if step.decodes else 1 for step in steps])
        costs, kept = favour * [group.cost for group in groups], np.ones(len(groups), bool)
        while np.count_nonzero(kept) > most and np.isfinite(costs[cheapest := costs.argmin()]):
            costs[cheapest] = np.inf
            others = np.flatnonzero(kept & (kinds == kinds[cheapest]))
            if not len(others := others[others != cheapest]):
                continue
            nearest = others[np.abs(places[others] - places[cheapest]).sum(axis=1).argmin()]
            self._join(groups[nearest], groups[cheapest].step, groups[cheapest].cost)
            costs[nearest], kept[cheapest] = favour[nearest] * groups[nearest].cost, False
        return [groups[index] for index in np.flatnonzero(kept)]
