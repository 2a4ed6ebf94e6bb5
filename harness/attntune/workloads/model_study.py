"""A commented study from a model's layers and, if there is one, a trace of its requests."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, cast, get_args

import numpy as np
import tomlkit

from attntune.errors import InputError
from attntune.problem import MAX_DECODE_TOKENS, MAX_HEAD_DIM, Dtype, KvDtype, Op, Problem
from attntune.workloads import model_steps, traffic, writing
from attntune.workloads.models.layer import Layer, Model, describe, layers_text
from attntune.workloads.steps import Step, WeightedSteps
from attntune.workloads.study import SCHEMA_VERSION
from attntune.workloads.traces import Trace
from attntune.workloads.values import Purpose

_PROMPTS, _ENCODED, _CONTEXTS = (512, 2048, 8192), (128, 512, 8192), (1024, 8192, 32768)
_DECODE_BATCHES = (1, 8, 64)
_RAGGED_PROMPTS, _RAGGED_TOKENS = 32, 32768
_OPTIONS_OF: dict[Purpose, dict[str, Any]] = {  # with their defaults
    "serving": {"page_size": 16, "kv_dtype": None, "max_batch": 256, "chunk": 8192},
    "training": {"chunk": 16384},
    "inference": {"page_size": 16, "kv_dtype": None},
}
_INTRODUCTIONS: dict[Purpose, str] = {
    "serving": "A server runs up to {max_batch} requests at once, and {chunk:,} tokens a step. A "
    "weight is in proportion to the calls that a step stands for.",
    "training": "Documents are packed into batches of {chunk:,} tokens. A weight is in proportion "
    "to the calls that a batch stands for.",
    "inference": "A weight is a problem's percentage of its op's calls. Batch sizes are usual "
    "ones: put in your own.",
}


@dataclass(frozen=True)
class Options:
    """Those of `attntune study`. None is the default."""

    purpose: Purpose | None = None
    gpus: int = 1
    page_size: int | None = None
    kv_dtype: Dtype | KvDtype | None = None
    max_batch: int | None = None
    chunk: int | None = None

    def settled(self, model: Model) -> "Options":
        """With the defaults filled in. An option that would do nothing is refused."""
        decodes = any(layer.decodes for layer in model.layers)
        decoder_only = decodes and not any(layer.keys for layer in model.layers)
        purpose = self.purpose or ("serving" if decoder_only else "inference")
        given = {name: x for name in _OPTIONS_OF["serving"] if (x := getattr(self, name))}
        for name in given:
            flag = "--" + name.replace("_", "-")
            if name not in _OPTIONS_OF[purpose]:
                others = " or ".join(each for each, own in _OPTIONS_OF.items() if name in own)
                raise InputError(f"{flag} is for {others}. Add --for with that, or leave it out.")
            if name != "chunk" and not decodes:
                raise InputError(f"{flag} is for a KV cache, and no layer here decodes from one.")
        if self.kv_dtype in get_args(Dtype) and self.kv_dtype != model.dtype:
            raise InputError(f"--kv-dtype: a 16-bit cache has the model's type, {model.dtype}.")
        return replace(self, purpose=purpose, **_OPTIONS_OF[purpose] | given)

    def cached(self, layer: Layer, model: Model) -> Problem:
        dtype = self.kv_dtype or model.kv_dtype
        eight_bit = cast(KvDtype, dtype) if dtype in get_args(KvDtype) else None
        page_size = 1 if layer.chosen_keys else self.page_size
        return replace(layer.shape, page_size=page_size, kv_dtype=eight_bit)


@dataclass(frozen=True)
class Draft:
    text: str
    remarks: tuple[str, ...]  # its comments that the user should not miss


def draft_study(model: Model, trace: Trace | None, options: Options) -> Draft:
    options, gpus = options.settled(model), options.gpus
    assert options.purpose
    model = _trainable(model) if options.purpose == "training" else model
    layers = [layer.split(gpus) for layer in model.layers]
    layers = [replace(layer, shape=replace(layer.shape, dtype=model.dtype)) for layer in layers]
    name = model.name + (f"-tp{gpus}" if gpus > 1 else "")
    split = f", as one of {gpus} GPUs sees it under tensor parallelism" if gpus > 1 else ""
    notes = [*dict.fromkeys(model.notes), *(_trace_notes(layers, trace, options) if trace else ())]
    left_out = list(dict.fromkeys(model.left_out))
    steps = _steps(model, layers, trace, options)
    if steps and not trace:
        notes.append(f"There is no trace, so {model_steps.USUAL_REQUESTS}.")

    text = writing.comment(f"The attention of {model.name} for {options.purpose}{split}.")
    if trace and any(map(_follows_trace, layers)):
        text += writing.comment(_summary(trace))
    introduction = _INTRODUCTIONS[options.purpose if steps else "inference"]
    text += writing.comment(introduction.format(**asdict(options)))
    for title, sentences in (("Cannot be tuned yet:", left_out), ("Note:", notes)):
        if sentences:
            text += "#\n" + writing.comment(title)
            text += "".join(writing.comment(sentence, bullet=True) for sentence in sentences)
    head = {"schema_version": SCHEMA_VERSION, "name": writing.printable(name), "budget": "10m"}
    text += tomlkit.dumps(head | ({"search_by": "time"} if steps else {}))
    for layer in layers:
        namesakes = [other for other in layers if other.name == layer.name]
        name = layer.name + (f"{namesakes.index(layer) + 1}" if len(namesakes) > 1 else "")
        if layer in steps:
            workloads = [_step_keys(name, step, weight) for step, weight in steps[layer]]
        else:
            own_trace = trace if _follows_trace(layer) else None
            workloads = _dense(name, model, layers, layer, own_trace, options)
        if options.purpose == "training":
            workloads = [keys | {"op": ["prefill", "backward"]} for keys in workloads]
        text += _section(layer, workloads)
    return Draft(text, (*(f"Cannot be tuned yet: {sentence}" for sentence in left_out), *notes))


def _trainable(model: Model) -> Model:
    kept = replace(model, layers=[], left_out=list(model.left_out))
    for layer in model.layers:
        if layer.only != "decodes":
            wide = f"the backward pass takes head dims up to {MAX_HEAD_DIM}"
            kept.add(layer, wide if layer.is_wide else None)
    if all(layer.optional for layer in kept.layers):
        raise InputError(f"Nothing in {model.name} can be trained. {' '.join(kept.left_out)}")
    return kept


def _steps(
    model: Model, layers: list[Layer], trace: Trace | None, options: Options
) -> dict[Layer, WeightedSteps]:
    """For the layers whose batches are made of requests. The others' shapes are dense."""
    if options.purpose == "inference":
        return {}
    assert options.chunk
    packed = [layer for layer in layers if _follows_trace(layer)]
    if options.purpose == "training":
        return model_steps.packed_steps(packed, trace, options.chunk, training=True)
    assert options.max_batch
    caches = {each: options.cached(each, model) for each in layers if each.decodes}
    caches |= {each: each.shape for each in layers if caches and each.only == "prompts"}
    packed = [layer for layer in packed if layer not in caches]
    return {
        **model_steps.packed_steps(packed, trace, options.chunk, training=False),
        **model_steps.served_steps(caches, trace, options.max_batch, options.chunk),
    }


