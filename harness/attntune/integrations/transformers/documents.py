"""Packed documents that a collator marks with `cu_seq_lens_q` and `cu_seq_lens_k`.

The offsets count through the rows of the batch, end to end. They narrow a layer's mask.
"""

from typing import Any

import torch

from attntune.integrations.transformers.fallback import is_causal
from attntune.integrations.transformers.lazy_mask import built
from attntune.integrations.transformers.plans import Dense, Plan, split_at


def are_offsets_for(module: Any, q: Any, k: Any) -> bool:
    """Whether the offsets apply to this layer, which they do only in self-attention over text.

    A model also hands them to its cross-attention, and to its towers for images and sound.
    """
    config = getattr(module, "config", None)
    return (
        q.shape[2] == k.shape[2]
        and _is_for_text(config)
        and not getattr(config, "is_encoder_decoder", False)
        and not getattr(module, "is_cross_attention", False)
        and "Cross" not in type(module).__name__
    )


def _is_for_text(config: Any) -> bool:
    """A vocabulary alone does not tell: LLaVA's vision tower and Voxtral's encoder have one."""
    name = type(config).__name__
    return (
        hasattr(config, "vocab_size")
        and not (hasattr(config, "patch_size") or hasattr(config, "num_mel_bins"))
        and ("Text" in name or not any(word in name for word in ("Vision", "Audio", "QFormer")))
    )


def packed_plan(plan: Plan, mask: Any, module: Any, q: Any, extras: dict[str, Any]) -> Plan:
    offsets = extras["cu_seq_lens_q"]
    memo = getattr(getattr(mask, "attntune_plan", None), "packed", [])
    if memo and memo[0] is offsets:
        packed: Plan = memo[1]
        return packed
    split = split_at(plan, offsets, extras.get("max_length_q"), q.shape[0], q.shape[2])
    packed = split or Dense(False, None, q.shape[2], narrow_mask(built(mask), module, q, extras))
    if not torch.compiler.is_compiling():  # a checkpointed layer may have no side effects
        memo[:] = offsets, packed
    return packed


def narrow_mask(mask: Any, module: Any, q: Any, extras: dict[str, Any]) -> Any:
    """The mask with the documents kept apart, for calls that take no offsets."""
    batch, _, length, _ = q.shape
    tokens = torch.arange(batch * length, device=q.device).view(batch, 1, length)
    documents = torch.bucketize(tokens, extras["cu_seq_lens_q"].to(q.device).long(), right=True)
    same = documents[..., None] == documents[..., None, :]
    if mask is None:
        return same.tril() if is_causal(module, q, extras.get("is_causal")) else same
    if mask.dtype == torch.bool:
        return mask & same
    return torch.where(same, mask, torch.finfo(mask.dtype).min)
