"""How many copies of its inputs a problem is timed on, and how much GPU memory it then needs."""

import math

from attntune.measure.guarded import GUARD_BYTES
from attntune.measure.masks import mask_and_bias_bytes
from attntune.problem import Problem

_L2_MULTIPLE = 3
# Decode kernels stream with loads that the L2 evicts first, so whatever else they read or prefetch
# outlives three times its size. On an H100 that took 4 us off a decode of 268 MB.
_DECODE_L2_MULTIPLE, _AMPLE_COPIES = 24, 32
_MAX_COPIES = 1024  # a graph launches each copy at least once
_CANDIDATES = 8  # of one race


def input_copies(problem: Problem, l2_bytes: int) -> int:
    """Enough that every launch reads its inputs from memory and not from the L2."""
    copies = _L2_MULTIPLE * l2_bytes / problem.read_bytes
    if problem.served_as == "decode":
        copies = max(
            copies, min(_DECODE_L2_MULTIPLE * l2_bytes / problem.read_bytes, _AMPLE_COPIES)
        )
    return min(math.ceil(copies), _MAX_COPIES)


def _lse_bytes(problem: Problem) -> int:
    return 4 * math.prod(problem.lse_shape)


def _backward_bytes(problem: Problem, l2_bytes: int) -> int:
    inputs = problem.q_bytes + problem.k_bytes + problem.v_bytes
    forward = problem.out_bytes + _lse_bytes(problem)
    timed = input_copies(problem, l2_bytes) * (2 * inputs + forward + problem.out_bytes)
    # Peaked queries, guarded gradients, four forward results, and an fp32 reference for each exam.
    checked = problem.q_bytes + inputs + 9 * GUARD_BYTES + 4 * forward + 2 * 2 * inputs
    return timed + checked + _CANDIDATES * 2 * inputs  # a workspace may hold fp32 gradients


def required_bytes(problem: Problem, l2_bytes: int) -> int:
    own = _backward_bytes if problem.op == "backward" else _forward_bytes
    return own(problem, l2_bytes) + mask_and_bias_bytes(problem)


def _forward_bytes(problem: Problem, l2_bytes: int) -> int:
    timed = input_copies(problem, l2_bytes) * (
        problem.q_bytes + problem.k_bytes + problem.v_bytes + problem.out_bytes
    )
    # Peaked queries, a guarded output, and an fp32 reference for each exam.
    reference = 4 * math.prod(problem.out_shape) + _lse_bytes(problem)
    checked = problem.q_bytes + problem.out_bytes + _lse_bytes(problem) + 3 * GUARD_BYTES
    if problem.eight_bit:  # a third exam, and workspaces with a byte for each prepared value
        kv_bytes = problem.k_bytes + problem.v_bytes
        prepared = (problem.q_bytes + kv_bytes) // 2 if problem.quantize else problem.v_bytes
        if problem.quantize:  # a fourth exam, and 32 bytes of outliers for each row of Q and K
            checked += reference + problem.q_bytes + kv_bytes
            prepared += (problem.q_bytes + problem.k_bytes) * 16 // problem.head_dim
        checked += reference + kv_bytes + _CANDIDATES * prepared
    return timed + checked + 2 * reference


def why_too_big(problem: Problem, l2_bytes: int, free_bytes: int) -> str | None:
    if (needed := required_bytes(problem, l2_bytes)) <= free_bytes:
        return None
    return (
        f"needs {needed / 2**30:,.1f} GiB of GPU memory with its references, and "
        f"{free_bytes / 2**30:.1f} GiB are free"
    )
