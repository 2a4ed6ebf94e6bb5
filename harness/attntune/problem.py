"""What is computed: a problem, its FLOPs and its bytes."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from attntune.errors import InputError

Op = Literal["prefill"]
Dtype = Literal["fp16", "bf16"]

ELEMENT_BYTES = 2
# Kernels count rows in 32 bits, with room for masks and tiles that overhang.
MAX_LENGTH = 1 << 29
MAX_ROW_BLOCKS = 1 << 30


@dataclass(frozen=True)
class Variant:
    """What a cubin is specialized for. Everything else about a problem is a run-time argument."""

    op: Op
    dtype: Dtype
    head_dim: int
    negative_scale: bool = False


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
    causal: bool = False
    scale: float | None = None

    def __post_init__(self) -> None:
        if min(self.batch, self.seqlen, self.heads, self.kv_heads, self.head_dim) < 1:
            raise InputError("batch, seqlen, heads, kv_heads and head_dim must be at least 1.")
        if self.kv_len < 0:
            raise InputError("kv_len must not be negative.")
        if self.heads % self.kv_heads:
            raise InputError(
                f"heads ({self.heads}) must be a whole multiple of kv_heads ({self.kv_heads})."
            )
        if self.scale is not None and not abs(self.scale) < 1e38:
            raise InputError(f"scale must be a finite float32 number, not {self.scale}.")

    @property
    def variant(self) -> Variant:
        return Variant(self.op, self.dtype, self.head_dim, self.softmax_scale < 0)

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
    def kv_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.kv_len, self.kv_heads, self.head_dim)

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
        return 4 * self.batch * self.heads * self.pairs * self.head_dim

    @property
    def q_bytes(self) -> int:
        return math.prod(self.q_shape) * ELEMENT_BYTES

    @property
    def read_bytes(self) -> int:
        return self.q_bytes + 2 * math.prod(self.kv_shape) * ELEMENT_BYTES

    @property
    def label(self) -> str:
        length = f"s{self.seqlen}" + (f"-kv{self.kv_len}" if self.kv_len != self.seqlen else "")
        heads = f"h{self.heads}" + (f"x{self.kv_heads}" if self.kv_heads != self.heads else "")
        mask = "causal" if self.causal else "full"
        return f"{self.dtype}-b{self.batch}-{length}-{heads}-d{self.head_dim}-{mask}"

    def tflops(self, time_us: float) -> float:
        return self.flops / time_us / 1e6

    def why_too_large(self) -> str | None:
        if max(self.seqlen, self.kv_len) > MAX_LENGTH:
            return f"lengths are limited to {MAX_LENGTH:,} tokens"
        if self.batch * self.heads * math.ceil(self.seqlen / 16) > MAX_ROW_BLOCKS:
            return f"a call is limited to {MAX_ROW_BLOCKS:,} blocks of 16 query rows"
        return None
