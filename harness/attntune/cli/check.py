"""`attntune check`."""

import contextlib
from typing import Annotated, Any

import typer

from attntune.analysis import labels
from attntune.backends import registry
from attntune.backends.base import Config, spell
from attntune.backends.space import Space, load_checked_study, space_of
from attntune.cli.options import JsonOption, StudyArgument, local_arch
from attntune.cli.output import say, show, show_json, show_table
from attntune.errors import InputError, NoGpuError, suggestion
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.gpu.toolchain import why_not_compiled_for
from attntune.measure.compiler import CompilePool
from attntune.store.naming import arch_of_model
from attntune.workloads.keys import study_keys
from attntune.workloads.study import Case, Study


def check(
    study: StudyArgument = "quick",
    as_json: JsonOption = False,
    compile_for: Annotated[
        str | None,
        typer.Option(
            "--compile",
            metavar="ARCH",
            help="Also compile for this architecture or GPU, such as `sm_80` or `A100`.",
        ),
    ] = None,
) -> None:
    """Validate a study, and list its problems, caps, knobs and legal configs. Needs no GPU.

    It answers for this machine's GPU, or for sm_90 if there is none. `--compile` answers for the
    given architecture, and also compiles each problem's default config, or the first config that
    the study allows.
    """
    loaded = load_checked_study(study)
    arch = local_arch() if compile_for is None else _parse_arch(compile_for)
    loaded = loaded.for_gpu(GpuKind.of_arch(arch))
    spaces = [(case, space_of(case, arch)) for case in loaded.cases]
    if as_json:
        show_json(_as_json(loaded, spaces))
    else:
        _show_study(loaded, arch, spaces)

    for note in dict.fromkeys(note for _, space in spaces for note in space.shut_out):
        say(f"Note: {note}.")
    empty = [(case, space) for case, space in spaces if not space.configs]
    for case, space in empty:
        say(f"{case.name} has no kernel: {space.why_empty}.")
    compiled = compile_for is None or _compile_first_configs(spaces, arch)
    raise typer.Exit(int(bool(empty) or not compiled))


def _parse_arch(text: str) -> str:
    digits = text.lower().removeprefix("sm").lstrip("_").replace(".", "").removesuffix("a")
    arch = f"sm_{digits}" if f"sm_{digits}" in registry.ARCHS else arch_of_model(text) or text
    if arch not in registry.ARCHS:
        raise InputError(f"No kernel family runs on {text!r}. {suggestion(text, registry.ARCHS)}")
    return arch


def _as_json(study: Study, spaces: list[tuple[Case, Space]]) -> dict[str, Any]:
    return {
        "name": study.name,
        "budget_s": study.budget_s,
        "regime": study.regime,
        "problems": [
            {"name": case.name, "weight": case.weight}
            | ({"max_error": case.max_error} if case.max_error else {})
            | study_keys(case.problem)
            for case in study.cases
        ],
        "spaces": [
            {"problem": case.name, "legal": len(s.configs), "knobs": s.knobs, "reason": s.why_empty}
            for case, s in spaces
        ],
    }


def _show_study(study: Study, arch: str, spaces: list[tuple[Case, Space]]) -> None:
    limits = f"budget {study.budget_s:g} s, {study.regime} regime"
    show(f"{study.name}: {labels.counted(len(study.cases), 'problem')}, {limits}")
    headers = ["Problem", "Shape", ">Weight", ">GFLOP", f">Legal on {arch}"]
    rows = [
        [c.name, c.problem.label, f"{c.weight:g}", f"{c.problem.flops / 1e9:,.1f}", f"{n:,}"]
        for c, n in ((case, len(space.configs)) for case, space in spaces)
    ]
    if any(case.max_error for case in study.cases):
        headers.append(">Max error")
        for (case, _), row in zip(spaces, rows, strict=True):
            row.append(labels.exact_error(case.max_error) if case.max_error else "-")
    if all(name == shape for name, shape, *_ in rows):
        for row in (headers, *rows):
            del row[1]
    show_table(headers, rows)
    users: dict[str, list[str]] = {}
    for case, space in spaces:
        for family, knobs in space.knobs.items():
            lines = (
                f"  {knob} = {', '.join(map(spell, values))}" for knob, values in knobs.items()
            )
            users.setdefault("\n".join((family, *lines)), []).append(case.name)
    for text, names in users.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        show(f"\nKnobs for {names[0]}{others}: {text}")


def _first_configs(space: Space) -> list[Config]:
    """The default or, where the study rules that out, the first of our configs that it allows.
    Then the first of each of the user's backends.
    """
    firsts: dict[str | None, Config] = {}
    for config in (
        (space.default, *space.configs) if space.default in space.configs else space.configs
    ):
        if config:
            firsts.setdefault(None if config.family in registry.FAMILIES else config.family, config)
    return list(firsts.values())


def _compile_first_configs(spaces: list[tuple[Case, Space]], arch: str) -> bool:
    firsts = {
        (config, registry.backend_named(config.family).specialization(case.problem, arch)): case
        for case, space in spaces
        for config in _first_configs(space)
    }
    if reason := why_not_compiled_for(arch):
        raise NoGpuError(reason)
    clean = True
    with contextlib.closing(CompilePool(shipped_tree(), jobs=1)) as pool:
        for (config, _), case in sorted(firsts.items(), key=str):
            record, variant = (
                pool.compiled(config, case.problem, arch).record,
                case.problem.variant(arch),
            )
            report = "nothing to compile ahead"
            if record.smem_bytes is not None:
                spills = ", no spills" * (record.registers is not None)
                report = f"{record.smem_bytes} bytes of shared memory{spills}"
            kind = " ".join(
                (*labels.training(variant), labels.precision(variant), f"d{variant.head_dim}")
            )
            say(f"{arch} {kind} {registry.summary(config)}: {record.detail or report}")
            clean &= record.outcome == "ok"
    return clean