def _step_keys(name: str, step: Step, weight: float) -> dict[str, object]:
    named = {"name": f"{name}-{step.name}", "weight": _rounded(weight)}
    return named | writing.workload_keys(step.problem)


def _follows_trace(layer: Layer) -> bool:
    """An encoder-decoder's prompts go to its encoder alone."""
    return not layer.tokens and layer.name not in ("decoder", "cross")


def _summary(trace: Trace) -> str:
    text = (
        f"Lengths follow a trace of {len(trace.prompts):,} requests. Prompts: median "
        f"{np.median(trace.prompts):,.0f} tokens, longest {trace.prompts.max():,}."
    )
    if trace.outputs is None:
        return text
    return (
        f"{text} Outputs: median {np.median(trace.outputs):,.0f}, longest {trace.outputs.max():,}."
    )


def _trace_notes(layers: list[Layer], trace: Trace, options: Options) -> Iterator[str]:
    following = [layer for layer in layers if _follows_trace(layer)]
    if not following:
        yield "The trace is not used: this model sets its own lengths."
        return
    decodes = options.purpose != "training" and any(layer.decodes for layer in following)
    if trace.outputs is None and decodes:
        raise InputError(
            "The trace has no column of output lengths, which decode's shapes follow. "
            "Name it output_tokens."
        )
    if trace.skipped:
        yield f"Requests left out for a missing length or an empty prompt: {trace.skipped:,}."
    longest = max(layer.longest or np.inf for layer in following)
    if too_long := np.count_nonzero(trace.prompts > longest):
        yield f"Prompts cut to the model's {longest:,} tokens: {too_long:,}."


def _section(layer: Layer, workloads: list[dict[str, object]]) -> str:
    shape = layer.shape
    traits = (
        describe(shape),
        f"a window of {sum(shape.window) + 1:,} keys" if shape.window else "",
        "ALiBi" if shape.alibi else "",
        "sinks" if shape.sinks else "",
    )
    about = f"{layers_text(layer.count, layer.name)}: {', '.join(filter(None, traits))}."
    if layer.optional:
        about += " They run only on images: if you serve those, remove the # signs below."
    texts = [writing.workload(keys) for keys in workloads]
    if layer.optional:
        texts = [textwrap.indent(text, "# ") for text in texts]
    return "\n" + writing.comment(about) + "\n".join(texts)


