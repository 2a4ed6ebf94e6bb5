"""Converts between a workload's keys and a Problem, and turns keys into parts of a name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from attntune.errors import InputError
from attntune.problem import FEATURES, Dtype, Problem
from attntune.workloads import masks, values

AXES: dict[str, Callable[[object], Any]] = {
    "op": values.op,
    "dtype": values.tensor_dtype,
    "quantize": values.quantize,
    "out_dtype": values.tensor_dtype,
    "batch": values.count,
    "seqlen": values.count,
    "kv_len": values.count,
    "heads": values.count,
    "kv_heads": values.count,
    "head_dim": values.count,
    "head_dim_v": values.count,
    **{
        name: masks.spelled if f.value == "mask" else getattr(values, f.value)
        for name, f in FEATURES.items()
        if f.value
    },
    "fp32_bias": values.switch,
    "accumulate": values.accumulate,
    "kv_dtype": values.kv_dtype,
    "fp8_queries": values.switch,
    "page_size": values.count,
    "packed_kv": values.switch,
    "latent": values.switch,
    "seqlens": values.lengths,
    "kv_lens": values.lengths,
}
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
