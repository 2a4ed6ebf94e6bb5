"""What lookup loses on random shapes outside the shipped table, against tuning each. Needs a GPU.

`tune` races the lookup's pick beside its finalists, so each loss comes from one interleaved race.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

import attntune
from attntune.backends import registry
from attntune.dispatch.table import choose, compile_variant, shipped_table
from attntune.gpu.device import GpuKind, open_device
from attntune.problem import Problem
from attntune.store.folder import read_runs
from attntune.workloads.writing import workload, workload_keys

HEADS = ((8, 1), (12, 12), (16, 2), (16, 16), (24, 24), (28, 4), (32, 8), (40, 8), (64, 8))
MOST_FLOPS, MOST_BYTES = 6e11, 1e9  # about a millisecond, to keep the run short


def random_problem(chance: random.Random) -> Problem:
    """Sizes are even in the logarithm. Of ten, six are dense, one ragged, and three decodes."""

    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** chance.random())

    kind = chance.choices(("dense", "ragged", "decode"), (6, 1, 3))[0]
    while True:
        heads, kv_heads = chance.choice(HEADS)
        shape = {"dtype": "bf16", "heads": heads, "kv_heads": kv_heads}
        dim, causal = chance.choice((64, 64, 128, 128, 128, 256)), chance.random() < 0.5
        if kind == "decode":
            sizes = {"batch": size(1, 128), "seqlen": 1, "kv_len": size(256, 65536)}
            problem = Problem(
                op="decode", head_dim=dim, causal=True, page_size=16, **shape, **sizes
            )
        elif kind == "ragged":
            longest = size(256, 8192)
            lengths = tuple(size(longest // 16, longest) for _ in range(size(4, 64)))
            sizes = {"batch": len(lengths), "seqlen": max(lengths), "kv_len": max(lengths)}
            problem = Problem(
                head_dim=dim, causal=causal, seqlens=lengths, kv_lens=lengths, **shape, **sizes
            )
        else:
            seqlen = size(96, 16384)
            kv_len = seqlen if chance.random() < 0.8 else size(seqlen if causal else 64, 32768)
            sizes = {"batch": size(1, 64), "seqlen": seqlen, "kv_len": kv_len}
            problem = Problem(head_dim=dim, causal=causal, **shape, **sizes)
        if problem.flops < MOST_FLOPS and problem.read_bytes < MOST_BYTES:
            return problem


def workload_text(problem: Problem, gpu: GpuKind) -> str:
    """With the usual family and lookup's. The others would only use up the budget."""
    usual = registry.preferred_family(problem, gpu.arch).name
    families = {usual, choose(shipped_table(), problem, gpu).config.family}
    return workload(workload_keys(problem) | {"families": sorted(families)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", default="4m")
    parser.add_argument("--results", type=Path, help="an empty folder to keep the run in")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    problems = [random_problem(chance) for _ in range(arguments.shapes)]
    gpu = open_device(0).kind
    for problem in problems:  # as a first call does, so that lookup knows which kernels spill
        compile_variant(shipped_table(), problem, gpu)

    with tempfile.TemporaryDirectory() as scratch:
        study, results = Path(scratch) / "untuned.toml", arguments.results or Path(scratch)
        study.write_text("".join(workload_text(problem, gpu) for problem in problems))
        attntune.tune(study, results=results, budget=arguments.budget, device=0, without="*")
        folder, run = read_runs(results)[-1]
        finalists = folder.finalists()

    losses, untimed = [], 0
    for result in run.problems:
        choice = choose(shipped_table(), result.problem, run.environment.gpu)
        raced = {t.config: t.time_us for t in finalists if t.problem == result.name and t.timing}
        if choice.config not in raced:
            untimed += 1
            print(f"{result.name:52}{choice.match:9}not raced: {registry.summary(choice.config)}")
        elif choice.match != "exact":
            losses.append(raced[choice.config] / min(raced.values()) - 1)
            print(f"{result.name:52}{choice.match:9}{result.candidates:5} tried{losses[-1]:8.1%}")
    mean, worst = statistics.mean(losses or [0]), max(losses, default=0)
    print(f"{len(losses)} shapes: {mean:.1%} on average, {worst:.1%} at worst; {untimed} not raced")
    sys.exit(untimed > 0 or mean > 0.02 or worst > 0.10)


if __name__ == "__main__":
    main()
