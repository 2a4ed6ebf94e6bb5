"""PyTorch on a fixture's stream, with its memory and under its problem's rules."""

import contextlib
import importlib
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from attntune.backends.blame import explain, first_line
from attntune.errors import BackendError
from attntune.gpu.memory import Array, element_bytes
from attntune.measure.fixture import Fixture
from attntune.measure.timer import Replay
from attntune.runtime.arrays import TYPE_NAMES


def return_cached_memory() -> None:
    """PyTorch keeps the memory of its dead tensors, where our own allocations cannot get it."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


class TorchBridge:
    def __init__(self, fixture: Fixture[Any], files: Sequence[Path] = ()) -> None:
        """Exceptions are blamed on `files`, if the code is a user's."""
        try:
            self.torch = torch = importlib.import_module("torch")
            torch.cuda.set_device(fixture.device.ordinal)
        except Exception as error:  # a broken install can raise anything
            raise BackendError(f"needs PyTorch with CUDA ({first_line(error)})") from None
        self._files = files
        self._stream = torch.cuda.ExternalStream(fixture.stream.handle, fixture.device.ordinal)
        self._deterministic = fixture.problem.deterministic

    def tensor(self, array: Array) -> Any:
        # The array interface has neither bf16 nor e4m3, so the bits cross as integers.
        dtype, torch = array.view.dtype, self.torch
        interface = array.__cuda_array_interface__ | {
            "typestr": {1: "|i1", 2: "<i2", 4: "<i4"}[element_bytes(dtype)]
        }
        bits = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(bits, device=f"cuda:{array.view.device}").view(
            getattr(torch, TYPE_NAMES[dtype])
        )

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """SDPA has no argument for determinism: it reads a switch, forward and backward."""
        torch = self.torch
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.cuda.stream(self._stream))
            if self._deterministic:
                settings = importlib.import_module("torch.utils.deterministic")
                fills = settings.fill_uninitialized_memory
                undo.callback(setattr, settings, "fill_uninitialized_memory", fills)
                undo.callback(
                    torch.use_deterministic_algorithms,
                    torch.are_deterministic_algorithms_enabled(),
                    warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
                )
                torch.use_deterministic_algorithms(True)
                # Or every allocation would add a kernel to the peer's time.
                settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            yield

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        with self._at_work(), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                yield
            except BackendError:
                raise
            except Exception as error:  # a library that compiles at first use can raise anything
                if self._files:
                    raise BackendError(explain(error, self._files)) from None
                # SDPA gives its reasons as warnings, amid those of the backends turned off.
                is_sdpa = re.search("No available kernel|No viable backend", str(error))
                reasons = (first_line(warning.message) for warning in said if is_sdpa)
                telling = (r for r in reasons if not re.search("because:|runtime disabled", r))
                raise BackendError(next(telling, first_line(error))) from None

    def capture(self, calls: Sequence[Callable[[], Any]], launches: int) -> Replay:
        """A graph that goes round the calls."""
        cuda = self.torch.cuda
        outputs: list[Any] = [None] * len(calls)  # held, so that they rotate as ours do
        graph = cuda.CUDAGraph()
        with self.trying():
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                for launch in range(launches):
                    index = launch % len(outputs)
                    outputs[index] = None
                    outputs[index] = calls[index]()
            except Exception:
                with contextlib.suppress(RuntimeError):  # which would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()

        def replay() -> None:
            with cuda.stream(self._stream):
                graph.replay()

        return replay

    def replayed(self, call: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The call's results, as one replay of its graph alone leaves them."""
        results: dict[str, Any] = {}
        replay = self.capture([lambda: results.update(call())], 1)
        self.torch.cuda.synchronize()
        for tensor in results.values():
            tensor.fill_(math.nan)
        replay()
        self.torch.cuda.synchronize()
        return results
