"""The ways people write sizes, types, switches and durations."""

import math
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Literal, TypeVar, get_args

from attntune.errors import InputError, suggestion
from attntune.problem import Accumulate, Dtype, KvDtype, Op, Quantize, TensorDtype, Window

T = TypeVar("T")
# Whether the card rests between samples, or is held at its power limit.
Regime = Literal["burst", "sustained"]
Purpose = Literal["serving", "training", "inference"]  # of a study that is made from a model

_LARGEST_COUNT = 1 << 62
_OFF = ("none", "false", "off", "no")
_DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
}
_ACCUMULATORS: dict[str, Accumulate] = {
    **dict.fromkeys(("fp32", "float32", "f32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
}
_E4M3_NAMES, _INT8_NAMES = ("e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn", "e4m3fn"), ("int8", "i8")
_TENSOR_DTYPES: dict[str, TensorDtype] = {**_DTYPES, **dict.fromkeys(_E4M3_NAMES, "e4m3")}
_KV_DTYPES: dict[str, Dtype | KvDtype] = {**_TENSOR_DTYPES, **dict.fromkeys(_INT8_NAMES, "int8")}
_QUANTIZED: dict[str, Quantize | None] = {
    **dict.fromkeys(_INT8_NAMES, "int8"),
    **dict.fromkeys(_E4M3_NAMES, "fp8"),
    **dict.fromkeys(_OFF, None),
}
_OPS: dict[str, Op] = {"prefill": "prefill", "decode": "decode", "backward": "backward"}
_REGIMES: dict[str, Regime] = {name: name for name in get_args(Regime)}
_PURPOSES: dict[str, Purpose] = {name: name for name in get_args(Purpose)}
SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_DECIMAL = r"\d{1,30}(?:\.\d+)?|\.\d+"


def _one_of(value: object, meanings: Mapping[str, T], what: str) -> T:
    word = str(value).strip().lower()
    if word not in meanings:
        raise InputError(f"{value!r} is not {what}. {suggestion(word, meanings)}")
    return meanings[word]


def dtype(value: object) -> Dtype:
    return _one_of(str(value).strip().removeprefix("torch."), _DTYPES, "a supported type")


def tensor_dtype(value: object) -> TensorDtype:
    """`bf16`, `fp16` or `e4m3`. Names such as `bfloat16`, `float16`, `half` and `fp8` work too."""
    if _is_word(value, *_INT8_NAMES):
        raise InputError('int8 comes from 16-bit tensors. Write "bf16", and quantize = "int8".')
    return _one_of(str(value).strip().removeprefix("torch."), _TENSOR_DTYPES, "a supported type")


def quantize(value: object) -> Quantize | None:
    """`int8`, `fp8` or `none`."""
    return _one_of(str(value).strip().removeprefix("torch."), _QUANTIZED, "a type to quantize to")


def kv_dtype(value: object) -> Dtype | KvDtype:
    """`e4m3` (or `fp8`), `int8`, or the same 16-bit type as `dtype`."""
    return _one_of(str(value).strip().removeprefix("torch."), _KV_DTYPES, "a type for a cache")


def accumulate(value: object) -> Accumulate:
    """`fp32` or `fp16`."""
    return _one_of(value, _ACCUMULATORS, "a type to accumulate in")


def op(value: object) -> Op:
    """`prefill`; `decode`, which is up to 16 queries a sequence over a cache; or `backward`."""
    return _one_of(value, _OPS, "a supported operation")


def regime(value: object) -> Regime:
    """`burst` rests the GPU between samples. `sustained` keeps it busy, at its power limit."""
    return _one_of(value, _REGIMES, "a regime")


def purpose(value: object) -> Purpose:
    return _one_of(value, _PURPOSES, "a kind of study")


def search_by(value: object) -> str:
    """`weight` or `time`.

    With `time`, a problem's share is its weight times a rough estimate of its time, which suits
    weights that count calls.
    """
    return _one_of(value, {"weight": "weight", "time": "time"}, "a way to share out the search")


def switch(value: object) -> bool:
    """`true` or `false`. `"yes"`, `"no"`, `"on"`, `"off"`, 1 and 0 work too."""
    return _one_of(value, SWITCHES, "true or false")


def count(value: object) -> int:
    """A whole number from 1 up, such as `8192` or `"8k"`. `k` is 1024, and `M` is 1024 k."""
    match = re.fullmatch(rf"({_DECIMAL})\s*(?:([km])i?)?", str(value).strip().lower())
    amount = float(match[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20}[match[2]] if match else 0.0
    if not (1 <= amount <= _LARGEST_COUNT and amount.is_integer()):
        raise InputError(
            f'{value!r} is not a whole number from 1 up. Write it like 8192, "8k" or [1, 4].'
        )
    return int(amount)


def _is_word(value: object, *words: str) -> bool:
    return str(value).strip().lower() in words


def lengths(value: object) -> tuple[int, ...]:
    """The sequence lengths of one batch, such as `[700, 31, 0]`. Several are a list of lists."""
    if not isinstance(value, list) or not value:
        raise InputError(f"{value!r} is not a list of lengths. Write it like [700, 31, 2048].")
    return tuple(0 if _is_word(item, "0") else count(item) for item in value)


def window(value: object) -> Window:
    """`[left, right]`, with -1 for no limit.

    The last 128 keys are `[127, 0]`. Several windows are a list of lists.
    """
    if not isinstance(value, list) or len(value) != 2:
        raise InputError(
            f"{value!r} is not a window. Write [left, right] with -1 for no limit: the last 128 "
            "keys are [127, 0]."
        )
    left, right = (int(side) if _is_word(side, "0", "-1") else count(side) for side in value)
    return (left, right)


def number(value: object) -> float:
    """Any finite number."""
    try:
        amount = float(str(value))
    except ValueError:
        amount = math.nan
    if not math.isfinite(amount):
        raise InputError(f"{value!r} is not a finite number. Write it like 0.5.")
    return amount


def weight(value: object) -> float:
    """A number above 0."""
    if (amount := number(value)) <= 0:
        raise InputError(f"{value!r} is not above 0.")
    return amount


def fraction(value: object) -> float:
    """Such as 0.025 or "2.5%"; NaN for anything else."""
    text, percent = re.subn(r"(%|per ?cent)$", "", str(value).strip().lower())
    try:
        # Dividing floats could leave "2.9%" a hair below an error of 0.029.
        return float(Decimal(text).scaleb(-2 * percent))
    except (ArithmeticError, ValueError):
        return math.nan


def dropout(value: object) -> float:
    """A share from 0 to below 1, such as `0.1` or `"10%"`."""
    if _is_word(value, *_OFF):
        return 0.0
    if not 0 <= (amount := fraction(value)) < 1:
        raise InputError(f'{value!r} is not a share from 0 to below 1. Write it like 0.1 or "10%".')
    return amount


def is_off(value: object) -> bool:
    return _is_word(value, *_OFF)


def bias(value: object) -> str | None:
    """The axes of a bias, with 1 for each that it is broadcast over.

    Examples are `"b,h,q,k"`, `"b,1,1,k"` and `"1,h,q,k"`, which `true` stands for.
    """
    if is_off(value):
        return None
    text = "1hqk" if SWITCHES.get(str(value).strip().lower()) else str(value).lower()
    axes = re.fullmatch(r"([b1])([h1])([q1])(k)", re.sub(r"[\s,x()[\]]", "", text))
    if not axes:
        raise InputError(
            f'{value!r} is not the axes of a bias. Write "b,h,q,k", with 1 for any of the first '
            'three that it is broadcast over, like "1,h,q,k".'
        )
    return ",".join(axes.groups())


def max_error(value: object) -> float | None:
    """A fraction such as `0.03`, a percentage such as `"3%"`, or `"none"`.

    A bare number is a fraction, so 1 or more gets a warning.
    """
    if _is_word(value, *_OFF):
        return None
    if not 0 < (amount := fraction(value)) < math.inf:
        raise InputError(f'{value!r} is not one error above 0. Write it like 0.025 or "2.5%".')
    return amount


def duration_s(value: object) -> float:
    """A length of time, such as `"90s"`, `"10m"` or `"1h30m"`. A bare number is seconds."""
    text = str(value).strip().lower()
    part = rf"({_DECIMAL})\s*([a-z]+)\s*"
    seconds = 0.0
    if re.fullmatch(_DECIMAL, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{part})+", text):
        for amount, unit in re.findall(part, text):
            seconds += float(amount) * _one_of(unit, _SECONDS, "a unit of time")
    if seconds <= 0:
        raise InputError(f"{value!r} is not a length of time. Write it like 90s, 10m or 1h30m.")
    return seconds


def media_size(value: object) -> tuple[int, ...]:
    """Height, width and perhaps frames."""
    parts = re.split(r"\s*[x\u00d7*]\s*", str(value).strip().lower())
    if len(parts) not in (2, 3) or not all(re.fullmatch(r"0*[1-9]\d{0,5}", x) for x in parts):
        raise InputError(f"{value!r} is not a size. Write it like 1024x1024 or 720x1280x81.")
    return tuple(map(int, parts))


def name(value: object) -> str:
    """Printable text."""
    text = " ".join(str(value).split())
    has_controls = any(unicodedata.category(character) == "Cc" for character in text)
    if isinstance(value, list | dict) or not text or has_controls:
        raise InputError(f"{value!r} is not a name. Write printable text in quotes.")
    return text
