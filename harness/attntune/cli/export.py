"""`attntune export`."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

import attntune
from attntune import paths
from attntune.analysis.labels import counted
from attntune.backends import registry
from attntune.cli.options import ExistingResultsOption, ForceOption, TableOption, writing_to
from attntune.cli.output import percent, say, show
from attntune.dispatch.schema import Provenance, TableFile, read_table_file
from attntune.errors import InputError, suggestion
from attntune.export.outputs import Outputs
from attntune.export.selection import Runs, selected_entries, selected_runs
from attntune.export.table import current_table, merged, table_as_of
from attntune.export.table_text import deployed_files
from attntune.gpu.sources import shipped_tree
from attntune.store.folder import read_runs
from attntune.store.naming import find_run
from attntune.store.records import Run

_TRIAL_WRITERS = {"csv": "spreadsheet", "t4": "t4", "optuna": "journal"}
_FORMATS = ("json", "cpp", *_TRIAL_WRITERS)


def export(
    out: Annotated[
        Path,
        typer.Option(
            "--out", metavar="PATH", help="The file to write, or for `cpp` and `t4` the folder."
        ),
    ],
    form: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="|".join(_FORMATS), help="What to write. The default is `json`."
        ),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Export only this GPU. Can be repeated."),
    ] = None,
    study: Annotated[
        list[str] | None,
        typer.Option(
            "--study",
            metavar="STUDY",
            help="Export only this study: a file, a shipped study, or the name of its runs. "
            "Can be repeated.",
        ),
    ] = None,
    max_kernels: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Keep only N configs for each GPU."),
    ] = None,
    as_of: Annotated[
        str | None,
        typer.Option(
            "--as-of", metavar="RUN", help="Export the table as it was when this run ended."
        ),
    ] = None,
    table: TableOption = None,
    force: ForceOption = False,
    results: ExistingResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Write the table for deployment, or the trials for other tools. Needs no GPU.

    - `json` writes the table, and its schema beside it. Python runs it, and compiles with NVRTC.
    - `cpp` writes a folder with the table, its cubins and a C++ launcher. Python or C++ runs it
      with only the driver. Each cubin takes about a second to compile on one core, and `quick` has
      over a hundred.
    - `csv`, `t4` and `optuna` write the trials.

    A table export takes your own entries and not the shipped ones, and warns of any that are
    replayed or stale.

    `--as-of` rebuilds the table from the runs that had ended by then, without the configs that have
    failed since. So deleting one of those runs or copying one in changes the result, and pruning
    with `nightly --keep` does not.

    `--max-kernels` keeps the configs with the least total time by the study's weights, and prints
    the loss. An entry gets only a config that passed its check on that entry's problem, is known to
    be within its `max_error`, and has failed nowhere. An entry without such a config is left out
    with a warning, but an N that is too small for a `max_error` is refused. A config is still a
    cubin for each head dim that it serves, and forward and backward problems share no config.
    """
    if form is None and out.suffix.lower() not in ("", ".json"):
        raise InputError(
            f"Without --format, {out} would hold the table as JSON. Choose from "
            f"{', '.join(_FORMATS)}."
        )
    if (form := "json" if form is None else form.lower()) not in _FORMATS:
        raise InputError(f"{form!r} is not a format. {suggestion(form, _FORMATS)}")
    if form in _TRIAL_WRITERS and (max_kernels or as_of or table):
        raise InputError("--max-kernels, --as-of and --table are for --format json and cpp.")
    if as_of and table:
        raise InputError("--as-of takes the table from the results folder. Drop it, or --table.")
    if as_of == "":
        raise InputError("--as-of is empty. Name a run, or leave it out for today's table.")
    runs = read_runs(results) if form in _TRIAL_WRITERS or study or max_kernels else []
    with writing_to(out):
        if form in _TRIAL_WRITERS:
            writer = importlib.import_module(f"attntune.export.{_TRIAL_WRITERS[form]}")
            chosen = selected_runs(runs, results, gpu, study)
            out.parent.mkdir(parents=True, exist_ok=True)
            show(f"Trials: {out} ({writer.write(chosen, out, force)})")
            return
        source = table or results
        file = paths.table_in(source) if source.is_dir() or not table else source
        if table and (study or max_kernels):
            runs += read_runs(file.parent)
        last = find_run(as_of, results).read() if as_of else None
        whole = _whole_table(file, last, with_runs=not table)
        selected = selected_entries(whole, runs, gpu, study)
        _write_table(_ready_to_deploy(selected, runs, max_kernels, last), file, form, out, force)


