"""cuDNN and FlashAttention-2, through PyTorch's SDPA with the backend forced."""

import functools
import importlib
from typing import Any

from attntune.measure.peers.base import (
    Forward,
    Peer,
    Tensors,
    Way,
    has_one_length,
    refuse_features,
    refuse_if,
)
from attntune.problem import Problem


def find_sdpa_peers(torch: Any) -> tuple[Peer, ...]:
    def peer(name: str, version: str, backend: str) -> Peer:
        ways = (
            Way(way, functools.partial(_bind, torch, backend, folded), unpaged=True)
            for way, folded in ((name, False), (f"{name}-folded", True))
        )
        return Peer(name, version, tuple(ways))

    return (
        peer("cudnn", str(torch.backends.cudnn.version()), "CUDNN_ATTENTION"),
        peer("fa2", f"torch {torch.__version__}", "FLASH_ATTENTION"),
    )


def _bind(torch: Any, backend: str, folded: bool, problem: Problem, extras: Tensors) -> Forward:
    """`folded` passes the query heads of a group as the tokens of one head."""
    attention = importlib.import_module("torch.nn.attention")
    refuse_features(problem, "window", "softcap", "alibi", "sinks", "kv_dtype")
    refuse_if(problem.dtype == "e4m3", "SDPA takes no FP8")
    refuse_if(not has_one_length(problem), "SDPA takes one length for the whole batch")
    refuse_if(folded and (problem.seqlen > 1 or problem.group == 1), "there is nothing to fold")
    causal = problem.causal and problem.seqlen > 1
    refuse_if(
        causal and problem.seqlen != problem.kv_len,
        "SDPA's causal mask starts top left, so the lengths must be equal",
    )

    def forward(q: Any, k: Any, v: Any) -> Any:
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            out = torch.nn.functional.scaled_dot_product_attention(
                q.view(problem.batch, problem.kv_heads, problem.group, -1)
                if folded
                else q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                dropout_p=problem.dropout or 0.0,
                is_causal=causal,
                scale=problem.scale,
                enable_gqa=problem.group > 1 and not folded,
            )
        return out if folded else out.transpose(1, 2)

    return forward
