"""Unchanged models with and without `attntune.register_sdpa()`: their times, and their agreement.

    python benchmarks/sdpa.py [--masks] [--compile] [CASE ...]

The two sides alternate in one process, and the times are the wall clock's, with the host's share.
The prediction is PyTorch's time, less what the model's attention calls gain when timed alone.
Errors are relative, against the same weights in float32: of the outputs or, in training, of the
gradients. The worst call's is given as a multiple of PyTorch's. Needs a GPU, diffusers and timm. It
exits with 1 if an error is over twice PyTorch's, or if none of a model's calls came to the kernels.
"""

import argparse
import collections
import contextlib
import copy
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import attntune
from attntune.integrations.sdpa import routing
from benchmarks.sdpa_models import ALL_CASES, CASES, MASKED_CASES, Case

NOISE_ALLOWED = 2
SAMPLE_S = 0.02
sdpa = torch.nn.functional.scaled_dot_product_attention


class Agreement(NamedTuple):
    ours: float
    pytorchs: float
    worst_call: float  # our error over PyTorch's
    calls: list[Any]  # the arguments, options and count of each kind that we took
    left: int

    @property
    def holds(self) -> bool:
        return self.worst_call <= NOISE_ALLOWED and self.ours <= NOISE_ALLOWED * self.pytorchs


class Race(NamedTuple):
    ours_s: float
    pytorchs_s: float
    speedups: list[float]  # of each pair

    def __str__(self) -> str:
        low, *_, high = sorted(self.speedups)
        return f"{statistics.median(self.speedups):6.3f} ({low:.3f} to {high:.3f})"


def cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )


def in_type(case: Case, dtype: torch.dtype) -> Case:
    model = torch.nn.Module.to(copy.deepcopy(case.model), dtype)  # diffusers' own would warn
    return Case(model.train(case.trains), cast(case.inputs, dtype), case.trains)


def build(name: str, device: str, tiny: bool = False) -> Case:
    torch.manual_seed(0)
    with torch.device(device):
        case = ALL_CASES[name](tiny)
    case.model.to(device)
    for key, parameter in case.model.named_parameters():
        if key.endswith(
            (
                "qkv.weight",
                "in_proj_weight",
                "to_q.weight",
                "to_k.weight",
                "query.weight",
                "key.weight",
            )
        ):
            # Attention is then far from uniform, and matters to the result.
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    return in_type(case, torch.bfloat16)


def step(case: Case, run: Any = None) -> list[Any]:
    """The outputs or, in training, the gradients."""
    with torch.set_grad_enabled(case.trains):
        outputs = [x for x in tree_leaves((run or case.model)(**case.inputs)) if torch.is_tensor(x)]
    if not case.trains:
        return outputs
    loss = outputs[0].float().roll(1, 0).mul(outputs[0]).sum()
    return list(torch.autograd.grad(loss, list(case.model.parameters())))


@contextlib.contextmanager
def watched() -> Iterator[tuple[list[Any], list[Any]]]:
    """Registers us, and yields the calls that we take and those that we leave."""
    taken, left, attend = [], [], routing.attend

    def watching(*arguments: Any, **options: Any) -> Any:
        with mock.patch.object(routing, "attend", attend):  # it may call itself
            out = attend(*arguments, **options)
        (left if out is None else taken).append((arguments, options))
        return out

    with mock.patch.object(routing, "attend", watching), attntune.register_sdpa():
        yield taken, left


def error(results: list[Any], exact: list[Any]) -> float:
    found, wanted = (
        torch.cat([x.detach().flatten().float() for x in xs]) for xs in (results, exact)
    )
    return float((found - wanted).norm() / wanted.norm())


@torch.no_grad()
def error_ratio(arguments: tuple[Any, ...], options: dict[str, Any]) -> float:
    """Ours over PyTorch's, for one call. A whole model's rounding may hide a small mistake."""
    exact, pytorchs = sdpa(*cast(arguments, torch.float32), **options), sdpa(*arguments, **options)
    with attntune.register_sdpa():
        return error([sdpa(*arguments, **options)], [exact]) / error([pytorchs], [exact])


def agreement(case: Case) -> Agreement:
    exact, pytorchs = step(in_type(case, torch.float32)), step(case)
    with watched() as (taken, left):
        ours = step(case)
    alike = collections.defaultdict(list)
    for call in taken:
        alike[tuple(getattr(x, "shape", x) for x in call[0])].append(call)
    calls = [(*same[0], len(same)) for same in alike.values()]
    worst = max((error_ratio(*call[:2]) for call in calls), default=math.inf)
    return Agreement(error(ours, exact), error(pytorchs, exact), worst, calls, len(left))


