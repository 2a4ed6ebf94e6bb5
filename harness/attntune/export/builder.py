"""The table holds the newest confirmed winner for each kind of GPU and each problem.

An entry's *key* is its problem as the host sees it in a call:

- Lengths that are only hints, such as a cache's, are rounded up to a power of two. So 3,000 and
  4,000 cached keys share one entry.
- A ragged batch is known by its number of sequences, its total of `tokens` and its longest lengths.
  A ragged decode whose sequences all have as many queries has the key of the dense one.
- The scale, the size of the softcap, the share of dropout and a mask's pattern are not part of the
  key.
- Up to 16 queries a sequence make a decode, unless the problem is backward, has dropout or is in 8
  bits.

Problems of one run that share a key get the winner with the most weight behind it. If any of them
has a `max_error`, only those with the tightest cap count. If those have no winner, the entry stays
as it was.

The newest winner takes the entry in either regime, and lookup ignores the regime, because a call
cannot know how long its load will last. A run says how many entries of the other regime it has
replaced. To keep a table for each regime, give each its own `--results`.

A replayed entry is marked. It never replaces a measured entry, and never hides a faster shipped one
that is within its `max_error`. A disturbed nightly run that keeps the table's config leaves the
entry as it was.

Failed configs:
    A config goes into the table's `failures` for a kind of GPU if it is `wrong`, `crashed` or
    `timed_out` in a tune or a nightly run, or `wrong` in a bench. An interrupted run counts. A
    replay and `bench --against` do not.

    - Every entry with that config is removed, unless the same run or a later one passed the config
      on the entry's own problem. Such an entry then serves only its own key.
    - Lookup does not offer the config on that kind of GPU: not as a neighbour, not from the shipped
      table, and not as a default. If all of a family's standard configs have failed, the next
      family's are the defaults. If nothing is left, the call raises `ValueError`.
    - The config is offered again once it has passed on each problem that it failed on. Tuning such
      a problem tries up to four of its failed configs first.
    - Exports carry the failures. `history.json` has a copy, so the next update restores them to a
      table that lacks them.
"""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.dispatch.schema import (
    UNSAFE_OUTCOMES,
    Entry,
    Evidence,
    Failure,
    GpuEntries,
    Preferred,
    TableFile,
    UnmetCap,
)
from attntune.errors import InputError
from attntune.export.caps import caps_by_key
from attntune.gpu.device import GpuKind
from attntune.problem import Problem
from attntune.store.folder import RunFolder, now
from attntune.store.records import Measurement, ProblemResult, Run


def entries_of(run: Run) -> Iterator[Entry]:
    """A run's table entries. Of problems that share a key, the winner with most weight is taken.

    If some have a max_error, only those with the lowest count, because the others' winners were
    checked on other lengths.
    """
    if run.kind != "tune" or run.status != "complete":
        return
    by_key: dict[Problem, list[tuple[float, Entry]]] = defaultdict(list)
    caps = caps_by_key(run.problems)
    for result in run.problems:
        if (entry := _entry(run, result)) and result.max_error == caps.get(entry.problem):
            by_key[entry.problem].append((result.weight, entry))
    for rivals in by_key.values():
        weights: dict[Config, float] = defaultdict(float)
        for weight, entry in rivals:
            weights[entry.config] += weight
        yield min((e for _, e in rivals), key=lambda e: (-weights[e.config], e.evidence.time_us))


def outvoted(run: Run) -> list[str]:
    """The names of a tune's problems whose shared entry went to another problem's winner."""
    chosen = {entry.problem: entry.config for entry in entries_of(run)}
    own = ((result.name, _entry(run, result)) for result in run.problems)
    return [name for name, e in own if e and chosen.get(e.problem, e.config) != e.config]


