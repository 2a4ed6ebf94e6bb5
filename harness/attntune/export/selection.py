"""Narrowing an export to some studies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from attntune.dispatch.schema import Entry, GpuEntries, TableFile
from attntune.errors import InputError, suggestion
from attntune.gpu.device import GpuKind
from attntune.problem import Problem
from attntune.store.records import Run
from attntune.workloads.study import Study, find_study, load_study

_JOINT = " + "  # between the names of a night's studies


@dataclass(frozen=True)
class Studies:
    """An entry belongs to a study if that has its problem, whichever run tuned it last."""

    names: frozenset[str]
    loaded: tuple[Study, ...]

    @staticmethod
    def named(given: Sequence[str], known: set[str]) -> "Studies":
        """Each is the name in a run or an entry, or else a file or a shipped study."""
        known = {name for joined in known for name in (joined, *joined.split(_JOINT))}
        loaded = []
        for name in set(given) - known:
            try:
                find_study(name)
            except InputError:
                raise InputError(
                    f"--study {name!r} is no file, and no run has that name. "
                    f"{suggestion(name, sorted(known))}"
                ) from None
            loaded.append(load_study(name))
        return Studies(frozenset((*given, *(study.name for study in loaded))), tuple(loaded))

    def has_run(self, run: Run) -> bool:
        return not self.names.isdisjoint((run.study, *run.study.split(_JOINT)))

    def _keys(self, gpu: GpuKind, runs: Sequence[Run]) -> set[Problem]:
        keys = {case.problem.key for study in self.loaded for case in study.for_gpu(gpu).cases}
        for run in filter(self.has_run, runs):
            prefixes = ("",) if run.study in self.names else tuple(f"{n}/" for n in self.names)
            keys |= {r.problem.key for r in run.problems if r.name.startswith(prefixes)}
        return keys

    def of_table(self, table: TableFile, runs: Sequence[Run]) -> TableFile:
        keys = {part.gpu: self._keys(part.gpu, runs) for part in table.gpus}
        return filtered(
            table, lambda gpu, e: e.problem.key in keys[gpu] or e.evidence.study in self.names
        )


def filtered(table: TableFile, keep: Callable[[GpuKind, Entry], bool]) -> TableFile:
    parts = (
        GpuEntries(gpu=part.gpu, entries=[e for e in part.entries if keep(part.gpu, e)])
        for part in table.gpus
    )
    return TableFile(gpus=[part for part in parts if part.entries])
