"""What lookup may choose from for a variant: legal configs that have not failed their check."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.dispatch.distance import kind_of, position_of
from attntune.dispatch.entries import LoadedEntry
from attntune.dispatch.lookup import Candidates, Neighbour, Option
from attntune.dispatch.schema import GpuEntries
from attntune.gpu.device import GpuKind
from attntune.problem import Problem, Variant


def legal_config(stored: Config, variant: Variant, causal: bool) -> Config | None:
    resolved = registry.resolve(stored, variant, causal)
    return resolved if isinstance(resolved, Config) else None


def failed_configs(
    parts: Iterable[GpuEntries], variant: Variant, causal: bool
) -> dict[Config, set[Problem]]:
    """Each failed config as it would run this variant, with the keys that it failed on."""
    failed = defaultdict(set)
    for failure in (failure for part in parts for failure in part.failures):
        if config := legal_config(failure.config, variant, causal):
            failed[config].add(failure.problem.key)
    return dict(failed)


def unmet_caps(parts: Iterable[GpuEntries], problem: Problem, gpu: GpuKind) -> Iterator[Neighbour]:
    for part in parts:
        for cap in part.unmet_caps:
            if kind_of(capped := cap.problem.key) == kind_of(problem):
                position = position_of(capped)
                yield Neighbour(position, capped, None, None, cap.max_error, part.gpu != gpu)


def compilable_candidates(
    entries: Sequence[LoadedEntry],
    parts: Sequence[GpuEntries],
    own_table: Path,
    problem: Problem,
    gpu: GpuKind,
    *,
    tuned_only: bool,
) -> Candidates:
    """The candidates of a JSON table. `tuned_only` keeps only those that share an entry's cubin.

    `parts` hold the failures and caps of the user's table, whose file is `own_table`.
    """
    variant, causal, kind = problem.variant(gpu.arch), problem.causal, kind_of(problem)
    features = problem.features
    alike = [part for part in parts if part.gpu.arch == gpu.arch]
    # A GPU that the table does not list borrows its architecture's failures with the entries.
    own_parts = [part for part in alike if part.gpu == gpu]
    applying = own_parts or alike
    failed = failed_configs(applying, variant, causal)
    failed_on = {part.gpu: failed_configs([part], variant, causal) for part in alike}

    entries = [each for each in entries if each.kind == kind and each.gpu.arch == gpu.arch]
    own_keys = {each.key for each in entries if each.gpu == gpu}
    neighbours, unusable, seen = list(unmet_caps(alike, problem, gpu)), [], set()
    for each in entries:
        if (each.gpu, each.key) in seen:
            continue
        seen.add((each.gpu, each.key))
        config = legal_config(each.entry.config, variant, causal)
        cap, borrowed = each.entry.max_error or math.inf, each.gpu != gpu
        if config is None or registry.FAMILIES[config.family].why_unsupported(features):
            if each.why_unusable:
                unusable.append(each)
                if each.entry.max_error:  # no default may take its place
                    neighbours.append(Neighbour(each.position, each.key, None, None, cap, borrowed))
            continue
        recipe, shipped = registry.recipe(config, variant), each.table != own_table
        option: Option | None = Option(config, recipe.plan)
        if tuned_only and (
            each.why_unusable or recipe != registry.recipe(each.config_for(each.key), each.variant)
        ):
            option = None
        # The user's entry was checked on its own problem since its config failed on another.
        failed_keys = failed.get(config) or failed_on.get(each.gpu, {}).get(config)
        if failed_keys and (shipped or each.gpu != gpu or each.key in failed_keys):
            option = None
        fills_gap = each.gpu.sm_count == gpu.sm_count and each.key not in own_keys
        stands_in = fills_gap and (shipped or not own_parts)
        flags = (borrowed, shipped, bool(failed_keys), stands_in)
        neighbours.append(Neighbour(each.position, each.key, each, option, cap, *flags))
    defaults = registry.default_configs(variant, causal, failed, features)
    options = [Option(config, registry.recipe(config, variant).plan) for config in defaults]
    return Candidates(neighbours, options, unusable)
