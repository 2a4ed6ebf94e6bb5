"""What "right" means. docs/measuring.md gives the reasons."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from attntune.measure.check_kernels import BLOCK_ROWS, Findings, Worst
from attntune.problem import Problem


class Bounds(NamedTuple):
    relative_error: float
    lse_error: float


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
_MANTISSA_BITS = {"bf16": 7, "fp16": 10}
_SMALLEST_MAGNITUDE = 2.0**-14


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    complaint: str | None = None
    wrote_out_of_bounds: bool = False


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
    exponent = math.floor(math.log2(max(magnitude, _SMALLEST_MAGNITUDE)))
    return _slack(problem) * (2 * plain_error + 2.0 ** (exponent - _MANTISSA_BITS[problem.dtype]))


def judge(
    problem: Problem, inputs: str, found: Findings, allowed: float, slack: int = 1
) -> Verdict:
    relative, bounds = found.relative_error.value, bounds_of(problem)
    if found.guard_touched:
        return Verdict(
            relative, f"wrote out of bounds on {inputs} inputs", wrote_out_of_bounds=True
        )
    for what, worst, limit in (
        ("relative error", found.relative_error, bounds.relative_error),
        ("error", found.error, allowed),
        ("LSE error", found.lse_error, bounds.lse_error),
    ):
        if not worst.value <= slack * limit:
            size = f"{worst.value:.3g}" if math.isfinite(worst.value) else "NaN or never written"
            where = f"{inputs} inputs, {_place(problem, worst)}"
            return Verdict(
                relative, f"{what} {size}, where {slack * limit:.3g} is allowed ({where})"
            )
    return Verdict(relative)


def _place(problem: Problem, worst: Worst) -> str:
    flat_head, block = divmod(worst.block, math.ceil(problem.seqlen / BLOCK_ROWS))
    batch, head = divmod(flat_head, problem.heads)
    return f"batch {batch}, head {head}, from row {block * BLOCK_ROWS}"