def _dense(
    name: str,
    model: Model,
    layers: list[Layer],
    layer: Layer,
    trace: Trace | None,
    options: Options,
) -> list[dict[str, object]]:
    def percent(op: Op) -> float:
        active = (other for other in layers if other == layer or not other.optional)
        own = (o for o in active if (o.only != "decodes" if op == "prefill" else o.decodes))
        return 100 * layer.count / sum(o.count for o in own)

    workloads: list[dict[str, object]] = []
    if layer.only != "decodes":
        workloads += _prefills(f"{name}-prefill", layer.shape, layer, trace, percent("prefill"))
    if layer.decodes and options.purpose == "inference":
        cached = replace(options.cached(layer, model), op="decode", causal=layer.keys is None)
        contexts = _contexts(layer, trace)
        workloads += _sweeps(f"{name}-decode", cached, contexts, _DECODE_BATCHES, percent("decode"))
    return workloads


def _contexts(layer: Layer, trace: Trace | None) -> traffic.Shares:
    if layer.keys:
        return {layer.keys: 1.0}
    if layer.chosen_keys:
        shares: traffic.Shares = defaultdict(float)
        for keys, share in _contexts(replace(layer, chosen_keys=None), trace).items():
            shares[min(keys, layer.chosen_keys)] += share
        return shares
    if trace is None or trace.outputs is None:
        return traffic.even(_CONTEXTS, layer.longest)
    prompts = trace.prompts
    if layer.name == "chunked" and layer.longest:
        prompts = prompts % layer.longest
    elif layer.longest:  # a prompt that is cut leaves room for its output
        prompts = np.clip(prompts, 1, np.maximum(1, layer.longest - trace.outputs))
    return traffic.context_shares(prompts, trace.outputs, layer.longest)


def _prefills(
    name: str, shape: Problem, layer: Layer, trace: Trace | None, percent: float
) -> Iterator[dict[str, object]]:
    if trace is None:
        usual = _PROMPTS if shape.causal or layer.keys else _ENCODED
        shares = traffic.even(layer.tokens or usual, layer.longest)
        yield from _sweeps(name, shape, shares, layer.batches, percent, layer.keys)
        return
    prompts = np.minimum(trace.prompts, layer.longest) if layer.longest else trace.prompts
    size = min(_RAGGED_PROMPTS, int(_RAGGED_TOKENS / prompts.mean()))
    lengths = traffic.typical_batch(prompts, size) if size > 1 else ()
    packs = len(set(lengths)) > 1 and max(lengths) > MAX_DECODE_TOKENS
    alone = percent * (0.75 if packs else 1)
    yield from _sweeps(name, shape, traffic.prompt_shares(prompts), (1,), alone)
    if packs:
        longest = max(lengths)
        ragged = replace(
            shape, batch=size, seqlen=longest, kv_len=longest, seqlens=lengths, kv_lens=lengths
        )
        named = {"name": f"{name}-ragged", "weight": _rounded(percent - alone)}
        yield named | writing.workload_keys(ragged)


def _sweeps(
    name: str,
    shape: Problem,
    shares: traffic.Shares,
    batches: tuple[int, ...],
    percent: float,
    keys: int | None = None,
) -> Iterator[dict[str, object]]:
    """Lengths with the same weight and batch sizes share a workload."""
    along, tag = ("kv_len", "kv") if shape.op == "decode" else ("seqlen", "s")

    def sized(batch: int, length: int) -> Problem:
        queries = 1 if shape.op == "decode" else length
        return replace(shape, batch=batch, seqlen=queries, kv_len=keys or length)

    groups = defaultdict(list)
    for length, share in shares.items():
        # The whole cache is allocated, whatever a window leaves unread.
        each = replace(sized(1, length), window=None).read_bytes
        fitting = tuple(
            batch for batch in batches if batch * each <= model_steps.MAX_CACHE_BYTES
        ) or (1,)
        groups[fitting, _rounded(percent * share / len(fitting))].append(length)
    for (fitting, weight), lengths in groups.items():
        own: dict[str, object] = {"batch": _one_or_all(fitting), along: _one_or_all(lengths)}
        own |= {"kv_len": keys} if keys else {}
        label = name if len(lengths) > 1 else f"{name}-{tag}{lengths[0]}"
        problem = sized(fitting[0], lengths[0])
        yield {"name": label, "weight": weight} | writing.workload_keys(problem) | own


def _one_or_all(values: list[int] | tuple[int, ...]) -> object:
    return values if len(values) > 1 else values[0]


def _rounded(weight: float) -> float:
    return float(f"{weight:.3g}")
