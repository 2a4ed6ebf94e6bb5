"""SDPA through `torch.ops.attntune`, for a compiler's fake tensors and for a trained bias."""

from typing import Any

from attntune.integrations.pytorch import block_masks, training
from attntune.integrations.pytorch.dropout import draw_seed
from attntune.integrations.sdpa.eager import empty_output
from attntune.problem import MASK_TENSORS
from attntune.runtime.call import Call, Tensors


def attend(call: Call, tensors: Tensors) -> Any:
    q = tensors["q"]
    tensors = tensors | {name: tensors[name].transpose(1, 2) for name in "qkv"}
    if "mask" in tensors:
        tensors.update(zip(MASK_TENSORS, block_masks.from_dense(tensors.pop("mask")), strict=True))
    if call.dropout:
        tensors["seed"] = draw_seed(q.device)
    out = training.attend(call.with_tensors(tensors))[0].transpose(1, 2)
    wanted = empty_output(q, out.shape[3])
    # The compiler merges this copy with the one that a model makes next, to join the heads.
    return out if wanted.transpose(1, 2).is_contiguous() else wanted.copy_(out)