def _entry(run: Run, result: ProblemResult) -> Entry | None:
    winner, default, environment = result.fallback or result.winner, result.default, run.environment
    if winner is None or winner.timing is None or winner.relative_error is None:
        return None
    if winner.serves is not None:  # a user's backend, beside which none of ours could run
        return None
    kept = result.incumbent and result.winner and result.incumbent.config == result.winner.config
    if winner.disturbed and kept:
        return None  # lookup already gives this config, and its earlier figures are the better
    evidence = Evidence(
        run=run.id,
        study=run.study,
        measured_at=run.finished_at or run.started_at,
        replayed=run.replayed,
        time_us=winner.timing.time_us,
        noise=winner.timing.noise,
        default_time_us=default.timing.time_us if default and default.timing else None,
        relative_error=winner.relative_error,
        candidates=result.candidates,
        source_hash=environment.source_hashes[winner.config.family],
        nvrtc=environment.nvrtc,
        driver=environment.driver,
        regime=run.regime,
    )
    key, cap = result.problem.key, result.max_error
    versions = environment.source_hashes | {peer.name: peer.version or "" for peer in result.peers}
    preferred = tuple(
        Preferred(
            problem=result.problem,
            config=each.config,
            serves=each.serves,
            run=run.id,
            time_us=each.time_us,
            relative_error=each.relative_error or 0,
            version=versions[each.config.family],
        )
        for each in (result.library, result.winner)
        if each and each.serves
    )
    return Entry(
        problem=key,
        config=winner.config,
        evidence=evidence,
        max_error=cap,
        preferred=preferred or None,
    )


def _with_unraced(entry: Entry, old: Entry, raced: set[str]) -> Entry:
    """A backend that a run left out keeps its place while its time is the better.

    So a night, which races no libraries, does not take their entries away.
    """
    if old.evidence.regime != entry.evidence.regime:
        return entry
    own = entry.preferred or ()
    kept = [
        each
        for each in old.preferred or ()
        if each.config.family not in raced
        and each.time_us < entry.evidence.time_us
        and each.relative_error <= (entry.max_error or math.inf)
    ]
    preferred = tuple(sorted((*own, *kept), key=lambda each: each.time_us))
    return entry.model_copy(update={"preferred": preferred}) if kept else entry


def _order(problem: Problem) -> tuple[object, ...]:
    return tuple((value is not None, value) for value in astuple(problem))


def _current(config: Config, problem: Problem, gpu: GpuKind) -> Config:
    """The config with today's knobs, so that the records of different releases compare."""
    with contextlib.suppress(InputError):
        return registry.modernized(config, problem, gpu.arch)
    return config


