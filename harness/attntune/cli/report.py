"""`attntune report`."""

from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.cli.options import ExistingResultsOption, ForceOption, writing_to
from attntune.cli.output import say, show
from attntune.errors import InputError
from attntune.export.outputs import open_output
from attntune.store.folder import now


def report(
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE.html", help="The file to write.")
    ] = Path("report.html"),
    force: ForceOption = False,
    results: ExistingResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Write the results and what changed as one offline HTML file. Needs no GPU."""
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a file. Give --out a name such as report.html.")
    if out.suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(
            f"The report is HTML, and {out} is not. Give --out a name ending in .html."
        )

    from attntune.analysis.report import report_html
    from attntune.analysis.views.sources import provenance
    from attntune.store.catalog import Catalog

    catalog = Catalog(results)
    page = report_html(catalog, now())
    for sentence in (*catalog.troubles, provenance(catalog)):
        say(sentence)
    with writing_to(out), open_output(out, force) as file:
        file.write(page)
    show(f"Report: {out}")
