"""The few kernels among which a model's calls choose, so that its first call can load them all.

A compile takes a second, and no later call should stop for one. So lookup offers a model the
kernels that were tuned for its own heads, those of the user's table if they are few, and then those
that do most for all other sizes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from attntune.backends import registry
from attntune.backends.families.estimates import OCTAVE
from attntune.dispatch.lookup import Candidates, Option, near_to, scored
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import KernelSpec
from attntune.problem import MAX_DECODE_TOKENS, Problem, Sizes

KERNELS = 8  # which compile side by side in under 3 s on 8 cores
_LEAST_FOR_OTHER_SIZES = 3
_MOST_QUERY_ROWS = 32  # a variant's, which stands for any more too
# What a further kernel must gain to be worth a compile, in 1 / OCTAVE over all typical sizes. The
# decode family has many that differ little, so one of those must gain 0.3% to 0.7% on average.
_LEAST_GAIN, _LEAST_DECODE_GAIN_BY_ROWS = 5, {8: 120, 16: 120, _MOST_QUERY_ROWS: 260}


def model_of(key: Problem) -> Problem:
    """The key without its sizes, which stands for one kind of layer in a model."""
    return key.resized((1, 1, 1, key.tokens and 1))


def _typical_sizes(key: Problem, query_rows: int) -> Iterator[Sizes]:
    """Sizes spread evenly on a log scale. Prefills avoid the powers of two, which any tile fits."""
    if key.op == "decode":
        queries = 1 if query_rows == 8 else max(query_rows // key.group, 1)
        lengths = (512, 2048, 8192, 65536, 131072)  # the last is a hint under a CUDA graph
        for batch, keys in itertools.product((1, 3, 10, 30, 100), lengths):
            yield (batch, queries, keys, key.tokens and batch * queries)
        for batch in (2, 30) if query_rows == _MOST_QUERY_ROWS else ():
            yield (batch, MAX_DECODE_TOKENS, 8192, key.tokens and batch * MAX_DECODE_TOKENS)
        return
    for batch, length in itertools.product((1, 5, 24), (112, 208, 400, 832, 1600, 3200, 9024)):
        yield (batch, length, length, key.tokens and (batch + 1) * length // 2)
    yield (24, 160, 4000, key.tokens and 24 * 160)
    if key.cached:
        yield (24, 1024, 30000, key.tokens and 1050)
    for length, keys in (
        (40, 30000),
        (320, 8000),
        (1600, 20000),
        *(() if key.causal else ((3200, 96),)),
    ):
        yield (2, length, keys, key.tokens and 2 * length)


def shortlisted(candidates: Candidates, problem: Problem, gpu: GpuKind) -> Candidates:
    """The candidates without the options whose kernels do not make the shortlist."""
    variant, key = problem.variant(gpu.arch), problem.key
    model = model_of(key)

    def kernel_of(option: Option) -> KernelSpec:
        return registry.recipe(option.config, variant).spec

    offered = [each for each in candidates.neighbours if each.option]
    no_better = all(each.last_resort for each in offered)
    chosen = dict.fromkeys(
        kernel_of(each.option)
        for each in offered
        if each.option
        and (each.has_cap or (model_of(each.key) == model and each.last_resort == no_better))
    )

    users = [
        each.option
        for each in offered
        if each.option and each.source and not each.source.is_shipped
    ]
    if len(users_kernels := dict.fromkeys(map(kernel_of, users))) <= KERNELS:
        chosen |= users_kernels

    # How much each kernel loses at each typical size, against the best that lookup knows.
    sizes = [key.resized(each) for each in _typical_sizes(key, variant.query_rows)]
    losses: dict[KernelSpec, list[int]] = defaultdict(lambda: [OCTAVE] * len(sizes))
    for index, sized in enumerate(sizes):
        near = [pair for pair in near_to(candidates, sized, sized) if not pair[1].exact_only]
        rivals = scored(near, candidates.defaults, sized, gpu)
        least = min((score for score, _, _ in rivals), default=0)
        for score, option, _ in rivals:
            own = losses[kernel_of(option)]
            own[index] = min(own[index], score - least)

    # Each family has a default among them, for the sizes that are far from any entry.
    least_losses = [OCTAVE] * len(sizes)
    for family in dict.fromkeys(option.config.family for option in candidates.defaults):
        kernels = [kernel_of(each) for each in candidates.defaults if each.config.family == family]
        if chosen.keys().isdisjoint(kernels):
            chosen[kernels[0]] = None
    for kernel in chosen:
        least_losses = list(map(min, least_losses, losses[kernel]))

    def loss_with(kernel: KernelSpec) -> int:
        is_decode = kernel.file == registry.FAMILIES["decode"].file
        price = _LEAST_DECODE_GAIN_BY_ROWS[variant.query_rows] if is_decode else _LEAST_GAIN
        return sum(map(min, least_losses, losses[kernel])) + price

    for _ in range(max(KERNELS - len(chosen), _LEAST_FOR_OTHER_SIZES)):
        best = min(losses, key=loss_with, default=None)
        if best is None or loss_with(best) > sum(least_losses):
            break
        chosen[best] = None
        least_losses = list(map(min, least_losses, losses[best]))

    return replace(
        candidates,
        neighbours=[
            each._replace(option=None)
            if each.option and kernel_of(each.option) not in chosen
            else each
            for each in candidates.neighbours
        ],
        defaults=[option for option in candidates.defaults if kernel_of(option) in chosen],
    )
