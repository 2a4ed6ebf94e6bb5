"""What is computed: a problem, its FLOPs and its bytes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from attntune.problem.checks import check_combinations, check_values
from attntune.problem.features import COMPILED, FEATURES, WITH_VALUES
from attntune.problem.sizes import (
    MAX_DECODE_TOKENS,
    MAX_LENGTH,
    MAX_ROW_BLOCKS,
    Shape,
    Sizes,
    Window,
    entry_sizes,
)
from attntune.problem.types import Accumulate, Dtype, KvDtype, Op, Quantize, TensorDtype, bytes_of
from attntune.problem.variant import Variant


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What is computed. Its fields are the keys of a study's workload, and three more.

    `tokens` is the total of a ragged batch's queries. `cached` says whether the keys are in a
    cache. `kept_pairs` counts the query-key pairs that a mask keeps. Where lengths differ within
    the batch, `seqlen` and `kv_len` are the longest. Files leave out the fields that are null or
    false.
    """

    op: Op = "prefill"
    dtype: TensorDtype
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
    window: Window | None = None  # keys to the left and right; -1 is unbounded
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    kv_dtype: KvDtype | None = None  # None is dtype
    fp8_queries: bool = False  # over an e4m3 cache; dtype is then only that of the output
    page_size: int | None = None
    packed_kv: bool = False  # each head's K and V lie side by side in one cache, as in vLLM
    latent: bool = False  # V is the first head_dim_v columns of K's cache (MLA)
    seqlens: tuple[int, ...] | None = None
    kv_lens: tuple[int, ...] | None = None
    quantize: Quantize | None = None  # 16-bit tensors are rounded to this on the way
    out_dtype: TensorDtype | None = None  # None is dtype, or bf16 for e4m3
    dropout: float | None = None  # the share of the weights that is dropped
    deterministic: bool = False  # of a backward pass; a forward one always is
    mask: str | None = None  # a pattern of workloads/masks.py, such as "documents(12)"
    kept_pairs: int | None = None  # `pairs` under that pattern, so that runs need not work it out
    bias: str | None = None  # its axes, such as "1,h,q,k" where the whole batch shares it
    fp32_bias: bool = False
    bias_grad: bool = False  # whether a backward pass gives the bias's gradient too
    draft_mask: bool = False  # among each sequence's new tokens; `pairs` does not count it
    # What the host sees of a call whose lengths are on the GPU. The fields above imply them.
    tokens: int | None = None  # the queries of a ragged batch, in all
    cached: bool = False  # whether the keys are in a cache, paged or not

    def __post_init__(self) -> None:
        check_values(self)
        self._normalize()
        check_combinations(self)

    def _normalize(self) -> None:
        """Two ways to write one problem must compare equal."""
        left, right = (side if side < MAX_LENGTH else -1 for side in self.window or (-1, -1))
        causal = self.causal or right == 0
        bounded = left >= 0 or (right > 0 and not causal)
        only_keys_vary = self.kv_lens is not None and self.seqlens is None
        cached = self.op == "decode" or bool(self.page_size or self.kv_dtype) or only_keys_vary
        # A deterministic gradient of the bias is written in full, since sums would have no order.
        bias_grad = self.bias_grad and bool(self.bias) and self.op == "backward"
        for name, value in (
            ("head_dim_v", None if self.head_dim_v == self.head_dim else self.head_dim_v),
            ("out_dtype", None if self.out_dtype == self._usual_out_dtype else self.out_dtype),
            ("causal", causal),
            ("window", (left, 0 if causal else right) if bounded else None),
            ("softcap", self.softcap or None),
            ("dropout", self.dropout or None),
            ("deterministic", self.deterministic and self.op == "backward"),
            ("mask", self.mask or None),
            ("bias", ("b,h,q,k" if bias_grad and self.deterministic else self.bias) or None),
            ("fp32_bias", self.fp32_bias and bool(self.bias)),
            ("bias_grad", bias_grad),
            ("accumulate", "fp32" if self.op == "backward" else self.accumulate),
            ("tokens", sum(self.seqlens) if self.seqlens else self.tokens),
            ("cached", self.cached or cached),
        ):
            object.__setattr__(self, name, value)

    def variant(self, arch: str) -> Variant:
        rows = self.seqlen * self.group if self._may_be_decode else MAX_LENGTH
        return Variant(
            arch=arch,
            op=self.served_as,
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            head_dim=self.head_dim,
            value_dim=self.value_dim,
            accumulate=self.accumulate,
            negative_scale=self.softmax_scale < 0,
            variable_lengths=self.cached or self.ragged or self.window is not None,
            page_size=self.page_size,
            grouped=self.grouped,
            query_rows=next((n for n in (8, 16) if rows <= n), 32),
            quantize=self.quantize,
            out_dtype=self.result_dtype if self.dtype == "e4m3" else None,
            features=tuple(name for name in COMPILED if getattr(self, name)),
        )

    @property
    def features(self) -> list[str]:
        """The names of those that are on."""
        return [name for name, feature in FEATURES.items() if feature.is_on(self)]

    @property
    def sizes(self) -> Sizes:
        return (self.batch, self.seqlen, self.kv_len, self.tokens)

    def resized(self, sizes: Sizes) -> "Problem":
        """The same call with other sizes. It is not validated again, as calls have no time to."""
        other = object.__new__(Problem)
        fields = other.__dict__
        fields.update(self.__dict__)
        fields["batch"], fields["seqlen"], fields["kv_len"], fields["tokens"] = sizes
        return other

    @property
    def eight_bit(self) -> bool:
        """Whether Q and K meet on 8-bit tensor cores."""
        return self.e4m3 or self.quantize is not None

    @property
    def e4m3(self) -> bool:
        return self.dtype == "e4m3"

    @property
    def _usual_out_dtype(self) -> Dtype:
        return "bf16" if self.dtype == "e4m3" else self.dtype

    @property
    def q_dtype(self) -> TensorDtype:
        return "e4m3" if self.fp8_queries else self.dtype

    @property
    def result_dtype(self) -> TensorDtype:
        return self.out_dtype or self._usual_out_dtype

    @property
    def _may_be_decode(self) -> bool:
        prefill_only = self.eight_bit or self.dropout or self.mask or self.bias
        return not (prefill_only or self.op == "backward")

    @property
    def served_as(self) -> Op:
        """A forward call does not name its op: few queries make it a decode."""
        if self.op == "backward":
            return "backward"
        return "decode" if self.seqlen <= MAX_DECODE_TOKENS and self._may_be_decode else "prefill"

    @property
    def key(self) -> "Problem":
        """The problem as the dispatch table knows it: what the host sees, and decides a config."""
        sizes = entry_sizes(self.sizes, self.cached or self.served_as == "decode")
        changes: dict[str, Any] = dict(
            zip(("batch", "seqlen", "kv_len", "tokens"), sizes, strict=True)
        )
        changes["op"] = self.served_as
        changes |= {"scale": None, "seqlens": None, "kv_lens": None, "packed_kv": False}
        changes["kept_pairs"] = None
        changes |= {f.name: f.tuned_as for f in WITH_VALUES if f.tuned_as and f.is_on(self)}
        same = all(getattr(self, name) == value for name, value in changes.items())
        return self if same else replace(self, **changes)

    @property
    def ragged(self) -> bool:
        return self.tokens is not None

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.head_dim_v is None else self.head_dim_v

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def grouped(self) -> bool:
        return self.heads > self.kv_heads

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return self.seqlens or (self.seqlen,) * self.batch

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return self.kv_lens or (self.kv_len,) * self.batch

    @property
    def _length_counts(self) -> Counter[tuple[int, int]]:
        """How many sequences have each pair of lengths. The batch may be too large to list."""
        if self.seqlens is None and self.kv_lens is None:
            return Counter({(self.seqlen, self.kv_len): self.batch})
        return Counter(zip(self.query_lengths, self.key_lengths, strict=True))

    # Every tensor has four axes here: a ragged one is a batch of one, and pages count as a batch.

    @property
    def q_shape(self) -> Shape:
        rows = (self.batch, self.seqlen) if self.tokens is None else (1, self.tokens)
        return (*rows, self.heads, self.head_dim)

    @property
    def k_shape(self) -> Shape:
        counts, rows = self._length_counts.items(), (self.batch, self.kv_len)
        if size := self.page_size:
            rows = (sum(n * -(-keys // size) for (_, keys), n in counts), size)
        elif self.ragged and not self.cached:
            rows = (1, sum(n * keys for (_, keys), n in counts))
        return (*rows, self.kv_heads, self.head_dim)

    @property
    def v_shape(self) -> Shape:
        return (*self.k_shape[:3], self.value_dim)

    @property
    def out_shape(self) -> Shape:
        return (*self.q_shape[:3], self.value_dim)

    @property
    def lse_shape(self) -> tuple[int, int, int]:
        batch, rows, heads, _ = self.q_shape
        return (batch, heads, rows)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        sizes = {"b": self.batch, "h": self.heads, "q": self.seqlen, "k": self.kv_len}
        return tuple(sizes.get(axis, 1) for axis in (self.bias or "").split(","))

    @property
    def sides(self) -> Window:
        """How many keys a query sees on each side of its own, with MAX_LENGTH for all."""
        left, right = self.window or (-1, 0 if self.causal else -1)
        return (MAX_LENGTH if left < 0 else left, MAX_LENGTH if right < 0 else right)

    @property
    def keys_seen(self) -> int:
        """By one query, at most."""
        return min(self.kv_len, sum(self.sides) + 1)

    @property
    def pairs(self) -> int:
        """Unmasked query-key pairs in one head, over the batch."""
        if self.kept_pairs is not None:
            return self.kept_pairs
        left, right = self.sides
        return sum(
            n * (_pairs_below(right + 1, *lengths) - _pairs_below(-left, *lengths))
            for lengths, n in self._length_counts.items()
        )

    @property
    def flops(self) -> int:
        """A backward pass counts as five products, however many its kernels do."""
        by_head_dim, by_value_dim = (3, 2) if self.op == "backward" else (1, 1)
        dims = by_head_dim * self.head_dim + by_value_dim * self.value_dim
        return 2 * self.heads * self.pairs * dims

    @property
    def q_bytes(self) -> int:
        return math.prod(self.q_shape) * bytes_of(self.q_dtype)

    @property
    def out_bytes(self) -> int:
        return math.prod(self.out_shape) * bytes_of(self.result_dtype)

    @property
    def kv_element_bytes(self) -> int:
        return bytes_of(self.kv_dtype or self.dtype)

    @property
    def k_bytes(self) -> int:
        return math.prod(self.k_shape) * self.kv_element_bytes

    @property
    def v_bytes(self) -> int:
        """Beside those of K."""
        return 0 if self.latent else math.prod(self.v_shape) * self.kv_element_bytes

    @property
    def read_bytes(self) -> int:
        """The queries, the keys and values that any sees and, backward, out and its gradient."""
        seen = sum(
            n * min(keys, queries + self.sides[0])
            for (queries, keys), n in self._length_counts.items()
            if queries
        )
        dims = self.head_dim + (0 if self.latent else self.value_dim)
        key_bytes = self.kv_heads * dims * self.kv_element_bytes
        return self.q_bytes + seen * key_bytes + 2 * self.out_bytes * (self.op == "backward")

    @property
    def moved_bytes(self) -> int:
        gradients = self.q_bytes + self.k_bytes + self.v_bytes
        bias = math.prod(self.bias_shape) * (2 + 2 * self.fp32_bias + 4 * self.bias_grad)
        written = gradients if self.op == "backward" else self.out_bytes
        return self.read_bytes + bias * bool(self.bias) + written

    @property
    def label(self) -> str:
        length = f"s{self.seqlen}" + (f"-kv{self.kv_len}" if self.kv_len != self.seqlen else "")
        words = (
            "" if self.op == "prefill" else self.op,
            self.dtype + ("-acc16" if self.accumulate == "fp16" else ""),
            f"as-{self.quantize}" if self.quantize else "",
            f"to-{self.out_dtype}" if self.out_dtype else "",
            f"kv{self.kv_dtype}" if self.kv_dtype else "",
            f"b{self.batch}-{length}",
            f"ragged{self.tokens}" if self.ragged else "",
            "uneven" if self.kv_lens and not self.ragged else "",
            f"h{self.heads}" + (f"x{self.kv_heads}" if self.group > 1 else ""),
            f"d{self.head_dim}" + (f"x{self.head_dim_v}" if self.head_dim_v else ""),
            "causal" if self.causal else "" if self.window else "full",
            *(f.tag_of(getattr(self, f.name)) for f in COMPILED.values() if f.is_on(self)),
            f"p{self.page_size}" if self.page_size else "",
            "packed" if self.packed_kv else "",
        )
        return "-".join(filter(None, words))

    def tflops(self, time_us: float) -> float:
        return self.flops / time_us / 1e6

    def gbs(self, time_us: float) -> float:
        return self.moved_bytes / time_us / 1e3

    def why_too_large(self) -> str | None:
        batch, rows, heads, _ = self.q_shape
        if max(rows, self.kv_len) > MAX_LENGTH:
            return f"lengths are limited to {MAX_LENGTH:,} tokens"
        if self.op == "backward":  # its tiles are of keys too
            rows = max(rows, self.kv_len)
        if heads * (batch * math.ceil(rows / 16) + self.ragged * self.batch) > MAX_ROW_BLOCKS:
            return f"a call is limited to {MAX_ROW_BLOCKS:,} blocks of 16 rows"
        return None


def _pairs_below(reach: int, queries: int, keys: int) -> int:
    """The pairs whose key lies below the query's position plus `reach`."""

    def summed_up_to(end: int) -> int:  # of x clamped from 0 to keys, over all x below end
        rising = min(max(end, 0), keys)
        return rising * (rising - 1) // 2 + max(end - keys, 0) * keys

    return summed_up_to(keys + reach) - summed_up_to(keys + reach - queries)
