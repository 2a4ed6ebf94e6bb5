"""A call's arguments in one object, which travels from the public function to the launch."""

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

from attntune.errors import InputError
from attntune.problem import FEATURES, Window
from attntune.workloads import values

Tensors = dict[str, Any]


class Call(NamedTuple):
    """The fields are the public arguments, as they were passed. `checked` reads and checks them."""

    # q first. The names are those of TENSOR_ARGUMENTS, beside k, v and any results that are given.
    tensors: Tensors
    stream: Any = None
    table: Any = None
    seed: Any = None  # if it is a number
    # From here on, the fields help to choose a kernel.
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    # From here on they are the options, which are the same at all sizes.
    kv_layout: str | None = None  # None unless k and v are caches
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    dropout: float | None = None
    deterministic: bool = False
    accumulate: str = "fp32"
    quantize: str | None = None
    out_dtype: Any = None
    q_scale: float | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    heads_first: bool = False  # q, k and v are [batch, heads, tokens, dim]; the output is as ever
    bias_grad: bool = False  # whether a backward pass gives d_bias

    def with_tensors(self, tensors: Tensors) -> "Call":
        return Call(tensors, *self[1:])


HINTS, OPTIONS = map(Call._fields.index, ("max_seqlen_q", "kv_layout"))
SCALES = ("q_scale", "k_scale", "v_scale")
# The features that a call turns on with a value, and not with a tensor.
FEATURE_OPTIONS = {name: f.value for name, f in FEATURES.items() if f.value and not f.tensor}


def given(**tensors: Any) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def number_or_tensor(value: Any, name: str, tensors: Tensors) -> Any:
    """A number comes back. A tensor joins the others under `name`, and None comes back."""
    if value is None or isinstance(value, (float, int, Real, str)):  # the first two are quickest
        return value
    tensors[name] = value
    return None


def _switch(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise InputError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {value!r}. Pass a number.") from None


def _finite(name: str, value: Any) -> float:
    if not abs(number := _number(name, value)) < 1e38:
        raise InputError(f"{name} is {value}. Pass a finite number.")
    return number


def _window(name: str, value: Any) -> Window:
    try:
        left, right = value
        return (operator.index(left), operator.index(right))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} is {value!r}. Pass (left, right): the last 128 keys are (127, 0)."
        ) from None


def _length(name: str, value: Any) -> int:
    try:
        length = operator.index(value)
    except TypeError:
        length = -1
    if length < 0:
        raise InputError(f"{name} is {value!r}. Pass a whole number from 0 up.")
    return length


def _one_of(*choices: str | None) -> Callable[[str, Any], Any]:
    def read(name: str, value: Any) -> Any:
        if value not in choices:
            *others, last = map(repr, choices)
            raise InputError(f"{name} is {value!r}. Pass {', '.join(others)} or {last}.")
        return value

    return read


def dtype_name(name: str, dtype: Any) -> str:
    spelling = getattr(dtype, "__name__", None) or str(dtype)
    try:
        return values.tensor_dtype(spelling)
    except InputError:
        raise InputError(f"{name} is {spelling}. Pass 'bf16', 'fp16' or 'e4m3'.") from None


_BY_VALUE = {"switch": _switch, "number": _number, "window": _window, "dropout": _number}
_READERS: dict[str, Callable[[str, Any], Any]] = {
    **{name: _BY_VALUE[value] for name, value in FEATURE_OPTIONS.items()},
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), _length),
    **dict.fromkeys(SCALES, _finite),
    "kv_layout": _one_of("NHD", "HND"),
    "heads_first": _switch,
    "accumulate": _one_of("fp32", "fp16"),
    "quantize": _one_of("int8", "fp8", None),
    "out_dtype": dtype_name,
}
_FIELDS = [(name, Call._field_defaults[name], _READERS[name]) for name in Call._fields[HINTS:]]


def checked(call: Call) -> Call:
    """With plain Python values, which are safe to remember: a tensor's value could change."""
    pairs = zip(_FIELDS, call[HINTS:], strict=True)
    plain = [x if x is default else read(name, x) for (name, default, read), x in pairs]
    return Call._make((*call[:HINTS], *plain))


def seed_bits(call: Call) -> int:
    """Of a call with dropout. They are unused where the seed is a tensor."""
    seed = call.seed
    if seed is None and "seed" not in call.tensors:
        raise InputError("dropout needs seed=, unless q comes from PyTorch. Pass a whole number.")
    if seed is not None and not (isinstance(seed, Integral) and -(1 << 63) <= int(seed) < 1 << 64):
        raise InputError(
            f"seed is {seed!r}. Pass a whole number of at most 64 bits, or int64 [1] on the GPU."
        )
    return int(seed or 0) % (1 << 64)
