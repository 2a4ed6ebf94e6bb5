"""`DispatchTable`: a file of entries over the shipped one, or an exported folder."""

import functools
import logging
import os
import shlex
import uuid
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from attntune import paths
from attntune.backends import registry
from attntune.backends.base import Config
from attntune.backends.user import origin_of
from attntune.dispatch import manifest
from attntune.dispatch.candidates import compilable_candidates, legal_config
from attntune.dispatch.distance import MAX_DISTANCE, distances, kind_of, position_of
from attntune.dispatch.entries import LoadedEntry
from attntune.dispatch.export_folder import ExportFolder, read_export_folder
from attntune.dispatch.loading import load_helpers, load_kernels, without_slow_kernels
from attntune.dispatch.lookup import Candidates, Choice, look_up
from attntune.dispatch.preferred import has_same_options, has_same_sizes
from attntune.dispatch.schema import Entry, Preferred, TableFile, read_table_file
from attntune.dispatch.shortlist import model_of, shortlisted
from attntune.errors import InputError, StrictError
from attntune.gpu.device import Device, GpuKind, current_ordinal, open_device
from attntune.problem import Problem, Sizes, entry_sizes, size_class


def _hides_faster_entry(entry: Entry, beneath: Entry | None) -> bool:
    """Whether a replayed entry would hide a faster measured one, which its recording may lack."""
    if beneath is None or beneath.evidence.replayed:
        return False
    if beneath.evidence.regime != entry.evidence.regime:
        return False
    if entry.max_error and beneath.evidence.relative_error > entry.max_error:
        return False
    alike = entry.config.knobs.items() <= beneath.config.knobs.items()  # but for newer knobs
    return not alike and beneath.evidence.time_us < entry.evidence.time_us


class DispatchTable:
    """The tuned configs that `attention(table=...)` chooses from. Get one with `load`.

    Example:
        table = attntune.DispatchTable.load("deploy/", strict=True)
        table.warm_up()  # before the first request, or any graph capture
        out = attntune.attention(q, k, v, causal=True, table=table)

    Attributes:
        path: The file or folder that it was read from.
    """

    def __init__(
        self,
        path: Path,
        contents: TableFile,
        below: "DispatchTable | None",
        *,
        strict: bool = False,
        folder: ExportFolder | None = None,
    ) -> None:
        self.path, self._strict, self._folder = path, strict, folder
        self._parts = contents.gpus
        self._own_gpus = [part.gpu for part in contents.gpus]
        self._candidates: dict[tuple[object, ...], Candidates] = {}
        self._compiled: set[tuple[object, ...]] = set()  # those candidates that have no slow kernel
        self._loaded: set[tuple[object, ...]] = set()  # those whose kernels are on a device
        # The runtime keeps its plans and prepared calls here, so they are freed with the table.
        self._plans: OrderedDict[object, Any] = OrderedDict()
        self._calls: OrderedDict[object, Any] = OrderedDict()
        self._preferred_calls: OrderedDict[object, Any] = OrderedDict()
        self._handle = uuid.uuid4().hex
        live_tables[self._handle] = self
        own = (LoadedEntry(path, part.gpu, e) for part in contents.gpus for e in part.entries)
        beneath = below._entries if below else []
        measured = {(each.gpu, each.entry.problem): each.entry for each in beneath}
        kept = (
            each
            for each in own
            if not each.entry.evidence.replayed
            or not _hides_faster_entry(each.entry, measured.get((each.gpu, each.entry.problem)))
        )
        self._entries: list[LoadedEntry] = [*kept, *beneath]

    @functools.cached_property
    def _tuned_sizes(self) -> frozenset[Sizes]:
        caps = (cap.problem.key for part in self._parts for cap in part.unmet_caps)
        return frozenset(key.sizes for key in (*(each.key for each in self._entries), *caps))

    @functools.cached_property
    def _preferring(self) -> dict[tuple[GpuKind, Problem], list[LoadedEntry]]:
        """The entries that prefer another backend, by GPU and model.

        A strict table compiles nothing, and the shipped one knows nothing of what is installed.
        """
        found = defaultdict(list)
        for each in () if self._strict else self._entries:
            if each.entry.preferred and not each.is_shipped:
                found[each.gpu, model_of(each.key)].append(each)
        return dict(found)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, strict: bool = False) -> "DispatchTable":
        """Reads a table once. Later changes to its file do not reach the result.

        Args:
            path: A `dispatch.json`, a results folder, or a folder from `export --format cpp`.
            strict: Makes a call raise `ValueError` where it would compile, fall back to a default,
                pass over an entry that cannot run, or use an entry that is stale or another GPU's.
                A strict table stands alone. Any other adds to the shipped table, and its own
                entries come first.

        Raises:
            `ValueError` if the table is missing, damaged, or from a newer release.
        """
        given = Path(path)
        file = paths.table_in(given) if given.is_dir() else given
        below = None if strict else shipped_table()
        if (given / manifest.FILE).exists() or (given / "cubins").is_dir():
            folder = read_export_folder(given)
            if folder.kernels is None:
                _report_outdated_cubins(given, folder.attntune, strict=strict)
            return cls(given, folder.table, below, strict=strict, folder=folder)
        if not file.exists():
            raise InputError(f"There is no dispatch table at {file}. `attntune tune` writes one.")
        return cls(file, read_table_file(file), below, strict=strict)

    def warm_up(self, device: int | None = None) -> None:
        """Loads the table's kernels on a GPU, so that no call has to.

        An exported folder has its cubins. For a JSON table, this compiles every config that lookup
        could give to any size of a tuned problem.

        Args:
            device: The GPU's number. The default is the current GPU.
        """
        gpu = open_device(current_ordinal() if device is None else device)
        registry.require_supported(gpu.kind)
        warn_of_other_gpus(self, gpu.kind)
        if prebuilt := self._folder and self._folder.kernels_for(gpu.kind):
            load_kernels(gpu, [(option, None) for option in prebuilt.options])
            load_helpers(gpu, compiling=False)
            return
        own = (e for e in self._entries if e.table == self.path and e.gpu.arch == gpu.kind.arch)
        options = []
        for each in {(e.variant, model_of(e.key)): e for e in own if not e.why_unusable}.values():
            candidates = candidates_for(self, each.key, gpu.kind)
            allowed = replace(candidates, defaults=()) if self._strict else candidates
            options += [(option, each.variant) for option in allowed.options]
        load_kernels(gpu, options)
        load_helpers(gpu, compiling=True)

    def __repr__(self) -> str:
        return f"DispatchTable.load({str(self.path)!r}{', strict=True' * self._strict})"


