"""flash-attn 2's functions, with its arguments, defaults and results, on attntune's kernels.

Example:
    from attntune.flash_attn import flash_attn_func  # was: from flash_attn import ...

They need PyTorch, and use the table that `ATTNTUNE_TABLE` names. None reads lengths or indices on
the host, so all can be captured in a CUDA graph. An argument that is not supported raises
`ValueError`.

As in flash-attn, the LSE of a row without keys is +inf. With ALiBi under a causal mask and no
window, the LSE is higher than that of `attention()` by the slope times the query's position. These
things differ from flash-attn:

- The LSE has a gradient, and the returned `probs` are normalized.
- A block of a `block_table` may have any size. It is read as pages of the largest power of two, up
  to 256, that divides it.
- With `cache_batch_idx`, a slot is read as such pages too, so give the cache a capacity that is a
  multiple of 256. With `cache_leftpad`, it is read as pages of one token.
- Appending is a launch of its own. If a token has no place in the cache, the call raises where
  `cache_seqlens` is a number. Otherwise that sequence's output is NaN.
- A backward pass through a cache or a `block_table` raises.
"""

from attntune.integrations.flash_attn.functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from attntune.integrations.flash_attn.kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