def race(ours: Callable[[], Any], pytorchs: Callable[[], Any], rounds: int) -> Race:
    def seconds(is_ours: bool, repeats: int) -> float:
        with attntune.register_sdpa() if is_ours else contextlib.nullcontext():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                (ours if is_ours else pytorchs)()
            torch.cuda.synchronize()
            return (time.perf_counter() - began) / repeats

    for side in (True, False):
        seconds(side, 2)
    repeats = max(1, round(SAMPLE_S / seconds(False, 2)))
    times: dict[bool, list[float]] = {True: [], False: []}
    for number in range(rounds):
        for side in sorted(times, reverse=number % 2 == 0):
            times[side].append(seconds(side, repeats))
    speedups = [theirs / own for own, theirs in zip(*times.values(), strict=True)]
    return Race(*map(statistics.median, times.values()), speedups)


def one_call(*arguments: Any, **options: Any) -> Callable[[], Any]:
    """With its backward pass, if its tensors require gradients."""
    own = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments
    )
    leaves = [x for x in own if torch.is_tensor(x) and x.requires_grad]
    if not leaves:
        return lambda: sdpa(*own, **options)
    d_out = torch.randn_like(own[0])
    return lambda: torch.autograd.grad(sdpa(*own, **options), leaves, d_out)


def attention_seconds(calls: list[Any], rounds: int) -> tuple[float, float]:
    """Ours and PyTorch's, summed over a model's calls."""
    ours = pytorchs = 0.0
    for arguments, options, count in calls:
        call = one_call(*arguments, **options)
        found = race(call, call, rounds)
        ours, pytorchs = ours + count * found.ours_s, pytorchs + count * found.pytorchs_s
    return ours, pytorchs


def compare(name: str, case: Case, rounds: int, compiling: bool) -> bool:
    found = agreement(case)
    # Two functions, or the compiler would take one side's graph for the other's.
    runs = [lambda **inputs: case.model(**inputs), lambda **inputs: case.model(**inputs)]
    runs = (
        [torch.compile(run, fullgraph=True, dynamic=False) for run in runs] if compiling else runs
    )
    whole = race(*(functools.partial(step, case, run) for run in runs), rounds)
    own_s, their_s = attention_seconds(found.calls, max(2, rounds // 3))
    predicted = whole.pytorchs_s / (whole.pytorchs_s - their_s + own_s)
    print(
        f"{name:25}{1e3 * whole.ours_s:8.2f}{1e3 * whole.pytorchs_s:9.2f}   {whole}"
        f"{their_s / (own_s or 1):11.2f}{predicted:11.3f}{found.ours:10.1e}{found.pytorchs:9.1e}"
        f"{found.worst_call:12.2f}{sum(count for *_, count in found.calls):7}{found.left:6}"
        f"{'' if found.holds else '  FAILS'}",
        flush=True,
    )
    return found.holds


def small_calls(device: str, rounds: int, masked: bool) -> None:
    """The host limits these, so they show what a call costs it."""

    def qkv(q_len: int, dtype: torch.dtype = torch.bfloat16, grad: bool = False) -> list[Any]:
        shapes = [(1, length, 4, 64) for length in (q_len, 128, 128)]
        made = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
        return [x.transpose(1, 2).requires_grad_(grad) for x in made]

    print(f"\n{'A small call, in us':25}{'ours':>8}{'PyTorch':>9}   speed-up (range)")
    keep = torch.rand(128, 128, device=device) < 0.5
    plain = {
        "128 queries": qkv(128),
        "1 query": qkv(1),
        "forward and backward": qkv(128, grad=True),
        "float32, left to PyTorch": qkv(128, torch.float32),
    }
    with_masks = {
        "a boolean mask": [*qkv(128), keep],
        "a bias": [*qkv(128), keep.bfloat16()],
        "1 query, left to PyTorch": [*qkv(1), keep[:1]],
    }
    for name, arguments in (with_masks if masked else plain).items():
        call = one_call(*arguments)
        found = race(call, call, rounds)
        print(f"{name:25}{1e6 * found.ours_s:8.1f}{1e6 * found.pytorchs_s:9.1f}   {found}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(ALL_CASES)}")
    parser.add_argument("--rounds", type=int, default=9, help="the pairs in each race")
    parser.add_argument("--masks", action="store_true", help="run the cases that have masks")
    parser.add_argument("--compile", action="store_true", help="time them under torch.compile")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(ALL_CASES):
        parser.error(f"There is no case {', '.join(sorted(unknown))}.")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2.")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(
        f"{'A step, in ms':25}{'ours':>8}{'PyTorch':>9}   {'speed-up (range)':23}{'attention':>11}"
        f"{'predicted':>11}{'our error':>10}{'theirs':>9}{'worst call':>12}{'calls':>7}{'left':>6}"
    )
    verdicts = [
        compare(name, build(name, "cuda"), arguments.rounds, arguments.compile)
        for name in arguments.cases or (MASKED_CASES if arguments.masks else CASES)
    ]
    if not arguments.cases:
        small_calls("cuda", arguments.rounds, arguments.masks)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
