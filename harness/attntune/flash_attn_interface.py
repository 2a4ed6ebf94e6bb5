"""FlashAttention-3's functions, with its arguments, defaults and results, on attntune's kernels.

Example:
    from attntune.flash_attn_interface import flash_attn_func

They need PyTorch, and treat tables, CUDA graphs and caches as `attntune.flash_attn` does. The LSE
of a row without keys is -inf.

- `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints, and are not read.
- The descales of 16-bit tensors are not read. 16-bit queries may go with an 8-bit cache.
- With `attention_chunk`, each chunk runs as a sequence of its own, so it has a backward pass too. A
  cache is then read as pages whose size also divides the chunk.
- With `cu_seqlens_q`, `cu_seqlens_k_new`, `rotary_seqlens` or an 8-bit cache, appending also runs
  some small PyTorch operations.
- `qv` raises `ValueError`, and so does `cache_leftpad` with a `page_table`.
"""

from attntune.integrations.flash_attn.version3 import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
