"""One problem's tensors on the GPU: inputs to time on, and references to check against."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from attntune.gpu.counters import COUNTER_BYTES, MAX_COUNTERS
from attntune.gpu.device import Device
from attntune.gpu.memory import Array, Buffer, element_bytes
from attntune.gpu.stream import Stream
from attntune.measure.batch import extras_of
from attntune.measure.bounds import Verdict, allowed_error, judge
from attntune.measure.check_kernels import CheckKernels, Operands
from attntune.measure.footprint import input_copies
from attntune.measure.guarded import Guarded
from attntune.problem import Problem

_KEY_OFFSET, _VALUE_OFFSET = 8.0, 0.5  # in standard deviations
_OFF_CENTRE, _MODEL_LIKE = "off-centre", "model-like"

Tensors = TypeVar("Tensors")


class Fixture(Generic[Tensors]):
    copies: list[Tensors]

    def __init__(self, device: Device, problem: Problem, stream: Stream) -> None:
        self.device, self.problem, self.stream = device, problem, stream
        self.extras = extras_of(device, problem)
        self.counter = Buffer(device, MAX_COUNTERS * COUNTER_BYTES)
        # For libraries that cannot read pages. Each lasts as long as a candidate holds it.
        self.contiguous_caches: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()

    def check(
        self,
        run: Callable[[Tensors], None],
        *,
        with_lse: bool = True,
        slack: int = 1,
        ours: bool = True,
    ) -> Verdict:
        """`run` must put its work on this fixture's stream. The options are for a forward pass."""
        raise NotImplementedError("This fixture has only inputs to time on.")

    def _empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return Array.empty(self.device, shape, dtype)

    def _copies_of(self, shape: tuple[int, ...], dtype: str) -> list[Array]:
        """In one buffer."""
        count = input_copies(self.problem, self.device.l2_bytes)
        size = math.prod(shape) * element_bytes(dtype)
        buffer = Buffer(self.device, count * size)
        return [buffer.array(shape, dtype, index * size) for index in range(count)]


def _columns(array: Array, first: int, count: int) -> Array:
    view = array.view
    address = view.address + first * element_bytes(view.dtype)
    return Array(array.buffer, view._replace(address=address, shape=(*view.shape[:3], count)))


@dataclass(frozen=True)
class _Exam:
    name: str
    expected: Operands
    allowed_error: float


class ForwardFixture(Fixture[Operands]):
    """For a forward problem. Each block of rows is compared in every `head_step`th head."""

    def __init__(
        self, device: Device, problem: Problem, stream: Stream, head_step: int = 1
    ) -> None:
        super().__init__(device, problem, stream)
        self._kernels = CheckKernels(device, problem, self.extras, stream, head_step)
        self.copies = self._gaussian_copies()
        self._guarded = Guarded(device, problem.out_shape, problem.result_dtype, problem.lse_shape)
        self._out, self._lse = self._guarded.tensor, self._guarded.floats

        gaussian = self.copies[0]
        peaked = gaussian._replace(q=self._empty(problem.q_shape, problem.q_dtype))
        self._kernels.fill_peaked(peaked.q, peaked.k)
        self._exams = [self._exam("Gaussian", gaussian), self._exam("peaked", peaked)]
        if problem.eight_bit:
            self._exams.append(self._exam(_OFF_CENTRE, self._off_centre(gaussian)))
        if problem.quantize:
            self._exams.append(self._exam(_MODEL_LIKE, self._model_like(gaussian)))

    def _gaussian_like(self, array: Array, seed: int, offset: float = 0) -> Array:
        """For K, V, or a Q of their type."""
        fresh = self._empty(array.view.shape, array.view.dtype)
        self._kernels.fill_gaussian(fresh, seed, in_cache=True, offset=offset)
        return fresh

    def _model_like(self, gaussian: Operands) -> Operands:
        """Large means, dominant channels, and a first key that takes most of the weight."""
        q, k, v = (self._gaussian_like(array, seed) for seed, array in enumerate(gaussian[:3]))
        inputs = gaussian._replace(q=q, k=k, v=v)
        self._kernels.make_model_like(inputs)
        return inputs

    def _off_centre(self, gaussian: Operands) -> Operands:
        """Values with a mean, which a short accumulator cannot sum, and keys with one to remove."""
        k = self._gaussian_like(gaussian.k, 1, _KEY_OFFSET) if self.problem.quantize else gaussian.k
        return gaussian._replace(k=k, v=self._gaussian_like(gaussian.v, 2, _VALUE_OFFSET))

    def _gaussian_copies(self) -> list[Operands]:
        p = self.problem
        kv_dtype = p.kv_dtype or p.dtype
        q, out = self._copies_of(p.q_shape, p.q_dtype), self._copies_of(p.out_shape, p.result_dtype)
        if p.packed_kv:
            both = self._copies_of((*p.k_shape[:3], p.head_dim + p.value_dim), kv_dtype)
            k = [_columns(each, 0, p.head_dim) for each in both]
            v = [_columns(each, p.head_dim, p.value_dim) for each in both]
        elif p.latent:
            k = self._copies_of(p.k_shape, kv_dtype)
            v = [_columns(each, 0, p.value_dim) for each in k]
        else:
            k, v = (self._copies_of(shape, kv_dtype) for shape in (p.k_shape, p.v_shape))
        for seed, copies in enumerate((q, k) if p.packed_kv or p.latent else (q, k, v)):
            self._kernels.fill_gaussian(copies[0], seed, in_cache=copies is not q)
        return list(map(Operands, q, k, v, out))

    def _exam(self, name: str, inputs: Operands) -> _Exam:
        expected = inputs._replace(
            out=self._empty(self.problem.out_shape, "fp32"),
            lse=self._empty(self.problem.lse_shape, "fp32"),
        )
        plain = inputs._replace(out=self._out)
        self._kernels.attend(expected)
        if not self.problem.eight_bit:  # or its error is no yardstick, and only the size is used
            self._kernels.attend(plain)
        found = self._kernels.compare(plain, expected, self._guarded.guards)
        allowed = allowed_error(self.problem, found.error.value, found.magnitude.value)
        return _Exam(name, expected, allowed)

    def check(
        self,
        run: Callable[[Operands], None],
        *,
        with_lse: bool = True,
        slack: int = 1,
        ours: bool = True,
    ) -> Verdict:
        """`run` must put its work on this fixture's stream.

        A peer's error on the 8-bit exams counts towards its figure, and does not bar it.
        """
        self.counter.fill(0, self.stream.handle)  # once: the second exam relies on the reset
        verdicts = []
        for exam in self._exams:
            actual = exam.expected._replace(out=self._out, lse=self._lse if with_lse else None)
            self._guarded.reset(self.stream.handle)
            run(actual)
            found = self._kernels.compare(actual, exam.expected, self._guarded.guards)
            verdicts.append(judge(self.problem, exam.name, found, exam.allowed_error, slack))
            if exam.name in (_OFF_CENTRE, _MODEL_LIKE) and not ours:
                verdicts[-1] = Verdict(verdicts[-1].relative_error)
            if verdicts[-1].complaint:
                return verdicts[-1]
        return max(verdicts, key=lambda verdict: verdict.relative_error)
