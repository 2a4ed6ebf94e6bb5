"""cuDNN, FlashAttention-2 and the memory-efficient kernel, as PyTorch ships them."""

import importlib
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from attntune.backends.functions import Function
from attntune.backends.libraries.flex import booleans_of
from attntune.backends.libraries.library import COMMON_FEATURES, LastResort, Library, has_one_length
from attntune.problem import Problem

_MASK_FEATURES = ("mask", "bias", "bias_grad")


def _is_causal(problem: Problem) -> bool:
    """With a mask or a bias, `causal` is part of the additive mask."""
    return problem.causal and problem.seqlen > 1 and not (problem.mask or problem.bias)


def _additive_mask(problem: Problem, q: Any, bias: Any) -> Any:
    """In the type of q, to which SDPA would otherwise convert booleans in every call."""
    keep = booleans_of(problem, q.device) if problem.mask or problem.bias else None
    if keep is None:
        return bias
    return (q.new_zeros(()) if bias is None else bias).where(keep, -math.inf)


class _Sdpa(Library):
    features: tuple[str, ...] = (*COMMON_FEATURES, "head_dim_v", "dropout", "deterministic")
    knobs = {"folded": (False, True)}  # passes the query heads of a group as one head's tokens
    backward = True
    modules, remedy = ("torch",), "run `pip install torch`"
    _choice: str  # of PyTorch's SDPBackend

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if not has_one_length(problem):
            return "takes one length for the whole batch"
        if _is_causal(problem) and problem.seqlen != problem.kv_len:
            return "starts a causal mask top left, so the lengths must be equal"
        if problem.bias_grad and (problem.mask or problem.causal):
            return "takes one additive mask, and gives the gradient of that"
        return None

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        foldable = problem.seqlen == 1 and problem.grouped and not (problem.mask or problem.bias)
        return "has nothing to fold" if knobs.folded and not foldable else None

    def takes_pages(self, knobs: Any) -> bool:
        return False

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        attend = self.module.nn.functional.scaled_dot_product_attention
        choosing = importlib.import_module("torch.nn.attention")
        folded_shape = (problem.batch, problem.kv_heads, problem.group, -1)

        kept: list[Any] = []  # the additive mask, which all of a race's calls share

        def forward(q: Any, k: Any, v: Any, bias: Any = None, **_: Any) -> Any:
            if not kept or problem.bias_grad:
                kept[:] = [_additive_mask(problem, q, bias)]
            with choosing.sdpa_kernel(getattr(choosing.SDPBackend, self._choice)):
                out = attend(
                    q.view(folded_shape) if knobs.folded else q.transpose(1, 2),
                    k.transpose(1, 2),
                    v.transpose(1, 2),
                    attn_mask=kept[0],
                    dropout_p=problem.dropout or 0.0,
                    is_causal=_is_causal(problem),
                    scale=problem.scale,
                    enable_gqa=problem.grouped and not knobs.folded,
                )
            return out if knobs.folded else out.transpose(1, 2)

        return forward


class _ServingSdpa(_Sdpa):
    """One that can take calls of `attention()`."""

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> Function | None:
        """By the operators that SDPA calls. They give the LSE, and need no process-wide switch."""
        if problem.deterministic or (knobs.folded and problem.op == "backward"):
            return None
        with_lse, folded = "lse" in results, knobs.folded
        folded_shape = (problem.batch, problem.kv_heads, problem.group, -1)
        out_shape, lse_shape = problem.out_shape, problem.lse_shape
        run = self._backward(problem) if "dq" in results else self._forward(problem, with_lse)

        def forward(q: Any, k: Any, v: Any) -> Any:
            q = q.reshape(folded_shape) if folded else q.transpose(1, 2)
            out, lse = run(q, k.transpose(1, 2), v.transpose(1, 2))[:2]
            out = out.reshape(out_shape) if folded else out.transpose(1, 2)
            return (out, lse.reshape(lse_shape)) if with_lse else out

        def backward(q: Any, k: Any, v: Any, out: Any, lse: Any, d_out: Any) -> Any:
            by_head = (tensor.transpose(1, 2) for tensor in (d_out, q, k, v, out))
            return [gradient.transpose(1, 2) for gradient in run(*by_head, lse)]

        return backward if "dq" in results else forward

    @abstractmethod
    def _forward(self, problem: Problem, with_lse: bool) -> Function:
        """Of q, k and v with their heads before their tokens. It returns out and the LSE first."""

    @abstractmethod
    def _backward(self, problem: Problem) -> Function:
        """Of d_out, q, k, v and out in that layout, and the LSE."""


class MemoryEfficient(LastResort, _Sdpa):
    """SDPA's other kernel that takes a mask, and its only fused one for head dims over 256."""

    name, _choice = "sdpa_efficient", "EFFICIENT_ATTENTION"
    features = (*_Sdpa.features, *_MASK_FEATURES)

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        """It has no grouped heads, so K and V are repeated in each call, as its callers do."""
        attend = super().build(knobs, replace(problem, kv_heads=problem.heads), arch)

        def forward(q: Any, k: Any, v: Any, **others: Any) -> Any:
            return attend(q, *(x.repeat_interleave(problem.group, 2) for x in (k, v)), **others)

        return forward if problem.grouped else attend


class Cudnn(_ServingSdpa):
    name, _choice = "cudnn", "CUDNN_ATTENTION"
    features = (*_Sdpa.features, *_MASK_FEATURES)

    def version(self) -> str:
        return str(self.module.backends.cudnn.version())

    def _forward(self, problem: Problem, with_lse: bool) -> Function:
        operator = self.module.ops.aten._scaled_dot_product_cudnn_attention.default
        options = (None, with_lse, 0.0, _is_causal(problem))
        return lambda *qkv: operator(*qkv, *options, scale=problem.scale)

    def _backward(self, problem: Problem) -> Function:
        operator = self.module.ops.aten._scaled_dot_product_cudnn_attention_backward.default
        options = (None, None, None, problem.seqlen, problem.kv_len, 0.0, _is_causal(problem))

        def run(d_out: Any, q: Any, k: Any, v: Any, out: Any, lse: Any) -> Any:
            seed = lse.new_empty((), dtype=self.module.int64)  # it is read only under dropout
            tensors = (d_out, q, k, v, out, lse[..., None], seed, seed)
            return operator(*tensors, *options, scale=problem.scale)

        return run


class FlashAttention2(_ServingSdpa):
    name, _choice = "fa2", "FLASH_ATTENTION"

    def version(self) -> str:
        return f"torch {self.module.__version__}"

    def _forward(self, problem: Problem, with_lse: bool) -> Function:
        operator = self.module.ops.aten._scaled_dot_product_flash_attention.default
        causal = _is_causal(problem)
        return lambda *qkv: operator(*qkv, 0.0, causal, scale=problem.scale)

    def _backward(self, problem: Problem) -> Function:
        operator = self.module.ops.aten._scaled_dot_product_flash_attention_backward.default
        options = (None, None, problem.seqlen, problem.kv_len, 0.0, _is_causal(problem))

        def run(*tensors: Any) -> Any:
            state = tensors[0].new_empty(2, dtype=self.module.uint64)  # only dropout uses it
            return operator(*tensors, *options, state, state[0], scale=problem.scale)

        return run
