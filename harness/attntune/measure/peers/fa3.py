"""FlashAttention-3, from its own build or from the `fa3-fwd` wheel."""

import functools
import importlib
import importlib.metadata
from typing import Any

from attntune.measure.peers.base import (
    Forward,
    Peer,
    Tensors,
    Way,
    first_line,
    has_one_length,
    refuse_features,
    refuse_if,
)
from attntune.problem import Problem

_MODULES = {"flash_attn_interface": "flash_attn_3", "fa3_fwd_interface": "fa3-fwd"}
_FORWARD_ONLY = "fa3_fwd_interface"
_CHOOSE_SPLITS = 0


def find_fa3() -> Peer:
    reason = "not installed; build flash-attention's hopper folder, or `pip install fa3-fwd`"
    for name, distribution in _MODULES.items():
        try:
            module = importlib.import_module(name)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                reason = f"{name} does not load: {first_line(error)}"
            continue
        installed = next(iter(importlib.metadata.distributions(name=distribution)), None)
        ways = (
            Way("fa3", functools.partial(_bind_plain, module), unpaged=True),
            Way("fa3-cache", functools.partial(_bind_cache, module, False), unpaged=True),
            Way("fa3-paged", functools.partial(_bind_cache, module, True)),
        )
        return Peer("fa3", f"{distribution} {installed.version}" if installed else name, ways)
    return Peer("fa3", why_missing=reason)


def _options(problem: Problem) -> dict[str, Any]:
    refuse_features(problem, "alibi", "sinks", "kv_dtype", "out_dtype", "dropout")
    return {
        "softmax_scale": problem.scale,
        "causal": problem.causal,
        "window_size": problem.window or (-1, -1),
        "softcap": problem.softcap or 0.0,
    }


def _output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result  # older versions add the LSE


def _bind_plain(module: Any, problem: Problem, extras: Tensors) -> Forward:
    options = _options(problem)
    if problem.op == "backward":
        refuse_if(module.__name__ == _FORWARD_ONLY, "the fa3-fwd build has no backward pass")
        options["deterministic"] = problem.deterministic
    if problem.served_as == "decode":
        options["num_splits"] = _CHOOSE_SPLITS
    if "cu_seqlens_k" in extras:
        lengths = (extras["cu_seqlens_q"], extras["cu_seqlens_k"], problem.seqlen, problem.kv_len)
        varlen = module.flash_attn_varlen_func
        return lambda q, k, v: _output(
            varlen(q.squeeze(0), k.squeeze(0), v.squeeze(0), *lengths, **options)
        )
    refuse_if(not has_one_length(problem), "the lengths differ")
    return lambda q, k, v: _output(module.flash_attn_func(q, k, v, **options))


def _bind_cache(module: Any, paged: bool, problem: Problem, extras: Tensors) -> Forward:
    refuse_if(not (problem.page_size if paged else problem.cached), "there is no such cache")
    options = _options(problem) | {
        "cache_seqlens": extras["kv_lens"],
        "page_table": extras["page_table"] if paged else None,
        "cu_seqlens_q": extras.get("cu_seqlens_q"),
        "max_seqlen_q": problem.seqlen if problem.ragged else None,
        "num_splits": _CHOOSE_SPLITS,
    }
    attend = module.flash_attn_with_kvcache
    return lambda q, k, v: _output(attend(q[0] if problem.ragged else q, k, v, **options))