def _whole_table(file: Path, last: Run | None, *, with_runs: bool) -> TableFile:
    if last:
        table = table_as_of(file.parent, last)
    elif with_runs:
        table = current_table(file.parent)
    else:
        table = merged(read_table_file(file), ())
    if not table.entries:
        raise InputError(
            f"{file.parent if with_runs else file} has no tuned entry. Run `attntune tune`, or "
            f"check --results. For the shipped table, pass --table {paths.REFERENCE}."
        )
    return table


def _ready_to_deploy(
    table: TableFile, runs: Runs, max_kernels: int | None, last: Run | None
) -> TableFile:
    """The table cut down to `max_kernels`, with its provenance added."""
    loss = None
    if max_kernels:
        from attntune.export.kernel_subset import with_fewer_configs

        if len({entry.evidence.regime for entry in table.entries}) > 1:
            raise InputError(
                "--max-kernels adds up times, and these entries are from both the burst and the "
                "sustained regime. Choose those of one with --study or --gpu, or tune all in one."
            )
        cuts = [with_fewer_configs(part, runs, max_kernels) for part in table.gpus if part.entries]
        for cut in cuts:
            show(
                f"{cut.part.gpu.name}: keeping {cut.configs} of its configs, for a loss of "
                f"{percent(cut.kept_us / cut.best_us - 1)} by weight; the worst is "
                f"{percent(cut.worst)}, on {cut.worst_problem.label} "
                f"({table.entries[0].evidence.regime} regime)."
            )
            if cut.left_out:
                say(
                    f"Warning: {cut.left_out} of its entries are left out, and not in that loss, "
                    "since none of those configs was measured on them. Raise --max-kernels."
                )
        loss = round(sum(cut.kept_us for cut in cuts) / sum(cut.best_us for cut in cuts) - 1, 6)
        table = TableFile(gpus=[*(c.part for c in cuts), *(p for p in table.gpus if not p.entries)])
    provenance = Provenance(
        attntune=attntune.__version__,
        as_of=last.id if last else None,
        studies=sorted({entry.evidence.study for entry in table.entries}),
        max_kernels=max_kernels,
        loss=loss,
    )
    return table.model_copy(update={"provenance": provenance})


def _write_table(table: TableFile, source: Path, form: str, out: Path, force: bool) -> None:
    entries, hashes = table.entries, registry.source_hashes(shipped_tree())
    if replayed := sum(entry.evidence.replayed for entry in entries):
        say(f"Warning: {replayed} of the entries come from a replay, and were not measured here.")
    if stale := sum(e.evidence.source_hash != hashes.get(e.config.family) for e in entries):
        say(f"Warning: {stale} of the entries are stale, so a strict table will refuse them.")
    preferred = [each.config.family for entry in entries for each in entry.preferred or ()]
    if preferred:
        say(
            f"Note: {sum(bool(entry.preferred) for entry in entries)} of the entries prefer "
            f"{' or '.join(sorted(set(preferred)))}, which only Python runs, and only where it is "
            "installed or registered. C++, strict tables and other hosts run our own best config."
        )
    if form == "json":
        if out.resolve() == source.resolve():
            raise InputError(f"{out} is the table that is being exported. Choose another --out.")
        if out.is_dir():
            raise InputError(
                f"{out} is not a file. Give --out a name such as dispatch.json, or --format cpp."
            )
        with Outputs(out.parent, force) as outputs:
            for name, text in deployed_files(table, out.name).items():
                outputs.write(name, text.encode())
        show(f"Table: {out} ({counted(len(entries), 'entry', 'entries')})")
        return
    from attntune.export.folder import write_folder
    from attntune.export.headers import needs_python

    if left_out := sum(needs_python(entry.problem) for entry in entries):
        say(
            f"Note: {left_out} of the entries are for 8 bits, dropout or the backward pass. They "
            "run from Python with this folder, and the C++ launcher leaves them out."
        )
    say("Compiling the cubins. Each that is not in the cache takes a core about a second.")
    all_fallbacks = not (table.provenance and table.provenance.max_kernels)
    cubins = write_folder(table, source, out, all_fallbacks=all_fallbacks, force=force)
    show(f"Folder: {out} ({counted(len(entries), 'entry', 'entries')}, {cubins} cubins)")
