"""Between a problem and the fields of the dispatch page's form."""

import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

from attntune.errors import InputError
from attntune.problem import COMPILED, KvDtype, Problem, TensorDtype
from attntune.workloads import keys, values

SIZES = {
    "batch": "Batch",
    "seqlen": "Query length",
    "kv_len": "Key length",
    "heads": "Heads",
    "kv_heads": "KV heads",
    "head_dim": "Head dim",
}
# A compiled feature is a switch, unless its value decides which config is best.
SWITCHES = {n: f.title for n, f in COMPILED.items() if f.value in ("switch", None) or f.tuned_as}
_WITH_VALUES = {
    n: f.title.capitalize() for n, f in COMPILED.items() if f.value and n not in SWITCHES
}
EXTRAS = {"head_dim_v": "V head dim", "page_size": "Page size", "tokens": "Ragged total"}
EXTRAS |= _WITH_VALUES


def fields_of(problem: Problem) -> dict[str, str | list[str]]:
    """The switches that are on are listed under `with`."""
    fields: dict[str, str | list[str]] = {"mask": "causal" if problem.causal else "full"}
    fields |= dict.fromkeys(EXTRAS, "")
    for name in ("op", *SIZES, *EXTRAS, "dtype", "kv_dtype", "quantize", "out_dtype"):
        if value := getattr(problem, name):
            fields[name] = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    if problem.kv_len == problem.seqlen:  # so that it follows when the query length is changed
        fields["kv_len"] = ""
    return fields | {"with": [name for name in SWITCHES if name in problem.features]}


def typed_problem(typed: Mapping[str, str], features: Collection[str] = ()) -> Problem:
    """Values are spelled as in a study. A blank one follows another, or is off."""

    def count(name: str, blank: int | None = None) -> int:
        text = typed.get(name, "")
        try:
            return blank if blank is not None and not text.strip() else values.count(text)
        except InputError:
            raise InputError(
                f"{(SIZES | EXTRAS)[name]}: {text!r} is not a whole number from 1 up. "
                "Write it like 8192 or 8k."
            ) from None

    batch, seqlen, heads, tokens = (
        count("batch"),
        count("seqlen"),
        count("heads"),
        count("tokens", 0),
    )
    if tokens > batch * seqlen:
        raise InputError(
            f"{batch} sequences of up to {seqlen:,} queries cannot hold {tokens:,} tokens. "
            "Give the longest sequence's length as the query length."
        )
    cache, out_dtype = typed.get("kv_dtype"), typed.get("out_dtype")
    switched_on: dict[str, Any] = {name: COMPILED[name].tuned_as or True for name in features}
    for name in _WITH_VALUES:
        if text := typed.get(name, "").strip():
            listed = re.findall(r"[^\s,:;()[\]]+", text) if name in keys.LIST_VALUED else text
            switched_on[name] = keys.AXES[name](listed)
    return Problem(
        op=values.op(typed.get("op", "prefill")),
        dtype=values.tensor_dtype(typed["dtype"]),
        causal=typed["mask"] == "causal",
        batch=batch,
        seqlen=seqlen,
        kv_len=count("kv_len", seqlen),
        heads=heads,
        kv_heads=count("kv_heads", heads),
        head_dim=count("head_dim"),
        head_dim_v=count("head_dim_v", 0) or None,
        kv_dtype=next((name for name in get_args(KvDtype) if name == cache), None),
        quantize=values.quantize(typed.get("quantize", "none")),
        out_dtype=next((name for name in get_args(TensorDtype) if name == out_dtype), None),
        page_size=count("page_size", 0) or None,
        tokens=tokens or None,
        **switched_on,
    )
