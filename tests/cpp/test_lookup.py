"""The C++ lookup against the Python one: the same kernel, grid and parameters."""

import contextlib
import copy
import random
import subprocess
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import attntune
from attntune.backends import registry
from attntune.backends.families import launch
from attntune.backends.families.params import Params
from attntune.dispatch.schema import Failure, GpuEntries, UnmetCap
from attntune.dispatch.table import choose
from attntune.errors import InputError, NoSafeConfigError
from attntune.gpu.device import GpuKind
from attntune.gpu.memory import View, dense_strides
from attntune.problem import TENSOR_ARGUMENTS
from attntune.runtime.call import Call
from attntune.runtime.signature import Signature
from tests.support import exports, samples

pytestmark = pytest.mark.usefixtures("nvrtc")

A100 = GpuKind('A100 "x" \\ ??/ é', "8.0", 108)
GPUS = (samples.H100, A100)
DTYPES = ("fp16", "bf16", "e4m3", "int8")
POINTERS = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "kv_lens",
    "page_table",
    "sinks",
    "alibi_slopes",
    "draft_mask",
)


class RandomCall:
    """`tuned` keeps to fewer variants, so that other calls meet some that have no cubin."""

    def __init__(self, chance, tuned=False):
        def size(most):
            number = round(2 ** chance.uniform(0, most))
            return chance.choice((number, 1 << number.bit_length() - 1))

        def rarely(usual, *others):
            return chance.choice(others) if chance.random() < 0.08 else usual

        layout = chance.choice(("dense", "ragged", "paged", "paged", "contiguous", "mixed"))
        ragged, paged = layout in ("ragged", "mixed"), layout in ("paged", "mixed")
        cached = paged or layout == "contiguous"
        dtype, dim = rarely("bf16", "fp16"), chance.choice((64, 128))
        batch, kv_heads, group = size(8), size(4), chance.choice((1, 4, 7, 8))
        seqlen = size(chance.choice((3, 14)))
        keys = chance.choice((seqlen, size(17), rarely(seqlen, 0) if not paged else 1))
        page_size = rarely(16, 64 if tuned else 32)
        self.sequences, self.max_pages = batch, -(-keys // page_size)
        q_rows = (1, chance.randint(seqlen, batch * seqlen)) if ragged else (batch, seqlen)
        k_rows = (
            (999, page_size)
            if paged
            else (1, keys * batch)
            if layout == "ragged"
            else (batch, keys)
        )
        kv_dtype = rarely(dtype, "e4m3") if cached else dtype
        q_dtype = chance.choice((dtype, kv_dtype))
        q, k = (*q_rows, kv_heads * group, dim), (*k_rows, kv_heads, dim)
        self.operands = {
            "q": (q, q_dtype),
            "k": (k, kv_dtype),
            "v": (k, kv_dtype),
            "out": (q, dtype),
        }
        if cached and kv_dtype == dtype and chance.random() < 0.02:  # latent attention
            for name, (shape, kind) in self.operands.items():
                self.operands[name] = ((*shape[:3], 576 if name in "qk" else 512), kind)
        self.extras = {
            "cu_seqlens_q": ragged and (batch + 1,),
            "cu_seqlens_k": layout == "ragged" and (batch + 1,),
            "kv_lens": cached and (batch,),
            "page_table": paged and (batch, self.max_pages),
            "sinks": rarely(False, (q[2],)),
            "alibi_slopes": rarely(False, (q[2],), (batch, q[2])),
        }
        side = chance.choice((1, 5, 64)) if ragged else seqlen
        self.extras["draft_mask"] = cached and rarely(False, (1, side, side), (batch, side, side))
        self.causal, self.window = (
            chance.random() < 0.6,
            rarely((-1, -1), (127, 0), (-1, 0), (9, 300)),
        )
        self.softcap, self.eighths = rarely(0, 30), rarely(0, 1, 1 if tuned else -1)
        self.hints = [chance.choice((-1, own, own)) for own in (seqlen, keys)]
        self.layout = "NHD" if cached else None

    def with_more_tokens(self, chance):
        """Of a ragged call: the next step of a server."""
        other, more = copy.deepcopy(self), chance.randint(1, self.operands["q"][0][1])
        for name in ("q", "out"):
            (one, rows, *rest), dtype = self.operands[name]
            other.operands[name] = ((one, rows + more, *rest), dtype)
        return other

    def request(self):
        """The problem, and the views as a kernel takes them."""
        views = {}
        for name, (shape, dtype) in self.operands.items():
            ragged = self.extras["cu_seqlens_k" if name in "kv" else "cu_seqlens_q"]
            views[name] = View(
                0, shape[bool(ragged) :], dense_strides(shape)[bool(ragged) :], dtype, 0
            )
        for name, shape in self.extras.items():
            if shape:
                dtype = TENSOR_ARGUMENTS[name].dtypes[0]
                views[name] = View(0, shape, dense_strides(shape), dtype, 0)
        max_q, max_k = (None if hint < 0 else hint for hint in self.hints)
        scoring = {
            "scale": self.eighths / 8 or None,
            "window": self.window,
            "softcap": self.softcap,
        }
        call = Call({}, None, None, None, max_q, max_k, self.layout, self.causal, **scoring)
        signature = Signature(call, views, ("out",))
        addresses, shapes, strides, _, _ = zip(*views.values(), strict=True)
        sizes, _, fixed, _ = signature.measure(shapes, call)
        return signature.problem(sizes, fixed), signature.views(shapes, strides, addresses)

    def numbers(self):
        tensors = [
            n for shape, kind in self.operands.values() for n in (64, DTYPES.index(kind), *shape)
        ]
        options = (self.causal, *self.window, self.softcap, self.eighths, *self.hints)
        pointers = (64 * bool(self.extras[name]) for name in POINTERS)
        slopes = self.extras["alibi_slopes"]
        stride = slopes[1] if slopes and len(slopes) == 2 else 0
        masks, side, _ = self.extras["draft_mask"] or (0, 0, 0)
        strides = (side, side * side * (masks > 1), stride)
        return map(int, (*tensors, *options, self.sequences, self.max_pages, *pointers, *strides))


def random_entries(chance, kind, calls):
    """Each has a study of its own, by which the two sides name it."""
    pools, entries = {}, []
    for number, call in enumerate(calls):
        problem = call.request()[0].key
        variant = problem.variant(kind.arch)
        family = registry.preferred_family(problem, kind.arch)
        if variant not in pools:
            knobs = (
                {n: chance.choice(v) for n, v in family.searched_values.items()} for _ in range(60)
            )
            configs = [family.complete(own, problem, kind.arch) for own in knobs]
            legal = [config for config in configs if not registry.why_illegal(config, variant)]
            pools[variant] = [registry.default_config(problem, kind.arch), *legal[:3]]
        study = f'{number}*/"\\??/é'
        entries.append(samples.entry(problem, chance.choice(pools[variant]), study=study))
    return entries


def with_caps_and_failures(chance, kind, entries):
    """A few entries have a cap. Some configs, defaults too, have failed on another problem."""
    caps = (chance.choice((None,) * 8 + (0.01, 0.02)) for _ in entries)
    entries = [
        e.model_copy(update={"max_error": cap}) for e, cap in zip(entries, caps, strict=True)
    ]
    found = {"outcome": "wrong", "run": "sample", "measured_at": samples.EPOCH}
    failures = [
        Failure(problem=replace(entry.problem, batch=999), config=entry.config, **found)
        for entry in entries[:6]
    ]
    unmet = [UnmetCap(problem=entry.problem, max_error=0.015) for entry in entries[:6]]
    return GpuEntries(gpu=kind, entries=entries[6:], failures=failures, unmet_caps=unmet)


def pythons_answer(table, call, kind):
    problem, views = call.request()
    try:
        choice = choose(table, problem, kind)
    except NoSafeConfigError:
        exported = table._folder.kernels_for(kind).candidates(problem, kind)
        return "unsafe" if exported else "none"
    if not choice.prebuilt:
        return "none"
    grid = choice.prebuilt.plan.rule.grid(problem, kind.sm_count)
    params = Params()
    launch.set_options(params, problem, views, {})
    launch.set_sizes(params, problem, views)
    params.set(grid.params)
    params.set({name: 64 for name in POINTERS if call.extras[name]})
    scalars = zlib.crc32(bytes(params)[Params.lse.offset : Params.q_map.offset])
    study = choice.source.entry.evidence.study if choice.source else "-"
    sizes = f"{grid.blocks} {grid.counters} {grid.workspace_bytes}"
    return f"{choice.match} family={choice.config.family},{choice.config} {study} {sizes} {scalars}"


def test_ten_thousand_calls_get_the_same_kernel_grid_and_argument(tmp_path):
    chance = random.Random(1)
    tuned = [RandomCall(chance, tuned=True) for _ in range(400)]
    parts = [with_caps_and_failures(chance, k, random_entries(chance, k, tuned)) for k in GPUS]
    folder = exports.export_parts(tmp_path / "out", parts, exports.hollow_build)
    program = exports.compile_cpp(
        Path(__file__).with_name("lookup.cpp"),
        tmp_path / "lookup",
        f"-I{folder}",
        "-fsanitize=undefined",
        "-fno-sanitize-recover",
    )
    table, listed = attntune.DispatchTable.load(folder), sorted(GPUS, key=lambda kind: kind.name)

    lines, expected = [], []
    steps = [call for call in tuned if call.extras["cu_seqlens_q"] and call.extras["page_table"]]
    calls = tuned + [call.with_more_tokens(chance) for call in steps * 4]
    for call in (*calls, *(RandomCall(chance) for _ in range(10_000 - len(calls)))):
        which = chance.randrange(2)
        kind = replace(listed[which], sm_count=chance.choice((listed[which].sm_count,) * 3 + (78,)))
        with contextlib.suppress(InputError):  # a few calls have too many rows for any grid
            expected.append(pythons_answer(table, call, kind))
            lines.append(" ".join(map(str, (which, kind.sm_count, *call.numbers()))))
    assert len(lines) > 9_900
    text = "\n".join((str(len(lines)), *lines))
    answers = subprocess.check_output([program], input=text, text=True).splitlines()
    assert (
        next((pair for pair in zip(answers, expected, strict=True) if pair[0] != pair[1]), None)
        is None
    )
    counts = Counter(answer.split()[0] for answer in answers)
    assert min(counts[match] for match in ("exact", "nearest", "default", "none")) > 100, counts
    assert counts["unsafe"] > 20, counts
