import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attntune
from attntune.dispatch.resolve import resolve_table
from attntune.gpu.counters import counter_pool
from attntune.gpu.stream import Graph, Stream
from tests.support import gpu, oracle, samples
from tests.support.served import Served

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

PROBLEM = samples.problem(causal=True, batch=12, heads=16, kv_heads=1, seqlen=260)


class Job:
    """A call whose tiles come from a counter, and whose right result is known."""

    def __init__(self, device, seed):
        config = samples.config(PROBLEM, tile_order="dynamic")
        self.table = samples.table([samples.entry(PROBLEM, config)], device.kind)
        q, k, v = oracle.gaussian_qkv(PROBLEM)
        self.q = gpu.Mirror(oracle.gaussian(q.shape, "bf16", seed))
        self.host_kv, self.kv = (k, v), (gpu.upload(k), gpu.upload(v))
        self.out = gpu.Mirror(gpu.nans(q.shape, "bf16"))

    def enqueue(self, stream, table=None):
        options = {"causal": True, "stream": stream.handle, "table": table or self.table}
        attntune.attention(self.q.twin(), *self.kv, out=self.out.twin(), **options)

    def expected_bytes(self):
        return gpu.run(self.q.host, *self.host_kv, causal=True, table=self.table)[0].tobytes()


def test_a_graph_captured_at_the_first_call_follows_new_inputs(device):
    job, stream = Job(device, 1), Stream()
    graph = Graph(stream, lambda: job.enqueue(stream))
    for seed in (2, 3):
        job.q.host[...] = oracle.gaussian(PROBLEM.q_shape, "bf16", seed)
        job.q.push()
        graph.replay()
        assert job.out.pull().tobytes() == job.expected_bytes()
    oracle.assert_right(job.out.host, None, job.q.host, *job.host_kv, causal=True)


def test_threads_and_streams_share_one_prepared_call(device):
    jobs = [Job(device, seed) for seed in range(4)]
    streams = [Stream() for _ in jobs]

    def hammer(job, stream):  # on a thread that has no current GPU
        for _ in range(10):
            job.enqueue(stream, jobs[0].table)

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(hammer, jobs, streams))
    assert all(job.out.pull().tobytes() == job.expected_bytes() for job in jobs)


SKEWED, EVEN = [(1, 9000), (1, 3), (1, 700), (1, 0)], [(1, 2500)] * 4


class Server:
    """Tensors on the GPU that stay in place while their contents change, as under a graph."""

    def __init__(self, case):
        self.named = case.lay_out(table_width=600)
        self._case, self._mirrors = case, {}
        for name, value in self.named.items():
            if isinstance(value, np.ndarray):
                room = np.resize(value, (700, *value.shape[1:])) if "cache" in name else value
                self._mirrors[name] = gpu.Mirror(room)

    def enqueue(self, stream):
        twins = {name: mirror.twin() for name, mirror in self._mirrors.items()}
        attntune.paged_attention(**self.named | twins, stream=stream.handle)

    def hold(self, case):
        self._case = case
        for name, value in case.lay_out(table_width=600).items():
            if name in self._mirrors:
                self._mirrors[name].host[: len(value)] = value
                self._mirrors[name].push()

    def assert_right(self):
        self._case.assert_right(self._mirrors["out"].pull(), None)


@pytest.mark.parametrize("name", ["decode-paged", "wgmma-paged"])
def test_one_graph_follows_new_lengths_and_page_tables(device, monkeypatch, name):
    cases = [Served(device, monkeypatch, name, lengths) for lengths in (EVEN, SKEWED, EVEN)]
    server, stream = Server(cases[0]), Stream()
    graph = Graph(stream, lambda: server.enqueue(stream))
    for case in cases:
        server.hold(case)
        graph.replay()
        server.assert_right()


@pytest.mark.parametrize("captured", [False, True], ids=["streams", "graphs"])
def test_two_decodes_run_at_once(device, monkeypatch, captured):
    servers = [Server(Served(device, monkeypatch, "decode-paged", n)) for n in (EVEN, SKEWED)]
    launches = [functools.partial(server.enqueue, Stream()) for server in servers]
    if captured:
        launches = [Graph(launch.args[0], launch).replay for launch in launches]
    for launch in launches * 50:
        launch()
    for server in servers:
        server.assert_right()


def test_a_graphs_counters_serve_others_once_it_is_gone_and_not_before(device):
    pool, stream, addresses = counter_pool(device), Stream(), []
    job = Job(device, 1)

    def enqueue():
        job.enqueue(stream)
        addresses.append(pool.for_launch(stream.handle, 4000)[0])

    kept = Graph(stream, enqueue)
    for _ in range(200):
        Graph(stream, enqueue).replay()
        stream.synchronize()
    assert addresses[0] not in addresses[1:]
    assert len(set(addresses)) < 50  # the driver takes a moment to report that a graph is gone
    kept.replay()
    assert job.out.pull().tobytes() == job.expected_bytes()


def test_the_table_in_the_environment_decides_and_is_read_again_when_it_changes(
    device, tmp_path, monkeypatch
):
    problem, path = samples.problem(), tmp_path / "dispatch.json"
    monkeypatch.setenv("ATTNTUNE_TABLE", str(path))
    inputs = oracle.gaussian_qkv(problem)
    for knobs in ({"query_tile": 256, "key_tile": 64, "stages": 4}, {}):
        config = samples.config(problem, **knobs)
        path.write_text(
            samples.table_file([samples.entry(problem, config)], device.kind).model_dump_json()
        )
        oracle.assert_right(*gpu.run(*inputs), *inputs)
        assert list(resolve_table(None)._plans.values())[-1].choice.config == config


@pytest.mark.large
def test_a_call_loads_no_heavy_library():
    script = """
import sys, attntune
from attntune.gpu.device import open_device
from attntune.gpu.memory import Array
q, out = (Array.empty(open_device(0), (1, 8, 1, 64), "bf16") for _ in range(2))
attntune.attention(q, q, q, out=out)
print(sorted({"optuna", "pandas", "plotly", "streamlit", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
