"""The function that each attention layer of a Transformers model calls."""

import operator
from typing import Any

import torch

from attntune.integrations import support
from attntune.integrations.pytorch.bias import aligned
from attntune.integrations.pytorch.modes import TRANSFORMED, is_transformed
from attntune.integrations.transformers.calls import repeated_step
from attntune.integrations.transformers.documents import are_offsets_for, narrow_mask, packed_plan
from attntune.integrations.transformers.fallback import is_causal, transformers_attention
from attntune.integrations.transformers.lazy_mask import built, drop_plan_if_edited
from attntune.integrations.transformers.plans import DecodeStep, Dense, MaskPlan, Plan, Ragged
from attntune.problem import MAX_DECODE_TOKENS, MAX_HEAD_DIM

# These change the result. Most other extra arguments are the whole model's, passed down to all.
_UNSUPPORTED = ("sinks", "head_mask", "indices", "block_indices")
_SPECIAL = frozenset(
    (*_UNSUPPORTED, "position_bias", "output_attentions", "cu_seq_lens_q", "softcap", "s_aux")
)
FEW_QUERIES = "it has few queries and a mask or a bias, which the decode kernel does not take"


def attention_layer(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> Any:
    """Takes `[batch, heads, tokens, dim]`. Gives `[batch, tokens, heads, dim]`, and no weights."""
    q, k, v, mask = query, key, value, attention_mask
    is_plain = mask is None and not dropout and _SPECIAL.isdisjoint(extras)
    if is_plain and (out := repeated_step(q, k, v, scaling)) is not None:
        return out, None

    drop_plan_if_edited(mask)
    if not (q.dtype in support.TYPES and q.dtype == k.dtype == v.dtype):
        q, k, v = _in_16_bits(q, k, v)
    if q.ndim == k.ndim == 4 and q.shape[0] == 1 != k.shape[0]:  # learned queries
        q = q.expand(k.shape[0], -1, -1, -1)
    is_packed = extras.get("cu_seq_lens_q") is not None and are_offsets_for(module, q, k)
    sinks = extras.get("s_aux")
    if extras.get("position_bias") is not None and _sdpa_can_decode(q, extras):
        reason: str | None = FEW_QUERIES  # ahead of any work on the bias
    elif not (reason := _why_unsupported(q, k, v, mask, extras)):
        trains = bool(dropout) or (
            torch.is_grad_enabled()
            and (q.requires_grad or k.requires_grad or v.requires_grad or _is_trained(sinks))
        )
        plan, bias = _plan_of(mask, module, q, k, v, extras, is_packed, trains)
        is_slow = _decodes_slowly(plan, q, k, bias) and _sdpa_can_decode(q, extras)
        reason = FEW_QUERIES if is_slow else _why_no_kernel(plan, q, v, bias, trains)
    if reason:
        mask = narrow_mask(built(mask), module, q, extras) if is_packed else built(mask)
        extras |= {"dropout": dropout, "scaling": scaling}
        return transformers_attention(reason, module, q, k, v, mask, **extras)

    options = {
        "scale": scaling,
        "softcap": extras.get("softcap"),
        "sinks": sinks if sinks is None or sinks.dtype == q.dtype else sinks.float(),
    }
    if bias is not None:
        options["bias"] = aligned(bias, k.shape[2])
    if trains:
        options |= {"dropout": dropout, "deterministic": bool(extras.get("deterministic"))}
    return plan.attend(q, k, v, **options), None


def _sdpa_can_decode(q: Any, extras: dict[str, Any]) -> bool:
    """Whether it has few queries, and no softcap or sinks, which need slow eager attention."""
    fits_sdpa = extras.get("softcap") is None and extras.get("s_aux") is None
    return fits_sdpa and bool(q.shape[-2] <= MAX_DECODE_TOKENS)


def _decodes_slowly(plan: Plan, q: Any, k: Any, bias: Any) -> bool:
    """Whether SDPA is faster than this plan for few queries.

    A mask or a bias needs a prefill kernel, which gives each head's keys to one thread block.
    A ragged call copies a cache. With grouped heads, Transformers makes larger copies for SDPA.
    """
    if isinstance(plan, Ragged):
        is_cache = q.shape[2] < k.shape[2] and k.stride(1) > k.stride(2)
        return bool(is_cache and q.shape[1] == k.shape[1])
    return bias is not None or (isinstance(plan, Dense) and plan.keep is not None)


def _is_trained(tensor: Any) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _in_16_bits(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Casts as autocast would for SDPA. A norm or a rotation may also leave q and k in float32."""
    dtype, device = v.dtype, v.device.type
    is_cast = device == support.KERNEL_DEVICE and torch.is_autocast_enabled(device)
    if is_cast and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return (q.to(dtype), k.to(dtype), v.to(dtype)) if dtype in support.TYPES else (q, k, v)


def _why_unsupported(q: Any, k: Any, v: Any, mask: Any, extras: dict[str, Any]) -> str | None:
    for name in _UNSUPPORTED:
        if name in extras and extras[name] is not None:
            return f"the kernels take no {name}"
    if is_transformed():
        return TRANSFORMED
    if extras.get("output_attentions"):
        return "the kernels return no attention weights"
    if not q.ndim == k.ndim == v.ndim == 4:
        return "its tensors are not [batch, heads, tokens, dim]"
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = q.shape, k.shape
    v_batch, v_heads, _, _ = v.shape
    if not (batch == kv_batch == v_batch and kv_heads == v_heads and heads % kv_heads == 0):
        return "its queries, keys and values are broadcast against each other"
    if batch == 0 or q_len == 0 or kv_len == 0:
        return "it has no tokens"
    for each in (None if _attached_plan(mask, q, k) else mask, extras.get("position_bias")):
        if each is None:
            continue
        is_known = torch.is_tensor(each) and (each.is_floating_point() or each.dtype == torch.bool)
        is_known = is_known and each.dim() > 1
        if not (is_known and support.broadcasts(each.shape, (batch, heads, q_len, kv_len))):
            return "its mask or bias does not fit its scores"
    return None


def _attached_plan(mask: Any, q: Any, k: Any) -> MaskPlan | None:
    attached: MaskPlan | None = getattr(mask, "attntune_plan", None)
    fits = attached is not None and attached.sizes == (q.shape[0], q.shape[2], k.shape[2])
    return attached if fits else None


def _plan_of(
    mask: Any,
    module: Any,
    q: Any,
    k: Any,
    v: Any,
    extras: dict[str, Any],
    is_packed: bool,
    trains: bool,
) -> tuple[Plan, Any]:
    """The plan that computes what SDPA does with this mask, and the bias to add, if any."""
    bias, plan = extras.get("position_bias"), None
    if attached := _attached_plan(mask, q, k):
        plan = attached.plan
        cannot_decode = isinstance(plan, DecodeStep) and not DecodeStep.takes(k, v, trains)
        if bias is not None or cannot_decode or _prefers_key_mask(attached, q, v):
            plan = attached.dense
    elif mask is None:
        plan = _plan_without_mask(module, q, k.shape[2], extras)
    if is_packed and plan and bias is None:
        plan = packed_plan(plan, mask, module, q, extras)
    elif is_packed:
        plan, mask = None, narrow_mask(built(mask), module, q, extras)
    if plan is None and mask.dtype == torch.bool:
        plan = Dense(False, None, k.shape[2], mask)
        is_step = mask.shape == (q.shape[0], 1, 1, k.shape[2]) and q.shape[2] == 1
        if is_step and bias is None and DecodeStep.takes(k, v, trains):
            plan = DecodeStep.of(mask[:, 0, 0])
    elif plan is None:
        plan, bias = Dense(False, None, k.shape[2]), mask if bias is None else bias + mask
    if bias is not None and isinstance(plan, Dense) and plan.differs_by_query:
        # Beside a bias, SDPA gives the mean of the values to a query that sees no key, and not 0.
        bias = torch.where(built(mask), bias, torch.finfo(bias.dtype).min)
        plan = Dense(False, None, k.shape[2])
    return plan, bias if bias is None or bias.dtype == q.dtype else bias.float()


def _prefers_key_mask(attached: MaskPlan, q: Any, v: Any) -> bool:
    """For padding on the right, a mask of the keys is faster than a ragged call on reversed copies.

    But chunks would need the whole mask, and the kernels for wide heads take none.
    """
    if not (isinstance(attached.plan, Ragged) and attached.plan.reverse):
        return False
    return bool(attached.dense.keep.shape[-2] == 1 and max(q.shape[3], v.shape[3]) <= MAX_HEAD_DIM)


def _plan_without_mask(module: Any, q: Any, kv_len: int, extras: dict[str, Any]) -> Dense:
    q_len = q.shape[2]
    if q_len == 1:
        return Dense(True, None, kv_len)  # causal or not, it sees all; tables tune the former
    if not is_causal(module, q, extras.get("is_causal")):
        return Dense(False, None, kv_len)
    return (
        Dense(True, None, q_len) if q_len <= kv_len else Dense(False, (-1, q_len - kv_len), kv_len)
    )


def _why_no_kernel(plan: Plan, q: Any, v: Any, bias: Any, trains: bool) -> str | None:
    reason: str | None = _cached_why_no_kernel(
        q.device,
        q.dtype,
        trains or _is_trained(bias),
        operator.index(q.shape[3]),
        operator.index(v.shape[3]),
        isinstance(plan, Dense) and plan.keep is not None,
        None if bias is None else bias.dtype,
    )
    return reason


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _cached_why_no_kernel(
    device: Any, dtype: Any, trains: bool, dim: int, value_dim: int, mask: bool, bias: Any
) -> str | None:
    scores = {"mask": mask, "bias": bias is not None, "fp32_bias": bias == torch.float32}
    return support.why_unsupported(
        device, dtype, trains, True, head_dim=dim, head_dim_v=value_dim, **scores
    )
