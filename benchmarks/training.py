"""Trains a small Llama with attntune and with SDPA, then generates from a padded batch.

Both run under bf16 autocast, from the same weights and on the same data. A third copy runs SDPA in
float32: how far SDPA's bf16 results lie from that is the noise. Needs PyTorch and Transformers.
"""

import argparse
import copy
import statistics
import sys
import time
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import transformers

import attntune

WARM_STEPS = 5  # left out of the times
NOISE_ALLOWED = 2  # two results, each within the noise of the exact one, can be this far apart


@dataclass(frozen=True)
class Sizes:
    steps: int = 50
    batch: int = 4
    seqlen: int = 2048
    layers: int = 8
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    vocabulary: int = 4096
    new_tokens: int = 64


@dataclass
class Runner:
    model: Any
    in_bf16: bool
    losses: list[float] = field(default_factory=list)
    step_ms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def precision(self) -> Any:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.in_bf16)

    def step(self, tokens: torch.Tensor) -> None:
        began = time.perf_counter()
        with self.precision():
            loss = self.model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # waits for the whole step
        self.step_ms.append(1e3 * (time.perf_counter() - began))

    def generate(
        self, prompts: torch.Tensor, mask: torch.Tensor, count: int, follow: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens, and `[count, batch, vocabulary]` logits.

        With tokens to follow it takes those, or one near tie would make all later logits differ.
        """

        def following(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, follow[:, so_far.shape[1], None], torch.inf)

        with self.precision():
            result = self.model.eval().generate(
                prompts,
                attention_mask=mask,
                max_new_tokens=count,
                do_sample=False,
                logits_processor=None if follow is None else [following],
                output_logits=True,
                return_dict_in_generate=True,
            )
        return result.sequences, torch.stack(result.logits)


def build(sizes: Sizes, device: str) -> list[Runner]:
    """attntune, SDPA, and SDPA in float32."""
    attntune.register_transformers()
    width = sizes.heads * sizes.head_dim
    config = transformers.LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        max_position_embeddings=sizes.seqlen + sizes.new_tokens,
        pad_token_id=0,
        eos_token_id=None,
    )
    runners = []
    for attention, in_bf16 in (("attntune", True), ("sdpa", True), ("sdpa", False)):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention
        )
        runners.append(Runner(model.to(device), in_bf16))
    return runners


def text(sizes: Sizes, device: str) -> torch.Tensor:
    """Each row draws on 16 words of its own, which only attention can tell the model."""
    frequencies = 1 / torch.arange(1, sizes.vocabulary, dtype=torch.float32)
    words = 1 + frequencies.expand(sizes.batch, -1).multinomial(16)
    return words.gather(1, torch.randint(16, (sizes.batch, sizes.seqlen))).to(device)


def rms(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def report(name: str, ours: torch.Tensor, sdpa: torch.Tensor, exact: torch.Tensor) -> bool:
    print(f"\n{name:28}{'rms':>10}{'largest':>10}")
    for label, difference in (
        ("attntune - SDPA", ours - sdpa),
        ("attntune - float32", ours - exact),
        ("SDPA - float32 (the noise)", sdpa - exact),
    ):
        print(f"{label:28}{rms(difference):10.2e}{difference.abs().max():10.2e}")
    within = rms(ours - sdpa) <= NOISE_ALLOWED * rms(sdpa - exact)
    print(f"{'Within' if within else 'BEYOND'} {NOISE_ALLOWED} times the noise.")
    return within


def compare(sizes: Sizes, device: str) -> bool:
    """Prints the results, and returns whether both differences are within the noise."""
    ours, sdpa, exact = runners = build(sizes, device)
    batches = [text(sizes, device) for _ in range(sizes.steps)]
    for step, tokens in enumerate(batches):
        for runner in (ours, sdpa) if step % 2 else (sdpa, ours):  # to meet the same clocks
            runner.step(tokens)
    for tokens in batches:
        exact.step(tokens)
    print(f"{sizes}: {ours.model.num_parameters():,} parameters")
    print(f"\n{'':10}{'first loss':>12}{'last loss':>12}{'step, ms':>12}")
    for name, runner in (("attntune", ours), ("SDPA", sdpa)):
        step_ms = statistics.median(runner.step_ms[min(WARM_STEPS, sizes.steps - 1) :])
        print(f"{name:10}{runner.losses[0]:12.4f}{runner.losses[-1]:12.4f}{step_ms:12.2f}")
    losses_match = report("Losses", *(torch.tensor(runner.losses) for runner in runners))

    prompts = text(sizes, device)[:, : sizes.seqlen // 4]
    padding = torch.arange(sizes.batch, device=device)[:, None] * prompts.shape[1] // sizes.batch
    mask = (torch.arange(prompts.shape[1], device=device) >= padding).long()
    request = (prompts * mask, mask, sizes.new_tokens)
    tokens, logits = ours.generate(*request)
    others = []
    for runner in runners[1:]:
        runner.model.load_state_dict(ours.model.state_dict())
        others.append(runner.generate(*request, tokens)[1])
    logits_match = report("Logits, from equal weights", logits, *others)
    agreed = logits.argmax(-1) == others[0].argmax(-1)
    print(f"SDPA picks the same token {int(agreed.sum())} times in {agreed.numel()}.")
    return losses_match and logits_match


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in fields(Sizes):
        parser.add_argument(f"--{size.name.replace('_', '-')}", type=int, default=size.default)
    sizes = Sizes(**vars(parser.parse_args()))
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and a CUDA build of PyTorch.")
    versions = f"PyTorch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    sys.exit(not compare(sizes, "cuda"))


if __name__ == "__main__":
    main()
