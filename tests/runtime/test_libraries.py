"""attention() with tensors from PyTorch, CuPy and other producers."""

from types import SimpleNamespace

import numpy as np
import pytest

import attntune
from tests.support import gpu, oracle, samples

pytestmark = [pytest.mark.gpu, pytest.mark.large]

PROBLEM = samples.problem(dtype="fp16", causal=True, batch=2, heads=4, kv_heads=2, seqlen=300)
INPUTS = oracle.gaussian_qkv(PROBLEM)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def tensors(torch):
    return [torch.from_numpy(x).cuda() for x in INPUTS]


def foreign(x):
    return SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)


def assert_right(out, lse=None):
    oracle.assert_right(out, lse, *INPUTS, causal=True)


def test_pytorch_in_gives_pytorch_out_and_allocates_nothing_else(torch, tensors):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = attntune.attention(q, k, v, causal=True, return_lse=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + lse.nbytes + 1024
    assert (out.dtype, lse.dtype, out.device) == (torch.float16, torch.float32, q.device)
    assert_right(out.cpu().numpy(), lse.cpu().numpy())


@pytest.mark.hopper
def test_eight_bit_calls_from_pytorch_replay_in_a_graph(torch, tensors):
    narrow = [(16 * x).to(torch.float8_e4m3fn) for x in tensors]
    scales = {"q_scale": 1 / 16, "k_scale": torch.full((2, 2), 1 / 16, device="cuda")}

    def calls():
        yield attntune.attention(*tensors, causal=True, quantize="int8")
        for dtype in (None, torch.float16, torch.float8_e4m3fn):
            yield attntune.attention(*narrow, causal=True, out_dtype=dtype, **scales)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = list(calls())
    graph.replay()
    types = [torch.float16, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
    assert [out.dtype for out in outs] == types
    expected = oracle.attend(*INPUTS, causal=True)[0]
    for out, again, unit in zip(outs, calls(), (1, 16, 16, 16), strict=True):
        assert torch.equal(out.float(), again.float())
        error = out.float().cpu().numpy() / unit - expected
        assert np.linalg.norm(error) < 0.07 * np.linalg.norm(expected)


@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_work_goes_on_the_right_stream(torch, tensors, named):
    q, k, v = tensors
    late = torch.zeros((*q.shape, 2), dtype=q.dtype, device=q.device)[..., 0]
    attntune.attention(late, k, v, causal=True)
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late.copy_(q)
        out = None if named else attntune.attention(late, k, v, causal=True)
    if named:
        out = attntune.attention(late, k, v, causal=True, stream=side)
    torch.cuda.synchronize()
    assert_right(out.cpu().numpy())


@pytest.mark.hopper
def test_graphs_from_one_stream_replay_at_once(torch, device):
    problem = samples.problem(causal=True, batch=1, heads=50, seqlen=1500)
    config = samples.config(problem, tile_order="dynamic")
    table = samples.table([samples.entry(problem, config)], device.kind)
    jobs = []
    for _ in range(2):
        x = torch.randn(problem.q_shape, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = attntune.attention(x, x, x, causal=True, table=table)
        jobs.append((x, graph, out, torch.cuda.Stream()))
    for _ in range(10):
        for x, _, out, _ in jobs:
            x.normal_()
            out.fill_(torch.nan)
        torch.cuda.synchronize()
        for _, graph, _, stream in jobs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for x, _, out, _ in jobs:
            assert torch.equal(out, attntune.attention(x, x, x, causal=True, table=table))


def test_pytorch_tensors_that_cannot_be_taken(torch, tensors):
    q, k, v = tensors
    attntune.attention(q, k, v)  # so that the rest meet a prepared call of their shape
    for bad, words in (
        (q.cpu(), "not in the memory of an NVIDIA GPU"),
        (q.float(), "Convert it to fp16 or bf16"),
        (q.to(torch.int16), "Convert it to fp16 or bf16"),
        (q.cpu().requires_grad_(), "not in the memory of an NVIDIA GPU"),
        (q[0], r"\[batch, q_len, heads, dim\]"),
    ):
        with pytest.raises(ValueError, match=words):
            attntune.attention(bad, k, v)
    with pytest.raises(ValueError, match="up to 256, not 640"):
        attntune.attention(*(x.repeat(1, 1, 1, 10) for x in tensors))


def test_the_output_takes_the_head_dim_of_v(tensors):
    q, k, v = tensors
    out = attntune.attention(q, k, v[..., :40], causal=True)
    oracle.assert_right(out.cpu().numpy(), None, *INPUTS[:2], INPUTS[2][..., :40], causal=True)


@pytest.mark.parametrize("producer", ["pytorch", "dlpack"])
def test_an_fp8_cache_decoded_in_two_halves_and_merged(torch, producer):
    q = torch.from_numpy(INPUTS[0][:, -1:]).cuda()
    k, v = (torch.from_numpy(x).cuda().to(torch.float8_e4m3fn) for x in INPUTS[1:])
    lengths = torch.full((2,), 150, dtype=torch.int32, device="cuda")
    states = []
    for half in (slice(150), slice(150, None)):
        caches = [x[:, half] if producer == "pytorch" else foreign(x[:, half]) for x in (k, v)]
        states.append(attntune.paged_attention(q, *caches, None, lengths, return_lse=True))
    out, lse = attntune.merge_states(*map(torch.stack, zip(*states, strict=True)))
    oracle.assert_right(*(x.cpu().numpy() for x in (out, lse, q, k.half(), v.half())))


def test_a_large_workspace_is_pytorchs_and_is_given_back_even_in_a_graph(torch, monkeypatch):
    monkeypatch.setattr("attntune.gpu.counters._WORKSPACE_BYTES", 0)
    inputs = oracle.gaussian_qkv(samples.problem(dtype="fp16", seqlen=1, kv_len=20_000))
    q, k, v = (torch.from_numpy(x).cuda() for x in inputs)
    lengths = torch.full((1,), 20_000, dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    eager = attntune.paged_attention(q, k, v, None, lengths).cpu()
    assert torch.cuda.max_memory_allocated() > before + 4096
    assert torch.cuda.memory_allocated() == before
    oracle.assert_right(eager.numpy(), None, *inputs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attntune.paged_attention(q, k, v, None, lengths)
    graph.replay()
    assert torch.equal(out.cpu(), eager)


def test_tensors_on_a_gpu_that_is_not_the_current_one(torch, tensors):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    out = attntune.attention(*(x.to("cuda:1") for x in tensors), causal=True)
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    assert_right(out.cpu().numpy())


def test_a_workspace_is_taken_on_the_tensors_gpu_whichever_is_current(torch, monkeypatch):
    from attntune.integrations.pytorch.arrays import TORCH

    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
    owner, address = TORCH.borrow(1000, 0, 0)
    assert (owner.device.index, owner.data_ptr()) == (0, address)


def test_cupy_in_gives_cupy_out():
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    q, k, v = (cupy.asarray(x) for x in INPUTS)
    k = cupy.asarray(INPUTS[1][:, ::-1].copy())[:, ::-1]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out, lse = attntune.attention(q, k, v, causal=True, return_lse=True)
        stream.synchronize()
    assert isinstance(out, cupy.ndarray)
    assert_right(out.get(), lse.get())


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("handle", [None, 0, 1, 2], ids=["own", "null", "legacy", "per-thread"])
def test_any_stream_may_be_named_with_either_library(torch, tensors, handle):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    arrays, own = [cupy.asarray(x) for x in INPUTS], cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    options = {"causal": True, "stream": own if handle is None else handle}
    outs = [attntune.attention(*each, **options) for each in (tensors, arrays)]
    outs.append(attntune.attention(tensors[0].requires_grad_(), *tensors[1:], **options).detach())
    torch.cuda.synchronize()
    for out in outs:
        assert_right(cupy.from_dlpack(out).get())


def test_any_dlpack_producer(torch, tensors):
    out = torch.empty_like(tensors[0])
    attntune.attention(*map(foreign, tensors), causal=True, out=foreign(out))
    assert_right(out.cpu().numpy())


def test_any_array_interface_producer(device):
    arrays = [gpu.upload(x) for x in (*INPUTS, np.zeros_like(INPUTS[0]))]
    q, k, v, out = (
        SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | {"stream": 2})
        for x in arrays
    )
    returned, lse = attntune.attention(q, k, v, causal=True, out=out, return_lse=True)
    assert returned is out
    assert lse.__cuda_array_interface__["shape"] == PROBLEM.lse_shape
    assert_right(gpu.download(arrays[3]), gpu.download(lse))
    with pytest.raises(ValueError, match="Pass out="):
        attntune.attention(q, k, v)
