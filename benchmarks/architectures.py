"""Compares attn_implementation="attntune" with SDPA on every architecture of Transformers.

    python benchmarks/architectures.py [--jobs N] [--float] [ARCHITECTURE ...]

Each model is tiny and random. It runs without padding, with padding on the left and on the right,
and through generate(). All outputs are compared at every position, and so are the gradients.
The model stays in float32 and only the kernels' inputs are rounded to fp16, so a wrong mask stands
far out from the noise. It needs no network. It exits with 1 if any architecture fails.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

if __name__ in ("__main__", "__mp_main__"):
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a backbone's
    sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

import attntune
from attntune.integrations import support
from attntune.integrations.transformers import fallback, layer, plans
from benchmarks import tiny_models

FAILURES = ("DIFFERS", "RAISES", "SILENT")
_ATTENTION = re.compile("Attention|Attn")
_MAX_PARAMETERS = 30_000_000
_CPU_SECONDS_PER_ARCHITECTURE = 120


class Result(NamedTuple):
    kind: str
    outcome: str
    detail: str = ""


def float_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """What `attention()` computes, in plain PyTorch."""
    if (offsets := options.pop("cu_seqlens_q", None)) is not None:
        pairs = (itertools.pairwise(x.tolist()) for x in (offsets, options.pop("cu_seqlens_k")))
        return torch.cat(
            [
                float_attention(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0]
                for (a, b), (c, d) in zip(*pairs, strict=True)
            ]
        )
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (options["scale"] or q.shape[3] ** -0.5)
    if softcap := options["softcap"]:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + options.get("bias", 0)
    q_len, kv_len = q.shape[1], k.shape[1]
    ahead = torch.arange(kv_len) - torch.arange(kv_len - q_len, kv_len)[:, None]
    left, right = (torch.inf if x < 0 else x for x in options.get("window") or (-1, -1))
    seen = (ahead >= -left) & (ahead <= (0 if options["causal"] else right))
    scores = scores.masked_fill(~(seen & options.get("mask", True)), -torch.inf)
    sinks = torch.full((q.shape[2],), -torch.inf) if options["sinks"] is None else options["sinks"]
    sinks = sinks[:, None, None].expand(*scores.shape[:3], 1)
    weights = torch.ops.aten._safe_softmax(torch.cat((scores, sinks), -1), -1)  # 0 without keys
    return torch.einsum("bhij,bjhd->bihd", weights[..., :-1], v).contiguous()


def float_paged_attention(q: Any, k: Any, v: Any, table: Any, lengths: Any, **options: Any) -> Any:
    if options.pop("kv_layout", "NHD") == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    if table is not None:
        k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    rows = [
        float_attention(q[None, row], k[None, row, :length], v[None, row, :length], **options)
        for row, length in enumerate(lengths.tolist())
    ]
    return torch.cat(rows)


def _hopper(_: int) -> Any:
    return SimpleNamespace(kind=SimpleNamespace(arch="sm_90"))


@contextlib.contextmanager
def instrumented(device: str, stand_in: bool) -> Iterator[tuple[list[str], set[str]]]:
    """Lets a float32 model reach the kernels. Yields their calls, and the log's messages."""
    calls: list[str] = []
    messages: set[str] = set()

    def through(function: Any, q: Any, k: Any, v: Any, *others: Any, **options: Any) -> Any:
        calls.append(function.__name__)
        if stand_in and options.pop("heads_first", False):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if stand_in:
            return function(q, k, v, *others, **options)
        return function(q.half(), k.half(), v.half(), *others, **options).to(q.dtype)

    dense = float_attention if stand_in else plans.attention
    paged = float_paged_attention if stand_in else plans.paged_attention
    asking = support.why_unsupported.__wrapped__
    packing = (lambda keep: keep) if stand_in else plans.packed_mask
    with (
        mock.patch.object(plans, "packed_mask", packing),
        mock.patch.object(plans, "attention", functools.partial(through, dense)),
        mock.patch.object(plans, "paged_attention", functools.partial(through, paged)),
        mock.patch.object(support, "KERNEL_DEVICE", device),
        mock.patch.object(support, "TYPES", {torch.float32: "fp16"}),
        mock.patch.object(support, "open_device", _hopper if stand_in else support.open_device),
        mock.patch.object(support, "why_unsupported", functools.cache(asking)),
        mock.patch.object(fallback._logger, "warning_once", messages.add),
    ):
        yield calls, messages


def _forward_and_backward(model: Any, inputs: dict[str, Any], real: Any) -> list[Any]:
    """All outputs, then all gradients as one. `real` is given to leave the padding out."""
    torch.manual_seed(2)
    model.zero_grad()
    result = model(**inputs)
    outputs = result.values() if isinstance(result, dict) else result
    outputs = [x for x in outputs if torch.is_tensor(x) and x.is_floating_point()]
    if real is not None:
        outputs = [x[real] if x.shape[:2] == real.shape else x for x in outputs]
    outputs = [x.nan_to_num(0, 0, 0) for x in outputs]
    if not outputs:
        raise ValueError("it returns no tensor")
    generator = torch.Generator().manual_seed(3)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs)
    if not loss.requires_grad:
        return outputs
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return [*(x.detach() for x in outputs), torch.cat(gradients)]


