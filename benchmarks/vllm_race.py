"""Races a vLLM engine on attntune against the same on FlashAttention-3.

The model is 8 layers of Llama 8B with random weights. Each engine has a process of its own. They
start side by side, and then take turns, in an order that alternates. Needs a Hopper GPU with 18 GB
for each engine, and vLLM. ATTNTUNE_TABLE and ATTNTUNE_RECORD apply as ever.
"""

import argparse
import collections
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
}
ENGINE = {
    "max_num_seqs": 128,
    "max_num_batched_tokens": 16384,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 9 << 30,  # engines that start together cannot measure what is free
    "gpu_memory_utilization": 0.05,  # which must be free at the start, and has no other effect
}
BACKENDS = {
    "fa3": {"backend": "FLASH_ATTN", "flash_attn_version": 3},
    "attntune": {"backend": "CUSTOM"},
}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
MODES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 9 << 29},
    "drafts": {"speculative_config": DRAFTS | {"prompt_lookup_min": 2}},
}
PROFILED_KERNELS, EXIT_PATIENCE_S = 16, 5
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


def loads(seed: int) -> dict[str, tuple[list[int], int]]:
    """The prompts' lengths, and the output tokens of each."""
    chats = np.random.default_rng(seed).lognormal(np.log(1000), 0.8, 128).clip(1, 32000)
    return {
        "chat": (chats.astype(int).tolist(), 128),
        "long": ([32000] * 8, 64),
        "single": ([1000], 256),
    }


def prepare_vllm(folder: str) -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.executor import uniproc_executor

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # spares a slow inspection
    # vLLM 0.26 would listen on every network interface.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"


def draw_weights(model: Any, repeats_itself: bool = False) -> None:
    """vLLM's dummy weights are tiny. Drafts need an output that repeats, alike in both engines."""
    import torch

    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.fill_(1) if weight.ndim == 1 else weight.data.normal_(0, 0.02)
    if repeats_itself:
        model.lm_head.weight.data.zero_()


def kernel_seconds(work: Callable[[], Any]) -> collections.Counter[str]:
    """The GPU's time in each kernel, by its name."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    seconds: collections.Counter[str] = collections.Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            seconds[event.name] += event.device_time / 1e6
    return seconds


def serve(parent: Connection, settings: dict[str, Any]) -> None:
    """Answers each load that it is sent with the seconds that it took, or with its profile."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM's log
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        prepare_vllm(folder)
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, seed=0, **settings)
        llm.apply_model(lambda model: draw_weights(model, "speculative_config" in settings))
        parent.send(None)
        for (lengths, outputs), profiled in iter(parent.recv, None):
            random = np.random.default_rng(1)
            tokens = (random.integers(MODEL["vocab_size"], size=n).tolist() for n in lengths)
            prompts = [{"prompt_token_ids": each} for each in tokens]
            greedy = SamplingParams(
                temperature=0, max_tokens=outputs, ignore_eos=True, detokenize=False
            )
            generate = functools.partial(llm.generate, prompts, greedy, use_tqdm=False)
            if profiled:
                parent.send(kernel_seconds(generate))
                continue
            began = time.perf_counter()
            answers = generate()
            seconds = time.perf_counter() - began
            assert all(len(answer.outputs[0].token_ids) == outputs for answer in answers)
            parent.send(seconds)


def race(engines: dict[str, Connection], load: object, rounds: int) -> dict[str, list[float]]:
    """Each engine's times, with that of its first run in front."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(1 + rounds):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            engines[name].send((load, False))
            times[name].append(engines[name].recv())
    return times


def row(title: str, times: dict[str, list[float]]) -> str:
    cells = [title]
    for first, *rest in times.values():
        cells += [f"{statistics.median(rest):.3f} ({min(rest):.3f} to {max(rest):.3f})"]
        cells += [f"{first:.3f}"]
    if len(times) == 2:
        ratios = np.divide(times["fa3"][1:], times["attntune"][1:])
        cells.append(f"{np.median(ratios):.3f} ({ratios.min():.3f} to {ratios.max():.3f})")
    return f"| {' | '.join(cells)} |"


def profile_text(title: str, engine: Connection, load: object) -> str:
    engine.send((load, True))
    seconds = engine.recv()
    lines = [f"\n{title}: the GPU worked for {seconds.total():.3f} s"]
    lines += [f"{own:8.3f}  {name[:100]}" for name, own in seconds.most_common(PROFILED_KERNELS)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["bf16"])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="of the chats' lengths")
    parser.add_argument("--compile", action="store_true", help="with vLLM's torch.compile")
    parser.add_argument(
        "--profile", nargs="+", choices=loads(0), default=[], help="list these loads' kernels"
    )
    options = parser.parse_args()

    context, began = multiprocessing.get_context("spawn"), time.perf_counter()
    engines: dict[str, dict[str, Connection]] = {mode: {} for mode in options.modes}
    for mode in engines:
        for backend in options.backends:
            settings = ENGINE | MODES[mode] | {"attention_config": BACKENDS[backend]}
            settings |= {} if options.compile else UNCOMPILED
            engines[mode][backend], theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, settings)).start()
            theirs.close()
    everyone = [engine for own in engines.values() for engine in own.values()]
    try:
        for mode, own in list(engines.items()):
            for backend, engine in own.items():
                try:
                    engine.recv()
                except EOFError:
                    print(f"{mode} is left out: the engine on {backend} did not start.")
                    everyone.remove(engine)
                    engines.pop(mode, None)
        print(f"The engines started in {time.perf_counter() - began:.0f} s.\n")
        headers = [text for name in options.backends for text in (f"{name} (s)", "first run")]
        headers = ["Load", *headers, *["Speed-up"] * (len(options.backends) == 2)]
        print(f"| {' | '.join(headers)} |\n|---|{'--:|' * (len(headers) - 1)}")
        for mode, own in engines.items():
            for name, load in loads(options.seed).items():
                if mode == "bf16" or name != "single":
                    print(row(f"{name}, {mode}", race(own, load, options.rounds)), flush=True)
        for mode, own in engines.items():  # last, as the profiler slows all later launches
            for name, (backend, engine) in itertools.product(options.profile, own.items()):
                load = loads(options.seed)[name]
                print(profile_text(f"{name}, {mode}, {backend}", engine, load), flush=True)
        for engine in everyone:
            engine.send(None)
        for process in multiprocessing.active_children() if options.profile else ():
            process.join(EXIT_PATIENCE_S)  # an engine that was profiled hangs as it exits
            process.kill()
    finally:
        for engine in everyone:
            engine.close()
    sys.exit(len(engines) < len(options.modes))


if __name__ == "__main__":
    main()
