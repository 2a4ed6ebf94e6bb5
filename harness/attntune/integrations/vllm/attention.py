"""One attention layer's calls. Outside a CUDA graph, every line of `forward` is host time."""

from typing import TYPE_CHECKING, Any

import torch
from vllm import _custom_ops
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from attntune.errors import InputError
from attntune.integrations.pytorch.arrays import TORCH
from attntune.problem import Problem, Window
from attntune.runtime.call import Call, dtype_name
from attntune.runtime.execute import forward

if TYPE_CHECKING:
    from attntune.integrations.vllm.metadata import AttntuneMetadata

FP8_CACHES = ("fp8", "fp8_e4m3")
_SCALE_ROWS = 1024  # for a larger batch, each call copies the scales


class CacheScales:
    """A layer's scales of K and V, with a row for each sequence, as the kernels read them.

    As numbers they would be fixed in a CUDA graph, and give each layer plans of its own. The cache
    is written with this copy too, so writing and reading always agree.
    """

    def __init__(self, kv_heads: int) -> None:
        self._kv_heads = kv_heads
        self._copied: tuple[float, float] | None = None
        self._rows: list[Any] = []
        self.for_writing: list[Any] = []

    def follow(self, layer: Any) -> None:
        """Copies the layer's scales if vLLM has changed them, by loading weights or calibrating."""
        if (numbers := (layer._k_scale_float, layer._v_scale_float)) == self._copied:
            return
        own = (layer._k_scale, layer._v_scale)
        # Allocated no sooner, as vLLM's sleep mode discards what is allocated with the weights.
        self._rows = self._rows or [x.new_empty(_SCALE_ROWS, self._kv_heads).float() for x in own]
        for rows, scale in zip(self._rows, own, strict=True):
            rows.copy_(scale.detach().flatten())
        self.for_writing = [rows[0, : x.numel()] for rows, x in zip(self._rows, own, strict=True)]
        self._copied = numbers

    def for_reading(self, batch: int) -> list[Any]:
        if batch > _SCALE_ROWS:
            return [rows[0].expand(batch, -1) for rows in self._rows]
        return [rows[:batch] for rows in self._rows]


def unsized_problem(impl: Any, dtype: Any, **features: Any) -> Problem:
    """A call of one token by the layer that `impl` computes."""
    return Problem(
        dtype=dtype_name("dtype", dtype),  # type: ignore[arg-type]
        batch=1,
        seqlen=1,
        kv_len=1,
        heads=impl.num_heads,
        head_dim=impl.head_size,
        kv_dtype="e4m3" if impl.scales else None,
        **features,
    )


class AttntuneImpl(AttentionImpl):  # type: ignore[misc]
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
    ) -> None:
        # vLLM's models read these attributes, and one sets `scale` between calls.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.logits_soft_cap = logits_soft_cap or None
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        # A causal mask makes the right side 0.
        self._window: Window | None = None
        if sliding_window is not None:
            self._window = (sliding_window - 1, sliding_window - 1)
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        is_fp8 = self.has_cache and kv_cache_dtype in FP8_CACHES
        self.scales = CacheScales(self.num_kv_heads) if is_fp8 else None

    def as_problem(self, dtype: Any, page_size: int, causal: bool) -> Problem:
        """The layer's calls, without their sizes."""
        return unsized_problem(
            self,
            dtype,
            kv_heads=self.num_kv_heads,
            causal=causal,
            scale=None if self.scale == self.head_size**-0.5 else self.scale,
            window=self._window,
            softcap=self.logits_soft_cap,
            alibi=self.alibi_slopes is not None,
            sinks=self.sinks is not None,
            page_size=page_size if self.has_cache else None,
            packed_kv=self.has_cache,
        )

    def _halves(self, kv_cache: Any) -> tuple[Any, Any, Any, Any]:
        """K and V as our kernels read them, and as vLLM's writes them.

        Making the views takes as long as a call. They are kept on the cache, so as to go with it.
        """
        if (halves := getattr(kv_cache, "attntune_halves", None)) is None:
            read = kv_cache.view(torch.float8_e4m3fn) if self.scales else kv_cache
            halves = (*read.split(self.head_size, -1), *kv_cache.transpose(1, 2).chunk(2, -1))
            kv_cache.attntune_halves = halves
        return halves

    def do_kv_cache_update(
        self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any
    ) -> None:
        if not self.has_cache:
            return
        if self.scales:
            self.scales.follow(layer)
        scales = self.scales.for_writing if self.scales else (layer._k_scale, layer._v_scale)
        _custom_ops.reshape_and_cache_flash(
            key, value, *self._halves(kv_cache)[2:], slot_mapping, self.kv_cache_dtype, *scales
        )

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: "AttntuneMetadata | None",
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        if output_scale is not None or output_block_scale is not None:
            raise InputError("attntune does not quantize its output. Turn off fuse_attn_quant.")
        if (step := attn_metadata) is None:  # vLLM is measuring the model's memory
            return output.zero_()

        tensors = {"q": query, "out": output, "cu_seqlens_q": step.query_start_loc}
        if self.has_cache:
            tensors["k"], tensors["v"], _, _ = self._halves(kv_cache)
            tensors["kv_lens"], tensors["page_table"] = step.seq_lens, step.block_table
        else:
            tensors |= {"k": key, "v": value, "cu_seqlens_k": step.query_start_loc}
        if query.shape[0] != step.num_actual_tokens:  # padded for the graphs between the layers
            for name in ("q", "out") if self.has_cache else ("q", "out", "k", "v"):
                tensors[name] = tensors[name][: step.num_actual_tokens]
        if self.scales:
            self.scales.follow(layer)
            tensors["k_scales"], tensors["v_scales"] = self.scales.for_reading(step.batch)
        if self.sinks is not None:
            tensors["sinks"] = self.sinks
        if self.alibi_slopes is not None:
            tensors["alibi_slopes"] = self.alibi_slopes

        call = Call(
            tensors,
            table=step.table,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len if self.has_cache else step.max_query_len,
            kv_layout="HND" if self.has_cache else None,  # of the axes, whatever their strides
            causal=step.causal and self.has_cache,
            scale=self.scale,
            window=self._window,
            softcap=self.logits_soft_cap,
        )
        forward(TORCH, call)
        return output
