"""FlashAttention-3's functions, with its arguments, defaults and results, on attntune's kernels.

    from attntune.flash_attn_interface import flash_attn_func

An argument that is not supported raises `ValueError`. Needs PyTorch.
"""

from attntune.integrations.flash_attn.version3 import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
