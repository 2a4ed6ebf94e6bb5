"""`attntune bench`."""

import random
import time
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.analysis.compare import TREE_MARGIN, compare, speedup, suite_speedup, training_speedup
from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.backends.space import load_checked_study
from attntune.cli.options import (
    JsonOption,
    RegimeOption,
    ResultsOption,
    StudyArgument,
    TableOption,
    WithoutOption,
    open_table,
)
from attntune.cli.output import microseconds, say, show, show_json, show_table
from attntune.cli.run_text import (
    error_cell,
    exit_status,
    heading,
    over_cap_notes,
    show_troubles,
    show_workload,
    shows_errors,
    winner_columns,
)
from attntune.cli.worst_cases import progress_line, show_worst
from attntune.errors import InputError
from attntune.export.table import update_table
from attntune.gpu.device import best_ordinal, open_device
from attntune.gpu.sources import KernelTree, shipped_tree
from attntune.measure.bench import Bench, BenchPlan
from attntune.measure.environment import environment_of
from attntune.store.folder import RunFolder, new_run_id, now
from attntune.store.records import OtherSources, ProblemResult, Run
from attntune.workloads.random_problems import random_study
from attntune.workloads.study import MAX_PROBLEMS

_FRESH_SEEDS = 1_000_000


def bench(
    study: StudyArgument = "quick",
    config: Annotated[
        str | None,
        typer.Option(metavar="K=V,...", help="Run the table's choice with these knobs changed."),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="KERNELS_DIR", help="Race another copy of `kernels/` at the same configs."
        ),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="Time only the problems of this name. `*` is a wildcard."
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            "--random",
            metavar="N",
            min=1,
            max=MAX_PROBLEMS,
            help="Draw N problems like the study's, and list the worst.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="The seed for `--random`. The default is a fresh one."
        ),
    ] = None,
    without: WithoutOption = None,
    regime: RegimeOption = None,
    device: Annotated[int | None, typer.Option(metavar="N", help="The GPU's number.")] = None,
    table: TableOption = None,
    results: ResultsOption = paths.DEFAULT_RESULTS,
    as_json: JsonOption = False,
) -> None:
    """Time the table's choices through the public calls, beside other libraries. Needs a GPU.

    It stores the run. A *peer* is another attention library. A peer that is missing, refuses a
    problem or disagrees with the reference is listed with the reason. Decodes, caches and windows
    also get their *memory floor*, which is the time of a kernel that only reads as many bytes.

    A study that has both passes of a shape also gets the speed-up of forward plus backward, where
    each pass has its own fastest peer. The output ends with the time of an average call by the
    study's weights, and the share of it that goes to your own table's entries for the same model.

    A problem in 8 bits or with a `max_error` adds everyone's errors. A choice that is over its cap
    is still timed and stored, and the command exits with 1. A choice that gives a wrong result is
    removed from the results folder's table. A problem that runs out of GPU memory fails, and the
    others still run.

    ### Peers

    All peers need PyTorch. Each races with the fastest of its configs. A config's name lists the
    knobs that differ from their first value, as in `fa3-paged-splits32`.

    - `cudnn` and `fa2` are PyTorch's own kernels. `folded` passes a decode's grouped heads as
      tokens.
    - `fa3` needs `flash_attn_interface`, or the third-party `fa3-fwd` build, which has only the
      bf16 forward pass without pages or windows. Its knobs are the call (plain, `cache` or
      `paged`), a decode's `splits`, and `packed` or `unpacked` heads.
    - `fa4` needs `flash-attn-4`, which compiles each variant. Its knobs are a decode's `splits`,
      and `unpacked` heads.
    - `vllm_fa3` needs `vllm`, and runs only over pages. Its knob is `splits`.
    - `flashinfer` needs `flashinfer-python`. Its knob is its kernel: `fa2`, `decode`, or `fa3`,
      which takes minutes to compile.
    - `xqa` needs `flashinfer-python` too, and runs only decodes over pages.
    - `flashmla` needs `vllm`, and runs only latent attention over 16-bit pages of 64 keys.
    - `flex` is FlexAttention, compiled in the default mode, with a mask's pattern as its `mask_mod`
      and a bias in its `score_mod`. Its kernel is Triton's, or `fa4`, which needs `flash-attn-4`
      and PyTorch 2.11. Past head dim 256, `key_tile` gives it tiles that fit in shared memory.
    - `sdpa_efficient` is PyTorch's memory-efficient kernel. It and `cudnn` get a pattern, `causal`
      and a bias as one additive mask. It and `flex` race only with a mask or a bias, and in
      prefills past head dim 256.

    Over pages, PyTorch's kernels and `fa3` get a contiguous copy of the cache, except for
    `fa3-paged`. That copy is not timed. Neither is a peer's planning, nor `vllm_fa3`'s rounding of
    the queries for an FP8 cache.

    ### Profiling one config

    `--config` changes knobs of the table's choice, or of the default if they do not fit that
    choice. `family=prefill_mma` changes the family. The config runs alone in this process, so a
    profiler sees it. The run is not stored.

    ```sh
    ncu -k prefill_wgmma -c 1 --clock-control none attntune bench models \\
        --only flux-b1-s4608 --config query_tile=128,key_tile=128,stages=2
    ```

    ### Testing an edit of the kernels

    ```sh
    git worktree add ../before HEAD    # then edit kernels/
    attntune bench grid --against ../before
    ```

    The installed kernels are *faster* or *slower* if they differ from the other copy by more than
    1% and by more than twice the noise. Otherwise it is a *tie*. Both copies must pass the check,
    and take the same parameters and defines. The run is stored with the kind `against`, and never
    changes the table or a nightly run's baselines.

    ### Random problems

    `--random` looks for slow cases between the sizes that were tuned. It lists the ten worst
    against the peers and against the floor, with the geometric mean and the worst case of both. The
    run is stored under the name `STUDY-seedN`.

    ```sh
    attntune bench layouts --random 200                          # prints its seed
    attntune bench layouts --random 200 --seed 7 --only '042-*'  # one, with the full check and race
    ```

    Each of the study's problems gives its heads, types and features to a share of the draws, by its
    `weight`. Sizes are log-uniform, up to the study's largest `batch`, `seqlen` and `kv_len`. A
    problem over 1.5 TFLOP or 3 GiB is drawn again.

    - Over a cache, the draws are decodes, drafts of up to 64 tokens, up to four prefills or chunks,
      or such prefills among decodes. Their contexts are equal, spread, or one long among short
      ones. Half of the steps with equal queries come with `cu_seqlens_q`.
    - Without a cache, the draws stay dense or ragged, and square if the problem is.

    Here the floor is a model: the larger of the memory time and the time of the FLOPs at the tensor
    cores' peak, for the clock of that race. The peak is known for the H100, H200, H800 and GH200.
    To keep the run short, a race has 5 to 9 rounds. A large forward problem is compared with the
    reference in at least one head for each block of 32 rows, and must be finite in the other heads.
    """
    loaded = load_checked_study(study).in_regime(regime)
    if count:
        seed = random.randrange(_FRESH_SEEDS) if seed is None else seed
        say(f"Drawing with --seed {seed}.")
        loaded = random_study(loaded, count, seed)
    elif seed is not None:
        raise InputError("--seed is for --random. Add --random N, or leave it out.")
    if only is not None:
        loaded = loaded.only(only)
    knobs = None if config is None else _parse_knobs(config)
    family = knobs.pop("family", None) if knobs else None
    plan = BenchPlan(
        open_table(table, results),
        knobs,
        _read_tree(against) if against else None,
        family,
        tuple(without or ()),
        loaded.regime,
        survey=bool(count) and only is None,
    )
    gpu = open_device(best_ordinal(registry.ARCHS) if device is None else device)
    environment, started_at, began = environment_of(gpu, shipped_tree()), now(), time.monotonic()

    loaded = loaded.for_gpu(gpu.kind)
    runner, problems = Bench(gpu, plan), []
    runner.compile_ahead(case.problem for case in loaded.cases)
    for number, case in enumerate(loaded.cases, start=1):
        if not count:
            say(f"[{number}/{len(loaded.cases)}] {case.name}")
        problems.append(runner.run(case))
        if count:
            say(f"[{time.monotonic() - began:.0f} s] {progress_line(problems[-1])}")
    run = Run(
        id=new_run_id(loaded.name),
        kind="against" if plan.against else "bench",
        study=loaded.name,
        status="complete",
        started_at=started_at,
        finished_at=now(),
        elapsed_s=round(time.monotonic() - began, 3),
        regime=plan.regime,
        bandwidth_gbs=runner.bandwidth_gbs() if plan.is_plain else None,
        environment=environment,
        against=_describe(plan.against) if plan.against else None,
        problems=tuple(problems),
    )

    if as_json:
        show_json(run.model_dump(mode="json"))
    elif plan.survey and plan.is_plain:
        show_worst(run)
    else:
        _show_run(run, against)
        if plan.is_plain:
            show_workload(run, plan.table)
    for sentence in over_cap_notes(run):
        (say if as_json else show)(sentence)
    if plan.is_plain or plan.against:
        say(f"Run: {RunFolder.create(results, run).path}")
    if plan.is_plain and any(result.incumbent for result in run.problems):  # a choice was wrong
        for note in update_table(results):
            say(note)
    raise typer.Exit(exit_status(run))


