"""What the backend supports. vLLM refuses all else at start-up."""

from dataclasses import replace
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType
from vllm.v1.attention.backends import utils

from attntune.backends import registry
from attntune.errors import InputError
from attntune.integrations.vllm.attention import FP8_CACHES, AttntuneImpl
from attntune.integrations.vllm.metadata import AttntuneMetadataBuilder, query_counts
from attntune.problem import PAGE_SIZES, Problem, has_latent_dims
from attntune.runtime.call import dtype_name

# vLLM cuts a larger block into pages. It would give a windowed layer the smallest size listed.
_PAGE_SIZES = [size for size in PAGE_SIZES if size >= 16]
# vLLM 0.26 does not ask a backend about these. By the attribute of its ModelConfig.
_OTHER_MASKS = {
    "rswa_window": "a window that keeps the prompt visible (R-SWA)",
    "is_diffusion": "a diffusion model, whose steps mix causal and bidirectional requests",
}


class AttntuneBackend(AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks it up in AttentionBackendEnum

    @staticmethod
    def get_impl_cls() -> type[AttntuneImpl]:
        return AttntuneImpl

    @staticmethod
    def get_builder_cls() -> type[AttntuneMetadataBuilder]:
        return AttntuneMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return _PAGE_SIZES

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: Any,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """Why the combination is refused, or None. The kernel families judge GPU, type and dims."""
        config = get_current_vllm_config_or_none()
        for attribute, what in _OTHER_MASKS.items():
            if config and getattr(config.model_config, attribute, None):
                return f"attntune does not compute {what}"
        if kv_cache_dtype in ("float16", "bfloat16") and str(dtype) != f"torch.{kv_cache_dtype}":
            return "attntune needs a 16-bit cache to have the model's type"
        # vLLM gives no size for V. Its latent heads have 64 rotary columns, but for one of 512.
        value_dim = head_size - 64 if use_mla and head_size != 512 else head_size
        try:
            layer = Problem(
                dtype=dtype_name("dtype", dtype),  # type: ignore[arg-type]
                **dict.fromkeys(("batch", "seqlen", "kv_len", "heads", "kv_heads"), 1),  # type: ignore[arg-type]
                head_dim=head_size,
                head_dim_v=value_dim,
                latent=has_latent_dims(head_size, value_dim),
                sinks=has_sink,
                kv_dtype="e4m3" if kv_cache_dtype in FP8_CACHES else None,
                page_size=_PAGE_SIZES[0],
            )
            arch = f"sm_{device_capability.major}{device_capability.minor}"
            for queries in query_counts(layer):
                registry.preferred_family(replace(layer, seqlen=queries, tokens=queries), arch)
        except InputError as error:
            return f"attntune: {error}"
        return None

    # vLLM 0.26 asks for the cache's shape and order, which later releases decide themselves.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The order that the user or a connector wants, since the kernels take any strides."""
        heads_first = utils.get_kv_cache_layout() == "HND"
        if include_num_layers_dimension:  # which is then the first axis of the shape
            return (1, 2, 0, 3, 4) if heads_first else (1, 0, 3, 2, 4)
        return (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
