"""Users' backends and libraries without a GPU: the real tuner and checks, on the emulator.

The worker is in this process, PyTorch's tensors are the emulator's memory, and times are scripted.
"""

import contextlib
import ctypes
import math
import os
import re
from unittest import mock

import pytest

from attntune.backends import libraries
from attntune.backends.libraries.library import COMMON_FEATURES, Library
from attntune.backends.space import load_checked_study
from attntune.gpu import cache
from attntune.gpu.memory import byte_span
from attntune.gpu.nvrtc import Build
from attntune.gpu.sources import shipped_tree
from attntune.measure import bench, compiler, gpu_worker, live
from attntune.measure.precompiler import Precompiler
from attntune.measure.timer import Race
from attntune.measure.torch_bridge import TorchBridge
from attntune.runtime.arrays import TYPE_NAMES
from attntune.search.options import Options, Progress
from attntune.search.tuner import run_tune
from attntune.store.records import Measurement
from tests.emulator import build as emulator_build
from tests.support import samples
from tests.support.pytorch import TorchOnCpu, arrays, torch

_ENTRY = """
#include <utility>
template <class... P>
void emu_spread(void (*kernel)(P...), void** values) {
  [&]<std::size_t... i>(std::index_sequence<i...>) {
    kernel(*static_cast<P*>(values[i])...);
  }(std::index_sequence_for<P...>());
}
extern "C" void emu_NAME(void* values) { emu_spread(NAME, static_cast<void**>(values)); }
extern "C" void emu_takes_pointers() {}
"""


def build_any_for_cpu(tree, spec):
    """Also a user's kernel, which has a parameter list of its own."""
    if not spec.epilogue:
        return emulator_build.build_for_cpu(tree, spec)
    entry = _ENTRY.replace("NAME", re.search(r"decltype\(::(\w+)", spec.epilogue)[1])

    def arguments_for(scratch):
        for name, text in tree.files_of(spec.file).items():
            if not (emulator_build.HERE / name).exists():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_text(text)
        head, _, tail = entry.partition("template")
        main = scratch / "main.cpp"
        main.write_text(f'{head}#include "cuda.hpp"\n#include "{spec.file}"\ntemplate{tail}')
        return ["-O1", f"-I{scratch}", *(f"-D{name}={value}" for name, value in spec.defines), main]

    identity = (tree.hash_of(spec.file), spec, entry)
    return Build(os.fsencode(emulator_build._library(identity, arguments_for)), "")


def plain_attention(q, k, v, causal=False, scale=None, dropout=0.0):
    """The output and the LSE, computed in fp32."""
    group = q.shape[2] // k.shape[2]
    keys, values = (x.float().repeat_interleave(group, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * (scale or q.shape[-1] ** -0.5)
    if causal:
        hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    weights = torch.nn.functional.dropout(scores.softmax(-1), dropout)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype), scores.logsumexp(-1)


class PlainLibrary(Library):
    """`change` alters its inputs, and `calls` has the results that each call asked for."""

    features = (*COMMON_FEATURES, "dropout", "deterministic")
    knobs = {"splits": (1, 2)}
    backward, modules, remedy, release = True, ("torch",), "install it", "1.0"

    def __init__(self, name, change=lambda q, k, v: (q, k, v), lse_offset=0.0):
        self.name, self.change, self.lse_offset, self.calls = name, change, lse_offset, []

    def version(self):
        return self.release

    def build(self, knobs, problem, arch):
        options = (problem.causal, problem.scale, problem.dropout or 0.0)
        return lambda q, k, v, **_: plain_attention(*self.change(q, k, v), *options)[0]

    def build_for_calls(self, knobs, problem, arch, results):
        def forward(q, k, v):
            self.calls.append(results)
            out, lse = plain_attention(q, k, v, problem.causal, problem.scale)
            out = out.contiguous().view(out.shape)  # a view, as SDPA's is
            return (out, lse + self.lse_offset)[: len(results)]

        def backward(q, k, v, out, lse, d_out):
            self.calls.append(results)
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in (q, k, v)]
                out, _ = plain_attention(*leaves, problem.causal, problem.scale)
                return torch.autograd.grad(out, leaves, d_out)

        return backward if "dq" in results else forward


def _host_tensor(bridge, array):
    view = array.view
    memory = (ctypes.c_char * byte_span(view)[1]).from_address(view.address)
    flat = torch.frombuffer(memory, dtype=getattr(torch, TYPE_NAMES[view.dtype]))
    return flat.as_strided(view.shape, view.strides)


class _LocalWorker:
    def __init__(self, make_host, *arguments):
        self._host = None if make_host is Precompiler else make_host(*arguments)

    def call(self, method, *arguments, timeout_s):
        if method is Precompiler.compile:
            return Measurement(config=arguments[0].config, outcome="ok")
        return self._host and method(self._host, *arguments)

    def stop(self):
        pass


class Lab:
    """`time_of` gives each candidate its time."""

    def __init__(self, device, folder):
        self.device, self.results = device, folder / "results"
        self.time_of = lambda candidate: 100.0
        self.installed()

    def installed(self, *present):
        libraries.LIBRARIES.clear()
        libraries.LIBRARIES.update({each.name: each for each in present})

    def race(self, captures, copies, protocol):
        for capture in captures:
            if hasattr(capture.__self__, "_bridge"):
                capture(1)
        return Race([samples.timing(self.time_of(each.__self__)) for each in captures], None)

    def runner(self):
        return contextlib.closing(live.LiveRunner(self.device, shipped_tree()))

    def tune(self, study, **options):
        loaded = load_checked_study(study)
        with self.runner() as runner:
            settings = Options(self.results, exhaustive=True, **options)
            return run_tune(loaded, [runner], settings, Progress()).folders[0]


def backend_of(candidate):
    """The name of a library or a Python backend, else "cuda" for a user's cubin, or "ours"."""
    if hasattr(candidate, "_config"):
        return candidate._config.family
    return (
        "cuda"
        if hasattr(getattr(getattr(candidate, "_program", 0), "plan", 0), "kinds")
        else "ours"
    )


@pytest.fixture
def lab(emulator, untuned, tmp_path, monkeypatch):
    for name, stand_in in (
        ("ExternalStream", mock.Mock()),
        ("stream", lambda _: contextlib.nullcontext()),
        ("device", lambda _: contextlib.nullcontext()),
        ("default_stream", mock.Mock()),
        ("set_device", mock.Mock()),
        ("CUDAGraph", mock.MagicMock()),
    ):
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(arrays.TORCH, "__class__", TorchOnCpu)
    monkeypatch.setattr(TorchBridge, "tensor", _host_tensor)
    monkeypatch.setattr(TorchBridge, "replayed", lambda _, call: call())
    monkeypatch.setattr(cache, "build", build_any_for_cpu)
    monkeypatch.setattr(emulator, "l2_bytes", 1)
    monkeypatch.setattr(type(emulator), "free_bytes", lambda _: 1 << 30)
    monkeypatch.setattr(live.LiveRunner, "bandwidth_gbs", lambda _: None)
    monkeypatch.setattr(live.LiveRunner, "control", lambda _: None)
    with mock.patch.dict(libraries.LIBRARIES):
        made = Lab(emulator, tmp_path)
        for module in (bench, gpu_worker):
            monkeypatch.setattr(module, "Monitor", mock.Mock())
            monkeypatch.setattr(module, "Timer", lambda *_: made)
        for module in (live, compiler):
            monkeypatch.setattr(module, "Worker", _LocalWorker)
        yield made
