"""One record for each feature of a problem.

The records feed a study's keys, a call's checks, the kernels' defines and parameters, lookup,
labels, and the inputs of the tuner's check. A backend lists the features that it supports, so a new
one is refused everywhere until it has been added there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from attntune.problem.problem import Problem

# Stands in for a scale of 0, which would turn a masked score into NaN.
_SMALLEST_SCALE_LOG2 = 1e-30
_DROPOUT_LEVELS = 1 << 16
_BIAS_AXES = ("bias_batch", "bias_heads", "bias_rows", "bias_columns")  # each may have size 1
MASK_TENSORS = ("mask_cells", "mask_index", "mask_bits")  # what a BlockMask consists of


@dataclass(frozen=True)
class TensorArgument:
    """A tensor that a call takes. Its address goes into the kernel parameter of the same name."""

    name: str
    shapes: tuple[str, ...]  # the axes of each form that it may have, such as "batch, heads"
    dtypes: tuple[str, ...]  # "16-bit" is the call's own 16-bit type
    stride_field: str | None = None  # takes the stride of its first axis, if it has two
    fp32_field: str | None = None  # says whether it is float32
    differentiable: bool = False  # its gradient is the backward pass's float32 d_NAME
    example: Callable[["Problem"], Sequence[float]] | None = None  # its values in the tuner's check


@dataclass(frozen=True)
class Feature:
    """`name` is an attribute of Problem, which is None or False where the feature is off.

    It is also the key in a study and, unless a tensor turns the feature on, the call's argument.
    """

    name: str
    title: str  # in prose and messages
    # How its value is written. A feature without this follows from a call's tensors and types.
    value: Literal["switch", "number", "window", "dropout", "mask", "bias"] | None = None
    tensor: TensorArgument | None = None
    why_invalid: Callable[[Any], str | None] = lambda _: None  # is given a value that is on
    compiled: bool = False  # into the kernel, as the define NAME in capitals
    params: Callable[["Problem"], dict[str, float]] = lambda _: {}  # kernel parameters, on or off
    # For lookup: any value is tuned as this one, and a config that is tuned without the feature
    # suits a problem with it only if `shares_configs`. Most features change which configs spill.
    tuned_as: float | str | None = None
    shares_configs: bool = False
    tag: Callable[[Any], str] | None = None  # in a problem's name; by default the feature's own
    # For the reference, if it has a `value`: what its study key means, and any unusual default.
    description: str = ""
    default: str | None = None

    def is_on(self, problem: "Problem") -> bool:
        value = getattr(problem, self.name)
        return value is not None and value is not False

    def tag_of(self, value: Any) -> str:
        return self.tag(value) if self.tag else self.name


def _unless(valid: Callable[[Any], bool], complaint: str) -> Callable[[Any], str | None]:
    return lambda value: None if valid(value) else complaint.format(value)


def _sink_logits(problem: "Problem") -> list[float]:
    """About as heavy as all the keys together, so that leaving one out shows.

    Eighths are exact in bf16, so a peer that takes only that type is not blamed for their rounding.
    """
    all_keys = math.log(max(problem.keys_seen, 1))
    return [round(8 * (all_keys + 2 * math.cos(head))) / 8 for head in range(problem.heads)]


def _alibi_slopes(problem: "Problem") -> list[float]:
    return [2.0 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)]


def _scale_params(problem: "Problem") -> dict[str, float]:
    """With a bias, the scores are scaled when it is added, and else in the softmax."""
    gain = problem.softcap or abs(problem.softmax_scale)
    before, after = (gain, 1) if problem.bias else (0, gain)
    return {"score_gain": before, "scale_log2": max(after / math.log(2), _SMALLEST_SCALE_LOG2)}


_RECORDS = (
    Feature("grouped", "grouped heads"),
    Feature("head_dim_v", "a head dim of its own for V"),
    Feature("ragged", "ragged batches"),
    Feature("cached", "a KV cache"),
    Feature("page_size", "pages"),
    Feature("kv_dtype", "an 8-bit cache"),
    Feature("e4m3", "e4m3 tensors"),
    Feature("out_dtype", "a choice of output type"),
    Feature("quantize", "quantize"),
    Feature(
        "causal",
        "a causal mask",
        "switch",
        params=lambda p: {"causal": p.causal},
        description="Each query sees only the keys up to its own position. The last query is "
        "aligned with the last key.",
        default="`false`; `true` for a decode",
    ),
    Feature(
        "scale",
        "a scale of its own",
        "number",
        why_invalid=_unless(
            lambda scale: abs(scale) < 1e38, "scale must be a finite float32 number, not {}."
        ),
        params=_scale_params,
        description="The factor on the scores.",
        default="1 / sqrt(`head_dim`)",
    ),
    Feature(
        "window",
        "window",
        "window",
        why_invalid=_unless(
            lambda sides: min(sides) >= -1, "window is {}. A side is 0 or more, or -1 for no limit."
        ),
        compiled=True,
        params=lambda p: {"window_left": p.sides[0], "window_right": p.sides[1]},
        tag=lambda sides: "w{}:{}".format(*sides),
        description="A sliding window round each query's position.",
    ),
    Feature(
        "softcap",
        "softcap",
        "number",
        why_invalid=_unless(
            lambda cap: 1e-30 < cap < 1e30, "softcap must be a positive number or 0, not {}."
        ),
        compiled=True,
        params=lambda p: {"softcap_gain": abs(p.softmax_scale) / (p.softcap or 1)},
        tuned_as=1.0,
        description="A scaled score `s` becomes `softcap * tanh(s / softcap)`.",
    ),
    Feature(
        "alibi",
        "ALiBi",
        "switch",
        TensorArgument(
            "alibi_slopes",
            ("heads", "batch, heads"),
            ("fp32",),
            stride_field="alibi_batch_stride",
            example=_alibi_slopes,
        ),
        compiled=True,
        description="The call has ALiBi slopes.",
    ),
    Feature(
        "sinks",
        "sinks",
        "switch",
        TensorArgument(
            "sinks",
            ("heads",),
            ("fp32", "16-bit"),
            fp32_field="sinks_are_fp32",
            differentiable=True,
            example=_sink_logits,
        ),
        compiled=True,
        shares_configs=True,
        description="The call has a sink logit for each head.",
    ),
    Feature(
        "dropout",
        "dropout",
        "dropout",
        why_invalid=_unless(
            lambda share: 0 < share < 1, "dropout must be at least 0 and below 1, not {}."
        ),
        compiled=True,
        params=lambda p: {
            "least_kept": round((p.dropout or 0) * _DROPOUT_LEVELS),
            "dropout_gain": 1 / (1 - (p.dropout or 0)),
        },
        tuned_as=0.1,
        tag=lambda share: f"drop{share:g}",
        description="The share of the weights that is dropped, for 16-bit tensors without "
        "`quantize` or a cache. The entry serves calls with any share above 0.",
        default="`0`",
    ),
    Feature(
        "deterministic",
        "deterministic",
        "switch",
        compiled=True,
        description="The gradients must be bit-identical from run to run. The entry serves only "
        "deterministic calls.",
    ),
    # The host never sees what a call's mask keeps, so calls stand for one with all kinds of blocks.
    Feature(
        "mask",
        "a mask",
        "mask",
        TensorArgument("mask_cells", ("mask_batch, mask_heads, q_bands, kv_bands",), ("int32",)),
        compiled=True,
        tuned_as="padding(0.5)",
        tag=lambda pattern: "".join(
            filter(str.isalnum, pattern.rpartition("/")[2].replace(",", "x"))
        ),
        description="A boolean mask, given as a pattern.",
    ),
    Feature(
        "bias",
        "a bias",
        "bias",
        TensorArgument(
            "bias",
            tuple(", ".join(_BIAS_AXES[first:]) for first in range(len(_BIAS_AXES) + 1)),
            ("fp32", "16-bit"),
            differentiable=True,
        ),
        compiled=True,
        tuned_as="1,h,q,k",
        tag=lambda axes: f"bias{axes.replace(',', '')}",
        description="An additive bias, given by its axes.",
    ),
    Feature(
        "draft_mask",
        "a draft mask",
        "switch",
        TensorArgument("draft_mask", ("batch or 1, new tokens, new tokens",), ("bool8",)),
        compiled=True,
        shares_configs=True,
        description="Over a cache, each sequence's new tokens form a seeded random tree of drafts. "
        "In a ragged batch, sequences with over 64 queries are prefills. FLOPs are counted as "
        "without the mask.",
    ),
    Feature("fp8_queries", "FP8 queries over a cache", compiled=True, shares_configs=True),
    Feature("fp32_bias", "a float32 bias", compiled=True),
    Feature(
        "bias_grad",
        "the bias's gradient",
        "switch",
        compiled=True,
        description="A backward problem gives the gradient of its bias too.",
    ),
    Feature("latent", "latent attention", compiled=True),
)
FEATURES = {feature.name: feature for feature in _RECORDS}
COMPILED = {name: feature for name, feature in FEATURES.items() if feature.compiled}
WITH_VALUES = [feature for feature in _RECORDS if feature.value]

_SCALES = (TensorArgument(f"{side}_scales", ("batch, kv_heads",), ("fp32",)) for side in "qkv")
# All that a call takes besides q, k, v and its results.
TENSOR_ARGUMENTS = {
    argument.name: argument
    for argument in (
        TensorArgument("cu_seqlens_q", ("batch + 1",), ("int32",)),
        TensorArgument("cu_seqlens_k", ("batch + 1",), ("int32",)),
        TensorArgument("kv_lens", ("batch",), ("int32",)),
        TensorArgument("page_table", ("batch, max_pages",), ("int32",), "page_table_stride"),
        TensorArgument("seed", ("1", ""), ("int64",)),
        TensorArgument("mask_index", ("index_words",), ("int32",)),
        TensorArgument("mask_bits", ("partial_cells, cell_words",), ("int32",)),
        *_SCALES,
        *(feature.tensor for feature in _RECORDS if feature.tensor),
    )
}
