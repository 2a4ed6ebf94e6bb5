"""From Transformers' description of a mask to a plan, once for each forward pass.

A model gets what it would get for SDPA: None, or a bool `[batch, 1, q_len, kv_len]`. The tensor
carries a plan. A mask that the model slices or adds to is a new tensor without one, and a mask that
it edits in place loses its plan. So a plan never stands for another mask than its own.
"""

from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attntune.integrations.pytorch.modes import is_transformed
from attntune.integrations.transformers.lazy_mask import LazyMask, built, with_version_counter
from attntune.integrations.transformers.loading import WITHOUT_SDPA
from attntune.integrations.transformers.padding import ragged_plan
from attntune.integrations.transformers.plans import DecodeStep, Dense, MaskPlan, Plan, Ragged
from attntune.problem import Window


def create_mask(**arguments: Any) -> Any:
    """Takes the arguments of Transformers' `sdpa_mask`, and stands in for it."""
    is_step = arguments["q_length"] == 1
    if not (is_step or is_tracing(arguments.get("attention_mask")) or is_transformed()):
        return _create_lazy_mask(arguments)
    # One query's mask is small, and a compiler drops a mask that nothing reads.
    mask = masking_utils.sdpa_mask(**arguments)
    if mask is None and (is_step or not _needs_causal_mask(arguments)):
        return None
    description = _Description(arguments)
    mask = description.build() if mask is None else mask
    if is_step:
        mask = mask.contiguous()  # or generate() would copy it, without the plan
    mask = with_version_counter(mask)
    plan = description.plan_for_one_query(mask) if is_step else description.plan_without_reading()
    keep = mask.detach()  # not the mask itself, or only the garbage collector would free the two
    dense = Dense(False, None, keep.shape[3], keep) if is_step else description.dense_plan(keep)
    dense = plan if isinstance(plan, Dense) else dense
    mask.attntune_plan = MaskPlan(description.sizes, plan or dense, dense)
    return mask


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _create_lazy_mask(arguments: dict[str, Any]) -> Any:
    description = _Description(arguments)
    description.copy_to_host()
    if not _needs_causal_mask(arguments) and description.sdpa_needs_no_mask():
        return None
    if description.has_padding:  # its owner may overwrite it before the mask is built
        arguments["attention_mask"] = arguments["attention_mask"].clone()
    batch, q_len, kv_len = description.sizes
    # The plan has a twin of the mask, or only the garbage collector would free the two.
    keep = LazyMask.of((batch, 1, q_len, kv_len), description.device, description.build)
    mask = LazyMask.of(keep.shape, description.device, lambda: built(keep))
    plan, dense = description.plan(keep), description.dense_plan(keep)
    mask.attntune_plan = MaskPlan(description.sizes, plan or dense, dense)
    return mask


def _needs_causal_mask(arguments: dict[str, Any]) -> bool:
    """True for a decoder without SDPA. Its reference, eager attention, always gets a mask."""
    model_type = getattr(arguments.get("config"), "model_type", None)
    return model_type in WITHOUT_SDPA and "allow_is_bidirectional_skip" not in arguments


