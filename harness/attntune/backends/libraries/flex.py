"""PyTorch's FlexAttention, for problems with a mask, a bias or a large head dim."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from attntune.backends.functions import Function
from attntune.backends.libraries.flash_attention import FlashAttention4
from attntune.backends.libraries.library import LastResort
from attntune.errors import BackendError
from attntune.problem import MAX_HEAD_DIM, MAX_LENGTH, Problem
from attntune.workloads.masks import pattern_of

Rule = Callable[[Any, Any, Any, Any], Any]
_MOST_COMPILES = 10_000  # one for each problem of a study
_OWN_TILE = 0
_WIDE_KEYS = 64  # that fit in shared memory beside 64 queries, at head dim 512


def _flex() -> ModuleType:
    return importlib.import_module("torch.nn.attention.flex_attention")


def rule_of(problem: Problem, device: Any) -> tuple[Rule, tuple[int, ...]] | None:
    """The mask, `causal` and `window` as one `mask_mod`, with the shape that it spans."""
    rules: list[Rule] = []
    shape, (left, right) = (1, 1), problem.sides
    shift = problem.kv_len - problem.seqlen
    if problem.mask:
        pattern, as_tensor = pattern_of(problem), importlib.import_module("torch").tensor
        on_device = {name: as_tensor(x, device=device) for name, x in vars(pattern.tables).items()}
        tables, shape = SimpleNamespace(**on_device), (pattern.shape[0], pattern.shape[1])
        rules.append(lambda b, h, i, j: pattern.keeps(tables, b, h, i, j))
    if right < MAX_LENGTH:
        rules.append(lambda b, h, i, j: j <= i + (shift + right))
    if left < MAX_LENGTH:
        rules.append(lambda b, h, i, j: j >= i + (shift - left))
    if not rules:
        return None
    rule = rules[0] if len(rules) == 1 else _flex().and_masks(*rules)
    return rule, (*shape, problem.seqlen, problem.kv_len)


def booleans_of(problem: Problem, device: Any) -> Any:
    """The same as a tensor, or None. Key padding alone has one row."""
    if (found := rule_of(problem, device)) is None:
        return None
    rule, shape = found
    if problem.mask and not (problem.causal or problem.window):
        shape = pattern_of(problem).shape
    return _flex().create_mask(rule, *shape, device)


class FlexAttention(LastResort):
    """Compiled in the default mode. Its BlockMask is built once, and so is not timed."""

    name, backward = "flex", True
    features = (
        *("grouped", "causal", "scale", "head_dim_v", "window", "softcap"),
        *("mask", "bias", "fp32_bias", "bias_grad"),
    )
    knobs = {"kernel": ("triton", "fa4"), "key_tile": (_OWN_TILE, 32, 64)}
    modules, remedy = ("torch",), "run `pip install torch`"

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        is_wide = problem.head_dim > MAX_HEAD_DIM
        if knobs.kernel == "fa4" and (problem.bias_grad or is_wide):
            return "has only Triton's kernels for this"
        return None if is_wide or knobs.key_tile == _OWN_TILE else "has tuned tiles for this"

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        torch, cap = self.module, problem.softcap
        attend = torch.compile(_flex().flex_attention, dynamic=False, fullgraph=True)
        options: dict[str, Any] = {"scale": problem.scale, "enable_gqa": problem.grouped}
        if knobs.kernel == "fa4":
            if reason := FlashAttention4().why_missing:
                raise BackendError(f"FlashAttention-4 is {reason}")
            options["kernel_options"] = {"BACKEND": "FLASH"}
        elif knobs.key_tile != _OWN_TILE:
            tile = {"BLOCK_M": 64, "BLOCK_N": knobs.key_tile, "num_warps": 8}
            options["kernel_options"] = tile | {"num_stages": _WIDE_KEYS // knobs.key_tile}

        @functools.cache
        def block_mask_on(device: Any) -> Any:
            found = rule_of(problem, device)
            return found and _flex().create_block_mask(found[0], *found[1], device)

        def forward(q: Any, k: Any, v: Any, bias: Any = None, **_: Any) -> Any:
            # FlashAttention-4's kernels take no constant as an index.
            axes = [] if bias is None else [a for a, size in enumerate(bias.shape) if size > 1]
            bias = None if bias is None else bias.squeeze()

            def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                score = cap * torch.tanh(score / cap) if cap else score
                if bias is None:
                    return score
                return score + (bias[tuple((b, h, i, j)[axis] for axis in axes)] if axes else bias)

            # Without the second, a backward pass could not be repeated on one forward pass.
            with (
                torch._dynamo.config.patch(recompile_limit=_MOST_COMPILES),
                torch._functorch.config.patch(donated_buffer=False),
            ):
                out = attend(
                    *(x.transpose(1, 2) for x in (q, k, v)),
                    score_mod if cap or problem.bias else None,
                    block_mask_on(q.device),
                    **options,
                )
            return out.transpose(1, 2)

        return forward
