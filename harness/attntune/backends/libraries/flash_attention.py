"""FlashAttention-3, from its own build or the `fa3-fwd` wheel, and FlashAttention-4."""

from typing import Any

from attntune.backends.functions import Function
from attntune.backends.libraries.library import COMMON_FEATURES, Library, has_one_length, output_of
from attntune.errors import BackendError
from attntune.problem import Problem

_FEATURES = (*COMMON_FEATURES, "head_dim_v", "ragged", "window", "softcap", "deterministic")
_PACKING = {"auto": None, "packed": True, "unpacked": False}
CHOOSE_SPLITS = 0


def _why_knobs_are_idle(knobs: Any, problem: Problem) -> str | None:
    if knobs.splits != CHOOSE_SPLITS and problem.served_as != "decode":
        return "splits the keys only in a decode"
    if getattr(knobs, "heads", "auto") != "auto" and not problem.grouped:
        return "has no groups of heads to pack"
    return None


def _options(knobs: Any, problem: Problem) -> dict[str, Any]:
    return {
        "softmax_scale": problem.scale,
        "causal": problem.causal,
        "softcap": problem.softcap or 0.0,
        "num_splits": knobs.splits if problem.cached or problem.served_as == "decode" else 1,
        "pack_gqa": _PACKING[knobs.heads],
    }


class FlashAttention3(Library):
    name, features, backward = "fa3", (*_FEATURES, "e4m3"), True
    knobs = {
        "call": ("plain", "cache", "paged"),
        "splits": (CHOOSE_SPLITS, 1, 32),
        "heads": tuple(_PACKING),
    }
    modules = ("flash_attn_interface", "fa3_fwd_interface")
    distributions = ("flash_attn_3", "fa3-fwd")
    remedy = "build flash-attention's hopper folder, or `pip install fa3-fwd`"

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        return None if arch.startswith(("sm_8", "sm_9")) else "needs Ampere, Ada or Hopper"

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        if knobs.call == "plain" and problem.cached and not has_one_length(problem):
            return "takes a cache of different lengths only as a cache"
        if knobs.call != "plain" and not (
            problem.page_size if knobs.call == "paged" else problem.cached
        ):
            return "has no such cache"
        return _why_knobs_are_idle(knobs, problem)

    def takes_pages(self, knobs: Any) -> bool:
        return bool(knobs.call == "paged")

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        module = self.module
        options = _options(knobs, problem) | {"window_size": problem.window or (-1, -1)}
        if problem.op == "backward":
            if module.__name__ == "fa3_fwd_interface":
                raise BackendError("the fa3-fwd build has no backward pass")
            options["deterministic"] = problem.deterministic

        def over_cache(q: Any, k: Any, v: Any, kv_lens: Any, **others: Any) -> Any:
            return module.flash_attn_with_kvcache(
                *(q, k, v),
                cache_seqlens=kv_lens,
                page_table=others["page_table"] if knobs.call == "paged" else None,
                cu_seqlens_q=others.get("cu_seqlens_q"),
                max_seqlen_q=problem.seqlen if problem.ragged else None,
                **options,
            )

        def ragged(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> Any:
            lengths = (cu_seqlens_q, cu_seqlens_k, problem.seqlen, problem.kv_len)
            return output_of(module.flash_attn_varlen_func(q, k, v, *lengths, **options))

        def dense(q: Any, k: Any, v: Any, **_: Any) -> Any:
            return output_of(module.flash_attn_func(q, k, v, **options))

        return over_cache if knobs.call != "plain" else ragged if problem.ragged else dense

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> Function | None:
        if "lse" not in results:
            return super().build_for_calls(knobs, problem, arch, results)
        options = _options(knobs, problem) | {"window_size": problem.window or (-1, -1)}
        attend = self.module.flash_attn_func
        return lambda q, k, v: attend(q, k, v, return_attn_probs=True, **options)


class FlashAttention4(Library):
    """It compiles each variant at its first use."""

    name, features, backward = "fa4", (*_FEATURES, "sinks", "e4m3"), True
    knobs = {"splits": (CHOOSE_SPLITS, 1), "heads": ("auto", "unpacked")}
    modules, distributions = ("flash_attn.cute",), ("flash-attn-4",)
    remedy = "run `pip install --pre flash-attn-4`"

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        return "needs Ampere or newer" if arch in ("sm_70", "sm_75") else None

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        return _why_knobs_are_idle(knobs, problem)

    def _all_options(self, knobs: Any, problem: Problem) -> dict[str, Any]:
        window = tuple(None if side < 0 else side for side in problem.window or (-1, -1))
        changes = {"window_size": window, "deterministic": problem.deterministic}
        return _options(knobs, problem) | changes

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        module, options = self.module, self._all_options(knobs, problem)
        attend = module.flash_attn_func
        if problem.ragged or problem.cached:
            attend = module.flash_attn_varlen_func
            options |= {"max_seqlen_q": problem.seqlen, "max_seqlen_k": problem.kv_len}
        renamed = {"kv_lens": "seqused_k", "sinks": "learnable_sink"}

        def forward(q: Any, k: Any, v: Any, **others: Any) -> Any:
            tensors = {renamed.get(name, name): tensor for name, tensor in others.items()}
            return attend(q, k, v, **tensors, **options)[0]

        return forward

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> Function | None:
        if "lse" not in results:
            return super().build_for_calls(knobs, problem, arch, results)
        attend, options = self.module.flash_attn_func, self._all_options(knobs, problem)
        return lambda q, k, v, sinks=None: attend(
            q, k, v, learnable_sink=sinks, return_lse=True, **options
        )
