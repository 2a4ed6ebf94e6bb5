"""Converts between a workload's keys and a Problem, and turns keys into parts of a name."""

from dataclasses import replace
from typing import Any, get_args

from attntune.errors import InputError
from attntune.problem import FEATURES, Dtype, Problem
from attntune.workloads import masks
from attntune.workloads.schema import PROBLEM_KEYS

AXES = {name: key.parse for name, key in PROBLEM_KEYS.items() if key.parse}
LIST_VALUED = ("window", "seqlens", "kv_lens")


def study_keys(problem: Problem) -> dict[str, Any]:
    """The keys of a workload that stands for just this problem."""
    keys = {key: getattr(problem, key) for key in AXES}
    return {
        key: value
        for key, value in keys.items()
        if value is not None and (value is not False or key == "causal")
    }


def problem_of(given: dict[str, Any]) -> Problem:
    """Fills in what a workload leaves out."""
    keys = {"batch": 1, "kv_heads": given["heads"]}
    if "seqlens" in given and not given.keys() & {"kv_len", "kv_lens"}:
        keys["kv_lens"] = given["seqlens"]
    if given.get("op") == "decode":
        keys |= {"seqlen": 1, "causal": True}
        if not given.keys() & {"kv_len", "kv_lens"}:
            raise InputError("kv_len must be given: it is the length of a decode's context.")
    for name in ("seqlen", "kv_len"):
        if lengths := (keys | given).get(f"{name}s"):
            keys |= {name: max(lengths), "batch": len(lengths)}
    keys |= given
    if "seqlen" not in keys:
        raise InputError("seqlen must be given.")
    if keys.get("kv_dtype") in get_args(Dtype) and keys.pop("kv_dtype") != keys["dtype"]:
        raise InputError("a 16-bit kv_dtype must be the same as dtype.")
    return with_kept_pairs(Problem(**{"kv_len": keys["seqlen"]} | keys))


def with_kept_pairs(problem: Problem) -> Problem:
    """Raises if its mask does not fit its sizes."""
    return (
        replace(problem, kept_pairs=masks.pattern_of(problem).pairs()) if problem.mask else problem
    )


def tag(key: str, value: Any) -> str:
    if key == "causal":
        return "causal" if value else "full"
    if isinstance(value, bool):
        return key if value else f"no-{key}"
    if key == "quantize":
        return f"as-{value}" if value else "unquantized"
    if key == "dropout":
        return f"drop{value:g}" if value else "no-dropout"
    if key in ("mask", "bias"):
        return FEATURES[key].tag_of(value) if value else f"no-{key}"
    if key == "window":
        return "w{}:{}".format(*value)
    if isinstance(value, tuple):
        return f"{key}{len(value)}x{max(value)}"
    prefixes = {
        "batch": "b",
        "seqlen": "s",
        "kv_len": "kv",
        "heads": "h",
        "head_dim": "d",
        "head_dim_v": "dv",
        "accumulate": "acc",
        "kv_dtype": "kv",
        "out_dtype": "to-",
        "page_size": "p",
    }
    return f"{prefixes.get(key, '' if isinstance(value, str) else key)}{value}"
