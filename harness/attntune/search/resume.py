"""Finding the runs that `--resume` continues, and refusing those whose timings do not compare."""

from collections.abc import Sequence
from pathlib import Path

from attntune.errors import InputError
from attntune.gpu.device import GpuKind
from attntune.search.options import Progress
from attntune.search.task import ProblemState
from attntune.store.folder import TABLE_PENDING, RunFolder, read_runs
from attntune.store.records import Run, Trial


def find_unfinished(
    results: Path, wanted: Sequence[Run], progress: Progress
) -> dict[GpuKind, RunFolder]:
    """For each kind of GPU, the study's newest run if that is unfinished.

    `wanted` has, for each available kind, the run that would start without `--resume`.
    """
    study, at_hand = wanted[0].study, {run.environment.gpu: run for run in wanted}
    tunes = [(f, run) for f, run in read_runs(results) if run.kind == "tune" and not run.nightly]
    own = [(folder, run) for folder, run in tunes if run.study == study]
    newest = {run.environment.gpu: (folder, run) for folder, run in own}
    unfinished = [item for gpu, item in newest.items() if gpu in at_hand and _is_unfinished(*item)]
    if not unfinished and own and _is_unfinished(*own[-1]):
        unfinished = own[-1:]  # of another kind, so it is refused below
    for folder, run in unfinished:
        if reason := _difference(run, at_hand.get(run.environment.gpu, wanted[0])):
            raise InputError(
                f"Cannot resume {folder.path}: {reason}. Leave out --resume to start a new run."
            )
    if not unfinished:
        by_study = {run.study: _is_unfinished(folder, run) for folder, run in tunes}
        others = ", ".join(filter(by_study.get, by_study))
        hint = f" To resume {others}, name that study." if others else ""
        progress.note(f"{study} has no unfinished run; starting anew.{hint}")
    return {run.environment.gpu: folder for folder, run in unfinished}


def _is_unfinished(folder: RunFolder, run: Run) -> bool:
    return run.status != "complete" or (folder.path / TABLE_PENDING).exists()


def _difference(run: Run, wanted: Run) -> str | None:
    then, now = run.environment, wanted.environment
    if run.regime != wanted.regime:
        return f"it ran in the {run.regime} regime, and needs --regime {run.regime} to go on"
    if run.replay_of != wanted.replay_of:
        return "it was a replay of another recording" if run.replayed else "it ran on a real GPU"
    if then.gpu != now.gpu:
        return f"it ran on another GPU ({then.gpu.name})"
    if then.source_hashes != now.source_hashes:
        return "the kernel sources have changed"
    if (then.nvrtc, then.driver) != (now.nvrtc, now.driver):
        return f"it ran with NVRTC {then.nvrtc} and driver {then.driver}"
    before, after = ([(p.name, p.problem, p.space) for p in r.problems] for r in (run, wanted))
    if before != after:
        return "the study's problems or knobs have changed"
    return None


def restore_states(states: Sequence[ProblemState], run: Run, trials: Sequence[Trial]) -> None:
    """Restores each problem's trials and winner from the stored run.

    The winner is chosen again if max_error has changed, or an exhaustive run has untried configs.
    """
    named = {state.case.name: state for state in states}
    for trial in trials:
        if trial.problem in named:
            named[trial.problem].add(trial)
    for state, result in zip(states, run.problems, strict=True):
        incomplete = run.exhaustive and len(state.times_us) < len(state.space.configs)
        if result.winner and result.max_error == state.case.max_error and not incomplete:
            state.result = result
