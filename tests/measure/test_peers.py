"""Peers in `bench`. PyTorch's own flash attention for the CPU runs on the emulator's memory."""

import math
import weakref
from dataclasses import replace
from unittest import mock

import pytest

from attntune.backends.libraries import LIBRARIES
from attntune.backends.libraries.sdpa import Cudnn, FlashAttention2
from attntune.errors import OutOfMemoryError
from attntune.gpu.memory import Buffer
from attntune.measure.bench import Bench, BenchPlan
from attntune.measure.gpu_worker import GpuWorker
from attntune.measure.programs import FunctionProgram
from attntune.workloads.study import Case
from tests.support import samples
from tests.support.backends import PlainLibrary, lab, torch  # noqa: F401

PROBLEM = samples.problem(op="backward", seqlen=40, causal=True)


@pytest.fixture
def raced(lab):  # noqa: F811
    def race(problem, *libraries, without=()):
        lab.installed(*libraries)
        plan = BenchPlan(samples.table([], lab.device.kind), without=without)
        result = Bench(lab.device, plan).run(Case("case", 1, problem))
        assert result.status == "done", result.reason
        return {peer.name: peer for peer in result.peers}

    return race


def on_cpu(library):
    library.module = torch
    return library


def test_a_peer_is_timed_only_if_its_gradients_agree(raced):
    def halve_dk(q, k, v):
        return q, k / 2 + k.detach() / 2, v

    sdpa = map(on_cpu, (Cudnn(), FlashAttention2()))
    peers = raced(replace(PROBLEM, kv_heads=1), *sdpa, PlainLibrary("halved", halve_dk))
    assert peers["fa2"].timing and 1e-3 < peers["fa2"].relative_error < 0.01
    assert peers["cudnn"].timing is None and peers["cudnn"].reason.startswith("refuses: ")
    assert peers["halved"].timing is None
    assert "disagrees with the reference: dk" in peers["halved"].reason


def test_a_peers_knobs_are_searched_and_can_be_left_out(raced, lab):  # noqa: F811
    lab.time_of = lambda each: 9 / each._config.knobs["splits"] if hasattr(each, "_config") else 5
    problem = replace(PROBLEM, op="prefill")
    peer = raced(problem, PlainLibrary("plain"))["plain"]
    assert (peer.way, peer.timing.time_us) == ("plain-splits2", 4.5)
    peer = raced(problem, PlainLibrary("plain"), without=("*splits2",))["plain"]
    assert (peer.way, list(peer.untimed_ways)) == ("plain", ["plain-splits2"])


def test_a_peer_gets_no_feature_that_it_does_not_list(raced):
    peer = raced(replace(PROBLEM, op="prefill", softcap=5.0), PlainLibrary("plain"))["plain"]
    assert (peer.timing, peer.reason) == (None, "does not support softcap")


def test_the_forward_pass_stays_out_of_a_backward_graph(raced):
    events = []
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin = lambda **_: events.append("begin")
    graph.capture_end = lambda: events.append("end")

    def watch(q, k, v):
        events.append("forward")
        q = q.view_as(q)
        q.register_hook(lambda _: events.append("backward"))
        return q, k, v

    raced(PROBLEM, PlainLibrary("watched", watch))
    assert "forward" in events and events[-3:] == ["begin", "backward", "end"]


def test_a_deterministic_problem_turns_pytorchs_switch_on_and_off_again(raced):
    def switches():
        filling = torch.utils.deterministic.fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), filling

    before, seen = switches(), set()
    library = PlainLibrary("own", lambda *inputs: seen.add(switches()) or inputs)
    peers = raced(replace(PROBLEM, deterministic=True), library)
    assert peers["own"].timing and seen == {(True, False)} and switches() == before


@pytest.mark.parametrize("op", ["prefill", "backward"])
def test_under_dropout_a_peer_is_checked_without_it_and_has_no_error(raced, op):
    wrong = PlainLibrary("wrong", lambda q, k, v: (q * math.sqrt(2), k, v))
    peers = raced(replace(PROBLEM, op=op, dropout=0.2), PlainLibrary("sound"), wrong)
    assert peers["sound"].timing and peers["sound"].relative_error is None
    assert peers["wrong"].timing is None and "disagrees" in peers["wrong"].reason


class NeedsACopy(PlainLibrary):
    knobs = {"splits": (1, 2, 3, 4)}

    def takes_pages(self, knobs):
        return False


class CachingAllocator:
    """Like PyTorch's, it holds the memory of the tensors that it was shown until it is emptied."""

    def __init__(self, monkeypatch):
        self.held, self.most_alive = [], 0
        monkeypatch.setattr(torch.cuda, "empty_cache", self.empty_cache)
        make = Buffer.__init__

        def allocate(buffer, *arguments):
            if any(tensor() is None for tensor in self.held):
                raise OutOfMemoryError("out of memory")
            make(buffer, *arguments)

        monkeypatch.setattr(Buffer, "__init__", allocate)

    def watch(self, q, k, v):
        self.held += [weakref.ref(x) for x in (k, v) if not any(x is t() for t in self.held)]
        self.most_alive = max(self.most_alive, sum(t() is not None for t in self.held))
        return q, k, v

    def watch_and_refuse(self, q, k, v):
        self.watch(q, k, v)
        raise RuntimeError("out of memory")

    def empty_cache(self):
        self.held = [tensor for tensor in self.held if tensor() is not None]


PAGED = samples.problem(op="decode", seqlen=1, kv_len=40, page_size=16)


def test_all_the_peers_configs_share_one_contiguous_copy_of_the_pages(raced, monkeypatch):
    allocator = CachingAllocator(monkeypatch)
    peers = raced(PAGED, *(NeedsACopy(name, allocator.watch) for name in ("one", "other")))
    assert peers["one"].timing and peers["other"].timing
    assert (allocator.most_alive, allocator.held) == (2, [])


def test_the_memory_of_a_peer_that_refused_is_there_for_the_race(raced, monkeypatch):
    allocator = CachingAllocator(monkeypatch)
    peers = raced(PAGED, NeedsACopy("greedy", allocator.watch_and_refuse))
    assert (peers["greedy"].reason, allocator.held) == ("refuses: out of memory", [])


def test_the_memory_of_a_peer_that_refused_is_there_for_the_search(lab, monkeypatch):  # noqa: F811
    allocator = CachingAllocator(monkeypatch)
    lab.installed(NeedsACopy("greedy", allocator.watch_and_refuse))
    worker = GpuWorker(0)
    worker.prepare(PAGED)
    program = FunctionProgram(LIBRARIES["greedy"].configs()[0])
    assert worker.build(PAGED, program) == "out of memory"
    worker.prepare(replace(PAGED, batch=2))
    assert allocator.most_alive == 2 and allocator.held == []


def test_a_problem_that_runs_out_of_memory_fails_alone(lab):  # noqa: F811
    bench = Bench(lab.device, BenchPlan(samples.table([], lab.device.kind)))
    with mock.patch.object(Buffer, "__init__", side_effect=OutOfMemoryError("out of memory")):
        first = bench.run(Case("first", 1, PAGED))
    assert (first.status, first.reason) == ("failed", "out of memory")
    assert bench.run(Case("second", 1, PAGED)).status == "done"
