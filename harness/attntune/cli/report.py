"""`attntune report`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.cli.options import ResultsOption
from attntune.cli.output import say, show
from attntune.errors import InputError
from attntune.files import write_atomically
from attntune.store.folder import now


def check_ready(results: Path, *packages: str) -> None:
    """The results folder need not exist, since a tune may be about to make it."""
    if results.exists() and not results.is_dir():
        raise InputError(f"{results} is not a folder. Give --results the one that holds runs/.")
    if missing := " ".join(name for name in packages if importlib.util.find_spec(name) is None):
        raise InputError(f"This command needs a package that is missing: `pip install {missing}`.")


def report(
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE.html", help="Where to write it.")
    ] = Path("report.html"),
    results: ResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Write the overview, performance and changes as one offline HTML file."""
    check_ready(results, "plotly")
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a file. Give --out a name such as report.html.")

    from attntune.analysis.report import report_html
    from attntune.analysis.views.sources import provenance
    from attntune.store.catalog import Catalog

    catalog = Catalog(results)
    page = report_html(catalog, now())
    for sentence in (*catalog.troubles, provenance(catalog)):
        say(sentence)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page.encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    show(f"Report: {out}")
