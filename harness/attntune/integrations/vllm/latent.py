"""The backend for models with latent attention (MLA).

vLLM's layer sends prompts to its own prefill kernels, and only decodes and drafts come here.
"""

from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType

from attntune.errors import InputError
from attntune.integrations.pytorch.arrays import TORCH
from attntune.integrations.vllm.attention import FP8_CACHES, CacheScales, unsized_problem
from attntune.integrations.vllm.backend import AttntuneBackend
from attntune.integrations.vllm.metadata import AttntuneMetadataBuilder
from attntune.problem import MAX_DECODE_TOKENS, Problem, has_latent_dims
from attntune.runtime.call import Call
from attntune.runtime.execute import forward


class AttntuneLatentImpl(MLACommonImpl):  # type: ignore[misc]
    supports_dcp = False
    has_cache, attn_type = True, AttentionType.DECODER

    def __init__(self, **arguments: Any) -> None:
        if arguments["sliding_window"] is not None:
            raise InputError("attntune's vLLM backend takes latent attention without a window.")
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.scales = CacheScales(1) if self.kv_cache_dtype in FP8_CACHES else None

    def as_problem(self, dtype: Any, page_size: int, causal: bool) -> Problem:
        """The layer's decodes, without their sizes."""
        return unsized_problem(
            self,
            dtype,
            kv_heads=1,
            head_dim_v=self.kv_lora_rank,
            latent=has_latent_dims(self.head_size, self.kv_lora_rank),
            causal=causal,
            scale=self.scale,
            page_size=page_size,
        )

    def forward_mqa(self, q: Any, cache: Any, metadata: Any, layer: Any) -> tuple[Any, None]:
        """`cache` is `[pages, page_size, head_size]`."""
        step, keys = metadata.decode, cache.unsqueeze(2)
        tensors = {
            "q": torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            "k": keys,
            "v": keys[..., : self.kv_lora_rank],
            "cu_seqlens_q": step.query_start_loc,
            "kv_lens": step.seq_lens,
            "page_table": step.block_table,
        }
        if self.scales:
            self.scales.follow(layer)
            # The whole row was written with K's scale.
            tensors["k_scales"] = tensors["v_scales"] = self.scales.for_reading(step.batch)[0]
        call = Call(
            tensors,
            table=step.table,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            kv_layout="NHD",
            causal=True,
            scale=self.scale,
        )
        return forward(TORCH, call), None


class _DecodesBuilder(AttntuneMetadataBuilder):
    _graphs_take_any_mix = False

    def _dtype_of(self, layer: Any) -> Any:
        return self.vllm_config.model_config.dtype

    def _require_one_head_size(self) -> None:
        """V is a part of K here, whatever size vLLM gives for it."""


class AttntuneLatentBuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    """vLLM sorts a step's decodes to the front. They get the metadata of any other layer's step."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MAX_DECODE_TOKENS

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._decodes = _DecodesBuilder(*arguments, **named)
        self._is_capturing = False

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.num_decodes:
            own = common_attn_metadata.unpadded(metadata.num_decode_tokens, metadata.num_decodes)
            if (lengths := common_attn_metadata.seq_lens_cpu_upper_bound) is not None:
                own.seq_lens_cpu_upper_bound = lengths[: own.num_reqs]  # which unpadded() drops
            if metadata.num_prefills:
                own.max_query_len = int(own.query_start_loc_cpu.diff().max())
            metadata.decode = (
                self._decodes.build_for_cudagraph_capture(own)
                if self._is_capturing
                else self._decodes.build(0, own)
            )
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        self._is_capturing = True
        try:
            return super().build_for_cudagraph_capture(common_attn_metadata)
        finally:
            self._is_capturing = False


class AttntuneLatentBackend(MLACommonBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes = AttntuneBackend.supported_kv_cache_dtypes
    get_name = staticmethod(AttntuneBackend.get_name)
    get_supported_kernel_block_sizes = staticmethod(
        AttntuneBackend.get_supported_kernel_block_sizes
    )
    supports_combination = staticmethod(AttntuneBackend.supports_combination)

    @staticmethod
    def get_impl_cls() -> type[AttntuneLatentImpl]:
        return AttntuneLatentImpl

    @staticmethod
    def get_builder_cls() -> type[AttntuneLatentBuilder]:
        return AttntuneLatentBuilder
