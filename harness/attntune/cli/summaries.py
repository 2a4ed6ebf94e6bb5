"""The files that `nightly` and `compare` leave their verdicts in."""

from collections.abc import Sequence
from pathlib import Path

from attntune.analysis.regressions import Judged
from attntune.cli.output import say
from attntune.files import write_atomically
from attntune.store.catalog import Catalog
from attntune.store.folder import now


def write_summaries(folder: Path, text: str, judged: Sequence[Judged], catalog: Catalog) -> None:
    from attntune.analysis.report import report_html

    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "summary.md", text.encode(errors="replace"))
    page = report_html(catalog, now(), judged)
    write_atomically(folder / "report.html", page.encode(errors="replace"), durable=False)
    say(f"Summary: {folder / 'summary.md'}\nReport: {folder / 'report.html'}")
