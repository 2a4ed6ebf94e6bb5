"""The C++ launcher against the Python one: the same choices, and the same bits."""

import contextlib
import copy
import os
import random
import re
import subprocess
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.backends.families import launch
from attntune.backends.families.params import Params
from attntune.dispatch.schema import Failure, GpuEntries, UnmetCap
from attntune.dispatch.table import choose
from attntune.errors import InputError, NoSafeConfigError
from attntune.gpu import cache
from attntune.gpu.device import GpuKind
from attntune.gpu.memory import View, dense_strides
from attntune.problem import TENSOR_ARGUMENTS
from attntune.runtime.call import Call
from attntune.runtime.signature import Signature
from tests.emulator.build import build_for_cpu, driver_library, runtime_library
from tests.support import exports, gpu, masked, oracle, samples
from tests.support.marks import on_gpu
from tests.support.spread import DRAFTS_IN_FP8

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
            pools[variant] = [family.default(problem, kind.arch), *legal[:3]]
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


def scrambled(shape, seed):
    """As the example makes them."""
    index = np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(seed)
    bits = 0x3F00 | (index * index * np.uint32(2654435761) >> 16 & 0x807F)
    return bits.astype(np.uint16).view(oracle.DTYPES["bf16"]).reshape(shape)


def examples_calls(table):
    def operands(q_rows, k_rows):
        shapes = ((*q_rows, 4, 64), (*k_rows, 2, 64), (*k_rows, 2, 64), (*q_rows, 4, 64))
        *inputs, out = (gpu.upload(scrambled(own, n)) for n, own in enumerate(shapes, start=1))
        return inputs, {"out": out, "causal": True, "table": table}

    inputs, named = operands((2, 150), (2, 150))
    yield attntune.attention(*inputs, **named)
    inputs, named = operands((200,), (200,))
    starts = gpu.upload(np.int32([0, 130, 135, 200]))
    ragged = {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": starts,
        "max_seqlen_q": 130,
        "max_seqlen_k": 130,
    }
    yield attntune.attention(*inputs, **ragged, **named)
    inputs, named = operands((2, 1), (128, 16))
    pages = gpu.upload(np.arange(128, dtype=np.int32)[::-1].reshape(2, 64))
    yield attntune.paged_attention(*inputs, pages, gpu.upload(np.int32([1000, 77])), **named)


def run_options(folder):
    """For a C++ program that loads the driver, or the emulator in its place."""
    environment = dict(os.environ)
    if cache.build is build_for_cpu:
        (folder / "libcuda.so.1").symlink_to(driver_library())
        environment |= {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(runtime_library())}
    return {"env": environment, "capture_output": True, "text": True}


@pytest.fixture
def example(device, tmp_path):
    """Exports a table for `kind`, and gives the folder and a way to run its example."""

    def export(kind=device.kind, family=None):
        heads = {"heads": 4, "kv_heads": 2, "causal": True}
        dense = samples.problem(batch=2, seqlen=150, **heads)
        ragged = samples.problem(batch=3, seqlen=200, tokens=200, **heads)
        decode = samples.problem(op="decode", batch=2, seqlen=1, kv_len=1024, page_size=16, **heads)
        entries = [
            samples.entry(
                p, (family or registry.preferred_family(p, kind.arch)).complete({}, p, kind.arch)
            )
            for p in (dense, ragged, decode)
        ]
        build = (
            exports.frugal_build(device, entries)
            if kind.arch == device.kind.arch
            else exports.hollow_build
        )
        folder = exports.export(tmp_path / "out", {kind: entries}, build)
        program = exports.compile_cpp(folder / "example.cpp", tmp_path / "example")
        options = run_options(tmp_path)
        return folder, lambda: subprocess.run([program, folder, "0"], **options)

    return export


@pytest.mark.parametrize("family", [None, on_gpu("serving_wgmma"), on_gpu("serving_mma")])
def test_the_example_gives_pythons_bits_and_refuses_another_exports_cubin(device, example, family):
    if family and device.kind.arch not in registry.FAMILIES[family].archs:
        pytest.skip(f"{family} does not run on this GPU")
    folder, run = example(family=registry.FAMILIES.get(family))
    done = run()
    assert done.returncode == 0, done.stdout + done.stderr
    outs = [
        gpu.download(out)
        for out in examples_calls(attntune.DispatchTable.load(folder, strict=True))
    ]
    assert re.findall(r"crc32 (\w+)", done.stdout) == [
        f"{zlib.crc32(out.tobytes()):08x}" for out in outs
    ]
    inputs = [scrambled((2, 150, heads, 64), seed) for seed, heads in ((1, 4), (2, 2), (3, 2))]
    oracle.assert_right(outs[0], None, *inputs, causal=True)

    cubin = next(folder.glob(f"cubins/{family or 'decode'}*"))
    cubin.write_bytes(cubin.read_bytes() + b"\0")
    done = run()
    assert (done.returncode, done.stdout, cubin.name in done.stderr) == (1, "", True)


