"""`attntune compare`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.analysis.regressions import judge_pair
from attntune.analysis.summary import markdown
from attntune.cli.options import ExistingResultsOption, ForceOption, JsonOption
from attntune.cli.output import say, show, show_json
from attntune.errors import InputError
from attntune.export.outputs import Outputs
from attntune.store.catalog import Catalog
from attntune.store.folder import now
from attntune.store.naming import find_run
from attntune.store.records import ProblemResult

_RUN_HELP = "A run's folder, a unique part of its id, `latest` or `previous`."


def compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_RUN_HELP)],
    after: Annotated[str, typer.Argument(metavar="AFTER", help=_RUN_HELP)],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="Also write `summary.md` and `report.html` to this folder."
        ),
    ] = None,
    as_json: JsonOption = False,
    force: ForceOption = False,
    results: ExistingResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Show what got slower or less correct between two runs, and what changed. Needs no GPU.

    Each shape that both runs have gets a verdict, as in a nightly run, with `BEFORE` as the
    baseline. It prints Markdown, and exits with 1 on a regression. Runs of different regimes are
    refused. Only nightly runs time a control kernel, so between other runs a slower machine counts
    as a regression.

    ```sh
    attntune compare previous latest
    ```

    `latest` and `previous` count the finished tunes and nightly runs. `previous` is in the regime
    of `latest` and, if possible, on its GPU. An id that the results folder lacks is looked for
    among the shipped runs.
    """
    folders = [find_run(name, results) for name in (before, after)]
    old, new = (folder.read() for folder in folders)
    if old.id == new.id:
        raise InputError(f"Both name the run {new.id}. Try `attntune compare previous latest`.")
    judged = judge_pair(old, new, {(t.problem, t.config): t for t in folders[1].failures()})
    if not judged.run.problems:
        raise InputError(
            f"{new.id} has no shape that {old.id} has a time for. Compare runs of one study."
        )
    text = markdown([judged])
    if as_json:
        problems = list(map(_as_json, judged.run.problems))
        replayed = old.replayed or new.replayed
        runs = {"before": old.id, "after": new.id, "replayed": replayed, "regime": new.regime}
        show_json(runs | {"problems": problems})
    else:
        show(text)
    if out:
        from attntune.analysis.report import report_html

        catalog, other = (Catalog(folder.path, shipped=False) for folder in folders)
        catalog.heads = sorted({*catalog.heads, *other.heads}, key=lambda h: h.info.started_at)
        catalog.results = Path(os.path.commonpath([folder.path.resolve() for folder in folders]))
        page = report_html(catalog, now(), [judged])
        with Outputs(out, force) as outputs:
            for name, contents in (("summary.md", text), ("report.html", page)):
                outputs.write(name, contents.encode(errors="replace"))
        say(f"Summary: {out / 'summary.md'}\nReport: {out / 'report.html'}")
    raise typer.Exit(int(judged.regressions > 0))


def _as_json(result: ProblemResult) -> dict[str, object]:
    assert result.watch
    fields = {"verdict", "detail", "causes", "baseline_us", "machine_change"}
    time_us = result.winner.time_us if result.winner else None
    return {"name": result.name, "time_us": time_us} | result.watch.model_dump(include=fields)
