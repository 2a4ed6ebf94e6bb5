"""`scaled_dot_product_attention` and `register_sdpa`, held to PyTorch's own function."""

import contextlib
import threading

import pytest

import attntune
from attntune.workloads import recording
from attntune.workloads.study import load_study
from tests.support.pytorch import DEVICE, randn, torch, torch_device
from tests.support.sdpa import F, assert_as_pytorchs, bound_before, calls, qkv, results_of, routing

pytestmark = pytest.mark.usefixtures(torch_device.__name__, calls.__name__)
FORWARD, BOTH = ["prefill"], ["prefill", "backward"]


@pytest.fixture(params=["direct", "registered"])
def sdpa(request):
    if request.param == "direct":
        yield attntune.scaled_dot_product_attention
    else:
        with attntune.register_sdpa():
            yield bound_before


@pytest.fixture
def registered():
    with attntune.register_sdpa():
        yield


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((40, 70), {}),
        ((40, 40), {"is_causal": True, "scale": 0.3}),
        ((40, 70), {"is_causal": True}),
        ((70, 40), {"is_causal": True}),
        ((1, 70), {}),
        ((1, 70), {"is_causal": True}),
        ((40, 40, 4, 2), {"enable_gqa": True}),
        ((40, 40, 4, 1), {}),
    ],
    ids=str,
)
def test_outputs_and_gradients(sdpa, calls, sizes, options):
    for _ in ("prepares the call", "finds it again"):
        assert_as_pytorchs(sdpa, qkv(*sizes), **options)
        assert_as_pytorchs(sdpa, qkv(*sizes, grad=True), **options)
        assert calls.ops() == FORWARD + BOTH


