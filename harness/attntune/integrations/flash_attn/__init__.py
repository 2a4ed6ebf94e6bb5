"""The interfaces of flash-attn 2 and FlashAttention-3, which two public modules offer."""
