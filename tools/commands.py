"""The commands, their options and the limits on their input."""

from collections.abc import Iterator
from typing import Any

import typer.main

from attntune import files
from attntune.cli.app import app
from attntune.export import outputs
from attntune.workloads import document, masks, study, token_counts, traces
from attntune.workloads.models import reader
from tools.markdown import code, docstring, table

_LIMITS = {
    "A study": f"{study.MAX_STUDY_MIB} MiB, {study.MAX_PROBLEMS:,} problems, and "
    f"{document.MAX_KEY_PARTS} parts in a dotted key",
    "A study's mask": f"{masks.MAX_BOOLEANS:,} pairs and {masks.MAX_ROWS:,} queries",
    "A model's config": f"{reader.MAX_CONFIG_MIB} MiB",
    "A table, a manifest or a `run.json`": f"{files.MAX_FILE_MIB} MiB",
    "A trace": f"{traces.MAX_TRACE_MIB:,} MiB, and {traces.MAX_JSON_MIB} MiB for one line or one "
    f"JSON document. Reading stops with an error after {token_counts.MAX_ROWS:,} rows",
}


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"{parameter.metavar}{'...' if parameter.nargs == -1 else ''}"
    return " ".join(filter(None, (*parameter.opts, parameter.metavar)))


def _command(name: str, command: Any) -> Iterator[str]:
    summary, _, details = command.help.partition("\n\n")
    usage = [
        _spelling(each) if each.required else f"[{_spelling(each)}]"
        for each in command.params
        if each.required or each.param_type_name == "argument"
    ]
    yield f"## attntune {name}"
    yield f"    {' '.join(('attntune', name, *usage, '[OPTIONS]'))}"
    yield summary
    yield table(
        ("Option", "Default", "Meaning"),
        (
            (code(_spelling(each)), code(each.default) if each.default else "", each.help or "")
            for each in command.params
        ),
    )
    yield details


def page() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    yield "# Commands"
    yield "`attntune COMMAND --help` prints the same text as that command's section."
    yield table(
        ("Command", "What it does"),
        (
            (f"[`{name}`](#attntune-{name})", command.help.partition("\n\n")[0])
            for name, command in group.commands.items()
        ),
    )
    yield group.help.partition("\n\n")[2]
    for name, command in group.commands.items():
        yield from _command(name, command)
    yield "## Output files"
    yield docstring(outputs)
    yield "## Size limits"
    yield "Larger input is refused, with exit status 2."
    yield table(("Input", "Limit"), _LIMITS.items())
