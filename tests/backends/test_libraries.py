"""Libraries as candidates: from the confirming race, by the table, to `attention()`."""

import logging
from dataclasses import replace

import pytest

import attntune
from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.backends.libraries.sdpa import Cudnn, FlashAttention2
from attntune.dispatch.table import choose
from attntune.errors import InputError
from attntune.export.table import stored_table
from attntune.problem import FEATURES, Feature
from attntune.runtime.call import Call
from attntune.runtime.execute import forward
from tests.support import samples
from tests.support.backends import PlainLibrary, backend_of, lab, plain_attention, torch  # noqa: F401
from tests.support.cli import invoke
from tests.support.pytorch import arrays, assert_trained_right

# ruff: noqa: F811
STUDY = """
families = {families}
[space.prefill_mma]
{knobs}
[[workload]]
dtype = "bf16"
seqlen = 40
heads = 2
head_dim = 64
causal = true
{more}
"""
PROBLEM = samples.problem(batch=1, seqlen=40, heads=2, head_dim=64, causal=True)


def study(folder, families='["prefill_mma", "libraries"]', more=""):
    first = samples.config(PROBLEM, "prefill_mma")
    knobs = "\n".join(f'{name} = "{value}"' for name, value in first.knobs.items())
    return samples.write_study(folder, STUDY.format(families=families, knobs=knobs, more=more))


def tensors(seqlen=40, grad=False):
    generator = torch.Generator().manual_seed(0)
    shape = (1, seqlen, 2, 64)
    return [torch.randn(shape, generator=generator).bfloat16().requires_grad_(grad) for _ in "qkv"]


@pytest.fixture
def library(lab):
    lab.installed(made := PlainLibrary("plain"))
    lab.time_of = lambda candidate: 50 if backend_of(candidate) == "plain" else 100
    return made


def test_the_drop_in_follows_the_table_to_a_library_that_calls_pytorchs_own(
    lab, library, tmp_path, monkeypatch
):
    from attntune.integrations import support

    def attend(q, k, v):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(*by_head, is_causal=True).transpose(1, 2)

    lab.tune(study(tmp_path))
    expected, callers = attend(*tensors()), []
    library.build_for_calls = lambda *_: lambda **qkv: callers.append(1) or attend(**qkv)
    monkeypatch.setenv("ATTNTUNE_TABLE", str(lab.results))
    monkeypatch.setattr(support, "KERNEL_DEVICE", "cpu")
    support.why_unsupported.cache_clear()
    with attntune.register_sdpa():
        assert all(torch.equal(attend(*tensors()), expected) for _ in range(2))
    assert len(callers) == 2


def test_a_library_takes_just_the_calls_that_it_was_checked_on(lab, library, tmp_path, capsys):
    (result,) = lab.tune(study(tmp_path)).read().problems
    assert (result.library.config.family, result.peers[0].timing.time_us) == ("plain", 50)
    (entry,) = stored_table(lab.results).entries
    assert (entry.config.family, entry.preferred[0].serves) == ("prefill_mma", ("out", "lse"))
    table = attntune.DispatchTable.load(lab.results)

    def runs_library(q, k, v, scale=None, table=table, **options):
        library.calls.clear()
        found = attntune.attention(q, k, v, causal=True, scale=scale, table=table, **options)
        out = found[0] if isinstance(found, tuple) else found
        expected = plain_attention(q, k, v, True, scale)[0]
        assert out.is_contiguous() and (out - expected).abs().max() < 0.04
        return bool(library.calls)

    q, k, v = tensors()
    by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    unaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    assert runs_library(q, k, v) and runs_library(q, k, v)
    assert runs_library(q, k, v, scale=0.125) and runs_library(q, k, v, return_lse=True)
    assert runs_library(q, *by_head[1:]) and runs_library(q, k, v, stream=0)
    assert not runs_library(*tensors(39)) and not runs_library(q, k, v, scale=0.2)
    assert not runs_library(by_head[0], k, v) and not runs_library(unaligned, k, v)
    assert not runs_library(q, k, v, out=torch.empty_like(q))
    assert not runs_library(q, k[:, :, :1].expand_as(k), v)
    assert not runs_library(q, k, v, table=attntune.DispatchTable.load(lab.results, strict=True))

    leaves, d_out = tensors(grad=True), q.flip(1)
    with torch.no_grad():
        frozen = attntune.attention(q, k, v, causal=True, table=table)
    assert frozen.add_(leaves[0]).requires_grad
    library.calls.clear()
    out = attntune.attention(*leaves, causal=True, table=table)
    gradients = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, d_out), strict=True))
    assert library.calls == [("out", "lse")]
    assert_trained_right({"out": out, **gradients}, *leaves, d_out, causal=True)

    library.calls.clear()
    call = Call({"q": q, "k": k, "v": v}, table=table, causal=True)
    as_in_a_model = {name: x.transpose(1, 2) for name, x in call.tensors.items()}
    assert torch.equal(
        forward(arrays.TORCH, call._replace(tensors=as_in_a_model, heads_first=True)), out
    )
    assert library.calls == [("out",)]

    compiled = torch.compile(attntune.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, k, v, causal=True, table=table), out)

    gpu = ("--gpu", lab.device.kind.name)
    _, output, _ = invoke(capsys, "lookup", tmp_path / "study.toml", "--results", lab.results, *gpu)
    assert "for PyTorch tensors" in output and "all other calls, and C++" in output
    _, _, said = invoke(capsys, "export", "--results", lab.results, "--out", tmp_path / "t.json")
    assert "1 of the entries prefer plain" in said


