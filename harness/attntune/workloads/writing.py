"""Writing a study. Whatever text goes in stays inside its string or its comment."""

import json
import textwrap
from collections.abc import Mapping

from attntune.problem import Problem
from attntune.workloads.keys import study_keys

_WIDTH = 100


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def comment(text: str, bullet: bool = False) -> str:
    first, rest = ("# - ", "#   ") if bullet else ("# ", "# ")
    lines = textwrap.wrap(
        _printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_on_hyphens=False,
    )
    return "".join(f"{line}\n" for line in lines)


def assignments(keys: Mapping[str, object]) -> str:
    return "".join(f"{key} = {_spell(value)}\n" for key, value in keys.items())


def _spell(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(_printable(value), ensure_ascii=False)
    text = json.dumps(value)
    if len(text) < _WIDTH - 12:
        return text
    rows = textwrap.fill(text[1:-1], _WIDTH, initial_indent="    ", subsequent_indent="    ")
    return f"[\n{rows},\n]"


def workload_keys(problem: Problem) -> dict[str, object]:
    """The study's keys for a problem, without those that say what a reader assumes anyway."""
    keys = study_keys(problem)
    implied = {
        "accumulate": problem.accumulate == "fp32",
        "batch": bool(problem.seqlens or problem.kv_lens),
        "seqlen": bool(problem.seqlens) or (problem.op == "decode" and problem.seqlen == 1),
        "kv_len": bool(problem.kv_lens)
        or (problem.op != "decode" and not problem.seqlens and problem.kv_len == problem.seqlen),
        "kv_lens": problem.op != "decode" and problem.kv_lens == problem.seqlens,
    }
    return {key: value for key, value in keys.items() if not implied.get(key)}


def workload(keys: Mapping[str, object]) -> str:
    return f"[[workload]]\n{assignments(keys)}"


def switched_off(text: str) -> str:
    return textwrap.indent(text, "# ")
