"""Configs that between them take every branch of every family."""

from typing import NamedTuple

from tests.support import samples


class Entry(NamedTuple):
    problem: dict
    knobs: dict
    arch: str | None = None  # whose code to run; None is that of the GPU at hand
    gpu_only: bool = False  # on the emulator it would repeat another entry


def wgmma(dtype, head_dim, gpu_only=False, head_dim_v=None, **knobs):
    problem = {"dtype": dtype, "head_dim": head_dim, "head_dim_v": head_dim_v}
    return Entry(problem, knobs, "sm_90", gpu_only)


def mma(dtype, head_dim, arch=None, head_dim_v=None, accumulate="fp32", **knobs):
    problem = {
        "dtype": dtype,
        "head_dim": head_dim,
        "head_dim_v": head_dim_v,
        "accumulate": accumulate,
    }
    return Entry(problem, knobs | {"family": "prefill_mma"}, arch, gpu_only=arch is not None)


SPREAD = {
    "d64-default": wgmma("bf16", 64),
    "d96-default": wgmma("bf16", 96, gpu_only=True),
    "d128-default": wgmma("bf16", 128),
    "d256-default": wgmma("bf16", 256, gpu_only=True),
    "d64-one-consumer": wgmma(
        "fp16", 64, query_tile=64, key_tile=80, ping_pong=False, tile_order="static"
    ),
    "d64-four-consumers": wgmma("bf16", 64, gpu_only=True, query_tile=256, key_tile=64, stages=4),
    "d96-three-consumers": wgmma(
        "fp16", 96, query_tile=192, key_tile=96, query_source="smem", query_stages=2, stages=3
    ),
    "d128-wide": wgmma("fp16", 128, gpu_only=True, key_tile=176, query_source="smem"),
    "d256-half-query": wgmma("fp16", 256, query_source="half", ping_pong=False),
    "d40x104": wgmma("bf16", 40, head_dim_v=104),
    "d192x128": wgmma("bf16", 192, gpu_only=True, head_dim_v=128),
    "d8": wgmma("fp16", 8, gpu_only=True),
    "d248": wgmma("bf16", 248, gpu_only=True),
    "mma-d64": mma("bf16", 64),
    "mma-d40-eager": mma("fp16", 40, query_tile=64, key_tile=48, stages=3, lazy_rescale=False),
    "mma-d192x128": mma(
        "bf16",
        192,
        head_dim_v=128,
        query_tile=128,
        warps=8,
        key_tile=32,
        stages=2,
        query_source="registers",
    ),
    "mma-d20-unaligned": mma("fp16", 20, stages=2),
    "mma-fp16-sums": mma(
        "fp16", 80, accumulate="fp16", fp16_accumulate=True, lazy_rescale=False, key_tile=32
    ),
    # Only for few queries. SERVED has the rest of this family.
    "decode": Entry({"dtype": "bf16", "head_dim": 64}, {"family": "decode", "cluster": 1}),
    # Older GPUs' code, which a newer one runs from PTX.
    "sm70-d64": mma("fp16", 64, "sm_70"),
    "sm70-d136": mma("fp16", 136, "sm_70"),
    "sm75-d128": mma("fp16", 128, "sm_75"),
    "sm75-d256": mma("fp16", 256, "sm_75"),
    "sm75-fp16-sums": mma("fp16", 64, "sm_75", accumulate="fp16"),
    "sm80-d128": mma("bf16", 128, "sm_80"),
    "sm89-d256": mma("bf16", 256, "sm_89"),
    "sm89-fp16-sums": mma("fp16", 128, "sm_89", accumulate="fp16"),
}


def served(family, arch=None, gpu_only=False, knobs=(), **problem):
    """Keys are in a cache if the problem has pages or says so, and else in a ragged tensor."""
    problem = {"dtype": "bf16", "head_dim": 64, "heads": 6, "kv_heads": 2} | problem
    arch = "sm_90" if family.endswith("wgmma") or "cluster" in knobs else arch
    return Entry(problem, dict(knobs) | {"family": family}, arch, gpu_only)


