"""What masks and a bias gain in Transformers, with host time included. Needs a GPU.

First Llama 8B's attention trains on a batch with padding on the right: under a mask of the keys,
on the reversed copies that chunks and wide heads take instead, and with SDPA.
Then T5-base trains and generates. The contenders take turns in one process.
"""

import functools
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import masking_utils

import attntune
from attntune.integrations.transformers import layer as layers

ROUNDS, LAYERS = 7, 4
DEVICE, TOKENS, HEADS, KV_HEADS, DIM = "cuda", 32768, 32, 8, 128


def race(case: str, contenders: dict[str, Callable[[], Any]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(ROUNDS + 1):
        for name in sorted(contenders, reverse=number % 2 == 0):
            torch.cuda.synchronize()
            began = time.perf_counter()
            contenders[name]()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - began))
    shown = (
        f"{name} {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})"
        for name, (_, *own) in times.items()
    )
    print(f"{case:26}{', '.join(shown)} ms", flush=True)


def padding_on_the_right(batch: int, length: int) -> Any:
    ends = torch.linspace(length // 2, length, batch, device=DEVICE)
    return torch.arange(length, device=DEVICE) < ends[:, None]


def time_padding(length: int) -> None:
    batch = TOKENS // length
    shapes = [(batch, length, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    leaves = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in shapes]
    sizes = {"batch_size": batch, "q_length": length, "kv_length": length, "device": DEVICE}
    module = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS)

    def train(attention: str, masks_keys: bool) -> None:
        make = masking_utils.AttentionMaskInterface()[attention]
        mask = make(attention_mask=padding_on_the_right(batch, length), **sizes)
        layer = transformers.AttentionInterface()[attention]
        with mock.patch.object(layers, "_prefers_key_mask", lambda *_: masks_keys):
            for _ in range(LAYERS):
                out, _ = layer(module, *(x.transpose(1, 2) for x in leaves), mask)
                torch.autograd.grad(out, leaves, leaves[0])

    ways = {"mask": ("attntune", True), "copies": ("attntune", False), "SDPA": ("sdpa", False)}
    contenders = {name: functools.partial(train, *way) for name, way in ways.items()}
    race(f"{LAYERS} layers, {batch} x {length}", contenders)


def time_t5(batch: int, length: int, **sizes: int) -> None:
    def build(attention: str) -> Any:
        config = transformers.T5Config(decoder_start_token_id=0, **sizes)
        with torch.device(DEVICE):
            return transformers.AutoModelForSeq2SeqLM.from_config(
                config, attn_implementation=attention, dtype=torch.bfloat16
            )

    models = {name: build(name) for name in ("attntune", "sdpa")}
    ids = torch.randint(2, 1000, (batch, length), device=DEVICE)
    mask = padding_on_the_right(batch, length)

    def train(model: Any) -> None:
        model.train()(ids, mask, labels=ids[:, : length // 4].contiguous()).loss.backward()

    def generate(model: Any) -> None:
        model.eval().generate(ids, attention_mask=mask, min_new_tokens=16, max_new_tokens=16)

    for work in (train, generate):
        contenders = {name: functools.partial(work, model) for name, model in models.items()}
        race(f"T5, {work.__name__}, {batch} x {length}", contenders)


if __name__ == "__main__":
    attntune.register_transformers()
    print(torch.cuda.get_device_name())
    for each in (512, 2048, 4096, 8192, 16384, 32768):
        time_padding(each)
    time_t5(32, 512, d_model=768, d_ff=3072, num_layers=12, num_heads=12)
