"""The types in which a variant's matrices meet the tensor cores, and the room that they take."""

from dataclasses import dataclass

from attntune.backends.families.grids import round_up
from attntune.gpu.archs import ARCHS
from attntune.problem import MAX_HEAD_DIM, Dtype, KvDtype, Variant, bytes_of

CUDA_DTYPES = {
    "fp16": "Dtype::kFp16",
    "bf16": "Dtype::kBf16",
    "e4m3": "Dtype::kE4m3",
    "int8": "Dtype::kInt8",
}
CACHE_TYPES = {None: "CacheType::k16Bit", "e4m3": "CacheType::kE4m3", "int8": "CacheType::kInt8"}
_MIXED_CHANNELS = 32  # see kernels/attention/prepared.cuh


@dataclass(frozen=True)
class Operands:
    """As in kernels/attention/variant.cuh, a column is 16 bits: one value, or two of 8 bits."""

    variant: Variant

    @property
    def sixteen_bit(self) -> Dtype:
        """The type of whatever has that many, such as sinks."""
        return "fp16" if "fp16" in (self.variant.dtype, self.variant.out_dtype) else "bf16"

    @property
    def scores(self) -> Dtype | KvDtype:
        quantize = self.variant.quantize
        return self.variant.dtype if quantize is None else "int8" if quantize == "int8" else "e4m3"

    @property
    def weights(self) -> Dtype | KvDtype:
        fp8 = self.variant.eight_bit and ARCHS[self.variant.arch].has_fp8
        return "e4m3" if fp8 else self.variant.dtype

    @property
    def out(self) -> Dtype | KvDtype:
        return self.variant.out_dtype or self.variant.dtype

    @property
    def transposes_values(self) -> bool:
        return self.weights == "e4m3"

    @property
    def head_columns(self) -> int:
        dim = self.variant.head_dim
        return (
            round_up(dim, _MIXED_CHANNELS if self.variant.quantize else 1)
            * bytes_of(self.scores)
            // 2
        )

    @property
    def outlier_bytes(self) -> int:
        """Of the fp16 columns that each row of Q and K has beside its 8-bit ones."""
        return 32 if self.variant.quantize else 0

    @property
    def out_columns(self) -> int:
        return self.variant.value_dim * bytes_of(self.out) // 2

    @property
    def accumulator_columns(self) -> int:
        """Of the output, in fp32."""
        return round_up(self.variant.value_dim, 32 // bytes_of(self.out))

    def value_tile_bytes(self, keys: int, panel_columns: int) -> int:
        if self.transposes_values:
            return round_up(keys * self.accumulator_columns, 1024)
        return 2 * keys * round_up(self.variant.value_dim, panel_columns)


def why_not_cache_dims(variant: Variant) -> str | None:
    """For the families that read a cache's rows in pieces of 16 bytes."""
    multiple = 16 if variant.kv_dtype else 8
    for dim in (variant.head_dim, variant.value_dim):
        if dim % multiple or dim > MAX_HEAD_DIM:
            return f"takes head dims in steps of {multiple} up to {MAX_HEAD_DIM}, not {dim}"
    return None


def why_not_eight_bit(variant: Variant) -> str | None:
    """What the 8-bit families have in common. The reason names what would work."""
    arch = ARCHS[variant.arch]
    if not arch.has_int8:
        return f"needs 8-bit tensor cores, which {variant.arch} lacks: use fp16 without quantize"
    if Operands(variant).scores == "e4m3" and not arch.has_fp8:
        dtypes = "fp16 or bf16" if arch.has_bf16 else "fp16"
        return (
            f"needs FP8 tensor cores, which {variant.arch} lacks: use {dtypes}, with "
            "quantize='int8' or without"
        )
    if variant.dtype == "bf16" and not arch.has_bf16:
        return f"takes only fp16 on {variant.arch}, which has no bf16 tensor cores"
    multiple = 16 // bytes_of(variant.dtype)
    for dim in (variant.head_dim, variant.value_dim):
        if dim % multiple or dim > MAX_HEAD_DIM:
            return f"takes head dims in steps of {multiple} up to {MAX_HEAD_DIM}, not {dim}"
    return None