def test_a_mask_and_a_bias_give_pythons_bits(device, tmp_path):
    """With so few queries that it would else be a decode."""
    features = {"mask": "padding(0.5)", "bias": "1,h,q,k", "fp32_bias": True}
    problem = samples.problem(batch=2, seqlen=9, kv_len=200, heads=4, kv_heads=2, **features)
    arch = device.kind.arch
    entries = [
        samples.entry(problem, registry.preferred_family(problem, arch).default(problem, arch))
    ]
    frugal = exports.frugal_build(device, entries)
    real = cache.build

    def build(tree, spec):
        return (real if spec.entry == "pack_mask" else frugal)(tree, spec)

    folder = exports.export(tmp_path / "out", {device.kind: entries}, build)
    source = Path(__file__).with_name("masks.cpp")
    program = exports.compile_cpp(source, tmp_path / "masks", f"-I{folder}")
    named = dict(zip("qkv", oracle.gaussian_qkv(problem), strict=True))
    named["mask"] = masked.patchwork((2, 1, 9, 200), seed=2) | (np.arange(200) > 190)
    named["bias"] = np.random.default_rng(0).normal(size=(1, 4, 9, 200)).astype(np.float32)
    for name, values in named.items():
        values.tofile(tmp_path / name)
    files = [tmp_path / name for name in named]
    done = subprocess.run([program, folder, *files], **run_options(tmp_path))

    table = attntune.DispatchTable.load(folder, strict=True)
    extras = {name: gpu.upload(named[name]) for name in ("mask", "bias")}
    out, lse = gpu.run(*(named[name] for name in "qkv"), table=table, **extras)
    oracle.assert_right(out, lse, **named)
    refusal = "The mask must broadcast to [batch, heads, q_len, kv_len]."
    assert done.stdout.splitlines() == [f"{zlib.crc32(out.tobytes()):08x}", refusal], done.stderr


def test_a_draft_mask_and_fp8_queries_give_pythons_bits(device, tmp_path):
    sizes = {"batch": 2, "seqlen": 5, "kv_len": 64, "heads": 4, "kv_heads": 2, "page_size": 16}
    problem, arch = samples.problem(causal=True, **sizes, **DRAFTS_IN_FP8), device.kind.arch
    config = registry.preferred_family(problem, arch).complete({"key_tile": 64}, problem, arch)
    entries = [samples.entry(problem, config)]
    folder = exports.export(
        tmp_path / "out", {device.kind: entries}, exports.frugal_build(device, entries)
    )
    source = Path(__file__).with_name("drafts.cpp")
    program = exports.compile_cpp(source, tmp_path / "drafts", f"-I{folder}")
    inputs = [x.astype(ml_dtypes.float8_e4m3fn) for x in oracle.gaussian_qkv(problem)]
    inputs += [np.arange(8, dtype=np.int32).reshape(2, 4), np.int32([64, 9])]
    inputs.append(np.random.default_rng(0).random((2, 5, 5)) < 0.5)
    files = [tmp_path / str(index) for index in range(len(inputs))]
    for values, file in zip(inputs, files, strict=True):
        values.tofile(file)
    done = subprocess.run([program, folder, *files], **run_options(tmp_path))

    *tensors, drafts, out = map(gpu.upload, (*inputs, gpu.nans(problem.out_shape, "bf16")))
    table = attntune.DispatchTable.load(folder, strict=True)
    attntune.paged_attention(*tensors, draft_mask=drafts, q_scale=0.5, out=out, table=table)
    assert np.isfinite(result := gpu.download(out)).all()
    assert done.stdout.split() == [f"{zlib.crc32(result.tobytes()):08x}"], done.stderr


def test_the_example_refuses_a_table_for_another_architecture(example):
    done = example(GpuKind("Orin", "8.7", 16))[1]()
    assert (done.returncode, done.stdout) == (1, "")
    assert "made for the Orin" in done.stderr


def test_the_launcher_has_the_drivers_numbers():
    from cuda.bindings import driver as cuda

    launch_id = cuda.CUlaunchAttributeID
    attribute, text = cuda.CUdevice_attribute, (paths.CPP / "attntune" / "driver.hpp").read_text()
    assert {name: int(value) for name, value in re.findall(r"\bk(\w+) = (\d+)", text)} == {
        "SmCount": attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        "Major": attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        "Minor": attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        "MaxDynamicSmem": cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        "OverlapLaunches": launch_id.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        "Uint16": cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        "Swizzle64": cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        "Swizzle128": cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        "Promote128": cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    }
