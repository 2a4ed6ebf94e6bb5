"""What "right" means. docs/measuring.md gives the reasons."""

import math
from dataclasses import dataclass

from attntune.measure.check_kernels import BLOCK_ROWS, Findings, Worst
from attntune.problem import Dtype, Problem

MAX_RELATIVE_ERROR: dict[Dtype, float] = {"bf16": 0.01, "fp16": 0.002}
MAX_LSE_ERROR = 1e-3
# Each fp16 sum is rounded once for every 16 terms, where plain attention rounds it once in all.
FP16_ACCUMULATE_SLACK = 5
# Over an 8-bit cache, a peer may round the queries and weights to e4m3 as well. Ours do not.
E4M3_QUERY_SLACK = 16
_MANTISSA_BITS: dict[Dtype, int] = {"bf16": 7, "fp16": 10}
_SMALLEST_MAGNITUDE = 2.0**-14


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    complaint: str | None = None
    wrote_out_of_bounds: bool = False


def _slack(problem: Problem) -> int:
    return FP16_ACCUMULATE_SLACK if problem.accumulate == "fp16" else 1


def allowed_error(problem: Problem, plain_error: float, magnitude: float) -> float:
    """Twice plain attention's error, and one unit in the last place of the largest output."""
    exponent = math.floor(math.log2(max(magnitude, _SMALLEST_MAGNITUDE)))
    return _slack(problem) * (2 * plain_error + 2.0 ** (exponent - _MANTISSA_BITS[problem.dtype]))


def judge(
    problem: Problem, inputs: str, found: Findings, allowed: float, slack: int = 1
) -> Verdict:
    relative = found.relative_error.value
    if found.guard_touched:
        return Verdict(
            relative, f"wrote out of bounds on {inputs} inputs", wrote_out_of_bounds=True
        )
    for what, worst, limit in (
        (
            "relative error",
            found.relative_error,
            _slack(problem) * MAX_RELATIVE_ERROR[problem.dtype],
        ),
        ("error", found.error, allowed),
        ("LSE error", found.lse_error, _slack(problem) * MAX_LSE_ERROR),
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
