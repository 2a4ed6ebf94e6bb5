"""The ways to run a masked batch on the kernels. A plan is made once for each forward pass.

`attend` takes `[batch, heads, tokens, dim]`, as Transformers has them, and gives
`[batch, tokens, heads, dim]`. Its options are those of `attention()`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from attntune.integrations.transformers.calls import attention, packed_mask, paged_attention
from attntune.integrations.transformers.lazy_mask import built
from attntune.problem import Window

_ALIGNED_ELEMENTS = 8  # the kernels copy a 16-bit tensor whose rows are not multiples of this


@dataclass
class Dense:
    """The queries are the last of the first `filled` keys, and the rest are unused.

    It is the only plan that takes a bias, whose last axis has all the keys.
    """

    causal: bool
    window: Window | None
    filled: int
    keep: Any = None  # a boolean mask over those first keys, which narrows the band
    _packed: dict[Any, Any] = field(default_factory=dict)  # that mask, by device

    @property
    def differs_by_query(self) -> bool:
        """Whether it has a mask, under which the queries of a row do not all see the same keys."""
        return self.keep is not None and bool(self.causal or self.window or self.keep.shape[-2] > 1)

    def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        if self.filled != k.shape[2]:
            k, v = k[:, :, : self.filled], v[:, :, : self.filled]
            if "bias" in options:
                options["bias"] = options["bias"][..., : self.filled]
        if self.keep is not None:
            options["mask"] = self._packed_on(q.device)
        return attention(
            q, k, v, heads_first=True, causal=self.causal, window=self.window, **options
        )

    def _packed_on(self, device: Any) -> Any:
        if device in self._packed:
            return self._packed[device]
        packed = packed_mask(built(self.keep).to(device))
        if not torch.compiler.is_compiling():  # a checkpointed layer may have no side effects
            self._packed[device] = packed
        return packed


@dataclass
class Ragged:
    """The rows, end to end, as one ragged batch. Keys of padding are sequences without queries."""

    causal: bool
    window: Window | None
    filled: int
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seqlen_q: int
    max_seqlen_k: int
    reverse: bool = False  # the offsets and the window are for the tokens in reverse order

    def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        if self.filled != k.shape[2]:
            k, v = k[:, :, : self.filled], v[:, :, : self.filled]
        batch, _, q_len, _ = q.shape
        q, k, v = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        if self.reverse:
            q, k, v = q.flip(0), k.flip(0), v.flip(0)
        out = attention(
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            cu_seqlens_q=self.cu_seqlens_q.to(q.device),
            cu_seqlens_k=self.cu_seqlens_k.to(q.device),
            max_seqlen_q=self.max_seqlen_q,
            max_seqlen_k=self.max_seqlen_k,
            **options,
        )
        return (out.flip(0) if self.reverse else out).unflatten(0, (batch, q_len))


@dataclass
class DecodeStep:
    """A step of generation: one query in each row, which sees some of the cache's keys."""

    counts: Any  # int32 [batch]
    columns: Any  # int32 [batch, kv_len], those that are seen first; None if they are in that order
    _page_tables: dict[Any, Any] = field(default_factory=dict)

    @staticmethod
    def of(seen: Any, is_prefix: bool = False) -> "DecodeStep":
        columns = None if is_prefix else _true_first(seen).int()
        return DecodeStep(seen.sum(1, dtype=torch.int32), columns)

    @staticmethod
    def takes(k: Any, v: Any, trains: bool) -> bool:
        return not (trains or k.shape[3] % _ALIGNED_ELEMENTS or v.shape[3] % _ALIGNED_ELEMENTS)

    def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        q, counts = q.transpose(1, 2), self.counts.to(q.device)
        if self.columns is None:
            return paged_attention(q, k, v, None, counts, causal=False, kv_layout="HND", **options)
        if torch.compiler.is_compiling():
            return _decode_operator(q, k, v, self.columns.to(q.device), counts, **options)
        layout = (k.shape[1], q.device)
        if layout not in self._page_tables:
            self._page_tables[layout] = _page_table(self.columns.to(q.device), k.shape[1])
        return _decode(q, k, v, self._page_tables[layout], counts, **options)


Plan = Dense | Ragged | DecodeStep


@dataclass
class MaskPlan:
    """What a mask carries, as its attribute `attntune_plan`."""

    sizes: tuple[int, int, int]  # batch, q_len, kv_len
    plan: Plan
    dense: Dense  # computes the same, for a layer that the first serves badly or not at all
    packed: list[Any] = field(default_factory=list)  # document offsets, and the plan cut at them


def split_at(plan: Plan, offsets: Any, longest: Any, batch: int, length: int) -> Ragged | None:
    """The plan with its sequences also cut at `offsets`. None if it has padding or a mask."""
    if isinstance(plan, Dense) and plan.filled == length and plan.keep is None:
        rows = torch.arange(batch + 1, dtype=torch.int32, device=offsets.device) * length
        plan = Ragged(plan.causal, plan.window, length, rows, rows, length, length)
    if not isinstance(plan, Ragged) or plan.cu_seqlens_q is not plan.cu_seqlens_k:
        return None
    cuts = offsets.to(plan.cu_seqlens_q.device, torch.int32).clamp(0, batch * length)
    merged = torch.cat((plan.cu_seqlens_q, cuts[1:])).sort().values
    longest = longest if isinstance(longest, int) else plan.max_seqlen_q
    return replace(
        plan, cu_seqlens_q=merged, cu_seqlens_k=merged, max_seqlen_q=longest, max_seqlen_k=longest
    )


def _true_first(flags: Any) -> Any:
    """The indices of the true flags and then of the false ones, each in ascending order."""
    return flags.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)


def _page_table(columns: Any, kv_heads: int) -> Any:
    batch, kv_len = columns.shape
    step = kv_heads * kv_len
    firsts = torch.arange(0, batch * step, step, dtype=torch.int32, device=columns.device)
    return columns + firsts[:, None]


def _as_pages(cache: Any) -> Any:
    """A view with pages of one token, in which row b's token j is page `b * heads * kv_len + j`."""
    batch, heads, kv_len, dim = cache.shape
    pages = (batch - 1) * heads * kv_len + kv_len
    return cache.contiguous().as_strided((pages, 1, heads, dim), (dim, dim, kv_len * dim, 1))


def _decode(q: Any, k: Any, v: Any, page_table: Any, counts: Any, **options: Any) -> Any:
    pages = _as_pages(k), _as_pages(v)
    return paged_attention(q, *pages, page_table, counts, causal=False, **options)


# A compiler might copy the view's overlapping pages, which are many times the size of the cache.
@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "attntune_transformers::decode",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor columns, Tensor counts, float? scale, "
    "float? softcap, Tensor? sinks) -> Tensor",
)
def _decode_operator(
    q: Any, k: Any, v: Any, columns: Any, counts: Any, scale: Any, softcap: Any, sinks: Any
) -> Any:
    table = _page_table(columns, k.shape[1])
    return _decode(q, k, v, table, counts, scale=scale, softcap=softcap, sinks=sinks).contiguous()


_decode_operator.register_fake(lambda q, k, v, *_: q.new_empty((*q.shape[:3], v.shape[3])))
