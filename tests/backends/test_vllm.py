"""vLLM's FlashAttention-3 as a peer. A stand-in with its interface computes on the CPU."""

import itertools

from attntune.backends.libraries import LIBRARIES
from attntune.backends.libraries.vllm import VllmFlashAttention3
from attntune.measure.batch import extra_values
from attntune.measure.bench import Bench, BenchPlan
from attntune.workloads.study import Case, load_study
from tests.support import samples
from tests.support.backends import lab, plain_attention, torch  # noqa: F401


class StandIn:
    __name__ = "stand-in"

    def __init__(self):
        self.schedules, self.calls = [], []

    def get_scheduler_metadata(self, **arguments):
        self.schedules.append(arguments)
        return arguments

    def flash_attn_varlen_func(self, q, k, v, *, scheduler_metadata, **given):
        assert scheduler_metadata["num_splits"] == given["num_splits"]
        assert scheduler_metadata["qkv_dtype"] == q.dtype == k.dtype
        self.calls.append((k.stride(), v.data_ptr() - k.data_ptr()))
        outputs = []
        for index, (start, end) in enumerate(itertools.pairwise(given["cu_seqlens_q"])):
            pages, length = given["block_table"][index], given["seqused_k"][index]
            keys, values = (x.float()[pages].flatten(0, 1)[None, :length] for x in (k, v))
            outputs.append(plain_attention(q[None, start:end].float(), keys, values, True)[0][0])
        return torch.cat(outputs).bfloat16()


def test_it_takes_every_case_of_steps_with_both_numbers_of_splits():
    peer, cases = LIBRARIES["vllm_fa3"], load_study("steps").cases
    assert len(cases) == 18
    for problem in (case.problem for case in cases):
        assert problem.packed_kv and peer.why_not_taken(problem, "sm_90") is None
        legal = [c for c in peer.configs() if not peer.why_not_legal(c, problem, "sm_90")]
        assert [config.knobs["splits"] for config in legal] == [0, 32]


def test_the_sinks_that_it_gets_in_bf16_are_those_of_the_reference():
    problems = [case.problem for case in load_study("serving").cases if case.problem.sinks]
    assert problems
    for problem in problems:
        sinks, q = torch.as_tensor(extra_values(problem)["sinks"][0]), torch.zeros(1)
        given = LIBRARIES["vllm_fa3"].untimed(problem, {"q": q, "k": q, "sinks": sinks})["sinks"]
        assert given.dtype == torch.bfloat16 and given.tolist() == sinks.tolist()
        assert len(set(given.tolist())) > 16


def test_it_reads_a_packed_fp8_cache_in_place_and_plans_once(lab):  # noqa: F811
    peer = VllmFlashAttention3()
    peer.module, peer._installed = StandIn(), "vllm"
    lab.installed(peer)
    lengths = {"seqlens": (20, 1), "kv_lens": (33, 70), "seqlen": 20, "kv_len": 70, "batch": 2}
    cache = {"page_size": 16, "kv_dtype": "e4m3", "packed_kv": True}
    problem = samples.problem(heads=4, kv_heads=2, head_dim=64, causal=True, **lengths, **cache)
    plan = BenchPlan(samples.table([], lab.device.kind))
    result = Bench(lab.device, plan).run(Case("mixed", 1, problem))
    assert result.status == "done", result.reason
    assert result.peers[0].timing and not result.peers[0].untimed_ways
    assert set(peer.module.calls) == {((16 * 2 * 128, 2 * 128, 128, 1), 64)}
    assert [schedule["num_splits"] for schedule in peer.module.schedules] == [0, 32]
