"""Configs that between them take every branch of every family: (dtype, head dim, knobs)."""

from tests.support import samples

SPREAD = {
    "d64-default": ("bf16", 64, {}),
    "d96-default": ("bf16", 96, {}),
    "d128-default": ("bf16", 128, {}),
    "d256-default": ("bf16", 256, {}),
    "d64-one-consumer": (
        "fp16",
        64,
        {"query_tile": 64, "key_tile": 80, "ping_pong": False, "tile_order": "static"},
    ),
    "d64-four-consumers": (
        "bf16",
        64,
        {"query_tile": 256, "key_tile": 64, "stages": 4, "l2_group_mb": 0},
    ),
    "d96-three-consumers": (
        "fp16",
        96,
        {"query_tile": 192, "key_tile": 96, "query_source": "smem", "query_stages": 2, "stages": 3},
    ),
    "d128-eager": (
        "fp16",
        128,
        {"key_tile": 176, "query_source": "smem", "lazy_rescale": False},
    ),
    "d256-half-query": ("fp16", 256, {"query_source": "half", "ping_pong": False}),
}


def problem_and_config(name, **shape):
    dtype, head_dim, knobs = SPREAD[name]
    problem = samples.problem(dtype=dtype, head_dim=head_dim, **shape)
    return problem, samples.config(problem, **knobs)
