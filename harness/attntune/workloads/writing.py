"""The parts of a study as TOML. Whatever text goes in stays inside its string or its comment."""

import textwrap
from collections.abc import Mapping

import tomlkit

from attntune.problem import Problem
from attntune.workloads.keys import study_keys


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def comment(text: str, bullet: bool = False) -> str:
    first, rest = ("- ", "  ") if bullet else ("", "")
    lines = textwrap.wrap(
        printable(text), 98, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    return "".join(tomlkit.comment(line).as_string() for line in lines)


def workload(keys: Mapping[str, object]) -> str:
    return tomlkit.dumps({"workload": [dict(keys)]})


def workload_keys(problem: Problem) -> dict[str, object]:
    """The study's keys for a problem, without those that say what a reader assumes anyway."""
    keys = study_keys(problem)
    decodes, seqlens, kv_lens = problem.op == "decode", problem.seqlens, problem.kv_lens
    square = not decodes and problem.kv_len == problem.seqlen
    implied = {
        "accumulate": problem.accumulate == "fp32",
        "batch": bool(seqlens or kv_lens),
        "seqlen": problem.seqlen == (max(seqlens) if seqlens else int(decodes)),
        "kv_len": problem.kv_len == max(kv_lens) if kv_lens else square and not seqlens,
        "kv_lens": square and kv_lens == seqlens and problem.kv_len in (kv_lens or ()),
    }
    return {key: value for key, value in keys.items() if not implied.get(key)}
