"""Problems with a mask or a bias, in the tuner's check and in a race."""

import warnings

import numpy as np
import pytest

import attntune
from attntune.backends.libraries import LIBRARIES
from attntune.backends.libraries.flash_attention import FlashAttention4
from attntune.backends.libraries.flex import FlexAttention
from attntune.backends.libraries.sdpa import MemoryEfficient
from attntune.dispatch.table import choose
from attntune.errors import BackendError
from attntune.gpu.memory import Array
from attntune.gpu.sources import shipped_tree
from attntune.gpu.stream import Stream
from attntune.measure.candidates import ApiCandidate, ProgramCandidate
from attntune.measure.compiler import compile_config
from attntune.measure.function_candidates import LibraryCandidate
from attntune.measure.op_classes import fixture_for
from attntune.workloads.keys import problem_of
from tests.support import gpu, gradients, samples
from tests.support.backends import lab, torch  # noqa: F401
from tests.support.marks import on_gpu

# ruff: noqa: F811
BOTH = {"mask": "documents(3)", "bias": "1,h,q,k", "bias_grad": True}


def fixture_of(device, monkeypatch, **keys):
    sizes = {"dtype": "bf16", "batch": 2, "seqlen": 70, "kv_len": 90, "head_dim": 64}
    monkeypatch.setattr(device, "l2_bytes", 1)  # one input copy is enough here
    return fixture_for(device, problem_of(sizes | {"heads": 2, "kv_heads": 1} | keys), Stream())


def bias_of(fixture):
    """Its rows are padded."""
    bias = fixture.extras["bias"]
    padded = bias.view._replace(shape=(*bias.view.shape[:3], bias.view.strides[2]))
    return gpu.download(Array(bias.buffer, padded))[..., : fixture.problem.kv_len]


def test_the_reference_matches_float64(device, monkeypatch):
    fixture = fixture_of(device, monkeypatch, op="backward", causal=True, softcap=3.0, **BOTH)
    own = {"mask": gpu.download(fixture.extras["mask"]), "bias": bias_of(fixture)}
    for exam in fixture._exams:
        inputs = map(gpu.download, (*exam.expected[:3], exam.expected.d_out))
        expected = gradients.differentiate(*inputs, causal=True, softcap=3.0, **own)
        for name in ("lse", "dq", "dk", "dv", "d_bias"):
            found = gpu.download(getattr(exam.expected, name))
            np.testing.assert_allclose(found, getattr(expected, name), atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "keys",
    [
        {"mask": "blocks(0.5, 16)"},
        {"op": "backward"} | BOTH,
        on_gpu({"mask": "padding(0.3)", "bias": "b,1,1,k", "fp32_bias": True, "dtype": "fp16"}),
        on_gpu({"op": "backward", "deterministic": True, "dropout": 0.2} | BOTH),
    ],
)
def test_a_problem_passes_as_a_program_and_through_the_call(device, monkeypatch, keys):
    fixture, table = fixture_of(device, monkeypatch, **keys), samples.table([], device.kind)
    config = choose(table, fixture.problem, device.kind).config
    program = compile_config(shipped_tree(), config, fixture.problem, device.kind.arch).program
    for candidate in (ProgramCandidate(fixture, program), ApiCandidate(fixture, table)):
        assert candidate.check().complaint is None


def test_a_single_wrong_key_at_a_masks_edge_fails(device, monkeypatch):
    fixture = fixture_of(device, monkeypatch, mask="documents(3)", seqlen=40, kv_len=1500)
    keep = gpu.download(fixture.extras["mask"])
    leaky = attntune.BlockMask.from_dense(gpu.upload(keep | np.roll(keep, -1, 3)))
    gpu.synchronize()
    fixture.extras |= {name: Array(x.buffer, x.view) for name, x in leaky._tensors.items()}
    del fixture._exams[0]  # among more keys, Gaussian inputs would let it pass
    verdict = ApiCandidate(fixture, samples.table([], device.kind)).check()
    assert "peaked" in verdict.complaint and verdict.relative_error > 0.3


