"""Which kernels an exported folder holds for a GPU, and which variants each serves."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.backends.families.family import Recipe
from attntune.backends.registry import default_configs
from attntune.dispatch.candidates import failed_configs, legal_config
from attntune.dispatch.entries import LoadedEntry
from attntune.dispatch.manifest import ExportedKernel, GpuKernels, Route, cubin_name
from attntune.dispatch.schema import GpuEntries
from attntune.errors import InputError
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.problem import COMPILED, Op, Variant

_USUAL_PAGE_SIZE = 16
# (op, grouped, query rows): every combination that a call's sizes can give
_SIZE_CLASSES: tuple[tuple[Op, bool, int], ...] = (
    ("prefill", False, 32),
    ("prefill", True, 32),
    ("decode", False, 8),
    ("decode", False, 16),
    ("decode", True, 8),
    ("decode", True, 16),
    ("decode", True, 32),
)


def _siblings(tuned: Variant, page_sizes: Iterable[int]) -> Iterator[Variant]:
    """The variants with the tuned one's type, dims and features, in each layout and size."""
    layouts = [(True, None), *((True, size) for size in page_sizes)]
    if not (tuned.has("window") or tuned.kv_dtype):
        layouts.insert(0, (False, None))
    never_cached = tuned.eight_bit or tuned.has("dropout") or tuned.op == "backward"
    if tuned.has("mask", "bias"):  # which are for dense batches alone
        layouts, never_cached = layouts[:1], True
    for (variable, page_size), (op, grouped, rows) in itertools.product(layouts, _SIZE_CLASSES):
        if never_cached and (page_size or op == "decode"):
            continue
        yield replace(
            tuned,
            op=tuned.op if never_cached else op,
            accumulate="fp32" if page_size else tuned.accumulate,  # a paged call cannot ask
            variable_lengths=variable,
            page_size=page_size,
            grouped=grouped,
            query_rows=rows,
        )


def _cubin_class(variant: Variant) -> tuple[object, ...]:
    """Variants that differ in this never share a cubin."""
    types = (variant.dtype, variant.kv_dtype, variant.quantize, variant.head_dim, variant.value_dim)
    return (*types, variant.page_size, variant.features)


def _kind_fields(v: Variant) -> tuple[object, ...]:
    features = [name for name in v.features if not COMPILED[name].shares_configs]
    return (v.op, v.head_dim, v.value_dim, v.accumulate, v.kv_dtype, v.quantize, features)


def _may_be_neighbours(one: Variant, other: Variant) -> bool:
    """Whether their problems can be of one `kind_of`."""
    same_layout = one.op == "decode" or one.variable_lengths == other.variable_lengths
    return same_layout and _kind_fields(one) == _kind_fields(other)


def plan_kernels(
    part: GpuEntries, source: Path, *, all_fallbacks: bool
) -> tuple[GpuKernels, dict[str, KernelSpec]]:
    """A GPU's kernels and routes, and what to compile, by file name. `source` is for messages."""
    numbers: dict[tuple[Config, Recipe], int] = {}
    most_fallbacks = None if all_fallbacks else 1

    def number_of(config: Config, variant: Variant) -> int:
        return numbers.setdefault((config, registry.recipe(config, variant)), len(numbers))

    entries = [LoadedEntry(source, part.gpu, entry) for entry in part.entries]
    if reason := next(filter(None, (each.why_unusable for each in entries)), None):
        raise InputError(f"{reason.replace('Ignored', 'Cannot export', 1)} Tune it again.")
    entry_kernels = [number_of(each.config_for(each.key), each.variant) for each in entries]
    tuned = dict(numbers)
    alike = defaultdict(set)
    for each in entries:
        alike[_cubin_class(each.variant)].add(each.config_for(each.key))

    restricted = [(n, e) for n, e in enumerate(entries) if e.entry.max_error or part.failures]
    own = dict.fromkeys(each.variant for each in entries)
    page_sizes = sorted({v.page_size for v in own if v.page_size}) or [_USUAL_PAGE_SIZE]
    routes = []
    for variant in dict.fromkeys(itertools.chain(*(_siblings(v, page_sizes) for v in own))):
        if all(registry.why_unsuited(family, variant) for family in registry.FAMILIES.values()):
            continue
        failed = {causal: failed_configs([part], variant, causal) for causal in (False, True)}
        serving = (
            tuned.get((config, registry.recipe(config, variant)))
            for config in alike[_cubin_class(variant)]
            if legal_config(config, variant, False)
        )
        usable = sorted(number for number in serving if number is not None)
        fallbacks, causal_fallbacks = (
            [
                number_of(config, variant)
                for config in default_configs(variant, causal, failed[causal])[:most_fallbacks]
            ]
            for causal in (False, True)
        )
        capped, exact_only = [], []
        for number, each in restricted:
            if not _may_be_neighbours(each.variant, variant):
                continue
            if (config := legal_config(each.entry.config, variant, each.key.causal)) is None:
                continue
            # No fallback may stand in for a capped entry, so it gets a cubin for every variant.
            if each.entry.max_error and entry_kernels[number] not in usable:
                capped.append((number, number_of(config, variant)))
            if config in failed[each.key.causal]:
                exact_only.append(number)
        routes.append(
            Route(
                variant=variant,
                tuned=usable,
                fallbacks=fallbacks,
                causal_fallbacks=causal_fallbacks,
                capped=capped,
                exact_only=exact_only,
            )
        )

    names = {recipe.spec: cubin_name(shipped_tree(), recipe.spec) for _, recipe in numbers}
    kernels = [
        ExportedKernel(config=config, cubin=names[recipe.spec], plan=recipe.plan)
        for config, recipe in numbers
    ]
    planned = GpuKernels(
        gpu=part.gpu,
        kernels=kernels,
        routes=routes,
        entry_kernels=entry_kernels,
    )
    return planned, {name: spec for spec, name in names.items()}