def _parse_knobs(text: str) -> dict[str, str]:
    knobs = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(
                f"--config: {item!r} has no value. Write it like key_tile=128,stages=2."
            )
        knobs[name] = value
    if knobs.get("family") in LIBRARIES:
        raise InputError(f"--config: {knobs['family']} is a peer. Leave out --config to time it.")
    named = [registry.backend_named(knobs["family"])] if "family" in knobs else []
    named = named or [*registry.FAMILIES.values(), *(u.backend for u in registry.registered())]
    complaints = []
    for family in sorted(named, key=lambda each: _unlikeness(knobs, each.knob_values)):
        try:
            for name in knobs.keys() - {"family"}:
                family.parse_knob(name, knobs[name])
        except InputError as error:
            complaints.append(error)
    if len(complaints) == len(named):
        raise InputError(f"--config: {complaints[0]}")
    return knobs


def _unlikeness(names: Collection[str], known: Collection[str]) -> int:
    """Least for the family that was most likely meant, whose complaint is the useful one."""
    return sum((name not in known) + (not get_close_matches(name, known)) for name in names)


def _read_tree(folder: Path) -> KernelTree:
    """A kernels folder, or a checkout that has one."""
    tree = KernelTree(folder / "kernels" if (folder / "kernels").is_dir() else folder)
    registry.source_hashes(tree)  # raises if a family's file is missing
    return tree


