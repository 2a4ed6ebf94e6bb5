"""Configs that between them take every branch of every family."""

from typing import NamedTuple

from tests.support import samples


class Entry(NamedTuple):
    problem: dict
    knobs: dict
    arch: str | None = None  # whose code to run; None is that of the GPU at hand
    gpu_only: bool = False  # on the emulator it would repeat another entry


def wgmma(dtype, head_dim, gpu_only=False, **knobs):
    return Entry({"dtype": dtype, "head_dim": head_dim}, knobs, "sm_90", gpu_only)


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
    "d128-eager": wgmma(
        "fp16", 128, gpu_only=True, key_tile=176, query_source="smem", lazy_rescale=False
    ),
    "d256-half-query": wgmma("fp16", 256, query_source="half", ping_pong=False),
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


def problem_and_config(name, arch="sm_90", **shape):
    entry = SPREAD[name]
    problem = samples.problem(**entry.problem, **shape)
    return problem, samples.config(problem, arch=entry.arch or arch, **entry.knobs)
