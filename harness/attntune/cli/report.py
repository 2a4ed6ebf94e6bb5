"""`attntune report`."""

from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.cli.options import ResultsOption, require_packages, writing_to
from attntune.cli.output import say, show
from attntune.errors import InputError
from attntune.files import write_atomically
from attntune.store.folder import now


def report(
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE.html", help="Where to write it.")
    ] = Path("report.html"),
    results: ResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Write the overview, performance and changes as one offline HTML file."""
    require_packages("plotly")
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
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page.encode(errors="replace"), durable=False)
    show(f"Report: {out}")
