"""Turns docstrings into Markdown.

A docstring is Markdown with Google-style sections: a title that ends in a colon, and an indented
body. `Args` and `Attributes` become tables, `Returns` and `Raises` paragraphs, `Example` a block
of Python, and any other section a heading.
"""

import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence

_SECTION = re.compile(r"^([A-Z8][\w -]*):\n((?:\n*    .*\n?)+)", re.M)
_ITEM = re.compile(r"^([\w, ]+): (.*(?:\n    .*)*)", re.M)
_TABLES = {"Args": "Argument", "Attributes": "Attribute"}


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join((line(headers), "|---" * len(headers) + "|", *map(line, rows)))


def attributes(*owners: object) -> dict[str, str]:
    """What their `Attributes` sections say of each name. The first owner to name it counts."""
    return {
        name: text
        for owner in reversed(owners)
        for title, body in _SECTION.findall(inspect.cleandoc(owner.__doc__ or ""))
        if title == "Attributes"
        for names, text in _ITEM.findall(textwrap.dedent(body))
        for name in names.split(", ")
    }


def docstring(owner: object, *, level: int = 3, with_attributes: bool = True) -> str:
    """`level` is that of the headings that its sections become."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Attributes" and not with_attributes:
            return ""
        if title in _TABLES:
            rows = ((code(*names.split(", ")), text) for names, text in _ITEM.findall(body))
            return table((_TABLES[title], "Meaning"), rows) + "\n"
        if title in ("Returns", "Raises"):
            return f"**{title}:** {body}\n"
        if title == "Example":
            return f"```python\n{body}\n```\n"
        return f"{'#' * level} {title}\n\n{body}\n"

    text = _SECTION.sub(section, inspect.cleandoc(owner.__doc__ or ""))
    return re.sub(r"\n{3,}", "\n\n", text).strip()
