"""Blocks as one HTML file that needs no network."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pandas as pd
import plotly.io
import plotly.offline

from attntune.analysis.views.blocks import Beside, Block, Chart, Heading, Note, Stats, Table
from attntune.analysis.views.style import PLOTLY_CONFIG

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_STYLE = """
:root { color-scheme: light dark; --text: #24292f; --page: #fff; --line: #8883; --soft: #656d76 }
@media (prefers-color-scheme: dark) { :root { --text: #e6e8eb; --page: #0e1117; --soft: #a3aab3 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page);
  max-width: 1240px; margin: 2rem auto; padding: 0 1.5rem }
h2 { margin-top: 3rem; border-bottom: 1px solid var(--line) }
h3 { margin: 1.8rem 0 .2rem }
p { margin: .4rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
nav a { margin-right: 1rem; color: inherit }
.soft { color: var(--soft); font-size: 14px }
.trouble { border-left: 4px solid #e69f00; padding-left: .8rem }
.row { display: flex; flex-wrap: wrap; gap: 1rem; margin: .8rem 0 }
.half { flex: 1 1 460px; min-width: 0 }
.stat { flex: 1 1 180px; border: 1px solid var(--line); border-radius: 8px; padding: .7rem 1rem }
.stat b { display: block; font-size: 28px; font-weight: 500 }
.scroll { max-height: 440px; overflow: auto; margin: .8rem 0; border: 1px solid var(--line) }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--line) }
th { position: sticky; top: 0; background: var(--page) }
.number { text-align: right; font-variant-numeric: tabular-nums }
.infolayer text, .cartesianlayer .xaxislayer-above text, .cartesianlayer .yaxislayer-above text,
.cartesianlayer .overaxes-above text { fill: var(--text) !important }
@media print { .scroll { max-height: none } }
"""


def page(byline: str, troubles: Sequence[str], sections: Mapping[str, Sequence[Block]]) -> str:
    """Sections are by title, whose part before any colon is their anchor."""
    links = body = ""
    for title, blocks in sections.items():
        name = title.partition(":")[0]
        links += f'<a href="#{name.lower()}">{name}</a>'
        body += f'<h2 id="{name.lower()}">{title}</h2>\n{_html(blocks)}'
    warnings = "".join(_paragraph(sentence, "trouble") for sentence in troubles)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>attntune report</title><style>{_STYLE}</style>\n"
        f"<script>{plotly.offline.get_plotlyjs()}</script></head>\n"
        f"<body><h1>attntune report</h1>{_paragraph(byline, 'soft')}<nav>{links}</nav>\n"
        f"{warnings}{body}</body></html>\n"
    )


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>\n' if text else ""


def _html(blocks: Iterable[Block]) -> str:
    return "".join(map(_block_html, blocks))


def _block_html(block: Block) -> str:
    match block:
        case Heading(title, caption):
            return f"<h3>{escape(title)}</h3>\n{_paragraph(caption, 'soft')}"
        case Note(text):
            return _paragraph(text)
        case Stats(stats):
            cards = "".join(
                f'<div class="stat">{escape(stat.label)}<b>{escape(stat.value)}</b>'
                f'<span class="soft">{escape(stat.detail)}</span></div>'
                for stat in stats
            )
            return f'<div class="row">{cards}</div>\n'
        case Chart(_, figure):
            settings = {"full_html": False, "include_plotlyjs": False, "config": PLOTLY_CONFIG}
            height = f"{figure.layout.height}px"
            return str(plotly.io.to_html(figure, default_height=height, **settings))
        case Table():
            return _table_html(block)
        case Beside(left, right):
            halves = "".join(f'<div class="half">{_html(half)}</div>' for half in (left, right))
            return f'<div class="row">{halves}</div>\n'


def _table_html(table: Table) -> str:
    specs = [table.formats.get(header) for header in table.frame.columns]

    def row(tag: str, texts: Iterable[str]) -> str:
        cells = (
            f"<{tag}{' class=number' if spec else ''}>{escape(text)}</{tag}>"
            for spec, text in zip(specs, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    body = "".join(
        row(
            "td",
            ("" if pd.isna(v) else (s or "%s") % v for s, v in zip(specs, values, strict=True)),
        )
        for values in table.frame.itertuples(index=False)
    )
    return f'<div class="scroll"><table>{row("th", table.frame.columns)}{body}</table></div>\n'