def test_another_version_is_passed_over_with_a_warning(lab, library, tmp_path, caplog):
    lab.tune(study(tmp_path))
    library.release, library.calls = "2.0", []
    with caplog.at_level(logging.WARNING, "attntune"):
        attntune.attention(*tensors(), causal=True, table=lab.results)
    assert not library.calls and "was tuned as 1.0, and is 2.0" in caplog.text


def test_a_wrong_lse_is_never_asked_for(lab, library, tmp_path):
    library.lse_offset = 0.5
    lab.tune(study(tmp_path))
    library.calls.clear()
    attntune.attention(*tensors(), causal=True, table=lab.results)
    attntune.attention(*tensors(grad=True), causal=True, table=lab.results)
    assert library.calls == [("out",)]


@pytest.mark.parametrize(
    ("changes", "library_us"),
    [({"families": '["prefill_mma"]'}, 50), ({}, 99.5), ({"more": "page_size = 16"}, 50)],
    ids=["not-listed", "a-tie", "lengths-on-the-gpu"],
)
def test_a_peer_that_is_raced_and_gets_no_entry(lab, library, tmp_path, changes, library_us):
    library.takes_pages = lambda _: False
    lab.time_of = lambda candidate: library_us if backend_of(candidate) == "plain" else 100
    (result,) = lab.tune(study(tmp_path, **changes)).read().problems
    assert result.peers[0].timing and result.library is None
    assert stored_table(lab.results).entries[0].preferred is None


def test_an_entry_outlasts_a_run_without_its_library_but_not_a_lost_race(lab, library, tmp_path):
    lab.tune(study(tmp_path))
    lab.installed()
    lab.tune(study(tmp_path))
    assert stored_table(lab.results).entries[0].preferred[0].config.family == "plain"
    lab.installed(library)
    lab.time_of = lambda _: 100
    lab.tune(study(tmp_path))
    assert stored_table(lab.results).entries[0].preferred is None


def test_a_library_can_win_the_backward_pass(lab, library, tmp_path):
    first = samples.config(replace(PROBLEM, op="backward"), "backward_mma")
    knobs = "\n".join(f'{name} = "{value}"' for name, value in first.knobs.items())
    text = STUDY.replace("prefill_mma", "backward_mma")
    text = text.format(families='["backward_mma", "plain"]', knobs=knobs, more='op = "backward"')
    lab.tune(samples.write_study(tmp_path, text))
    leaves, d_out = tensors(grad=True), tensors()[0].flip(1)
    library.calls.clear()
    out = attntune.attention(*leaves, causal=True, table=lab.results)
    gradients = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, d_out), strict=True))
    assert library.calls == [("dq", "dk", "dv")]
    assert_trained_right(gradients, *leaves, d_out, causal=True)


@pytest.mark.parametrize("kind", [Cudnn, FlashAttention2])
@pytest.mark.parametrize("results", [("out",), ("out", "lse"), ("dq", "dk", "dv")])
def test_pytorchs_operators_take_what_they_are_given(kind, results):
    """Tensors without memory still go through each operator's schema and shape rules."""
    library = kind()
    library.module = torch
    p = replace(PROBLEM, op="backward" if "dq" in results else "prefill", heads=4)
    shapes = {
        "q": p.q_shape,
        "k": p.k_shape,
        "v": p.v_shape,
        "out": p.out_shape,
        "lse": p.lse_shape,
    }
    given = {n: torch.empty(s, dtype=torch.bfloat16, device="meta") for n, s in shapes.items()}
    given |= {"lse": given["lse"].float(), "d_out": given["out"]}
    function = library.build_for_calls(library.knobs_of(library.configs()[0]), p, "sm_90", results)
    found = function(**{n: given[n] for n in (given if "dq" in results else "qkv")})
    found = [found] if len(results) == 1 else found
    assert [x.shape for x in found] == [shapes[name.removeprefix("d")] for name in results]


def test_a_new_feature_is_refused_everywhere(monkeypatch):
    monkeypatch.setitem(FEATURES, "novel", Feature("novel", "a novelty"))
    monkeypatch.setattr(type(PROBLEM), "novel", True, raising=False)
    for backend in (*registry.families_for(PROBLEM), *LIBRARIES.values()):
        assert backend.why_not_taken(PROBLEM, "sm_90").endswith("does not support a novelty")
    with pytest.raises(InputError, match="does not support a novelty"):
        choose(samples.table([]), PROBLEM, samples.H100)


def test_flashmla_refuses_a_cache_whose_values_are_not_in_its_keys():
    sizes = {"heads": 16, "kv_heads": 1, "head_dim": 576, "head_dim_v": 512, "page_size": 64}
    problem = samples.problem(op="decode", seqlen=1, kv_len=512, **sizes)
    assert "only latent attention" in LIBRARIES["flashmla"].why_not_taken(problem, "sm_90")
