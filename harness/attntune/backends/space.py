"""The configs that a study lets the search choose from for one problem."""

import contextlib
import functools
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from attntune.backends import registry
from attntune.backends.backend import Backend
from attntune.backends.base import Config, KnobValue
from attntune.backends.libraries import LIBRARIES
from attntune.backends.user import origin_of
from attntune.errors import InputError, suggestion
from attntune.problem import Problem
from attntune.workloads.study import Case, Restriction, Study, load_study

KnobLists = dict[str, dict[str, tuple[KnobValue, ...]]]  # family -> knob -> values, in order


@dataclass(frozen=True)
class Space:
    knobs: KnobLists
    configs: tuple[Config, ...]  # the legal points
    starts: tuple[Config, ...] = ()  # each family's standard configs
    default: Config | None = None  # the untuned choice, which the study may have ruled out
    why_empty: str | None = None
    shut_out: tuple[str, ...] = ()  # why a family that suits the problem has no legal config


def load_checked_study(file_or_name: str | os.PathLike[str]) -> Study:
    """Also loads the study's backends, and checks its families and knobs."""
    study = load_study(file_or_name)
    for case in study.cases:
        restricted_knobs(case)
    return study


def restricted_knobs(case: Case) -> KnobLists:
    """The backends to search, each with just the knobs that the study mentions."""
    levels, own = _read(case.restrictions)
    names = [*(family.name for family in registry.families_for(case.problem)), *own]
    chosen: KnobLists = {name: {} for name in (*registry.FAMILIES, *own)}
    for level in levels:
        # A study that names only libraries still needs one of our configs for its entry.
        names = [name for name in level.families if name not in LIBRARIES] or names
        for name, lists in level.knobs.items():
            chosen[name] |= lists
    return {name: chosen[name] for name in names}


def libraries_that_may_win(case: Case) -> list[str]:
    """All of them, unless the study lists its families. The others are still raced."""
    listed = [level.families for level in _read(case.restrictions)[0] if level.families]
    return [name for name in LIBRARIES if not listed or name in listed[-1]]


class _Level(NamedTuple):
    """What a study or one of its workloads restricts."""

    families: list[str]
    knobs: KnobLists


@functools.lru_cache(maxsize=64)
def _read(restrictions: tuple[Restriction, ...]) -> tuple[list[_Level], list[str]]:
    """Also gives the names of the study's own backends."""
    own = _own_backends(restrictions[0]) if restrictions else {}
    searched: dict[str, Backend] = {**registry.FAMILIES, **own}
    known = (*searched, *LIBRARIES, registry.ALL_LIBRARIES)

    def named(name: object) -> tuple[str, ...]:
        if name not in known:
            raise InputError(f"There is no kernel family {name!r}. {suggestion(name, known)}")
        return tuple(LIBRARIES) if name == registry.ALL_LIBRARIES else (str(name),)

    levels = []
    for restriction in restrictions:
        groups = restriction.families.parse_each(named) if restriction.families else []
        knobs: KnobLists = {}
        tables = restriction.space.table(searched) if restriction.space else {}
        for name, table in tables.items():
            backend, knobs[name] = searched[name], {}
            for knob, node in table.table(backend.knob_values).items():
                wanted = node.parse_each(functools.partial(backend.parse_knob, knob))
                knobs[name][knob] = tuple(v for v in backend.knob_values[knob] if v in wanted)
        levels.append(_Level([name for group in groups for name in group], knobs))
    return levels, list(own)


@functools.lru_cache(maxsize=64)  # a study's code runs once, however many workloads it has
def _own_backends(restriction: Restriction) -> dict[str, Backend]:
    if (node := restriction.backends) is None:
        return {}
    origins = node.parse_each(lambda given: origin_of(str(given), node.path.parent))
    with node.locating_errors():
        loaded = [backend for origin in origins for backend in registry.register(origin)]
    if len(own := {backend.name: backend for backend in loaded}) < len(loaded):
        raise node.error("two of these backends have the same name. Rename one.")
    return own


def space_of(case: Case, arch: str) -> Space:
    problem = case.problem
    knobs: KnobLists = {}
    reasons, searches = [], []
    for name, restricted in restricted_knobs(case).items():
        backend = registry.backend_named(name)
        reason = backend.why_not_taken(problem, arch) or problem.why_too_large()
        if reason is None:
            knobs[name] = backend.searched_values | restricted
            lists, alike = tuple(knobs[name].items()), backend.specialization(problem, arch)
            searches.append(_Search(backend, lists, alike, problem, arch))
        reasons.append(reason)
    configs, shut_out = _legal_configs(tuple(searches))
    if not configs:
        return Space(knobs, (), why_empty="; ".join(filter(None, (*reasons, *shut_out))))
    starts = tuple(config for each in searches for config in each.backend.starts(problem, arch))
    default = None
    with contextlib.suppress(InputError):  # only a user's backend takes the problem
        default = registry.default_config(problem, arch)
    return Space(knobs, configs, starts, default, shut_out=shut_out)


@dataclass(frozen=True)
class _Search:
    """A backend's part of a space. Those with the same legal configs compare equal."""

    backend: Backend
    lists: tuple[tuple[str, tuple[KnobValue, ...]], ...]
    specialization: Hashable
    problem: Problem = field(compare=False)
    arch: str = field(compare=False)


@functools.lru_cache(maxsize=64)  # so that like problems share one tuple
def _legal_configs(searches: tuple[_Search, ...]) -> tuple[tuple[Config, ...], tuple[str, ...]]:
    """The legal configs, and a reason for each backend that has none."""
    legal: list[Config] = []
    reasons = []
    for each in searches:
        backend, problem, arch = each.backend, each.problem, each.arch
        configs = backend.configs(dict(each.lists))
        own = [config for config in configs if not backend.why_not_legal(config, problem, arch)]
        legal += own
        if not own:
            where = f"{backend.name} at head dim {problem.head_dim}"
            reason = f"{configs[0]} {backend.why_not_legal(configs[0], problem, arch)}"
            reasons.append(f"the study allows no legal config of {where}: {reason}")
    return tuple(legal), tuple(reasons)
