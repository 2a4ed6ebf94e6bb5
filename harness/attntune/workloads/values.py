"""The ways people write sizes, types, switches and durations."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import TypeVar

from attntune.errors import InputError, suggestion
from attntune.problem import Dtype, Op

T = TypeVar("T")

_LARGEST_COUNT = 1 << 62
_DTYPES: dict[str, Dtype] = {
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
}
_OPS: dict[str, Op] = {"prefill": "prefill"}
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


def op(value: object) -> Op:
    return _one_of(value, _OPS, "a supported operation")


def switch(value: object) -> bool:
    return _one_of(value, SWITCHES, "true or false")


def count(value: object) -> int:
    """A whole number from 1 up. As with context lengths, k is 1024 and M is 1024 k."""
    match = re.fullmatch(rf"({_DECIMAL})\s*(?:([km])i?)?", str(value).strip().lower())
    amount = float(match[1]) * {None: 1, "k": 1 << 10, "m": 1 << 20}[match[2]] if match else 0.0
    if not (1 <= amount <= _LARGEST_COUNT and amount.is_integer()):
        raise InputError(
            f'{value!r} is not a whole number from 1 up. Write it like 8192, "8k" or [1, 4].'
        )
    return int(amount)


def number(value: object) -> float:
    try:
        amount = float(str(value))
    except ValueError:
        amount = math.nan
    if not math.isfinite(amount):
        raise InputError(f"{value!r} is not a finite number. Write it like 0.5.")
    return amount


def weight(value: object) -> float:
    if (amount := number(value)) <= 0:
        raise InputError(f"{value!r} is not above 0.")
    return amount


def duration_s(value: object) -> float:
    """Such as 90s, 10m or 1h30m. A bare number is seconds."""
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


def name(value: object) -> str:
    text = " ".join(str(value).split())
    has_controls = any(unicodedata.category(character) == "Cc" for character in text)
    if isinstance(value, list | dict) or not text or has_controls:
        raise InputError(f"{value!r} is not a name. Write printable text in quotes.")
    return text