EVERYTHING = {"window": (70, 9), "softcap": 3.0, "alibi": True, "sinks": True}
DRAFTS_IN_FP8 = {"draft_mask": True, "kv_dtype": "e4m3", "fp8_queries": True}
UNPACKED = {"pack_heads": False}
LATENT = {"head_dim": 576, "head_dim_v": 512, "latent": True, "kv_heads": 1}

# Variable lengths, and the features.
SERVED = {
    "wgmma-ragged": served("prefill_wgmma", knobs=UNPACKED),
    "wgmma-paged": served("prefill_wgmma", page_size=16, knobs={"query_tile": 128, "key_tile": 80}),
    "wgmma-everything": served("prefill_wgmma", dtype="fp16", page_size=32, **EVERYTHING),
    "wgmma-page8": served("prefill_wgmma", gpu_only=True, page_size=8, head_dim=96),
    "wgmma-page256": served("prefill_wgmma", gpu_only=True, page_size=256, head_dim=128),
    "wgmma-contiguous": served("prefill_wgmma", gpu_only=True, cached=True, head_dim=256),
    "wgmma-ragged-window": served(
        "prefill_wgmma",
        gpu_only=True,
        window=(33, -1),
        head_dim=192,
        head_dim_v=128,
        knobs={"tile_order": "static", "l2_group_mb": 0},
    ),
    "mma-ragged": served("prefill_mma", head_dim=20, knobs=UNPACKED),
    "mma-everything": served("prefill_mma", page_size=2, **EVERYTHING),
    "mma-paged": served("prefill_mma", gpu_only=True, page_size=64, head_dim=128),
    "sm70-everything": served(
        "prefill_mma", "sm_70", True, dtype="fp16", page_size=16, **EVERYTHING
    ),
    "sm75-ragged": served("prefill_mma", "sm_75", True, dtype="fp16"),
    "serving-paged": served("serving_wgmma", page_size=16, knobs={"key_tile": 64}),
    "serving-everything": served(
        "serving_wgmma",
        page_size=4,
        kv_dtype="e4m3",
        scale=-0.2,
        knobs={"key_tile": 64, "query_source": "half"},
        **EVERYTHING,
    ),
    "serving-page1": served("serving_wgmma", gpu_only=True, page_size=1, head_dim=128),
    "serving-e4m3": served(
        "serving_wgmma", gpu_only=True, page_size=16, kv_dtype="e4m3", head_dim=128
    ),
    "serving-int8": served(
        "serving_wgmma", gpu_only=True, cached=True, kv_dtype="int8", dtype="fp16", head_dim=256
    ),
    "serving-d128": served(
        "serving_wgmma", gpu_only=True, page_size=64, head_dim=128, window=(127, 0), sinks=True
    ),
    "serving-ragged": served(
        "serving_wgmma",
        gpu_only=True,
        head_dim=72,
        head_dim_v=40,
        knobs={"query_tile": 192, "key_tile": 80, "query_source": "smem", "loads": "copies"},
    ),
    "serving-d192x128": served("serving_wgmma", gpu_only=True, head_dim=192, head_dim_v=128),
    "serving-drafts": served(
        "serving_wgmma", gpu_only=True, page_size=16, head_dim=128, draft_mask=True
    ),
    "serving-drafts-fp8": served(
        "serving_wgmma", gpu_only=True, page_size=16, **DRAFTS_IN_FP8, knobs={"key_tile": 64}
    ),
    "serving-mma-drafts-fp8": served(
        "serving_mma",
        gpu_only=True,
        page_size=4,
        head_dim=80,
        dtype="fp16",
        window=(70, 9),
        softcap=3.0,
        scale=-0.2,
        **DRAFTS_IN_FP8,
    ),
    "serving-mma-int8": served("serving_mma", page_size=2, kv_dtype="int8", knobs={"key_tile": 32}),
    "serving-mma-everything": served(
        "serving_mma", gpu_only=True, page_size=32, head_dim=96, **EVERYTHING
    ),
    "sm80-serving-e4m3": served(
        "serving_mma", "sm_80", True, page_size=16, kv_dtype="e4m3", head_dim=128
    ),
    "sm86-serving-d256": served("serving_mma", "sm_86", True, cached=True, head_dim=256),
    "serving-latent": served("wide_wgmma", page_size=64, **LATENT),
    "serving-latent-page16": served(
        "wide_wgmma",
        gpu_only=True,
        page_size=16,
        dtype="fp16",
        knobs={"ping_pong": True},
        **LATENT,
    ),
    "serving-latent-page1": served("wide_wgmma", gpu_only=True, page_size=1, **LATENT),
    "serving-latent-e4m3": served(
        "wide_wgmma", gpu_only=True, page_size=16, kv_dtype="e4m3", **LATENT
    ),
    "serving-latent-drafts-fp8": served(
        "wide_wgmma", gpu_only=True, page_size=64, **LATENT, **DRAFTS_IN_FP8
    ),
    "serving-latent-d288-everything": served(
        "wide_wgmma",
        gpu_only=True,
        page_size=4,
        kv_dtype="int8",
        scale=-0.1,
        **LATENT | {"head_dim": 288, "head_dim_v": 256} | EVERYTHING,
    ),
    "serving-d512": served("wide_wgmma", gpu_only=True, head_dim=512),
    "serving-d512-everything": served(
        "wide_wgmma", gpu_only=True, page_size=32, head_dim=512, **EVERYTHING
    ),
    "serving-d512-e4m3": served(
        "wide_wgmma", gpu_only=True, page_size=16, kv_dtype="e4m3", head_dim=512
    ),
    "serving-d384-page2": served("wide_wgmma", gpu_only=True, page_size=2, head_dim=384),
    "sm80-serving-d512": served("serving_mma", "sm_80", True, head_dim=512),
    "sm89-serving-latent-e4m3": served(
        "serving_mma", "sm_89", True, page_size=16, kv_dtype="e4m3", **LATENT
    ),
    "decode-paged": served(
        "decode",
        page_size=16,
        knobs={"cluster": 1, "key_tile": 32, "split_rounds": 1, "split_warps": 16},
    ),
    "decode-cluster": served(
        "decode",
        cached=True,
        dtype="fp16",
        head_dim=72,
        head_dim_v=40,
        knobs={
            "cluster": 2,
            "warps": 2,
            "key_tile": 16,
            "split_rounds": 1,
            "keys_first": True,
            "dependent_launch": True,
        },
    ),
    "decode-everything": served(
        "decode",
        page_size=4,
        kv_dtype="e4m3",
        scale=-0.2,
        **EVERYTHING,
        knobs={
            "cluster": 1,
            "warps": 2,
            "key_tile": 16,
            "query_rows": 16,
            "query_source": "smem",
            "split_rounds": 1,
        },
    ),
    "decode-int8": served(
        "decode", gpu_only=True, page_size=1, kv_dtype="int8", dtype="fp16", head_dim=128
    ),
    "decode-d256": served(
        "decode",
        gpu_only=True,
        page_size=256,
        head_dim=256,
        knobs={"cluster": 8, "split_warps": 32},
    ),
    "decode-d96-window": served(
        "decode", gpu_only=True, page_size=64, head_dim=96, window=(127, 0), sinks=True
    ),
    "decode-ragged": served(
        "decode", gpu_only=True, knobs={"cluster": 4, "query_rows": 32, "key_tile": 16}
    ),
    "decode-keys-first": served(
        "decode",
        gpu_only=True,
        page_size=8,
        head_dim=128,
        knobs={"cluster": 8, "key_tile": 32, "keys_first": True},
    ),
    "sm80-decode-e4m3": served(
        "decode", "sm_80", True, page_size=16, kv_dtype="e4m3", head_dim=128
    ),
    "sm89-decode": served("decode", "sm_89", True, page_size=16, head_dim=128),
}


def problem_and_config(name, arch="sm_90", **shape):
    entry = SPREAD[name]
    problem = samples.problem(**entry.problem, **shape)
    return problem, samples.config(problem, arch=entry.arch or arch, **entry.knobs)
