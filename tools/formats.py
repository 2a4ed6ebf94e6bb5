"""The files that attntune writes."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from attntune.backends.base import Config
from attntune.dispatch import lookup, manifest, schema
from attntune.export import builder, folder, journal, spreadsheet, t4, trials
from attntune.export import table as updates
from attntune.gpu.device import GpuKind
from attntune.gpu.nvml import Clock
from attntune.problem import Problem
from attntune.store import folder as run_folder
from attntune.store import history, records
from tools.markdown import attributes, code, docstring, table

RUN_RECORDS = (
    *(records.Run, records.Environment, records.ProblemResult, records.Measurement),
    *(records.Timing, records.Trial, records.SearchEnd, records.PeerResult, records.Watch),
    *(records.Baseline, records.Control, records.OtherSources),
)
TABLE_RECORDS = (
    *(schema.TableFile, schema.GpuEntries, schema.Entry, schema.Evidence, schema.Preferred),
    *(schema.Failure, schema.UnmetCap, schema.Provenance),
)
SHARED_RECORDS = (Problem, Config, GpuKind, Clock)
_DESCRIBED = {record.__name__ for record in (*RUN_RECORDS, *TABLE_RECORDS, *SHARED_RECORDS)}


def _type(field: dict[str, Any]) -> str:
    """A field's JSON Schema in a few words."""
    if name := field.get("$ref", "").rpartition("/")[2]:
        return f"[{name}](#{name.lower()})" if name in _DESCRIBED else "object"
    if "anyOf" in field:
        return " or ".join(map(_type, field["anyOf"]))
    if "enum" in field or "const" in field:
        return code(*field.get("enum") or [field["const"]])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    return str(field.get("format", field["type"]))


def _record(record: type[BaseModel]) -> Iterator[str]:
    meanings = attributes(*record.__mro__[:-2])  # all but BaseModel and object
    inherited = records.Measurement.model_fields if record is records.Trial else {}
    yield f"### {record.__name__}"
    yield docstring(record, with_attributes=False)
    yield table(
        ("Field", "Type", "Meaning"),
        (
            (code(name), _type(field), meanings.get(name) or field.get("description", ""))
            for name, field in record.model_json_schema()["properties"].items()
            if name not in inherited
        ),
    )


def page() -> Iterator[str]:
    yield "# File formats"
    yield (
        "Studies, runs, tables and exported folders carry a `schema_version`. Every release opens\n"
        "all earlier versions, and refuses newer ones. Studies have [a page](study-keys.md) too."
    )
    yield "## The results folder"
    yield docstring(run_folder)
    yield docstring(history)
    yield "## Runs"
    yield docstring(records)
    for record in RUN_RECORDS:
        yield from _record(record)
    yield "## The dispatch table"
    yield "`dispatch.json` follows [this JSON Schema](../dispatch.schema.json)."
    yield docstring(builder)
    yield "### Updates"
    yield docstring(updates)
    yield "### Lookup"
    yield docstring(lookup, level=4)
    for part in TABLE_RECORDS:
        yield from _record(part)
    yield "## Records that runs and tables share"
    for shared in SHARED_RECORDS:
        yield f"### {shared.__name__}"
        yield docstring(shared)
    yield "## The export folder"
    yield docstring(folder)
    yield from _record(manifest.Manifest)
    yield "## Exported trials"
    yield docstring(trials)
    yield "### Trial columns"
    yield table(("Column", "Meaning"), ((code(n), text) for n, text in trials.COLUMNS.items()))
    for title, module in (("CSV", spreadsheet), ("T4", t4), ("Optuna", journal)):
        yield f"### {title}"
        yield docstring(module)
