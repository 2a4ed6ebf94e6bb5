"""FlashInfer, and TensorRT-LLM's XQA as FlashInfer ships it. Each way compiles at its first use."""

import functools
import importlib
from typing import Any

from attntune.measure.batch import offsets
from attntune.measure.peers.base import (
    Forward,
    Peer,
    Tensors,
    Way,
    first_line,
    refuse_features,
    refuse_if,
)
from attntune.problem import Problem

_WORKSPACE_BYTES = 256 << 20


def find_flashinfer_peers(torch: Any) -> tuple[Peer, ...]:
    try:
        module = importlib.import_module("flashinfer")
    except Exception as error:
        reason = f"does not load ({first_line(error)}); run `pip install flashinfer-python`"
        return tuple(
            Peer(name, why_missing=reason, paged_only=True) for name in ("flashinfer", "xqa")
        )
    ways = {
        "flashinfer": (
            Way("flashinfer-fa2", functools.partial(_bind_prefill, torch, module, "fa2")),
            Way("flashinfer-fa3", functools.partial(_bind_prefill, torch, module, "fa3")),
            Way("flashinfer-decode", functools.partial(_bind_decode, torch, module)),
        ),
        "xqa": (Way("xqa", functools.partial(_bind_xqa, torch, module)),),
    }
    version = f"flashinfer {module.__version__}"
    return tuple(Peer(name, version, own, paged_only=True) for name, own in ways.items())


def _window_left(problem: Problem) -> int:
    """Also refuses what neither library has."""
    refuse_features(problem, "alibi", "head_dim_v")
    refuse_if(problem.kv_dtype == "int8", "has no int8 cache")
    refuse_if(problem.window and not problem.causal, "has no window without a causal mask")
    return problem.window[0] if problem.window else -1


def _workspace(torch: Any, extras: Tensors) -> Any:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=extras["kv_lens"].device)


def _plan_arguments(
    torch: Any, problem: Problem, extras: Tensors
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    refuse_features(problem, "sinks")
    table, lengths, page_size = extras["page_table"], extras["kv_lens"], problem.k_shape[1]
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    starts = table.new_tensor(offsets(counts.tolist()))
    pages = (starts, table[used], (lengths - 1) % page_size + 1)
    dtype = torch.bfloat16 if problem.dtype == "bf16" else torch.float16
    return (*pages, problem.heads, problem.kv_heads, problem.head_dim, page_size), {
        "window_left": _window_left(problem),
        "logits_soft_cap": problem.softcap,
        "sm_scale": problem.softmax_scale,
        "q_data_type": dtype,
        "kv_data_type": torch.float8_e4m3fn if problem.kv_dtype else dtype,
    }


def _running(wrapper: Any) -> Forward:
    return lambda q, k, v: wrapper.run(q.flatten(0, 1), (k, v))


def _bind_prefill(
    torch: Any, module: Any, backend: str, problem: Problem, extras: Tensors
) -> Forward:
    refuse_if(
        backend == "fa3" and problem.served_as == "decode", "its Hopper kernel is for prefill"
    )
    positional, named = _plan_arguments(torch, problem, extras)
    wrapper = module.BatchPrefillWithPagedKVCacheWrapper(_workspace(torch, extras), backend=backend)
    query_starts = extras["kv_lens"].new_tensor(offsets(problem.query_lengths))
    wrapper.plan(query_starts, *positional, causal=problem.causal and problem.seqlen > 1, **named)
    return _running(wrapper)


def _bind_decode(torch: Any, module: Any, problem: Problem, extras: Tensors) -> Forward:
    """Without tensor cores. With them, it runs the kernel of the fa2 way."""
    refuse_if(set(problem.query_lengths) != {1}, "its decode kernel takes one query a sequence")
    positional, named = _plan_arguments(torch, problem, extras)
    wrapper = module.BatchDecodeWithPagedKVCacheWrapper(_workspace(torch, extras))
    wrapper.plan(*positional, **named)
    return _running(wrapper)


def _bind_xqa(torch: Any, module: Any, problem: Problem, extras: Tensors) -> Forward:
    refuse_features(problem, "softcap")
    refuse_if(problem.served_as != "decode" or problem.ragged, "takes only even decode batches")
    tokens, mask = problem.seqlen, None
    if tokens > 1:  # bit j of row i says whether draft token i sees draft token j
        rows = [(2 << (i if problem.causal else tokens - 1)) - 1 for i in range(tokens)]
        mask = (
            extras["kv_lens"]
            .new_tensor(rows)
            .repeat(problem.batch, 1)[..., None]
            .view(torch.uint16)
        )
    options = {
        "window_left": _window_left(problem),
        "workspace_buffer": _workspace(torch, extras),
        "block_tables": extras["page_table"],
        "seq_lens": extras["kv_lens"].view(torch.uint32),
        "max_seq_len": problem.kv_len,
        "bmm1_scale": problem.softmax_scale,
        "sinks": extras.get("sinks"),
        "q_len_per_req": tokens,
        "mask": mask,
    }
    attend = module.decode.xqa_batch_decode_with_kv_cache
    return lambda q, k, v: attend(q.flatten(0, 1), (k, v), **options)
