"""A peer on the workbench: it reads the same input copies as our kernels, on the same stream."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from attntune.gpu.memory import Array, element_bytes
from attntune.measure.bounds import E4M3_QUERY_SLACK, Verdict
from attntune.measure.check_kernels import Operands
from attntune.measure.entrants import Entrant
from attntune.measure.peers.base import RefusedError, Way, first_line
from attntune.measure.timer import Replay
from attntune.measure.workbench import Workbench
from attntune.runtime.libraries import TYPE_NAMES


class PeerEntrant(Entrant):
    def __init__(self, bench: Workbench, way: Way) -> None:
        super().__init__(bench)
        self._torch = torch = importlib.import_module("torch")
        self._stream = torch.cuda.ExternalStream(bench.stream.handle, bench.device.ordinal)
        self._extras = {name: self._tensor(array) for name, array in bench.extras.items()}
        self._gathers = way.unpaged and "page_table" in self._extras
        with self._trying():
            self._forward = way.bind(bench.problem, self._extras)
            self._copies = [self._inputs(copy) for copy in bench.copies]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        with self._torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                yield
            except Exception as error:  # a library that compiles at first use can raise anything
                # SDPA gives its reasons as warnings, amid those of the backends turned off.
                reasons = (first_line(warning.message) for warning in said)
                telling = (r for r in reasons if not re.search("because:|runtime disabled", r))
                raise RefusedError(next(telling, first_line(error))) from None

    def _tensor(self, array: Array) -> Any:
        # The array interface has neither bf16 nor e4m3, so the bits cross as integers.
        dtype, torch = array.view.dtype, self._torch
        interface = array.__cuda_array_interface__ | {
            "typestr": {1: "|i1", 2: "<i2", 4: "<i4"}[element_bytes(dtype)]
        }
        bits = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(bits, device=f"cuda:{array.view.device}").view(
            getattr(torch, TYPE_NAMES[dtype])
        )

    def _inputs(self, operands: Operands) -> tuple[Any, ...]:
        q, k, v = map(self._tensor, operands[:3])
        if self._gathers:
            pages, keys = self._extras["page_table"].long(), self.bench.problem.kv_len
            k, v = (cache[pages].flatten(1, 2)[:, :keys].contiguous() for cache in (k, v))
        return q, k, v

    def check(self) -> Verdict:
        slack = E4M3_QUERY_SLACK if self.bench.problem.kv_dtype else 1
        return self.bench.check(self.run, with_lse=False, slack=slack, ours=False)

    def run(self, operands: Operands) -> None:
        with self._trying():
            out = self._tensor(operands.out)
            out.copy_(self._forward(*self._inputs(operands)).reshape(out.shape))

    def capture(self, launches: int) -> Replay:
        cuda = self._torch.cuda
        outputs: list[Any] = [None] * len(self._copies)  # held, so that they rotate as ours do
        graph = cuda.CUDAGraph()
        with cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                for launch in range(launches):
                    index = launch % len(outputs)
                    outputs[index] = None
                    outputs[index] = self._forward(*self._copies[index])
            finally:
                graph.capture_end()

        def replay() -> None:
            with cuda.stream(self._stream):
                graph.replay()

        return replay

    def release_memory(self) -> None:
        self._copies.clear()
        self._torch.cuda.empty_cache()
