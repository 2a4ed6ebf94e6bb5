"""A sample of the ragged calls that a model's layers make in serving or in training."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attntune.problem import MAX_LENGTH, Problem
from attntune.workloads import batching
from attntune.workloads.batching import Batch, Limits
from attntune.workloads.models.layer import Layer
from attntune.workloads.steps import MAX_STEPS, Lengths, Step, StepSample, WeightedSteps
from attntune.workloads.traces import Trace

MAX_CACHE_BYTES = 1 << 32  # of one layer's batch, so that the study fits on a small GPU
USUAL_REQUESTS = "prompts have a median of 1,000 tokens, and outputs one of 250"
_USUAL_CONTEXT = 1 << 17  # also the largest that a graph is taken to be captured for
_GRAPH_BATCH_STEP = 8
_PACKS_DRAWN, _PACKS_KEPT = 256, 4


def _requests(trace: Trace | None) -> tuple[Lengths, Lengths]:
    if trace is None:
        lengths = np.random.default_rng(0).lognormal(np.log([1000, 250]), (1, 0.8), (4096, 2))
        return np.ceil(lengths[:, 0]).astype(np.int64), np.ceil(lengths[:, 1]).astype(np.int64)
    outputs = np.zeros_like(trace.prompts) if trace.outputs is None else trace.outputs
    some = np.random.default_rng(0).integers(len(outputs), size=1 << 17)  # a trace may be long
    return trace.prompts[some].astype(np.int64), outputs[some].astype(np.int64)


def packed_steps(
    layers: list[Layer], trace: Trace | None, tokens: int, training: bool
) -> dict[Layer, WeightedSteps]:
    """Without a cache. A training document is a prompt with its output."""
    prompts, outputs = _requests(trace)
    steps = {}
    for layer in layers:
        lengths = prompts + outputs if training and layer.shape.causal else prompts
        lengths = np.minimum(lengths, layer.longest) if layer.longest else lengths
        sample = StepSample(seed=0)
        for batch in itertools.islice(batching.packed(lengths, tokens, training), _PACKS_DRAWN):
            sample.add(Step(layer.shape, batch.q_lens, batch.kv_lens), layer.count / _PACKS_DRAWN)
        steps[layer] = sample.weighted(_PACKS_KEPT)
    return steps


def served_steps(
    caches: dict[Layer, Problem], trace: Trace | None, max_batch: int, chunk: int
) -> dict[Layer, WeightedSteps]:
    """`caches` has each layer's problem over pages or, for the prompts of latent attention, without
    a cache. Every load counts half as much as the last.
    """
    if not caches:
        return {}
    prompts, outputs = _requests(trace)
    contexts = [layer.longest for layer in caches if layer.longest and layer.name != "chunked"]
    context = max(contexts, default=int((prompts + outputs).max()))
    outputs = np.clip(outputs, 1, context)
    prompts = np.clip(prompts, 1, context + 1 - outputs)  # a prompt that is cut leaves room
    if any(layer.keys for layer in caches):  # the prompts go to the encoder
        prompts = np.ones_like(prompts)
    key_bytes = max(_key_bytes(problem) for problem in caches.values() if problem.cached)
    graph_context = min(max(contexts, default=_USUAL_CONTEXT), _USUAL_CONTEXT)

    samples = {layer: StepSample(seed=0) for layer in caches}
    for index, load in enumerate(batching.loads(max_batch)):
        limits = Limits(load, chunk, MAX_CACHE_BYTES // key_bytes)
        batches = list(batching.served(prompts, outputs, limits))
        steps = {
            layer: list(_calls(layer, problem, batches, max_batch, graph_context))
            for layer, problem in caches.items()
        }
        cost = sum(step.cost * calls for own in steps.values() for step, calls in own)
        for layer, own in steps.items():
            for step, calls in own:
                samples[layer].add(step, calls / cost / 2**index)
    kept = {layer: sample.weighted(MAX_STEPS // len(caches)) for layer, sample in samples.items()}
    total = sum(weight for own in kept.values() for _, weight in own) / 100
    return {layer: [(step, weight / total) for step, weight in own] for layer, own in kept.items()}


def _key_bytes(p: Problem) -> int:
    return p.kv_heads * (p.head_dim + (0 if p.latent else p.value_dim)) * p.kv_element_bytes


def _own_part(layer: Layer, q_lens: Lengths, kv_lens: Lengths) -> tuple[Lengths, Lengths]:
    """The sequences of a step that one of latent attention's two shapes gets."""
    if layer.only == "decodes":
        own = q_lens == 1
        return q_lens[own], np.minimum(kv_lens[own], layer.chosen_keys or MAX_LENGTH)
    own = (q_lens > 1) & (kv_lens <= (layer.chosen_keys or MAX_LENGTH))
    # Their keys are expanded for every head, so a server takes a long context in parts.
    room = MAX_CACHE_BYTES // _key_bytes(layer.shape) // max(int(own.sum()), 1)
    return q_lens[own], np.minimum(kv_lens[own], np.maximum(q_lens[own], room))


def _calls(
    layer: Layer, problem: Problem, batches: list[Batch], max_batch: int, graph_context: int
) -> Iterator[tuple[Step, float]]:
    """As in vLLM, decodes replay a CUDA graph, for a padded batch and the whole context."""
    packed = problem.head_dim_v is None and not layer.only
    problem = replace(problem, causal=layer.keys is None, packed_kv=packed)
    for q_lens, kv_lens, repeats in batches:
        hints = (0, 0)
        if layer.only:
            q_lens, kv_lens = _own_part(layer, q_lens, kv_lens)
            if not len(q_lens):
                continue
        elif layer.keys:
            kv_lens = np.full_like(kv_lens, layer.keys)
        elif layer.name == "chunked" and layer.longest:  # its part in the last chunk
            kv_lens = (kv_lens - 1) % layer.longest + 1
            q_lens = np.minimum(q_lens, kv_lens)
        if q_lens.max() == 1 and layer.name != "chunked":
            size = len(q_lens)
            multiple = min(1 << (size - 1).bit_length(), _GRAPH_BATCH_STEP)
            padding = np.zeros(min(-size % multiple, max_batch - size), np.int64)
            q_lens, kv_lens = np.append(q_lens, padding + 1), np.append(kv_lens, padding)
            hints = (1, layer.keys or layer.chosen_keys or graph_context)
        yield Step(problem, q_lens, kv_lens, hints), repeats * layer.count
