"""`attntune lookup`."""

import contextlib
import re
from dataclasses import asdict
from typing import Annotated, Any

import typer

from attntune import paths
from attntune.cli.options import JsonOption, ResultsOption, StudyArgument, TableOption, open_table
from attntune.cli.output import microseconds, say, show_json, show_table
from attntune.dispatch.table import Choice, DispatchTable, choose, gpus_in
from attntune.errors import InputError, NoGpuError, suggestion
from attntune.families import registry
from attntune.families.space import load_checked_study
from attntune.gpu.device import GpuKind, best_ordinal, open_device
from attntune.workloads.study import Case

_HOPPER_NAMES = ("H100", "H200", "H800", "H20", "GH200", "sm_90", "sm_90a")


def lookup(
    study: StudyArgument = "quick",
    table: TableOption = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as H100; else this machine's, else the table's."),
    ] = None,
    results: ResultsOption = paths.DEFAULT_RESULTS,
    as_json: JsonOption = False,
) -> None:
    """Show which kernel each problem gets, and why. Needs no GPU."""
    cases = load_checked_study(study).cases
    opened = open_table(table, results)
    kind = _local_or_first_gpu(opened) if gpu is None else _gpu_named(gpu, opened)
    say(f"GPU: {kind.name}")

    answers: list[tuple[Case, Choice | InputError]] = []
    for case in cases:
        try:
            answers.append((case, choose(opened, case.problem, kind)))
        except InputError as error:
            answers.append((case, error))
    choices = [answer for _, answer in answers if isinstance(answer, Choice)]
    for note in dict.fromkeys(note for choice in choices for note in choice.unusable):
        say(note)

    if as_json:
        problems = [_as_json(*answer) for answer in answers]
        show_json({"table": str(opened.path), "gpu": asdict(kind), "problems": problems})
    else:
        headers = ("Problem", "Family", "Config", ">Time (us)", "Why")
        show_table(headers, (_row(*answer) for answer in answers))
    raise typer.Exit(int(len(choices) < len(cases)))


def _local_or_first_gpu(table: DispatchTable) -> GpuKind:
    with contextlib.suppress(NoGpuError):
        local = open_device(best_ordinal(registry.ARCHS)).kind
        if local.arch in registry.ARCHS:
            return local
    return gpus_in(table)[0]


def _gpu_named(name: str, table: DispatchTable) -> GpuKind:
    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    kinds = gpus_in(table)
    exact = [kind for kind in kinds if words(name) == words(kind.name)]
    matches = exact or [kind for kind in kinds if words(name) <= words(kind.name)]
    if len({kind.name for kind in matches}) > 1:
        listing = ", ".join(repr(kind.name) for kind in matches)
        raise InputError(f"--gpu {name!r} fits several GPUs in the table. Choose from {listing}.")
    if matches:
        return matches[0]
    if words(name) & words(" ".join(_HOPPER_NAMES)):
        return GpuKind(name, "9.0", sm_count=0)
    known = [*(kind.name for kind in kinds), *_HOPPER_NAMES]
    raise InputError(f"attntune has no kernel for a GPU named {name!r}. {suggestion(name, known)}")


def _row(case: Case, answer: Choice | InputError) -> tuple[str, ...]:
    if isinstance(answer, InputError):
        return (case.name, "", "", "", str(answer))
    # Another problem's time, or another GPU's, would say nothing about this one.
    own = answer.listing if answer.match == "exact" and not answer.borrowed else None
    time = microseconds(own.entry.evidence.time_us) if own else ""
    return (case.name, answer.config.family, registry.summary(answer.config), time, answer.reason)


def _as_json(case: Case, answer: Choice | InputError) -> dict[str, Any]:
    row = {"name": case.name, "problem": asdict(case.problem)}
    if isinstance(answer, InputError):
        return row | {"config": None, "match": "none", "reason": str(answer)}
    listing = answer.listing
    return row | {
        "config": asdict(answer.config),
        "match": answer.match,
        "reason": answer.reason,
        "borrowed": answer.borrowed,
        "stale": answer.stale,
        "replayed": answer.replayed,
        "table": listing and str(listing.table),
        "entry": listing and listing.entry.model_dump(mode="json"),
    }
