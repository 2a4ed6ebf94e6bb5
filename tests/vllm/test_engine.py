"""vLLM's whole engine, with only the backend's name given to it."""

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.v1.executor import uniproc_executor
from vllm.v1.worker.gpu import warmup

from tests.support.pytorch import torch_device  # noqa: F401

NEW_TOKENS = 3


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_an_engine_generates_as_transformers_does_and_records(
    gemma, recorded, tmp_path, monkeypatch, compiles
):
    model, folder = gemma
    # vLLM 0.26 would listen on every network interface.
    store = f"file://{tmp_path}/store"
    monkeypatch.setattr(uniproc_executor, "get_distributed_init_method", lambda *_: store, False)
    # A compiled engine would warm up its samplers, whose CPU kernels the wheel lacks.
    monkeypatch.setattr(warmup, "warmup_kernels", lambda *_, **__: None)
    compiled_before = compilation_counter.num_models_seen
    llm = LLM(
        folder,
        attention_config={"backend": "CUSTOM"},
        skip_tokenizer_init=True,
        enforce_eager=not compiles,
        block_size=16,
        max_num_batched_tokens=48,
        kv_cache_memory_bytes=1 << 20,
        max_num_seqs=4,
        compilation_config={"custom_ops": ["none"]},
    )
    assert compilation_counter.num_models_seen - compiled_before == compiles
    long, other = torch.randint(3, 128, (2, 90)).tolist()
    greedy = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False
    )
    answers = []
    for prompts in ([other[:20], long, other[40:45]], [long + other[:20]]):
        answers += llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)

    assert answers[-1].num_cached_tokens == 80
    for answer in answers:
        tokens, logprobs = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
        with torch.no_grad():
            logits = model(torch.tensor([answer.prompt_token_ids + tokens[:-1]])).logits[0]
        expected = logits[-NEW_TOKENS:].log_softmax(-1)[range(NEW_TOKENS), tokens]
        found = [each[token].logprob for each, token in zip(logprobs, tokens, strict=True)]
        assert found == pytest.approx(expected.tolist(), abs=0.08)

    for window in (None, (23, 0)):
        problems = [case.problem for case in recorded() if case.problem.window == window]
        steps = {(p.query_lengths, p.key_lengths) for p in problems}
        # The first chunk, a chunk beside a decode, and the rest of the prompt that was cached.
        assert {((20, 28), (20, 28)), ((1, 47), (21, 75)), ((30,), (110,))} <= steps
        assert {(p.softcap, p.page_size, p.scale) for p in problems} == {(3, 16, 32**-0.5)}
