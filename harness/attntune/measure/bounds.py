"""What "right" means. docs/concepts.md gives the reasons."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from attntune.measure.check_kernels import BLOCK_ROWS, Findings, Worst
from attntune.problem import Problem


class Bounds(NamedTuple):
    relative_error: float
    lse_error: float


class GradientBounds(NamedTuple):
    relative_error: float
    error: float


# By `quantize` or else the type. Rounding to e4m3 costs 2.7% on average: that befalls the weights,
# with "int8" the values too, and with "fp8" also the queries and keys.
BOUNDS = {
    "bf16": Bounds(0.01, 1e-3),
    "fp16": Bounds(0.002, 1e-3),
    "e4m3": Bounds(0.06, 5e-3),
    "int8": Bounds(0.08, 0.1),
    "fp8": Bounds(0.12, 0.3),
}
E4M3_OUTPUT_ERROR = 0.04  # on top
# Each fp16 sum is rounded once for every 16 terms, where plain attention rounds it once in all.
FP16_ACCUMULATE_SLACK = 5
# Over an 8-bit cache, a peer may round the queries and weights to e4m3 as well. Ours do not.
E4M3_QUERY_SLACK = 16
GRADIENT_MULTIPLE = 3  # of plain attention's error
_MANTISSA_BITS = {"bf16": 7, "fp16": 10}
_SMALLEST_MAGNITUDE = 2.0**-14


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    complaint: str | None = None
    wrote_out_of_bounds: bool = False
    serves: tuple[str, ...] | None = None  # as in a Measurement

    def figures(self) -> dict[str, object]:
        """The fields of a Measurement. An error that is NaN is unknown."""
        error = None if math.isnan(self.relative_error) else round(self.relative_error, 6)
        return {"relative_error": error, "serves": self.serves}


def _slack(problem: Problem) -> int:
    return FP16_ACCUMULATE_SLACK if problem.accumulate == "fp16" else 1


def bounds_of(problem: Problem) -> Bounds:
    relative, lse = (_slack(problem) * b for b in BOUNDS[problem.quantize or problem.dtype])
    return Bounds(relative + E4M3_OUTPUT_ERROR * (problem.out_dtype == "e4m3"), lse)


def allowed_error(problem: Problem, plain_error: float, magnitude: float) -> float:
    """Twice plain attention's error, and one unit in the last place of the largest output.

    There is no plain attention in 8 bits. There it is twice the relative bound, of that output.
    """
    if problem.eight_bit:
        return 2 * bounds_of(problem).relative_error * magnitude
    return _slack(problem) * (2 * plain_error + _ulp(problem, magnitude))


def _ulp(problem: Problem, magnitude: float) -> float:
    exponent = math.floor(math.log2(max(magnitude, _SMALLEST_MAGNITUDE)))
    return 2.0 ** (exponent - _MANTISSA_BITS[problem.dtype])


def allowed_gradient_error(problem: Problem, plain_error: float, magnitude: float) -> float:
    return GRADIENT_MULTIPLE * plain_error + _ulp(problem, magnitude)


def gradient_bounds(problem: Problem, plain: Findings) -> GradientBounds:
    """The largest error says little of rows whose gradients are small, so blocks have a bound."""
    return GradientBounds(
        allowed_gradient_error(problem, plain.relative_error.value, 1.0),
        allowed_gradient_error(problem, plain.error.value, plain.magnitude.value),
    )


def judge(
    problem: Problem, inputs: str, found: Findings, allowed: float, slack: int = 1
) -> Verdict:
    bounds = bounds_of(problem)
    limits = (
        ("relative error", found.relative_error, slack * bounds.relative_error),
        ("error", found.error, slack * allowed),
        ("LSE error", found.lse_error, slack * bounds.lse_error),
    )
    return _verdict(problem, inputs, found, limits)


def judge_gradient(
    name: str, rows: Problem, inputs: str, found: Findings, bounds: GradientBounds
) -> Verdict:
    """`rows` is a problem whose output has the gradient's shape."""
    limits = (
        (f"{name} relative error", found.relative_error, bounds.relative_error),
        (f"{name} error", found.error, bounds.error),
    )
    return _verdict(rows, inputs, found, limits)


def judge_sinks(inputs: str, errors: Sequence[float], allowed: float) -> Verdict:
    for head, error in enumerate(errors):
        if not error <= allowed:
            return Verdict(0, _excess("d_sinks error", error, allowed, inputs, f"head {head}"))
    return Verdict(0)


def judge_d_bias(inputs: str, error: float, allowed: float) -> Verdict:
    if error <= allowed and math.isfinite(error):
        return Verdict(0)
    return Verdict(0, _excess("d_bias error", error, allowed, inputs, "at its worst"))


def _verdict(
    problem: Problem, inputs: str, found: Findings, limits: Iterable[tuple[str, Worst, float]]
) -> Verdict:
    relative = found.relative_error.value
    if found.guard_touched:
        return Verdict(
            relative, f"wrote out of bounds on {inputs} inputs", wrote_out_of_bounds=True
        )
    for what, worst, limit in limits:
        # Plain attention can overflow in fp16, and an infinite limit must not let a NaN pass.
        if not (worst.value <= limit and math.isfinite(worst.value)):
            place = _place(problem, worst)
            return Verdict(relative, _excess(what, worst.value, limit, inputs, place))
    return Verdict(relative)


def _excess(what: str, value: float, limit: float, inputs: str, place: str) -> str:
    size = f"{value:.3g}" if math.isfinite(value) else "NaN or never written"
    return f"{what} {size}, where {limit:.3g} is allowed ({inputs} inputs, {place})"


def _place(problem: Problem, worst: Worst) -> str:
    flat_head, block = divmod(worst.block, math.ceil(problem.seqlen / BLOCK_ROWS))
    batch, head = divmod(flat_head, problem.heads)
    return f"batch {batch}, head {head}, from row {block * BLOCK_ROWS}"
