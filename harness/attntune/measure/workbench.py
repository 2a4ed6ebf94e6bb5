"""One problem's tensors on the GPU: inputs to time on, and references to check against."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from attntune.gpu.device import Device
from attntune.gpu.memory import Array, Buffer
from attntune.gpu.stream import Stream
from attntune.measure.bounds import Verdict, allowed_error, judge
from attntune.measure.check_kernels import GUARD_BYTE, GUARD_BYTES, CheckKernels, Operands
from attntune.problem import ELEMENT_BYTES, Problem

_L2_MULTIPLE = 3
_MAX_COPIES = 1024  # a graph launches each copy at least once


def input_copies(problem: Problem, l2_bytes: int) -> int:
    """Enough that every launch reads its inputs from memory and not from the L2."""
    return min(math.ceil(_L2_MULTIPLE * l2_bytes / problem.read_bytes), _MAX_COPIES)


def _lse_bytes(problem: Problem) -> int:
    return 4 * math.prod(problem.lse_shape)


def required_bytes(problem: Problem, l2_bytes: int) -> int:
    timed = input_copies(problem, l2_bytes) * (problem.read_bytes + problem.out_bytes)
    # Peaked queries, a guarded output, and two fp32 references.
    return timed + problem.q_bytes + 5 * problem.out_bytes + 3 * (_lse_bytes(problem) + GUARD_BYTES)


def why_too_big(problem: Problem, l2_bytes: int, free_bytes: int) -> str | None:
    if (needed := required_bytes(problem, l2_bytes)) <= free_bytes:
        return None
    return (
        f"needs {needed / 2**30:,.1f} GiB of GPU memory with its references, and "
        f"{free_bytes / 2**30:.1f} GiB are free"
    )


@dataclass(frozen=True)
class _Exam:
    name: str
    expected: Operands
    allowed_error: float


class Workbench:
    def __init__(self, device: Device, problem: Problem, stream: Stream) -> None:
        self.device, self.problem, self.stream = device, problem, stream
        self._kernels = CheckKernels(device, problem, stream)
        self.counter = Buffer(device, 4)
        self.copies = self._gaussian_copies()

        out_start = GUARD_BYTES
        lse_start = out_start + -(-problem.out_bytes // 4) * 4 + GUARD_BYTES
        end = lse_start + _lse_bytes(problem) + GUARD_BYTES
        self._guarded = Buffer(device, end)
        self._out = self._guarded.array(problem.out_shape, problem.dtype, out_start)
        self._lse = self._guarded.array(problem.lse_shape, "fp32", lse_start)
        self._guards = tuple(
            self._guarded.address + after - GUARD_BYTES for after in (out_start, lse_start, end)
        )

        gaussian = self.copies[0]
        peaked = gaussian._replace(q=Array.empty(device, problem.q_shape, problem.dtype))
        self._kernels.fill_peaked(peaked.q, peaked.k)
        self._exams = [self._exam("Gaussian", gaussian), self._exam("peaked", peaked)]

    def _gaussian_copies(self) -> list[Operands]:
        p = self.problem
        count = input_copies(p, self.device.l2_bytes)
        inputs = Buffer(self.device, count * p.read_bytes)
        outputs = Buffer(self.device, count * p.out_bytes)
        self._kernels.fill_gaussian(inputs)
        k_start, v_start = p.q_bytes, p.q_bytes + ELEMENT_BYTES * math.prod(p.k_shape)
        return [
            Operands(
                inputs.array(p.q_shape, p.dtype, index * p.read_bytes),
                inputs.array(p.k_shape, p.dtype, index * p.read_bytes + k_start),
                inputs.array(p.v_shape, p.dtype, index * p.read_bytes + v_start),
                outputs.array(p.out_shape, p.dtype, index * p.out_bytes),
            )
            for index in range(count)
        ]

    def _exam(self, name: str, inputs: Operands) -> _Exam:
        expected = inputs._replace(
            out=Array.empty(self.device, self.problem.out_shape, "fp32"),
            lse=Array.empty(self.device, self.problem.lse_shape, "fp32"),
        )
        plain = inputs._replace(out=self._out)
        self._kernels.attend(expected)
        self._kernels.attend(plain)
        found = self._kernels.compare(plain, expected, self._guards)
        allowed = allowed_error(self.problem, found.error.value, found.magnitude.value)
        return _Exam(name, expected, allowed)

    def check(self, run: Callable[[Operands], None], *, with_lse: bool) -> Verdict:
        """`run` must put its work on this workbench's stream."""
        self.counter.fill(0, self.stream.handle)  # once: the second exam relies on the reset
        verdicts = []
        for exam in self._exams:
            actual = exam.expected._replace(out=self._out, lse=self._lse if with_lse else None)
            self._guarded.fill(GUARD_BYTE, self.stream.handle)
            run(actual)
            found = self._kernels.compare(actual, exam.expected, self._guards)
            verdicts.append(judge(self.problem, exam.name, found, exam.allowed_error))
            if verdicts[-1].complaint:
                return verdicts[-1]
        return max(verdicts, key=lambda verdict: verdict.relative_error)
