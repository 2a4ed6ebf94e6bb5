"""Random problems round a study's, for `bench --random`. Only their sizes are drawn."""

import bisect
import contextlib
import itertools
import random
from dataclasses import dataclass, replace

from attntune.errors import InputError
from attntune.problem import MAX_DECODE_TOKENS, Op, Problem
from attntune.workloads.keys import with_kept_pairs
from attntune.workloads.study import Study

# A larger problem is drawn again, so that a call takes a few milliseconds at most.
_MAX_FLOPS, _MAX_BYTES = 1.5e12, 3 << 30
_MAX_DRAWS = 100
_SHORTEST = 128  # context or dense sequence
_MAX_DRAFT_TOKENS, _MAX_PREFILLS = 64, 4

Lengths = list[int]


def random_study(study: Study, count: int, seed: int) -> Study:
    """Each of the study's problems lends its heads, types and features to its share by weight."""
    chance, problems = random.Random(seed), [case.problem for case in study.cases]
    sampler = _Sampler(
        chance,
        max(problem.batch for problem in problems),
        max(problem.seqlen for problem in problems),
        max(problem.kv_len for problem in problems),
    )
    # Evenly spaced points give each case its share, which independent draws would only approach.
    ends, offset = list(itertools.accumulate(case.weight for case in study.cases)), chance.random()
    points = ((index + offset) / count * ends[-1] for index in range(count))
    bases = [study.cases[bisect.bisect_left(ends, point)] for point in points]
    chance.shuffle(bases)

    cases = []
    for number, base in enumerate(bases, start=1):
        problem = sampler.near(base.problem)
        name = f"{number:0{len(str(count))}}-{problem.label}"
        cases.append(replace(base, name=name, weight=1.0, problem=problem))
    return replace(study, name=f"{study.name}-seed{seed}", cases=tuple(cases))


@dataclass(frozen=True)
class _Sampler:
    """Draws sizes up to a study's largest, evenly in the logarithm."""

    chance: random.Random
    max_batch: int
    max_queries: int
    max_keys: int

    def near(self, base: Problem) -> Problem:
        """The base itself, if no draw is small enough, or fits its mask."""
        for _ in range(_MAX_DRAWS):
            problem = self._step(base) if base.cached else self._batch(base)
            size_bytes = problem.q_bytes + problem.k_bytes + problem.v_bytes
            if problem.flops <= _MAX_FLOPS and size_bytes <= _MAX_BYTES:
                with contextlib.suppress(InputError):
                    return with_kept_pairs(problem)
        return base

    def _size(self, least: int, most: int) -> int:
        least = min(least, most)
        return int(least * ((most + 1) / least) ** self.chance.random())

    def _lengths(self, batch: int, most: int) -> Lengths:
        """All equal, spread within a factor of four, or one long among short ones."""
        longest = self._size(_SHORTEST, most)
        ratio = self.chance.choices((1, 4, 64), (1, 4, 3))[0]
        least, upper = max(longest // ratio, 1), max(longest // 8, 1) if ratio > 4 else longest
        lengths = [longest, *(self._size(least, upper) for _ in range(batch - 1))]
        self.chance.shuffle(lengths)
        return lengths

    def _queries(self) -> Lengths:
        """Decodes, drafts, a few prefills, or prefills among decodes."""
        batch = self._size(1, self.max_batch)
        kinds = {"decodes": 3, "drafts": 2 * (self.max_queries > 1)}
        if self.max_queries > MAX_DECODE_TOKENS:
            kinds |= {"prefills": 2, "mixed": 3}
        (kind,) = self.chance.choices(list(kinds), list(kinds.values()))
        if kind == "decodes":
            return [1] * batch
        if kind == "drafts":
            tokens = self._size(2, min(self.max_queries, _MAX_DRAFT_TOKENS))
            if self.chance.random() < 0.75:
                return [tokens] * batch
            return [self.chance.randint(1, tokens) for _ in range(batch)]
        count = min(self._size(1, _MAX_PREFILLS), batch)
        budget = self.max_queries // count  # as a server limits a step's tokens
        prefills = [self._size(MAX_DECODE_TOKENS + 1, budget) for _ in range(count)]
        return [1] * (batch - count) * (kind == "mixed") + prefills

    def _step(self, base: Problem) -> Problem:
        """A server's step over a cache. Even queries come with `cu_seqlens_q` half of the time."""
        queries = self._queries()
        contexts = self._lengths(len(queries), self.max_keys)
        keys = [
            new if new > _MAX_DRAFT_TOKENS and self.chance.random() < 0.4 else max(context, new)
            for new, context in zip(queries, contexts, strict=True)
        ]
        ragged = len(set(queries)) > 1 or self.chance.random() < 0.5
        op: Op = "decode" if max(queries) <= MAX_DECODE_TOKENS else "prefill"
        return replace(_resized(base, queries, keys, ragged), op=op, kv_lens=tuple(keys))

    def _batch(self, base: Problem) -> Problem:
        """Without a cache, a problem stays dense or ragged, and square if it was."""
        batch = self._size(1, self.max_batch)
        queries = self._lengths(batch, self.max_queries)
        keys = queries
        if base.key_lengths != base.query_lengths:
            keys = self._lengths(batch, self.max_keys)
            keys = list(map(max, queries, keys)) if base.causal else keys
        return _resized(base, queries, keys, base.ragged)


def _resized(base: Problem, queries: Lengths, keys: Lengths, ragged: bool) -> Problem:
    return replace(
        base,
        op="prefill" if base.op == "decode" else base.op,
        batch=len(queries),
        seqlen=max(queries),
        kv_len=max(keys),
        seqlens=tuple(queries) if ragged else None,
        kv_lens=tuple(keys) if ragged else None,
        tokens=None,
        kept_pairs=None,
    )
