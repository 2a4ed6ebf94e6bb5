"""What is computed: a problem, its FLOPs and its bytes."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from attntune.errors import InputError

Op = Literal["prefill"]
Dtype = Literal["fp16", "bf16"]
Accumulate = Literal["fp32", "fp16"]

ELEMENT_BYTES = 2
# Kernels count rows in 32 bits, with room for masks and tiles that overhang.
MAX_LENGTH = 1 << 29
MAX_ROW_BLOCKS = 1 << 30


@dataclass(frozen=True)
class Variant:
    """What a cubin is specialized for. Everything else about a problem is a run-time argument."""

    arch: str
    op: Op
    dtype: Dtype
    head_dim: int
    value_dim: int
    accumulate: Accumulate
    negative_scale: bool


@dataclass(frozen=True, kw_only=True)
class Problem:
    op: Op = "prefill"
    dtype: Dtype
    batch: int
    seqlen: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int | None = None  # None unless it differs from head_dim
    causal: bool = False
    scale: float | None = None
    accumulate: Accumulate = "fp32"  # "fp16" allows fp16 sums, and does not demand them

    def __post_init__(self) -> None:
        if (
            min(self.batch, self.seqlen, self.heads, self.kv_heads, self.head_dim, self.value_dim)
            < 1
        ):
            raise InputError("batch, seqlen, head counts and head dims must be at least 1.")
        if self.head_dim_v == self.head_dim:
            object.__setattr__(self, "head_dim_v", None)
        if self.accumulate == "fp16" and self.dtype != "fp16":
            raise InputError(f"accumulate = 'fp16' needs fp16 inputs, not {self.dtype}.")
        if self.kv_len < 0:
            raise InputError("kv_len must not be negative.")
        if self.heads % self.kv_heads:
            raise InputError(
                f"heads ({self.heads}) must be a whole multiple of kv_heads ({self.kv_heads})."
            )
        if self.scale is not None and not abs(self.scale) < 1e38:
            raise InputError(f"scale must be a finite float32 number, not {self.scale}.")

    def variant(self, arch: str) -> Variant:
        dims = (self.head_dim, self.value_dim)
        return Variant(arch, self.op, self.dtype, *dims, self.accumulate, self.softmax_scale < 0)

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.head_dim_v is None else self.head_dim_v

    @property
    def key(self) -> "Problem":
        """The problem as the dispatch table knows it: the scale does not decide the config."""
        return self if self.scale is None else replace(self, scale=None)

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.seqlen, self.heads, self.head_dim)

    @property
    def k_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.kv_len, self.kv_heads, self.head_dim)

    @property
    def v_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.kv_len, self.kv_heads, self.value_dim)

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.seqlen, self.heads, self.value_dim)

    @property
    def lse_shape(self) -> tuple[int, int, int]:
        return (self.batch, self.heads, self.seqlen)

    @property
    def pairs(self) -> int:
        """Unmasked query-key pairs in one head of one sequence."""
        if not self.causal:
            return self.seqlen * self.kv_len
        rows = min(self.seqlen, self.kv_len)
        return rows * self.kv_len - rows * (rows - 1) // 2

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads * self.pairs * (self.head_dim + self.value_dim)

    @property
    def q_bytes(self) -> int:
        return math.prod(self.q_shape) * ELEMENT_BYTES

    @property
    def out_bytes(self) -> int:
        return math.prod(self.out_shape) * ELEMENT_BYTES

    @property
    def read_bytes(self) -> int:
        return self.q_bytes + (math.prod(self.k_shape) + math.prod(self.v_shape)) * ELEMENT_BYTES

    @property
    def label(self) -> str:
        length = f"s{self.seqlen}" + (f"-kv{self.kv_len}" if self.kv_len != self.seqlen else "")
        heads = f"h{self.heads}" + (f"x{self.kv_heads}" if self.kv_heads != self.heads else "")
        mask = "causal" if self.causal else "full"
        dims = f"d{self.head_dim}" + (f"x{self.head_dim_v}" if self.head_dim_v else "")
        dtype = self.dtype + ("-acc16" if self.accumulate == "fp16" else "")
        return f"{dtype}-b{self.batch}-{length}-{heads}-{dims}-{mask}"

    def tflops(self, time_us: float) -> float:
        return self.flops / time_us / 1e6

    def why_too_large(self) -> str | None:
        if max(self.seqlen, self.kv_len) > MAX_LENGTH:
            return f"lengths are limited to {MAX_LENGTH:,} tokens"
        if self.batch * self.heads * math.ceil(self.seqlen / 16) > MAX_ROW_BLOCKS:
            return f"a call is limited to {MAX_ROW_BLOCKS:,} blocks of 16 query rows"
        return None
