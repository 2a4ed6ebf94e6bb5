"""Other attention libraries. All need PyTorch, and none is imported before it is asked for."""

from attntune.backends.libraries.flash_attention import FlashAttention3, FlashAttention4
from attntune.backends.libraries.flashinfer import FlashInfer, Xqa
from attntune.backends.libraries.flex import FlexAttention
from attntune.backends.libraries.library import Library
from attntune.backends.libraries.sdpa import Cudnn, FlashAttention2, MemoryEfficient
from attntune.backends.libraries.vllm import FlashMla, VllmFlashAttention3

LIBRARIES: dict[str, Library] = {
    library.name: library
    for library in (
        FlashAttention3(),
        Cudnn(),
        FlashAttention2(),
        FlashAttention4(),
        VllmFlashAttention3(),
        FlashInfer(),
        Xqa(),
        FlashMla(),
        FlexAttention(),
        MemoryEfficient(),
    )
}
