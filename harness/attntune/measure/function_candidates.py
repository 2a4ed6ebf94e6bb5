"""Backends that run on PyTorch's tensors. They read the same input copies as our kernels do."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attntune.backends.backend import Backend
from attntune.backends.base import Config
from attntune.backends.functions import Function, by_name, results_of, written_by
from attntune.backends.libraries.library import Library, may_serve_calls
from attntune.errors import BackendError
from attntune.measure.bounds import E4M3_QUERY_SLACK, Verdict
from attntune.measure.candidates import Candidate, arrays_of_call
from attntune.measure.fixture import Fixture
from attntune.measure.op_classes import fixture_for
from attntune.measure.timer import Replay
from attntune.measure.torch_bridge import TorchBridge, return_cached_memory

Named = dict[str, Any]


class _TorchCandidate(Candidate[Any]):
    """Making one runs it once, since a kernel compiles at its first use, and no capture may."""

    def __init__(self, fixture: Fixture[Any], backend: Backend, config: Config) -> None:
        self.fixture, self._backend, self._config = fixture, backend, config
        self._problem, self._arch = fixture.problem, fixture.device.kind.arch
        self._bridge = TorchBridge(fixture, backend._files)
        with self._bridge.trying():
            self._function: Function = backend.built(config, self._problem, self._arch)
            self._calls = [self._prepared(copy) for copy in fixture.copies]
            self._results = tuple(self._calls[0]())

    def _prepared(self, operands: Any) -> Callable[[], Named]:
        """Does what is not timed, and returns the call that is."""
        return self._bound(self._function, operands)

    def _tensors(self, operands: Any) -> tuple[Named, Named]:
        """The inputs, and the results to write."""
        arrays = arrays_of_call(self.fixture, operands)
        inputs = {name: self._bridge.tensor(array) for name, array in arrays.items()}
        targets = {name: inputs.pop(name) for name in results_of(self._problem) if name in inputs}
        return inputs, targets

    def _bound(self, function: Function, operands: Any) -> Callable[[], Named]:
        (inputs, targets), problem = self._tensors(operands), self._problem
        if not (names := written_by(function, problem)):
            return lambda: by_name(function(**inputs), problem)
        if "lse" in names and "lse" not in targets:
            shape = problem.lse_shape[problem.ragged :]
            targets["lse"] = inputs["q"].new_empty(shape, dtype=self._bridge.torch.float32)
        written = {name: targets[name] for name in names}

        def call() -> Named:
            function(**inputs, **written)
            return written

        return call

    def _store(self, results: Named, operands: Any, *, any_shape: bool = False) -> None:
        """Results that were returned go where the check looks for them."""
        for name, target in self._tensors(operands)[1].items():
            result = results.get(name)
            if result is None or result.data_ptr() == target.data_ptr():
                continue
            if not any_shape and (result.shape, result.dtype) != (target.shape, target.dtype):
                raise ValueError(
                    f"{name} is {result.dtype} {list(result.shape)}, and it must be "
                    f"{target.dtype} {list(target.shape)}"
                )
            target.copy_(result.reshape(target.shape))

    def _verdict(self, run: Callable[[Any], None], results: tuple[str, ...], **how: Any) -> Verdict:
        return self.fixture.check(run, with_lse="lse" in results, **how)

    def capture(self, launches: int) -> Replay:
        return self._bridge.capture(self._calls, launches)

    def release(self) -> None:
        self._calls.clear()
        return_cached_memory()


class UserCandidate(_TorchCandidate):
    def run(self, operands: Any) -> None:
        with self._bridge.trying():
            self._store(self._prepared(operands)(), operands)

    def _run_from_graph(self, operands: Any) -> None:
        with self._bridge.trying():
            self._store(self._bridge.replayed(self._prepared(operands)), operands)

    def check(self) -> Verdict:
        """A graph is what gets timed, and it lacks any work that went to another stream."""
        verdict = self._verdict(self.run, self._results)
        if not verdict.complaint:
            replayed = self._verdict(self._run_from_graph, self._results)
            if replayed.complaint:
                hint = "in a CUDA graph, which holds only the work on PyTorch's current stream"
                return replace(replayed, complaint=f"{replayed.complaint} {hint}")
        return replace(verdict, serves=self._results)


class LibraryCandidate(_TorchCandidate):
    """Its backward pass is autograd's, through a forward one that runs once for each copy.

    A graph holds only kernels, so autograd's host time is not counted. Those kernels go to the
    stream of the forward pass, and so into the capture, though another thread launches them.
    """

    _backend: Library

    def _prepared(self, operands: Any) -> Callable[[], Named]:
        problem, torch, (inputs, _) = self._problem, self._bridge.torch, self._tensors(operands)
        if problem.page_size and not self._backend.takes_pages(self._knobs):
            inputs |= {name: self._contiguous(name, inputs) for name in "kv"}
        inputs = self._backend.untimed(problem, inputs)
        if problem.op != "backward":
            function = self._function  # a reference to self would keep the fixture alive in a cycle
            return lambda: {"out": function(**inputs)}
        d_out, *_ = map(inputs.pop, ("d_out", "out", "lse"))
        learned = (*"qkv", "sinks", *["bias"] * problem.bias_grad)
        leaves = [inputs[name].requires_grad_() for name in learned if name in inputs]
        with torch.enable_grad():
            out = self._function(**inputs)
        # backward() would also add each gradient to its leaf's, which is no part of attention.
        grad, d_out = torch.autograd.grad, d_out.view(out.shape)
        return lambda: by_name(grad(out, leaves, d_out, retain_graph=True), problem)

    def _contiguous(self, name: str, inputs: Named) -> Any:
        """Padded to the longest sequence, it can be far larger than the pages. So it is shared."""
        cache, longest = inputs[name], max(self._problem.key_lengths)
        key, shared = (name, cache.data_ptr()), self.fixture.contiguous_caches
        if (copy := shared.get(key)) is None:
            pages = inputs["page_table"][:, : -(-longest // cache.shape[1])].long()
            shared[key] = copy = cache[pages].flatten(1, 2)[:, :longest].contiguous()
        return copy

    @property
    def _knobs(self) -> Any:
        return self._backend.knobs_of(self._config)

    def run(self, operands: Any) -> None:
        with self._bridge.trying():
            self._store(self._prepared(operands)(), operands, any_shape=True)

    def check(self) -> Verdict:
        return self._found

    @functools.cached_property
    def _found(self) -> Verdict:
        problem = self._problem
        if problem.dropout:
            return self._check_without_dropout()
        slack = E4M3_QUERY_SLACK if problem.kv_dtype else 1
        verdict = self._verdict(self.run, ("out",), slack=slack, ours=False)
        if verdict.complaint or not may_serve_calls(problem):
            return verdict
        serves: tuple[str, ...] = ()
        for results in [("out",)] * (problem.op != "backward") + [results_of(problem)]:
            if not self._is_right_for_calls(results):
                break
            serves = results
        return replace(verdict, serves=serves)

    def _check_without_dropout(self) -> Verdict:
        """A library draws a mask of its own, so its error under dropout stays unknown."""
        problem, stream = replace(self._problem, dropout=None), self.fixture.stream
        fixture = fixture_for(self.fixture.device, problem, stream)
        undropped = LibraryCandidate(fixture, self._backend, self._config)
        verdict = undropped.check()
        undropped.release()
        return verdict if verdict.complaint else Verdict(math.nan)

    def _is_right_for_calls(self, results: tuple[str, ...]) -> bool:
        """If not, the library is still timed, and `attention()` keeps such calls from it."""

        def run(function: Function, operands: Any) -> None:
            with self._bridge.trying():
                self._store(self._bound(function, operands)(), operands)

        try:
            with self._bridge.trying():
                built = self._backend.build_for_calls(
                    self._knobs, self._problem, self._arch, results
                )
            return bool(
                built and not self._verdict(functools.partial(run, built), results).complaint
            )
        except BackendError:
            return False