# By handle, for PyTorch's operators, which take no objects.
live_tables: weakref.WeakValueDictionary[str, DispatchTable] = weakref.WeakValueDictionary()


@functools.cache
def shipped_table() -> DispatchTable:
    path = paths.table_in(paths.REFERENCE)
    return DispatchTable(path, read_table_file(path), None)


def table_in_results(results: Path) -> DispatchTable:
    """The results folder's table, or the shipped one until it has its own."""
    path = paths.table_in(results)
    return DispatchTable.load(path) if path.exists() else shipped_table()


def entries_in(table: DispatchTable) -> list[LoadedEntry]:
    """For each GPU and problem, the entry that lookup sees first."""
    first: dict[tuple[GpuKind, Problem], LoadedEntry] = {}
    for each in table._entries:
        first.setdefault((each.gpu, each.entry.problem), each)
    return list(first.values())


def gpus_in(table: DispatchTable) -> list[GpuKind]:
    return list(dict.fromkeys((*table._own_gpus, *(each.gpu for each in table._entries))))


def may_compile(table: DispatchTable) -> bool:
    return not table._strict


def warn_of_other_gpus(table: DispatchTable, gpu: GpuKind) -> None:
    """Warns once if the table was not made for this GPU. A strict table raises."""
    if gpu in table._own_gpus:
        return
    if table.path == shipped_table().path:
        text = f"attntune has not been tuned on the {gpu.name}."
    else:
        made_for = " and the ".join(kind.name for kind in table._own_gpus)
        found = f"was made for the {made_for}" if made_for else "is empty"
        text = f"{table.path} {found}, and this GPU is the {gpu.name} with {gpu.sm_count} SMs."
    if table._strict:
        raise StrictError(f"{text} Run `attntune tune` on it.")
    warn_once(f"{text} Run `attntune tune` on it for its full speed.")


def _report_outdated_cubins(folder: Path, version: str, *, strict: bool) -> None:
    text = f"The cubins in {folder}, from attntune {version}, do not fit this attntune"
    arguments = ("--format", "cpp", "--table", str(paths.table_in(folder)), "--out", str(folder))
    remedy = f"Export the folder again with `attntune export {shlex.join(arguments)}`."
    if strict:
        raise StrictError(
            f"{text}, and a strict table compiles nothing. {remedy} If that warns of stale "
            "entries, tune their problems again and export from the results folder."
        )
    warn_once(f"{text}, so its configs will be compiled. {remedy}")


@functools.lru_cache(maxsize=256)
def warn_once(text: str) -> None:
    logging.getLogger("attntune").warning("%s", text)


def configs_to_try(
    table: DispatchTable, problem: Problem, gpu: GpuKind, count: int
) -> list[Config]:
    """Where a search should start: the configs of the `count` nearest entries, and then as many
    that have failed on this problem, so that they get the chance to pass again.
    """
    key, variant = problem.key, problem.variant(gpu.arch)
    alike = [e for e in entries_in(table) if e.gpu.arch == gpu.arch and e.kind == kind_of(key)]
    away = dict(zip(alike, distances(position_of(key), (e.position for e in alike)), strict=True))
    alike.sort(key=lambda each: (each.gpu != gpu, away[each], each.key != key))
    near = [each.entry.config for each in alike if away[each] <= MAX_DISTANCE]
    failures = (failure for part in table._parts if part.gpu == gpu for failure in part.failures)
    failed = [failure.config for failure in failures if failure.problem == problem]
    legal = (legal_config(c, variant, key.causal) for c in (*near[:count], *failed[:count]))
    return [config for config in legal if config]


