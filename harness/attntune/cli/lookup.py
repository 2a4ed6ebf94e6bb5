"""`attntune lookup`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from attntune import paths
from attntune.analysis.coverage import own_evidence
from attntune.backends import registry
from attntune.backends.space import load_checked_study
from attntune.cli.options import (
    ExistingResultsOption,
    JsonOption,
    StudyArgument,
    TableOption,
    local_gpu,
    open_table,
)
from attntune.cli.output import microseconds, say, show_json, show_table
from attntune.dispatch.lookup import Choice
from attntune.dispatch.preferred import why_unavailable
from attntune.dispatch.schema import Preferred
from attntune.dispatch.table import (
    DispatchTable,
    choose,
    gpus_in,
    preferred_for,
    warn_of_other_gpus,
)
from attntune.errors import InputError, suggestion
from attntune.gpu.archs import ARCHS
from attntune.gpu.device import GpuKind
from attntune.store.naming import arch_of_model, listed_gpu
from attntune.workloads.study import Case


def lookup(
    study: StudyArgument = "quick",
    table: TableOption = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Answer for this GPU, such as `H100`. The default is this machine's, or else "
            "the table's first.",
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit with 1 if a strict table would refuse any problem."),
    ] = False,
    results: ExistingResultsOption = paths.DEFAULT_RESULTS,
    as_json: JsonOption = False,
) -> None:
    """Show which kernel each problem gets, and why. Needs no GPU.

    It also shows the regime in which each config was tuned. It compiles nothing, so it cannot see
    that a config would spill registers and be passed over in a call.
    """
    loaded = load_checked_study(study)
    opened = open_table(table, results)
    kind = local_gpu() or gpus_in(opened)[0] if gpu is None else _gpu_named(gpu, opened)
    say(f"GPU: {kind.name}")
    warn_of_other_gpus(opened, kind)
    if strict:
        opened = DispatchTable.load(opened.path, strict=True)
    cases = loaded.for_gpu(kind).cases

    answers: list[tuple[Case, Choice | InputError]] = []
    for case in cases:
        try:
            answers.append((case, choose(opened, case.problem, kind)))
        except InputError as error:
            answers.append((case, error))
    choices = [answer for _, answer in answers if isinstance(answer, Choice)]
    for note in dict.fromkeys(note for choice in choices for note in choice.unusable):
        say(note)

    preferred = {case.name: preferred_for(opened, case.problem, kind) for case in cases}
    if as_json:
        problems = [
            _as_json(case, answer)
            | {"preferred": [p.model_dump(mode="json") for p in preferred[case.name]]}
            for case, answer in answers
        ]
        show_json({"table": str(opened.path), "gpu": asdict(kind), "problems": problems})
    else:
        headers = ("Problem", "Family", "Config", ">Time (us)", "Regime", "Why")
        rows = []
        for case, answer in answers:
            rows += [_preferred_row(case, each) for each in preferred[case.name]]
            *cells, why = _row(case, answer)
            rows.append(
                (*cells, f"all other calls, and C++; {why}" if preferred[case.name] else why)
            )
        show_table(headers, rows)
    raise typer.Exit(int(len(choices) < len(cases)))


def _gpu_named(name: str, table: DispatchTable) -> GpuKind:
    kinds = gpus_in(table)
    if listed := listed_gpu(name, kinds):
        return listed
    if arch := arch_of_model(name):
        return GpuKind.of_arch(arch, name)
    models = (model for arch, facts in ARCHS.items() for model in (*facts.models, arch))
    known = [*(kind.name for kind in kinds), *models]
    raise InputError(
        f"No GPU is known as {name!r}; an arch such as sm_80 works too. {suggestion(name, known)}"
    )


def _row(case: Case, answer: Choice | InputError) -> tuple[str, ...]:
    if isinstance(answer, InputError):
        return (case.name, "", "", "", "", str(answer))
    time = microseconds(own.time_us) if (own := own_evidence(answer)) else ""
    regime = answer.source.entry.evidence.regime if answer.source else ""
    config = answer.config
    return (case.name, config.family, registry.summary(config), time, regime, answer.reason)


def _preferred_row(case: Case, preferred: Preferred) -> tuple[str, ...]:
    config, name = preferred.config, preferred.config.family
    why = f"Python, for {'any' if registry.has_cubin(name) else 'PyTorch'} tensors"
    if case.problem.op != "backward" and "lse" not in preferred.serves:
        why += ", without autograd or the LSE"
    if reason := why_unavailable(preferred):
        why += f"; not here: {reason}"
    return (case.name, name, registry.summary(config), microseconds(preferred.time_us), "", why)


def _as_json(case: Case, answer: Choice | InputError) -> dict[str, Any]:
    row = {"name": case.name, "problem": asdict(case.problem)}
    if isinstance(answer, InputError):
        return row | {"config": None, "match": "none", "reason": str(answer)}
    source = answer.source
    return row | {
        "config": asdict(answer.config),
        "match": answer.match,
        "reason": answer.reason,
        "borrowed": answer.borrowed,
        "stale": answer.stale,
        "replayed": answer.replayed,
        "table": source and str(source.table),
        "entry": source and source.entry.model_dump(mode="json"),
    }
