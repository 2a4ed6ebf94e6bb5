"""A family is one of attntune's CUDA kernels, and its knobs are the choices that tuning makes.

A value for each knob makes a config. A config is legal if it fits in the GPU's shared memory and
registers, and meets the conditions below. `attntune check` counts a study's legal configs.

In a study, a list restricts a knob, and one value pins it:

```toml
[space.prefill_wgmma]           # for the study
key_tile = [96, 128]

[workload.space.prefill_wgmma]  # for the workload above this line
ping_pong = false
```

The family is a choice in the search too, so a pin binds only its own family. Add
`families = ["prefill_wgmma"]` to rule out the others.

The winner obeys your study, and replaces the table's entry even if that entry was faster. The
shipped study `quick` is an exception, because it narrows its space only to save time. A default
that the study rules out is still timed, as the baseline for the gain.

- `tile_order`, `l2_group_mb`, `split_warps` and `split_rounds` are run-time arguments, and cost no
  compile.
- With a mask, `key_tile`, `query_step` and `key_step` must divide 64 or be multiples of it.
- In `prefill_wgmma` and `prefill_wgmma8`, a switch that has only one value also accepts the other,
  with a warning, and uses its own. So older studies and tables still open.

Attributes:
    key_tile: The keys of each step of the main loop.
    stages: The number of buffers for K and V.
    warps: The warps of a thread block.
    query_source: Whether Q is read from shared memory at each step, or kept in registers. Where a
        family has `half`, it keeps half of the head dim in registers.
    ping_pong: Whether the warpgroups take strict turns on the tensor cores.
    lazy_rescale: Rescales the output only when a row's maximum has grown 256-fold in weight.
        Rescaling at every step has a little less error.
    l2_group_mb: Heads whose K and V fit in this much of the L2 cache are scheduled together, with
        the longest tiles first. 0 takes one KV head at a time.
    pack_heads: A tile takes all the query heads of one KV head, and fewer tokens. That suits
        windows and short sequences. It is off with a mask or a bias.
    loads: Whether K and V come by TMA or by cp.async. 8-bit caches, and pages of under 8 keys, need
        `copies`.
    tile: The keys of a thread block. In the separate pass for dQ, it is the queries.
    query_step: The queries of each step of the main loop.
    key_step: The keys of each step of the separate pass for dQ. Without that pass, only 64 is
        legal.
    key_source: Whether K and V are read from shared memory, or kept in registers. `half` keeps only
        K in registers.
"""