class TableBuilder:
    """A table that runs are added to. `ranks` gives the runs' order by their ids."""

    def __init__(self, parts: Iterable[GpuEntries], ranks: Mapping[str, int]) -> None:
        self._ranks = ranks
        self._entries: dict[GpuKind, dict[Problem, Entry]] = defaultdict(dict)
        self._caps: dict[GpuKind, dict[Problem, UnmetCap]] = defaultdict(dict)
        self._failures: dict[GpuKind, dict[tuple[Problem, Config], Failure]] = defaultdict(dict)
        for part in parts:
            self._caps[part.gpu] |= {cap.problem.key: cap for cap in part.unmet_caps}
            for entry in part.entries:
                self._add_entry(part.gpu, entry)
            for each in part.failures:
                index = (each.problem, _current(each.config, each.problem, part.gpu))
                self._failures[part.gpu][index] = each

    def add_winners(self, run: Run) -> None:
        gpu = run.environment.gpu
        raced: dict[Problem, set[str]] = defaultdict(set)
        for result in run.problems:
            raced[result.problem.key] |= {*result.space, *(peer.name for peer in result.peers)}
        for entry in entries_of(run):
            old = self._entries[gpu].get(entry.problem, entry)
            self._add_entry(gpu, _with_unraced(entry, old, raced[entry.problem]))

    def _add_entry(self, gpu: GpuKind, entry: Entry) -> None:
        """The newer entry stays, except that a measured one always beats a replayed one."""
        key, new = entry.problem.key, entry.evidence
        old = self._entries[gpu].setdefault(key, entry).evidence
        if old.replayed if old.replayed != new.replayed else self._follows(new, old):
            self._entries[gpu][key] = entry

    def _follows(self, new: Evidence, old: Evidence) -> bool:
        if new.run in self._ranks and old.run in self._ranks:
            return self._ranks[new.run] >= self._ranks[old.run]
        return new.measured_at > old.measured_at or old.measured_at > now()

    def add_checks(self, folder: RunFolder, run: Run) -> None:
        """Records the configs that failed in the run, and forgets those that passed again.

        A config has to pass on the problem that it failed on: many faults show only at some sizes.
        """
        gpu, rank = run.environment.gpu, self._ranks[run.id]
        failures, passed, failed = self._failures[gpu], set(), {}
        watched = {problem for problem, _ in failures}
        counts = not run.replayed and run.kind != "against"  # which tests an edit in progress
        for problem, each in _checks(folder, run, watched) if counts else ():
            if each.outcome == "ok" and problem in watched:
                passed.add((problem, _current(each.config, problem, gpu)))
            elif each.outcome in UNSAFE_OUTCOMES:
                failed[problem, _current(each.config, problem, gpu)] = Failure(
                    problem=problem,
                    config=each.config,
                    outcome=each.outcome,
                    run=run.id,
                    measured_at=run.finished_at or run.started_at,
                )
        for index in passed - failed.keys():
            if index in failures and self._ranks.get(failures[index].run, -1) < rank:
                del failures[index]
        self._failures[gpu] = failed | failures

    def withdraw_failed(self) -> None:
        """Removes each entry whose config has failed, unless it has passed on the entry's own
        problem since. A cap outlasts its entry, so that no default takes the entry's place.
        """
        for gpu, failures in self._failures.items():
            by_config = defaultdict(list)
            for (_, config), failure in failures.items():
                by_config[config].append(failure)

            def has_failed(config: Config, key: Problem, checked_in: str | None) -> bool:
                checked = self._ranks.get(checked_in or "", -1)
                return any(
                    failure.problem.key == key or self._ranks.get(failure.run, -1) > checked
                    for failure in by_config.get(_current(config, key, gpu), ())  # noqa: B023
                )

            for key, entry in list(self._entries[gpu].items()) if failures else ():
                listed, evidence = entry.preferred or (), entry.evidence
                sound = tuple(each for each in listed if not has_failed(each.config, key, each.run))
                if sound != listed:
                    self._entries[gpu][key] = entry.model_copy(update={"preferred": sound or None})
                if has_failed(entry.config, key, None if evidence.replayed else evidence.run):
                    del self._entries[gpu][key]
                    if entry.max_error:
                        self._caps[gpu][key] = UnmetCap(problem=key, max_error=entry.max_error)

    def table(self) -> TableFile:
        parts = []
        for gpu in sorted({*self._entries, *self._failures, *self._caps}, key=astuple):
            entries, caps = self._entries[gpu], self._caps[gpu]
            part = GpuEntries(
                gpu=gpu,
                entries=[entries[key] for key in sorted(entries, key=_order)],
                failures=sorted(self._failures[gpu].values(), key=lambda f: (f.run, str(f.config))),
                unmet_caps=[caps[key] for key in sorted(caps.keys() - entries.keys(), key=_order)],
            )
            parts += [part] if part.entries or part.failures or part.unmet_caps else []
        return TableFile(gpus=parts)


def _checks(
    folder: RunFolder, run: Run, watched: set[Problem]
) -> Iterator[tuple[Problem, Measurement]]:
    """Every failed measurement of the run, and at least the passed ones of the watched problems."""
    problems = {result.name: result.problem for result in run.problems}
    for result in run.problems:
        raced = (result.winner, result.default, result.incumbent, result.retimed, result.fallback)
        yield from ((result.problem, each) for each in raced if each)
    names = {name for name, problem in problems.items() if problem in watched}
    try:
        for trial in folder.failures(and_all_of=names):
            if trial.problem in problems:
                yield problems[trial.problem], trial
    except InputError as error:
        logging.getLogger("attntune").warning("%s Its failed configs may be missed.", error)