def test_a_wrong_gradient_of_the_bias_fails(device, monkeypatch):
    fixture = fixture_of(device, monkeypatch, op="backward", **BOTH)
    candidate = ApiCandidate(fixture, samples.table([], device.kind))

    def run(operands):
        candidate.run(operands)
        gpu.synchronize()
        start = operands.d_bias.view.address - operands.d_bias.buffer.address
        operands.d_bias.buffer.write(np.float32(9).tobytes(), start + 400)

    assert "d_bias error" in fixture.check(run).complaint


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("flex", {"mask": "neighbourhood(10, 3)", "window": (30, 9), "softcap": 3.0}),
        ("flex", {"mask": "documents(3)", "causal": True, "bias": "1,h,1,k"}),
        ("flex", {"bias": "b,1,q,k", "heads": 1}),
        ("flex", {"bias": "1,1,1,1"}),
        ("flex", {"head_dim": 512, "seqlen": 40, "kv_len": 40, "causal": True}),
        ("sdpa_efficient", {"mask": "padding(0.5)"}),
        ("sdpa_efficient", {"head_dim": 512, "seqlen": 40, "kv_len": 40, "causal": True}),
        ("sdpa_efficient", {"mask": "prefix(9)", "causal": True, "bias": "1,h,q,k"}),
        ("sdpa_efficient", {"op": "backward", "bias": "1,h,q,k", "bias_grad": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_peers_compute_the_same_and_take_no_calls(lab, monkeypatch, name, keys):
    """On the CPU, FlexAttention runs uncompiled, and SDPA on its plain kernel."""
    library = {"flex": FlexAttention, "sdpa_efficient": MemoryEfficient}[name]()
    library.module, library._choice = torch, "MATH"
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    fixture = fixture_of(lab.device, monkeypatch, **keys)
    assert library.why_not_taken(fixture.problem, "sm_90") is None
    verdict = LibraryCandidate(fixture, library, library.configs()[0]).check()
    assert verdict.complaint is None and not verdict.serves


def test_flex_asks_for_flash_attention_4_only_where_that_is_installed(lab, monkeypatch):
    library, asked = FlexAttention(), []
    library.module = torch

    def compiled(q, *_, kernel_options=None, **__):
        asked.append(kernel_options)
        return q

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    fixture = fixture_of(lab.device, monkeypatch, bias="1,h,q,k")
    configs = {library.label(config): config for config in library.configs()}
    monkeypatch.setattr(FlashAttention4, "_installed", None)
    with pytest.raises(BackendError, match="FlashAttention-4 is not installed; run `pip"):
        LibraryCandidate(fixture, library, configs["flex-fa4"])
    monkeypatch.setattr(FlashAttention4, "_installed", "flash_attn.cute")
    for label in ("flex", "flex-fa4"):
        LibraryCandidate(fixture, library, configs[label])
    assert asked == [None, {"BACKEND": "FLASH"}]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("No available kernel. Aborting execution.", "a warning"),
        ("No valid triton configs.", "No valid triton configs"),
    ],
)
def test_only_sdpa_gives_its_reason_to_refuse_as_a_warning(lab, monkeypatch, error, reason):
    def build(*_):
        warnings.warn("a warning", stacklevel=1)
        raise RuntimeError(error)

    library = FlexAttention()
    monkeypatch.setattr(library, "build", build)
    with pytest.raises(BackendError, match=reason):
        LibraryCandidate(fixture_of(lab.device, monkeypatch), library, library.configs()[0])


@pytest.mark.hopper
def test_flex_runs_head_dim_512_with_each_tile_that_it_is_given(device, monkeypatch):
    library = LIBRARIES["flex"]
    if library.why_missing:
        pytest.skip(library.why_missing)
    fixture = fixture_of(device, monkeypatch, head_dim=512, seqlen=256, kv_len=256, causal=True)
    configs = {library.label(config): config for config in library.configs()}
    for label in ("flex-key_tile32", "flex-key_tile64"):
        assert library.why_not_legal(configs[label], fixture.problem, "sm_90") is None
        assert LibraryCandidate(fixture, library, configs[label]).check().complaint is None


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["flex", "sdpa_efficient", "cudnn"])
@pytest.mark.parametrize("op", ["prefill", "backward"])
def test_the_peers_run_on_a_gpu(device, monkeypatch, name, op):
    library = LIBRARIES[name]
    if library.why_missing:
        pytest.skip(library.why_missing)
    keys = {"op": op, "seqlen": 256, "kv_len": 256, "causal": True, "mask": "documents(3)"}
    candidate = LibraryCandidate(
        fixture_of(device, monkeypatch, **keys), library, library.configs()[0]
    )
    assert candidate.check().complaint is None
    candidate.capture(2)()
    gpu.synchronize()
