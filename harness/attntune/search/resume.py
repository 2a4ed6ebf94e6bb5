"""Finding the run that `--resume` continues, and refusing one whose timings no longer compare."""

from pathlib import Path

from attntune.errors import InputError
from attntune.store.folder import RunFolder, read_runs
from attntune.store.records import Run


def find_unfinished(results: Path, wanted: Run) -> RunFolder | None:
    """The study's newest tuning run, if that did not finish. `wanted` is the run to start else."""
    own = [(f, run) for f, run in read_runs(results) if _is_tune(run) and run.study == wanted.study]
    if not own or own[-1][1].status == "complete":
        return None
    folder, run = own[-1]
    if reason := _difference(run, wanted):
        raise InputError(
            f"Cannot resume {folder.path}: {reason}. Leave out --resume to start a new run."
        )
    return folder


def other_unfinished_studies(results: Path) -> list[str]:
    newest = {run.study: run for _, run in read_runs(results) if _is_tune(run)}
    return [study for study, run in newest.items() if run.status != "complete"]


def _is_tune(run: Run) -> bool:
    return run.kind == "tune" and not run.nightly


def _difference(run: Run, wanted: Run) -> str | None:
    then, now = run.environment, wanted.environment
    if run.regime != wanted.regime:
        return f"it ran in the {run.regime} regime, and needs --regime {run.regime} to go on"
    if run.replay_of != wanted.replay_of:
        return "it was a replay of another recording" if run.replayed else "it ran on a real GPU"
    if run.cards > 1:
        return "it ran on several GPUs"
    if (then.gpu, then.card) != (now.gpu, now.card):
        return f"it ran on another GPU ({then.gpu.name}, card {then.card})"
    if then.source_hashes != now.source_hashes:
        return "the kernel sources have changed"
    if (then.nvrtc, then.driver) != (now.nvrtc, now.driver):
        return f"it ran with NVRTC {then.nvrtc} and driver {then.driver}"
    before, after = ([(p.name, p.problem, p.space) for p in r.problems] for r in (run, wanted))
    if before != after:
        return "the study's problems or knobs have changed"
    return None