def _describe(tree: KernelTree) -> OtherSources:
    return OtherSources(path=str(tree.root.resolve()), source_hashes=registry.source_hashes(tree))


def _show_run(run: Run, against: Path | None) -> None:
    peers = list(dict.fromkeys(p.name for result in run.problems for p in result.peers if p.timing))
    extra = [">Other (us)", ">Speed-up", "Ours is"] if against else [f">{p} (us)" for p in peers]
    if peers:
        extra.append(">Speed-up")
    floors = (">Floor (us)", ">x floor") if any(r.floor for r in run.problems) else ()
    show(heading(run))
    headers, rows = winner_columns(run)
    rivals = (["Other"] if against else peers) if shows_errors(run) else []
    for result, row in zip(run.problems, rows, strict=True):
        row += _rival_errors(result, rivals)
        row += _floor_cells(result)[: len(floors)] + _rival_cells(result, peers)
    errors = (f">{name} error" for name in rivals)
    show_table(("Problem", "Config", *headers, *errors, *floors, *extra), rows)
    show_troubles(run)
    _show_notes(run)
    for title, suite in (
        (f"Speed-up over {against or 'the fastest peer'}", suite_speedup(run.problems)),
        ("For forward plus backward", training_speedup(run.problems)),
    ):
        if suite:
            show(
                f"{title}: {suite.geometric_mean:.3f} (geometric mean of {suite.problems}); "
                f"worst {suite.worst:.3f} on {suite.worst_problem}."
            )


def _rival_errors(result: ProblemResult, rivals: list[str]) -> list[str]:
    errors = {peer.name: peer.relative_error for peer in result.peers}
    if result.against:
        errors["Other"] = result.against.relative_error
    return [error_cell(errors.get(name)) for name in rivals]


def _floor_cells(result: ProblemResult) -> list[str]:
    if not (result.winner and result.floor):
        return ["-", "-"]
    ours_us, floor_us = result.winner.time_us, result.floor.time_us
    return [
        microseconds(floor_us),
        f"{ours_us / floor_us:.2f}",
    ]


def _rival_cells(result: ProblemResult, peers: list[str]) -> list[str]:
    ratio = speedup(result)
    ours, theirs = (m and m.timing for m in (result.winner, result.against))
    if ours and theirs:
        return [microseconds(theirs.time_us), f"{ratio:.3f}", compare(ours, theirs, TREE_MARGIN)]
    timed = {peer.name: microseconds(peer.timing.time_us) for peer in result.peers if peer.timing}
    times = [timed.get(name, "-") for name in peers]
    return [*times, f"{ratio:.3f}"] if ratio else times


def _show_notes(run: Run) -> None:
    """Each note once, with the problems that it holds for."""
    notes: dict[str, list[str]] = {}
    done = [result for result in run.problems if result.status == "done"]
    for result in done:
        texts = [f"{peer.name} not timed: {peer.reason}" for peer in result.peers if peer.reason]
        if result.problem.dropout and any(peer.timing for peer in result.peers):
            texts.append("The peers draw their own dropout masks, so they were checked without.")
        if result.reason:
            texts.append(f"Config: {result.reason}")
        for side, measurement in (("Our", result.winner), ("The other", result.against)):
            if measurement and measurement.detail:
                texts.append(f"{side} kernel: {measurement.detail}")
        for text in texts:
            notes.setdefault(text, []).append(result.name)
    for text, names in sorted(notes.items()):
        show(text if len(names) == len(done) else f"{text} ({', '.join(names)})")