LAYOUTS = {
    "heads first": lambda: [randn(2, 2, 40, 64) for _ in "qkv"],
    "tokens first": lambda: [randn(40, 2, 2, 64).permute(1, 2, 0, 3) for _ in "qkv"],
    "packed": lambda: list(randn(2, 40, 3, 2, 64).permute(2, 0, 3, 1, 4)),
    "learned queries": lambda: [randn(1, 2, 40, 64).expand(2, -1, -1, -1), *qkv()[1:]],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_has_the_order_of_the_queries(registered, calls, layout, compiled):
    function = whole(lambda *x: bound_before(*x)) if compiled else bound_before
    for _ in range(2):
        tensors = [x.requires_grad_() for x in LAYOUTS[layout]()]
        out, *_ = assert_as_pytorchs(function, tensors)
        assert out.stride() == torch.empty_like(tensors[0]).stride()
        assert calls.ops() == BOTH


@pytest.mark.parametrize(
    "shapes",
    [
        [(40, 64)] * 3,
        [(3, 40, 64)] * 3,
        [(2, 3, 2, 40, 64)] * 3,
        [(2, 2, 40, 64), (1, 2, 50, 64), (50, 64)],
        [(2, 1, 40, 64), (2, 2, 50, 64), (2, 2, 50, 64)],
    ],
    ids=str,
)
def test_other_ranks_and_broadcasts(sdpa, calls, shapes):
    (out,) = assert_as_pytorchs(sdpa, [randn(*shape) for shape in shapes], is_causal=True)
    assert out.is_contiguous() and calls.ops() == FORWARD


def test_queries_with_a_stride_in_their_last_axis_and_narrower_values(calls):
    sdpa = attntune.scaled_dot_product_attention
    (out,) = assert_as_pytorchs(sdpa, [randn(2, 2, 64, 40).mT, *qkv()[1:]])
    assert out.is_contiguous()
    q, k, v = qkv()
    (out,) = assert_as_pytorchs(sdpa, [q, k, v[..., :32]])
    assert out.transpose(1, 2).is_contiguous() and calls.ops() == 2 * FORWARD


def test_autocast_casts_every_type_as_for_pytorchs_own(sdpa, calls):
    q, k, v = qkv()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = sdpa(q.float(), k.half().to(q.dtype).half(), v)
    assert torch.equal(out, sdpa(q, k.half().to(q.dtype), v)) and calls.ops() == 2 * FORWARD


def test_later_calls_of_another_type_are_not_examined(sdpa, calls, monkeypatch):
    wide = qkv(dtype=torch.float32)
    wanted = sdpa(*wide, is_causal=True, scale=0.3)
    calls.assert_left("torch.float32")
    with torch.autocast(DEVICE, torch.bfloat16):
        sdpa(*wide)
    assert calls.ops() == ["prefill"]
    monkeypatch.setattr(routing, "attend", None)
    assert torch.equal(sdpa(*wide, is_causal=True, scale=0.3), wanted)


def test_inference_mode_and_an_output_that_is_changed_in_place(sdpa, calls):
    with torch.inference_mode():
        assert_as_pytorchs(sdpa, qkv(33))
    with torch.no_grad():
        out = sdpa(*qkv(34))
    out += randn(1, grad=True)
    assert out.requires_grad and calls.ops() == 2 * FORWARD


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_dropped_alike(function):
    """The output is linear in v, so its gradient tells which weights the backward pass dropped."""
    q, k, v = qkv(grad=True)
    out = function(q, k, v)
    (d_v,) = torch.autograd.grad(out, v, out)
    square = out.float().square().sum()
    assert abs((d_v.float() * v).sum() / square - 1) < 0.01
    assert not torch.equal(out, function(q, k, v))


@pytest.mark.parametrize("how", ["eager", "checkpoint", "compiled", "compiled checkpoint"])
def test_dropout(registered, calls, how):
    def dropping(*tensors):
        return bound_before(*tensors, dropout_p=0.5)

    def checkpointed(*tensors):
        return torch.utils.checkpoint.checkpoint(dropping, *tensors, use_reentrant=False)

    function = checkpointed if "checkpoint" in how else dropping
    assert_dropped_alike(whole(function) if "compiled" in how else function)
    assert {problem.dropout for problem in calls.ours} == {0.5}


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_each_call_drops_other_weights_and_all_follow_the_seed(registered, calls, backend):
    def twice(*tensors):
        return [bound_before(*tensors, dropout_p=0.5) for _ in range(2)]

    function, tensors, results = whole(twice, backend) if backend else twice, qkv(grad=True), []
    for _ in range(2):
        torch.manual_seed(5)
        results.append(function(*tensors))
    assert all(map(torch.equal, *results)) and not torch.equal(*results[0])
    assert calls.ops() == 4 * FORWARD


def test_a_graph_leaves_to_pytorch_what_a_policy_or_a_budget_may_recompute(registered, calls):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    def contexts():
        return create_selective_checkpoint_contexts(lambda _, op, *a, **k: "flash" in op.name())

    def selective(*tensors):
        return checkpoint(bound_before, *tensors, use_reentrant=False, context_fn=contexts)

    results_of(whole(selective), qkv(grad=True))
    calls.assert_left("dispatch mode")
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        results_of(whole(lambda *x: bound_before(*x, dropout_p=0.5)), qkv(grad=True))
    calls.assert_left("memory budget")


def test_a_checkpoints_first_pass_goes_where_its_second_will(registered, calls):
    bound_before(*[randn(3, 40, 64)] * 3, dropout_p=0.5)
    calls.assert_left("not four-dimensional")


def reentrant(*tensors):
    def dropping(*tensors):
        return bound_before(*tensors, dropout_p=0.5)

    return torch.utils.checkpoint.checkpoint(dropping, *tensors, use_reentrant=True)


def test_a_block_that_ends_between_a_checkpoints_two_passes_raises(calls):
    with pytest.raises(ValueError, match="before the backward pass"), attntune.register_sdpa():
        first, _second = reentrant(*qkv(grad=True)), reentrant(*qkv(grad=True))
        first.sum().backward()
    calls.ops()
    bound_before(*qkv())
    assert not calls.ours


def test_a_block_with_no_pass_outstanding_ends_quietly(calls):
    with attntune.register_sdpa():
        reentrant(*qkv(grad=True)).sum().backward()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                bound_before(*qkv(), dropout_p=0.5)
    assert calls.ops() == FORWARD + BOTH + 2 * FORWARD
    with pytest.raises(KeyError), attntune.register_sdpa():
        reentrant(*qkv(grad=True))
        raise KeyError


def test_deterministic_algorithms(sdpa, calls):
    tensors = qkv(grad=True)
    results_of(sdpa, tensors)
    torch.use_deterministic_algorithms(True)
    try:
        results_of(sdpa, tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [problem.deterministic for problem in calls.ours] == [False, False, False, True]


def test_a_second_derivative_names_the_way_to_get_one(sdpa):
    def penalty(q, k, v):
        (d_q,) = torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True)
        return d_q.square().sum()

    with pytest.raises(ValueError, match=r"sdpa_kernel\(SDPBackend.MATH\)"):
        penalty(*qkv(grad=True)).backward()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        penalty(*qkv(grad=True)).backward()


def test_a_table_that_is_missing_is_an_error_and_no_fallback(sdpa, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNTUNE_TABLE", str(tmp_path / "none.json"))
    with pytest.raises(ValueError, match="no dispatch table"):
        sdpa(*qkv())


def test_a_registration_lasts_until_every_handle_is_removed_and_holds_in_all_threads(calls):
    def is_ours():
        thread = threading.Thread(target=bound_before, args=qkv())
        thread.start()
        thread.join()
        return bool(calls.ops())

    first = attntune.register_sdpa()
    with attntune.register_sdpa() as second:
        second.remove()
    assert is_ours()
    first.remove()
    assert not is_ours()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_and_exported_programs_keep_pytorchs_operator_and_run_ours(registered, calls):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v)

    tensors = tuple(qkv())
    exported = torch.export.export(Model(), tensors)
    traced = torch.jit.trace(lambda *x: attntune.scaled_dot_product_attention(*x), tensors)
    for graph in (exported.graph, exported.run_decompositions().graph, traced.graph):
        assert "attntune" not in str(graph).replace(attntune.__path__[0], "")
    calls.ops()
    for program in (exported.module(), traced, torch.jit.script(Model())):
        assert_as_pytorchs(program, qkv())
        assert calls.ops() == FORWARD


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_one_graph_serves_all_lengths(sdpa, calls, mode):
    def model(q, k, v):
        return sdpa(q, k, v, is_causal=True, scale=q.shape[3] ** -0.5, enable_gqa=True)

    compiled, grad = whole(model, dynamic=True), mode is contextlib.nullcontext
    torch._dynamo.utils.counters.clear()
    for length in (40, 50):
        with mode():
            tensors = qkv(length, length + 7, heads=4, grad=grad)
            assert_as_pytorchs(
                lambda *x, **_: compiled(*x), tensors, is_causal=True, enable_gqa=True
            )
        assert calls.ops() == (BOTH if grad else FORWARD)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_graph_has_pytorchs_own_for_what_is_not_ours(sdpa, calls):
    tensors = qkv(dtype=torch.float32)
    torch.testing.assert_close(whole(lambda *x: sdpa(*x))(*tensors), bound_before(*tensors))
    calls.assert_left("torch.float32")


def test_a_call_that_the_compiler_leaves_to_run_eagerly(registered, calls):
    skipped = torch.compiler.disable(lambda *x: bound_before(*x), recursive=False)
    torch._dynamo.utils.counters.clear()
    assert_as_pytorchs(torch.compile(lambda *x: skipped(*x), backend="eager"), qkv())
    assert calls.ops() == FORWARD
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 0


def test_the_compilers_cache_keeps_graphs_with_and_without_us_apart(calls, tmp_path, monkeypatch):
    def is_ours():
        torch.compiler.reset()
        assert_as_pytorchs(whole(lambda *x: bound_before(*x), "inductor"), qkv())
        return bool(calls.ops())

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counts = torch._dynamo.utils.counters
    counts.clear()
    for _ in ("fills the cache", "reads it"):
        assert not is_ours()
        with attntune.register_sdpa():
            assert is_ours()
    assert counts["aot_autograd"]["autograd_cache_hit"] == 2


def test_a_recording_has_every_call_of_a_program(registered, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNTUNE_RECORD", str(tmp_path / "study.toml"))
    layer = torch.nn.MultiheadAttention(192, 3, device=DEVICE, dtype=torch.bfloat16)
    x = randn(37, 2, 192)
    for _ in range(3):
        layer(x, x, x, need_weights=False)[0].sum().backward()
    recording.active_recorder().save()
    found = {case.problem.label: case.weight for case in load_study(tmp_path / "study.toml").cases}
    assert found == {"bf16-b2-s37-h3-d64-full": 3, "backward-bf16-b2-s37-h3-d64-full": 3}