class _Description:
    """The arguments of `sdpa_mask`, and the plans that follow from them.

    Transformers composes a mask's function of a band (causal, or a window), of documents or chunks
    that narrow it, and of any overlay that the model adds.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.sizes = (arguments["batch_size"], arguments["q_length"], arguments["kv_length"])
        self.device = arguments.get("device", "cpu")
        self.sees = arguments.get("mask_function", masking_utils.causal_mask_function)
        self.padding = arguments.get("attention_mask")
        self.has_padding = self.padding is not None  # until its values have been read
        # A static cache keeps its q_offset in a tensor on the GPU.
        self.q_offset, self.kv_offset = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
        sees_all = self.sees is masking_utils.bidirectional_mask_function
        plain = sees_all or self.sees is masking_utils.causal_mask_function
        self.causal = not sees_all and (plain or "allow_is_bidirectional_skip" not in arguments)
        # This is a window's size or a chunk's. A window of the same size leaves a chunk as it is.
        size = arguments.get("local_size")
        self.window = None if size is None or plain else self._window_of(size)
        chunked = size == getattr(arguments.get("config"), "attention_chunk_size", None)
        # Transformers lets SDPA go without a mask only if nothing else was added to the band.
        may_skip = arguments.get("allow_is_causal_skip", True) or (
            arguments.get("allow_is_bidirectional_skip", False)
        )
        self.is_band = plain or (size is not None and may_skip and not chunked)

    def _window_of(self, size: int) -> Window:
        return (size - 1, 0) if self.causal else (size, size)

    @property
    def filled(self) -> Any:
        """The number of keys up to the last query. A static cache has empty slots after them."""
        if not self.causal and self.window is None:
            return self.sizes[2]
        return self.q_offset + self.sizes[1] - self.kv_offset

    def _is_aligned(self) -> bool:
        """Whether the last query sits at the last key that any query sees, as the kernels need."""
        if isinstance(self.q_offset, torch.Tensor) and (self.causal or self.window):
            return False
        kv_len = self.sizes[2]
        return bool(0 < self.filled <= kv_len if self.causal else self.filled == kv_len)

    def _real_keys(self) -> Any:
        kv_len, first = self.sizes[2], self.kv_offset
        widened = masking_utils.prepare_padding_mask(self.padding, kv_len, first)
        return widened[:, first : first + kv_len].bool().expand(self.sizes[0], -1)

    def copy_to_host(self) -> None:
        """Waits for the GPU, as Transformers does to find out whether SDPA needs a mask."""
        self.padding = None if self.padding is None else self.padding.cpu()
        self.q_offset = int(self.q_offset)

    def sdpa_needs_no_mask(self) -> bool:
        on_host = {"attention_mask": self.padding, "q_offset": self.q_offset, "device": "cpu"}
        cheap = {"mask_function": lambda batch, head, query, key: key >= 0, "use_vmap": False}
        return masking_utils.sdpa_mask(**self.arguments | on_host | cheap) is None

    def build(self, **changes: Any) -> Any:
        """SDPA's mask. It takes the offset from the host, since the cache's own moves on."""
        never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        changes |= {"q_offset": self.q_offset}
        return masking_utils.sdpa_mask(**self.arguments | never_none | changes)

    def plan_for_one_query(self, mask: Any) -> Plan:
        if self.is_band and self.padding is None and self._is_aligned():
            return Dense(self.causal, self.window, self.filled)
        is_prefix = self.is_band and self.padding is None and self.window is None
        return DecodeStep.of(mask[:, 0, 0], is_prefix)

    def dense_plan(self, mask: Any) -> Dense:
        """A band needs only a mask of its keys, so the whole square is not built for it."""
        if not (self.is_band and self._is_aligned()):
            return Dense(False, None, self.sizes[2], mask)
        if not self.has_padding:
            return Dense(self.causal, self.window, self.filled)
        keys = self._real_keys()[:, None, None, : self.filled].to(self.device)
        return Dense(self.causal, self.window, self.filled, keys)

    def plan(self, mask: Any) -> Plan | None:
        """A ragged plan, or None if the dense one is best. Updates `is_band` and `has_padding`."""
        batch, q_len, kv_len = self.sizes
        starts = None
        if not self.is_band:
            if getattr(self.sees, "__module__", None) == masking_utils.__name__:
                starts = self._document_starts()
            if starts is None and (starts := self._starts_by_comparing(mask)) is None:
                return None
        if not self._is_aligned():
            return None
        filled = self.filled
        real = torch.ones((batch, kv_len), dtype=torch.bool, device="cpu")
        real = (real if self.padding is None else self._real_keys())[:, :filled].numpy()
        starts = None if starts is None else starts[:, :filled].cpu().numpy()
        self.is_band = starts is None or not starts[:, 1:].any()
        self.has_padding = not real.all()
        if self.is_band and not self.has_padding:
            return None
        return ragged_plan(self.causal, self.window, real, starts, q_len, self.device)

    def plan_without_reading(self) -> Plan | None:
        _, q_len, kv_len = self.sizes
        if self.is_band or self.padding is not None or not self._is_aligned():
            return None
        # Unlike a compiled graph, a CUDA graph cannot hold a number of documents that varies.
        if q_len != kv_len or not torch.compiler.is_compiling():
            return None
        if (starts := self._document_starts()) is None:
            return None
        offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
        offsets = offsets.int()
        return Ragged(self.causal, self.window, kv_len, offsets, offsets, q_len, kv_len)

    def _document_starts(self) -> Any:
        """Bool `[batch, kv_len]`: the tokens that do not see the one before. None with an overlay.

        The function is asked only about neighbours, so that memory stays linear in the length.
        """
        if self.arguments.get("use_vmap"):
            return None
        batch, _, kv_len = self.sizes
        rows = torch.arange(batch, device=self.device)[:, None]
        later = torch.arange(1, kv_len, device=self.device)[None] + self.kv_offset
        detector = _OverlayDetector()
        with detector:
            joined = self.sees(rows, rows.new_zeros(1, 1), later, later - 1)
        if detector.found:
            return None
        return torch.nn.functional.pad(~joined.expand(batch, kv_len - 1), (1, 0), value=True)

    def _starts_by_comparing(self, mask: Any) -> Any:
        """As `_document_starts`, for a mask whose overlay has no effect on this batch."""
        batch, q_len, kv_len = self.sizes
        starts = torch.zeros((batch, kv_len), dtype=torch.bool, device=self.device)
        starts[:, 0] = True
        if self.padding is None and q_len == kv_len:
            starts[:, 1:] = ~mask[:, 0].diagonal(-1, 1, 2)
        documents = starts.cumsum(1)
        config_size = getattr(self.arguments.get("config"), "sliding_window", None)
        # Gemma 3 passes its window as an overlay.
        for window in [self.window, *([self._window_of(config_size)] if config_size else [])]:

            def sees(row: Any, head: Any, query: Any, key: Any, window: Any = window) -> Any:
                left, right = window or (torch.inf, 0 if self.causal else torch.inf)
                seen = (key >= query - left) & (key <= query + right)
                if self.padding is None and q_len == kv_len:
                    first = self.kv_offset
                    own = (query - first).clamp(0, kv_len - 1)
                    seen = seen & (documents[row, own] == documents[row, key - first])
                return seen

            if torch.equal(mask, self.build(mask_function=sees, use_vmap=False)):
                self.window = window
                return starts
        return None


class _OverlayDetector(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notices `|`, by which a mask's function lets a block of tokens see beyond the band.

    Transformers passes no other sign of such blocks, and a traced graph cannot look at values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__or__, torch.Tensor.bitwise_or):
            self.found = True
        return func(*args, **(kwargs or {}))