def _index_of(problem: Problem, gpu: GpuKind) -> tuple[object, ...]:
    return (gpu, problem.variant(gpu.arch), model_of(problem.key))


def candidates_for(table: DispatchTable, problem: Problem, gpu: GpuKind) -> Candidates:
    """What lookup chooses from for any problem that differs from this one only in its sizes."""
    index = _index_of(problem, gpu)
    if known := table._candidates.get(index):
        return known
    registry.preferred_family(problem, gpu.arch)  # raises if no kernel takes it
    prebuilt = table._folder and table._folder.kernels_for(gpu)
    found = prebuilt.candidates(problem, gpu) if prebuilt else None
    if found is None and table._folder and table._strict:
        reason = "The folder has no cubin for it on this GPU, so it would compile one."
        raise StrictError(f"{table.path} is strict, and refuses {problem.label}. {reason}")
    if found is None:
        found = compilable_candidates(
            table._entries, table._parts, table.path, problem, gpu, tuned_only=table._strict
        )
        found = found if table._strict else shortlisted(found, problem, gpu)
    return table._candidates.setdefault(index, found)


def compile_variant(table: DispatchTable, problem: Problem, gpu: GpuKind) -> Candidates:
    """Compiles every kernel that a size of the problem could get. Lookup drops those that spill."""
    index, candidates = _index_of(problem, gpu), candidates_for(table, problem, gpu)
    if not table._strict and index not in table._compiled:
        table._candidates[index] = without_slow_kernels(candidates, problem.variant(gpu.arch))
        table._compiled.add(index)
    return table._candidates[index]


def even_and_uneven(problem: Problem) -> list[Problem]:
    """A ragged decode has the dense one's candidates only while its sequences are equally long."""
    if not (problem.ragged and problem.served_as == "decode"):
        return [problem]
    _, queries, keys, _ = problem.sizes
    return [problem.resized((batch, queries, keys, queries)) for batch in (1, 2)]


def load_variant(table: DispatchTable, problem: Problem, device: Device) -> None:
    """Loads every kernel that another size of the problem could get, so none compiles later."""
    loaded = (device, id(compile_variant(table, problem, device.kind)), problem.ragged)
    if not table._strict and loaded not in table._loaded:
        variant = problem.variant(device.kind.arch)
        for form in even_and_uneven(problem):
            options = compile_variant(table, form, device.kind).options
            load_kernels(device, [(option, variant) for option in options])
        table._loaded.add(loaded)


def size_class_in(table: DispatchTable, sizes: Sizes, keys_are_hinted: bool) -> Sizes:
    """The sizes that lookup goes by: a call's own if they were tuned, or else their size class."""
    known_as = entry_sizes(sizes, keys_are_hinted)
    return known_as if known_as in table._tuned_sizes else size_class(known_as)


def all_preferred(table: DispatchTable, problem: Problem, gpu: GpuKind) -> list[Preferred]:
    """The other backends that are preferred for this problem at any of its tuned sizes."""
    entries = table._preferring.get((gpu, model_of(problem.key)), ()) if table._preferring else ()
    listed = (preferred for each in entries for preferred in each.entry.preferred or ())
    return [each for each in listed if has_same_options(each.problem, problem)]


def preferred_for(table: DispatchTable, problem: Problem, gpu: GpuKind) -> list[Preferred]:
    """The other backends that are to run this very problem, whether or not they are installed."""
    listed = all_preferred(table, problem, gpu)
    return [each for each in listed if has_same_sizes(each.problem, problem.sizes)]


def register_backend(source: str | os.PathLike[str]) -> None:
    """Runs a backend's `.py` file, so that calls can use the table's entries that name it.

    A table never runs a file by itself, so call this before the first `attention()`. If a backend
    is not registered, or has been edited since it was tuned, attntune's own kernel runs and the log
    warns. A backend that an installed package offers, in the entry point group `attntune.backends`,
    needs no such call.
    """
    registry.register(origin_of(os.fspath(source), Path.cwd()))
    for table in list(live_tables.values()):
        for remembered in (table._plans, table._calls, table._preferred_calls):
            remembered.clear()


def choose(table: DispatchTable, problem: Problem, gpu: GpuKind) -> Choice:
    """The config for a problem. A strict table raises in place of a choice that it forbids."""
    key = problem.key
    if reason := problem.resized(size_class(problem.sizes)).why_too_large():
        raise InputError(f"No kernel takes this problem: {reason}.")
    choice = look_up(candidates_for(table, problem, gpu), key, gpu)
    if table._strict and (reason := choice.why_not_strict):
        raise StrictError(f"{table.path} is strict, and refuses {problem.label}. {reason}")
    return choice
