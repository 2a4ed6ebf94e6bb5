"""A backward problem's tensors on the GPU: inputs to time on, and gradients to check against."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attntune.backends.families.backward_launch import GRADIENTS
from attntune.gpu.device import Device
from attntune.gpu.memory import Array
from attntune.gpu.stream import Stream
from attntune.measure.batch import download
from attntune.measure.bounds import (
    GradientBounds,
    Verdict,
    allowed_gradient_error,
    gradient_bounds,
    judge_d_bias,
    judge_gradient,
    judge_sinks,
)
from attntune.measure.check_kernels import CheckKernels, Findings, Operands
from attntune.measure.fixture import Fixture
from attntune.measure.gradient_kernels import BackwardOperands, GradientKernels, as_outputs
from attntune.measure.guarded import Guarded
from attntune.problem import Problem

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Exam:
    name: str
    expected: BackwardOperands  # its gradients are fp32
    term_squares: dict[str, Array]
    bounds: dict[str, GradientBounds]
    allowed_bias_error: float
    d_sinks: Floats | None = None
    allowed_sinks_error: float = 0


class BackwardFixture(Fixture[BackwardOperands]):
    """`out` and the LSE come from the reference, so no family's forward pass is taken on trust."""

    def __init__(self, device: Device, problem: Problem, stream: Stream) -> None:
        super().__init__(device, problem, stream)
        self._kernels = GradientKernels(device, problem, self.extras, stream)
        self._outputs = as_outputs(problem)
        self._comparers = {
            name: CheckKernels(device, rows, {}, stream) for name, rows in self._outputs.items()
        }
        self._shapes = {"dq": problem.q_shape, "dk": problem.k_shape, "dv": problem.v_shape}
        # The float32 gradients lie behind two of the others, between the same guards.
        floats: dict[str, tuple[int, ...]] = {"dq": (problem.heads * problem.sinks,)}
        floats |= {"dk": problem.bias_shape} if problem.bias_grad else {}
        self._guarded = {
            name: Guarded(device, shape, problem.dtype, floats.get(name, (0,)))
            for name, shape in self._shapes.items()
        }
        self.copies = self._gaussian_copies()

        gaussian = self.copies[0]
        peaked = gaussian._replace(
            q=self._empty(problem.q_shape, problem.dtype),
            out=self._empty(problem.out_shape, problem.dtype),
            lse=self._empty(problem.lse_shape, "fp32"),
        )
        self._kernels.fill_peaked(peaked.q, peaked.k)
        self._exams = [self._exam("Gaussian", gaussian), self._exam("peaked", peaked)]

    def _gaussian_copies(self) -> list[BackwardOperands]:
        p = self.problem
        shapes = (*self._shapes.values(), p.out_shape, p.out_shape, *self._shapes.values())
        q, k, v, out, d_out, *gradients = (self._copies_of(shape, p.dtype) for shape in shapes)
        floats = [self._copies_of(p.lse_shape, "fp32")]
        if p.sinks:
            floats.append(self._copies_of((p.heads,), "fp32"))
        for seed, inputs in enumerate((q, k, v, d_out)):
            self._kernels.fill_gaussian(inputs[0], seed, in_cache=False)
        rows = zip(q, k, v, out, d_out, *gradients, *floats, strict=True)
        d_bias = self._zeroed_d_bias()
        copies = [BackwardOperands(*row)._replace(d_bias=d_bias) for row in rows]
        for copy in copies[1:]:  # the first one's exam does this too
            self._kernels.attend(Operands(*copy[:4], copy.lse), plain=False)
        return copies

    def _zeroed_d_bias(self) -> Array | None:
        if not self.problem.bias_grad:
            return None
        d_bias = self._empty(self.problem.bias_shape, "fp32")
        d_bias.buffer.fill(0, self.stream.handle)
        return d_bias

    def _exam(self, name: str, inputs: BackwardOperands) -> _Exam:
        """Also fills in the inputs' `out` and LSE."""
        p, kernels = self.problem, self._kernels
        dq, dk, dv = (self._empty(shape, "fp32") for shape in self._shapes.values())
        expected = inputs._replace(dq=dq, dk=dk, dv=dv, d_bias=self._zeroed_d_bias())
        term_squares = {g: self._empty(self._shapes[g][:3], "fp32") for g in ("dq", "dk")}
        exact_out, row_sums = self._empty(p.out_shape, "fp32"), self._empty(p.lse_shape, "fp32")
        kernels.attend(Operands(*inputs[:3], exact_out, inputs.lse), rounded_out=inputs.out)
        kernels.differentiate(expected._replace(out=exact_out), row_sums, term_squares)
        terms = self._sink_terms(inputs.lse, row_sums)

        plain = self._into_guarded(inputs)._replace(
            out=self._empty(p.out_shape, p.dtype),
            lse=self._empty(p.lse_shape, "fp32"),
            d_bias=self._zeroed_d_bias(),
        )
        kernels.attend(Operands(*plain[:4], plain.lse))
        kernels.differentiate(plain, row_sums, {})
        bounds = {
            gradient: gradient_bounds(p, self._compare(gradient, expected, term_squares))
            for gradient in self._outputs
        }
        bias_error = 0.0
        if plain.d_bias and expected.d_bias:
            bias_error = allowed_gradient_error(p, *kernels.distance(plain.d_bias, expected.d_bias))
        plain_terms = self._sink_terms(plain.lse, row_sums)
        if terms is None or plain_terms is None:
            return _Exam(name, expected, term_squares, bounds, bias_error)
        d_sinks = terms.sum(axis=(0, 2))
        plain_error = np.abs(plain_terms.sum(axis=(0, 2)) - d_sinks).max()
        # A head's terms may all but cancel, and their rounding errors do not.
        usual_size = np.sqrt((terms**2).sum(axis=(0, 2))).max()
        allowed = allowed_gradient_error(p, plain_error, max(np.abs(d_sinks).max(), 2 * usual_size))
        return _Exam(name, expected, term_squares, bounds, bias_error, d_sinks, allowed)

    def _sink_terms(self, lse: Array, row_sums: Array) -> Floats | None:
        """Each row's part of its sink's gradient, shaped as the LSE."""
        if not self.problem.sinks:
            return None
        self.stream.synchronize()
        weights = np.exp(download(self.extras["sinks"])[:, None] - download(lse))
        return np.asarray(-weights * download(row_sums))

    def _into_guarded(self, operands: BackwardOperands) -> BackwardOperands:
        for guarded in self._guarded.values():
            guarded.reset(self.stream.handle)
        dq, dk, dv = (self._guarded[name].tensor for name in GRADIENTS)
        d_sinks = self._guarded["dq"].floats if self.problem.sinks else None
        d_bias = self._guarded["dk"].floats if self.problem.bias_grad else None
        return operands._replace(dq=dq, dk=dk, dv=dv, d_sinks=d_sinks, d_bias=d_bias)

    def _compare(
        self, gradient: str, expected: BackwardOperands, term_squares: dict[str, Array]
    ) -> Findings:
        guarded = self._guarded[gradient]
        actual, wanted = (
            Operands(*expected[:3], out) for out in (guarded.tensor, getattr(expected, gradient))
        )
        return self._comparers[gradient].compare(
            actual, wanted, guarded.guards, term_squares.get(gradient)
        )

    def check(self, run: Callable[[BackwardOperands], None], **_: object) -> Verdict:
        """`run` must put its work on this fixture's stream."""
        self.counter.fill(0, self.stream.handle)  # once: later runs rely on the reset
        verdicts = []
        for exam in self._exams:
            actual = self._into_guarded(exam.expected)
            run(actual)
            verdicts.append(self._judge(exam, actual))
            if verdicts[-1].complaint:
                return verdicts[-1]
            if self.problem.deterministic and (changed := self._changed_on_repeat(run, actual)):
                complaint = f"{changed} differs from run to run ({exam.name} inputs)"
                return Verdict(verdicts[-1].relative_error, complaint)
        return max(verdicts, key=lambda verdict: verdict.relative_error)

    def _judge(self, exam: _Exam, actual: BackwardOperands) -> Verdict:
        """The gravest verdict of any gradient."""
        verdicts = []
        for name, rows in self._outputs.items():
            found = self._compare(name, exam.expected, exam.term_squares)
            verdicts.append(judge_gradient(name, rows, exam.name, found, exam.bounds[name]))
        if actual.d_sinks and exam.d_sinks is not None:
            errors = np.abs(download(actual.d_sinks) - exam.d_sinks)
            verdicts.append(judge_sinks(exam.name, errors.tolist(), exam.allowed_sinks_error))
        if actual.d_bias and exam.expected.d_bias:
            error, _ = self._kernels.distance(actual.d_bias, exam.expected.d_bias)
            verdicts.append(judge_d_bias(exam.name, error, exam.allowed_bias_error))
        return max(
            verdicts, key=lambda v: (v.wrote_out_of_bounds, bool(v.complaint), v.relative_error)
        )

    def _changed_on_repeat(
        self, run: Callable[[BackwardOperands], None], first: BackwardOperands
    ) -> str | None:
        results = (*GRADIENTS, "d_sinks", "d_bias")
        second = first._replace(**{name: getattr(self.copies[0], name) for name in results})
        run(second)
        for name in results:
            if (array := getattr(first, name)) and self._kernels.differ(
                array, getattr(second, name)
            ):
                return name
        return None
