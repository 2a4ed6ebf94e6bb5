"""cuDNN, FlashAttention-2 and FlashAttention-3, where they are installed. All need PyTorch."""

import functools
import importlib
import importlib.metadata
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from attntune.gpu.memory import Array
from attntune.measure.check_kernels import Operands
from attntune.measure.entrants import Entrant
from attntune.measure.timer import Replay
from attntune.measure.workbench import Workbench
from attntune.problem import Problem

# Takes a problem and [batch, tokens, heads, dim] q, k and v, and returns the output.
Forward = Callable[[Problem, Any, Any, Any], Any]

_FA3_MODULES = {"flash_attn_interface": "flash_attn_3", "fa3_fwd_interface": "fa3-fwd"}


class RefusedError(RuntimeError):
    """The peer does not take this problem."""


@dataclass(frozen=True)
class Peer:
    name: str
    version: str | None = None
    forward: Forward | None = None
    why_missing: str | None = None


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


@functools.cache
def find_peers() -> tuple[Peer, ...]:
    try:
        torch = importlib.import_module("torch")
        missing = None if torch.cuda.is_available() else "PyTorch cannot use a GPU"
    except Exception as error:  # a broken install can raise anything
        missing = f"needs PyTorch ({first_line(error)}); run `pip install torch`"
    if missing:
        return tuple(Peer(name, why_missing=missing) for name in ("fa3", "cudnn", "fa2"))
    return (
        _find_fa3(),
        Peer("cudnn", str(torch.backends.cudnn.version()), _sdpa(torch, "CUDNN_ATTENTION")),
        Peer("fa2", f"torch {torch.__version__}", _sdpa(torch, "FLASH_ATTENTION")),
    )


def _find_fa3() -> Peer:
    reason = "not installed; build flash-attention's hopper folder, or `pip install fa3-fwd`"
    for module, distribution in _FA3_MODULES.items():
        try:
            function = importlib.import_module(module).flash_attn_func
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                reason = f"{module} does not load: {first_line(error)}"
            continue
        installed = next(iter(importlib.metadata.distributions(name=distribution)), None)
        version = f"{distribution} {installed.version}" if installed else module
        return Peer("fa3", version, functools.partial(_fa3_forward, function))
    return Peer("fa3", why_missing=reason)


def _fa3_forward(function: Any, problem: Problem, q: Any, k: Any, v: Any) -> Any:
    result = function(q, k, v, softmax_scale=problem.scale, causal=problem.causal)
    return result[0] if isinstance(result, tuple) else result  # older versions add the LSE


def _sdpa(torch: Any, backend: str) -> Forward:
    attention = importlib.import_module("torch.nn.attention")

    def forward(problem: Problem, q: Any, k: Any, v: Any) -> Any:
        if problem.causal and problem.seqlen != problem.kv_len:
            raise RefusedError("SDPA's causal mask starts top left, so the lengths must be equal")
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                *(tensor.transpose(1, 2) for tensor in (q, k, v)),
                is_causal=problem.causal,
                scale=problem.scale,
                enable_gqa=problem.heads != problem.kv_heads,
            ).transpose(1, 2)

    return forward


class PeerEntrant(Entrant):
    """Reads the same input copies as our kernels do, on the same stream."""

    def __init__(self, bench: Workbench, forward: Forward) -> None:
        super().__init__(bench)
        self._torch = torch = importlib.import_module("torch")
        self._forward = functools.partial(forward, bench.problem)
        self._stream = torch.cuda.ExternalStream(bench.stream.handle, bench.device.ordinal)

    def _tensor(self, array: Array) -> Any:
        # The array interface has no bf16, so the bits cross as integers.
        bits = SimpleNamespace(
            __cuda_array_interface__=array.__cuda_array_interface__ | {"typestr": "<i2"}
        )
        torch = self._torch
        dtype = torch.bfloat16 if array.view.dtype == "bf16" else torch.float16
        return torch.as_tensor(bits, device=f"cuda:{array.view.device}").view(dtype)

    def run(self, operands: Operands) -> None:
        with self._torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                out = self._forward(*map(self._tensor, operands[:3]))
            except (RuntimeError, AssertionError, ValueError) as error:
                # SDPA gives its reasons as warnings, amid those of the backends turned off.
                reasons = (first_line(warning.message) for warning in said)
                telling = (r for r in reasons if not re.search("because:|runtime disabled", r))
                raise RefusedError(next(telling, first_line(error))) from None
            self._tensor(operands.out).copy_(out)

    def capture(self, launches: int) -> Replay:
        cuda = self._torch.cuda
        inputs = [tuple(map(self._tensor, copy[:3])) for copy in self.bench.copies]
        outputs: list[Any] = [None] * len(inputs)  # held, so that they rotate as ours do
        graph = cuda.CUDAGraph()
        with cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                for launch in range(launches):
                    index = launch % len(inputs)
                    outputs[index] = None
                    outputs[index] = self._forward(*inputs[index])
            finally:
                graph.capture_end()

        def replay() -> None:
            with cuda.stream(self._stream):
                graph.replay()

        return replay

    def release_memory(self) -> None:
        self._torch.cuda.empty_cache()
