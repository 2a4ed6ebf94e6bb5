"""What a study can say: its keys, and the knobs of each kernel family."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attntune import paths
from attntune.backends import families, registry
from attntune.backends.base import spell
from attntune.backends.families.family import Family
from attntune.workloads import masks, schema
from attntune.workloads.study import load_study
from tools.markdown import attributes, code, docstring, table

_ALL_KEYS = [*schema.STUDY_KEYS.values(), *schema.WORKLOAD_KEYS.values()]
_USES = Counter(key.parse for key in _ALL_KEYS)
_SHARED_TYPES = {k.type_name: k.parse for k in _ALL_KEYS if k.parse and _USES[k.parse] > 1}


def _keys(keys: Mapping[str, schema.Key]) -> str:
    """A type that only one key has is described in that key's row."""

    def row(name: str, key: schema.Key) -> tuple[str, ...]:
        in_place = key.parse and key.type_name not in _SHARED_TYPES
        takes = docstring(key.parse) if in_place else key.type_name
        return (code(name), takes, key.default, key.description)

    return table(("Key", "Type", "Default", "Meaning"), itertools.starmap(row, keys.items()))


def _first_comment(study: Path) -> str:
    """The opening comment, up to the first line that ends a sentence."""
    lines = study.read_text(encoding="utf-8").splitlines()
    comment = " ".join(line[1:] + "\n" for line in itertools.takewhile(bool, lines))
    return comment.partition(".\n")[0] + "."


def keys_page() -> Iterator[str]:
    yield "# Study keys"
    yield docstring(schema, level=2)
    yield "## Keys of a study"
    yield _keys(schema.STUDY_KEYS)
    yield "## Keys of a workload"
    yield "These keys describe the problems. Each takes one value or a list of values."
    yield _keys(schema.PROBLEM_KEYS)
    yield "These keys hold for all of the workload's problems."
    yield _keys({n: k for n, k in schema.WORKLOAD_KEYS.items() if n not in schema.PROBLEM_KEYS})
    yield "## Types"
    yield "Values such as `bf16` may be in upper or lower case."
    yield table(
        ("Type", "Takes"), ((name, docstring(parse)) for name, parse in _SHARED_TYPES.items())
    )
    yield "## Mask patterns"
    yield docstring(masks)
    yield table(
        ("`mask`", "Meaning"), ((code(p.example), docstring(p)) for p in masks.PATTERNS.values())
    )
    yield "## Shipped studies"
    yield "Any command takes these by name, as in `attntune tune gpt-oss`."
    yield table(
        ("Name", "Problems", "Holds"),
        (
            (code(study.stem), str(len(load_study(study).cases)), _first_comment(study))
            for study in sorted(paths.STUDIES.glob("*.toml"))
        ),
    )


def _family(family: Family[Any]) -> Iterator[str]:
    meanings = attributes(*family.knobs_type.__mro__, families)
    yield f"## {family.name}"
    yield docstring(family.knobs_type, with_attributes=False)
    yield table(
        ("Knob", "Values", "Meaning"),
        (
            (code(name), code(*map(spell, values)), meanings.get(name, ""))
            for name, values in family.knob_values.items()
        ),
    )


def knobs_page() -> Iterator[str]:
    yield "# Knobs"
    yield docstring(families, level=2, with_attributes=False)
    yield "The [support table](gpus.md) says which GPUs each family runs on."
    for family in registry.FAMILIES.values():
        yield from _family(family)