def _generate(model: Any, inputs: dict[str, Any], _: Any) -> list[Any]:
    def fixed_token(ids: Any, scores: Any) -> Any:
        return torch.zeros_like(scores).index_fill(1, ids.new_tensor([5]), 1.0)

    options = {"max_new_tokens": 3, "do_sample": False, "logits_processor": [fixed_token]}
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return [torch.stack(result.logits).nan_to_num(0, 0, 0)]


def _reference_runs(model: Any, device: str) -> list[tuple[str, Any, Any, Any, list[Any]]]:
    """Each case that Transformers' own attention can run: its name, call, inputs and results."""
    runs, errors = [], []
    cases = [(side, side, _forward_and_backward) for side in ("none", "left", "right")]
    for name, padding, run in [*cases, ("generate", "left", _generate)]:
        for inputs in tiny_models.inputs_for(model, padding):
            if padding != "none" and "attention_mask" not in inputs:
                continue
            inputs = {key: x.to(device) for key, x in inputs.items()}
            # Eager attention gives a query without keys the mean of all values, and SDPA gives 0.
            is_eager = padding != "none" and not model._supports_sdpa
            real = inputs["attention_mask"].bool() if is_eager else None
            try:
                runs.append((name, run, inputs, real, run(model, inputs, real)))
                break
            except Exception as error:
                errors.append(error)
        if not runs:
            raise errors[0] if errors else ValueError("this script cannot make its inputs")
    return runs


def _error(found: Any, wanted: Any) -> float:
    """Relative. NaN counts as equal to NaN, as some tiny models give it with any attention."""
    if not torch.equal(found.isnan(), wanted.isnan()):
        return torch.inf
    found, wanted = found.double().nan_to_num(0, 0, 0), wanted.double().nan_to_num(0, 0, 0)
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))


def _fp16_noise(reference: Any, runs: list[Any]) -> float:
    """The error of SDPA itself with its inputs rounded to fp16, which a few models magnify."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def rounded(q: Any, k: Any, v: Any, *others: Any, **options: Any) -> Any:
        return sdpa(*(x.half().float() for x in (q, k, v)), *others, **options).half().float()

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", rounded):
        return max(
            _error(*pair)
            for _, run, inputs, real, wanted in runs
            for pair in zip(run(reference, inputs, real), wanted, strict=True)
        )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"


def compare(kind: str, device: str, stand_in: bool = False) -> Result:
    attntune.register_transformers()
    runs, why = None, []
    try:
        for config in tiny_models.tiny_configs(kind):
            try:
                outline = tiny_models.outline(kind, config)
                if not any(_ATTENTION.search(type(part).__name__) for part in outline.modules()):
                    return Result(kind, "no attention")
                if outline.num_parameters() > _MAX_PARAMETERS:
                    raise ValueError(f"{outline.num_parameters():,} parameters are left")
                reference = tiny_models.build(kind, config, None).to(device)
                runs = _reference_runs(reference, device)
                break
            except Exception as error:
                why.append(_summary(error))
    except Exception as error:
        why.append(_summary(error))
    if runs is None:
        return Result(kind, "not built", why[0])

    errors = {}
    with instrumented(device, stand_in) as (calls, messages):
        try:
            ours = tiny_models.build(kind, config, "attntune").to(device)
            for name, run, inputs, real, wanted in runs:
                pairs = zip(run(ours, inputs, real), wanted, strict=True)
                errors[name] = max(_error(*pair) for pair in pairs)
        except Exception as error:
            return Result(kind, "RAISES", _summary(error))

    detail = " ".join(f"{name} {error:.0e}" for name, error in errors.items())
    detail += "".join(f" [{reason}]" for reason in {m.split(": ", 1)[1][:-1] for m in messages})
    worst = max(errors.values())
    limit = 0.002 if stand_in else 0.02
    if worst > limit and (stand_in or worst > 3 * _fp16_noise(reference, runs)):
        return Result(kind, "DIFFERS", detail)
    if messages and all(layer.FEW_QUERIES in message for message in messages):
        return Result(kind, "kernels but for few queries", detail)
    if calls:
        return Result(kind, "kernels and Transformers" if messages else "kernels", detail)
    return Result(kind, "Transformers" if messages else "SILENT", detail)


class _OutOfTime(BaseException):
    """Not an Exception, which would pass for the model's own."""


def _compare_in_worker(kind: str, stand_in: bool) -> Result:
    def give_up(*_: Any) -> None:
        raise _OutOfTime

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_ARCHITECTURE)
    try:
        return compare(kind, "cpu" if stand_in else "cuda", stand_in)
    except _OutOfTime:
        return Result(kind, "out of time")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", metavar="ARCHITECTURE", help="by default, all")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument(
        "--float",
        action="store_true",
        help="put plain PyTorch on the CPU in the kernels' place, which checks only the masks",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(tiny_models.architectures()):
        parser.error(f"Transformers has no architecture {', '.join(sorted(unknown))}.")
    if not (arguments.float or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU. Without one, pass --float.")

    counts: collections.Counter[str] = collections.Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        work = functools.partial(_compare_in_worker, stand_in=arguments.float)
        for result in pool.map(work, arguments.kinds or tiny_models.architectures()):
            counts[result.outcome] += 1
            print(f"{result.kind:36} {result.outcome:28} {result.detail}", flush=True)
    where = "plain PyTorch for the kernels" if arguments.float else torch.cuda.get_device_name()
    print(f"\nTransformers {transformers.__version__}, PyTorch {torch.__version__}, {where}")
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    return int(any(counts[outcome] for outcome in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
