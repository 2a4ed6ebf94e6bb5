"""`BlockMask`: a mask that is packed once, for many calls."""

from collections.abc import Callable
from typing import Any

from attntune.errors import InputError
from attntune.integrations.libraries import is_from, library_of
from attntune.problem import MASK_TENSORS
from attntune.runtime import block_mask
from attntune.runtime.arrays import release
from attntune.runtime.call import Call, Tensors
from attntune.runtime.views import broadcast_shape, require_broadcastable


class BlockMask:
    """A mask that is packed once, for many calls of `attention(mask=...)`.

    Attention never reads its empty blocks, and does no masking in those that it keeps whole. One
    mask serves every tile size, forward and backward, and can be passed to a compiled function. It
    is built on the current stream, and is limited to 2^28 cells of 64 x 64 pairs.

    Example:
        document = torch.arange(16384, device="cuda") // 1500
        mask = attntune.BlockMask.from_rule(
            lambda b, h, i, j: document[i] == document[j], 1, 1, 16384, 16384
        )
        out = attntune.attention(q, k, v, mask=mask, causal=True)

    Attributes:
        shape: `(batch, heads, q_len, kv_len)`. An axis of size 1 is broadcast.
    """

    def __init__(self, shape: tuple[int, ...], tensors: Tensors) -> None:
        self.shape, self._tensors = shape, tensors

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape})"

    @classmethod
    def from_dense(cls, keep: Any) -> "BlockMask":
        """Packs a boolean tensor.

        The host does not wait, so this can be captured in a CUDA graph, and compiled. The mask
        takes a quarter of a byte for each pair. Axes that `expand` has made take no memory.

        Args:
            keep: Booleans on the GPU, from any library and with any strides, that are true where a
                query sees a key. They broadcast to `[batch, heads, q_len, kv_len]`.
        """
        if is_from("torch", "Tensor", keep):
            import attntune.integrations.pytorch.block_masks as block_masks

            shape, packed = broadcast_shape("mask", keep.shape), block_masks.from_dense(keep)
        else:
            library = library_of(keep)
            views, stream, producers = library.views({"mask": keep}, None)
            view, shape = views["mask"], broadcast_shape("mask", views["mask"].shape)
            packed = block_mask.pack(block_mask.dense_view(view), library.empty, stream)
            release(producers, view.device, stream)
        return cls(shape, dict(zip(MASK_TENSORS, packed, strict=True)))

    @classmethod
    def from_rule(
        cls,
        rule: Callable[[Any, Any, Any, Any], Any],
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int,
        *,
        device: Any = "cuda",
    ) -> "BlockMask":
        """Evaluates a rule with PyTorch, some rows at a time, so the whole matrix is never held.

        The host waits for the result. The mask takes 4 bytes for each cell of 64 x 64 pairs, and 1
        KiB for each cell that is kept in part. Equal cells near each other are stored once.

        Args:
            rule: `rule(b, h, i, j)` says whether query `i` sees key `j`, as FlexAttention's
                `mask_mod` does.
            batch, heads: The sizes of those axes, or 1 or `None` where the rule ignores them.
            q_len, kv_len: The numbers of queries and keys.
            device: The GPU for the mask, and for the rule's arguments.
        """
        try:
            import attntune.integrations.pytorch.block_masks as block_masks
        except ImportError:
            raise InputError(
                "BlockMask.from_rule needs PyTorch. Install it, or use BlockMask.from_dense."
            ) from None
        sizes = (1 if batch is None else batch, 1 if heads is None else heads, q_len, kv_len)
        shape, packed = block_masks.from_rule(rule, sizes, device)
        return cls(shape, dict(zip(MASK_TENSORS, packed, strict=True)))


def add_mask(call: Call, mask: Any) -> None:
    """Puts a BlockMask or a boolean tensor among the call's tensors."""
    tensors = call.tensors
    if not isinstance(mask, BlockMask):
        if is_from("torch.nn.attention.flex_attention", "BlockMask", mask):
            raise InputError(
                "mask is FlexAttention's BlockMask. Make attntune's from the same rule, with "
                "attntune.BlockMask.from_rule(mask.mask_mod, *mask.shape)."
            )
        tensors["mask"] = mask
        return
    q, k = tensors["q"], tensors["k"]
    if not (hasattr(q, "shape") and hasattr(k, "shape")):
        q, k = library_of(q).views({"q": q, "k": k}, None).views.values()
    require_broadcastable("mask", mask.shape, block_mask.scores_shape(call, q, k))
    tensors.update(mask._tensors)
