"""The builds of FlashAttention-3 and FlashMLA that vLLM ships."""

import itertools
from typing import Any

from attntune.backends.functions import Function
from attntune.backends.libraries.flash_attention import CHOOSE_SPLITS
from attntune.backends.libraries.library import COMMON_FEATURES, Library
from attntune.problem import Problem

_LATENT = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "page_size": 64}


class _Vllm(Library):
    distributions, remedy = ("vllm",), "run `pip install vllm`"

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        return None if arch == "sm_90" else "needs Hopper"


class VllmFlashAttention3(_Vllm):
    """As in vLLM, its schedule is worked out once and not timed, nor are queries' roundings."""

    name, modules = "vllm_fa3", ("vllm.vllm_flash_attn",)
    features = (
        *(*COMMON_FEATURES, "head_dim_v", "ragged", "window", "softcap", "sinks"),
        *("kv_dtype", "fp8_queries", "latent"),
    )
    knobs = {"splits": (CHOOSE_SPLITS, 32)}  # vLLM passes 32 for any step in a CUDA graph

    def is_relevant(self, problem: Problem) -> bool:
        return problem.page_size is not None

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if problem.kv_dtype == "int8":
            return "has no int8 cache"
        if problem.latent and problem.kv_dtype:
            return "has latent attention only over a 16-bit cache"
        return super().why_refused(problem, arch) if problem.page_size else "is raced over pages"

    def untimed(self, problem: Problem, tensors: dict[str, Any]) -> dict[str, Any]:
        """Over an FP8 cache it needs FP8 queries, and it takes sinks only in bf16."""
        changed = {"q": tensors["q"].to(tensors["k"].dtype)}
        return tensors | changed | ({"sinks": tensors["sinks"].bfloat16()} if problem.sinks else {})

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        module, planned = self.module, dict[str, Any]()
        options = {
            "max_seqlen_q": problem.seqlen,
            "max_seqlen_k": problem.kv_len,
            "causal": problem.causal,
            "window_size": problem.window or (-1, -1),
            "num_splits": knobs.splits,
        }

        def forward(q: Any, k: Any, v: Any, kv_lens: Any, page_table: Any, **others: Any) -> Any:
            q, q_v = q.flatten(0, -3), None
            if problem.latent:  # the rotary columns are its Q and K, and the others meet V
                dim = problem.value_dim
                q, q_v, k = q[..., dim:], q[..., :dim], k[..., dim:]
            if not planned:
                starts = list(itertools.accumulate(problem.query_lengths, initial=0))
                planned["cu_seqlens_q"] = kv_lens.new_tensor(starts)
                planned["scheduler_metadata"] = module.get_scheduler_metadata(
                    batch_size=problem.batch,
                    num_heads_q=problem.heads,
                    num_heads_kv=problem.kv_heads,
                    headdim=q.shape[-1],
                    headdim_v=problem.value_dim,
                    cache_seqlens=kv_lens,
                    qkv_dtype=q.dtype,
                    cu_seqlens_q=planned["cu_seqlens_q"],
                    page_size=problem.page_size,
                    has_softcap=bool(problem.softcap),
                    **options,
                )
            return module.flash_attn_varlen_func(
                *(q, k, v),
                q_v=q_v,
                seqused_k=kv_lens,
                block_table=page_table,
                softmax_scale=problem.softmax_scale,
                softcap=problem.softcap or 0.0,
                s_aux=others.get("sinks"),
                fa_version=3,
                **planned,
                **options,
            )

        return forward


class FlashMla(_Vllm):
    """It reads V from the first columns of K's cache, so it takes only latent attention."""

    name, modules = "flashmla", ("vllm.v1.attention.ops.flashmla",)
    features = (*COMMON_FEATURES, "head_dim_v", "latent")

    def is_relevant(self, problem: Problem) -> bool:
        return "latent" in problem.features

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if not self.is_relevant(problem):
            return "takes only latent attention, where V is a part of K"
        if any(getattr(problem, name) != value for name, value in _LATENT.items()):
            return "takes one KV head, head dims of 576 and 512, and pages of 64"
        return super().why_refused(problem, arch)

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        attend = self.module.flash_mla_with_kvcache
        schedule, _ = self.module.get_mla_metadata()  # which the first call fills in
        options = {"softmax_scale": problem.softmax_scale, "causal": problem.causal}
        return lambda q, k, v, kv_lens, page_table: attend(
            q, k, page_table, kv_lens, problem.value_dim, schedule, **options
        )[0]
