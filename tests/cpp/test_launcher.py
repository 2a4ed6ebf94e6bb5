"""The C++ launcher against the Python one: a launch gives the same bits."""

import os
import re
import subprocess
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.gpu import cache
from attntune.gpu.device import GpuKind
from tests.emulator.build import build_for_cpu, driver_library, runtime_library
from tests.support import exports, gpu, masked, oracle, samples
from tests.support.marks import on_gpu
from tests.support.spread import DRAFTS_IN_FP8

pytestmark = pytest.mark.usefixtures("nvrtc")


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
    entries = [samples.entry(problem, registry.default_config(problem, arch))]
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
