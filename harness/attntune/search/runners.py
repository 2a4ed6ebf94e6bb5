"""Opening the GPUs, or the recording, that `--device` and `--scheduler` name."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from attntune.backends import registry
from attntune.errors import InputError, NoGpuError, suggestion
from attntune.gpu.device import best_ordinal, device_count, open_device
from attntune.gpu.driver import NoHardwareError
from attntune.gpu.sources import shipped_tree
from attntune.measure.compiler import CompilePool
from attntune.measure.live import LiveRunner
from attntune.measure.remote import remote_runners
from attntune.measure.replay import ReplayRunner, open_recording
from attntune.measure.runner import Runner
from attntune.search.options import Progress
from attntune.workloads.study import Study


@contextlib.contextmanager
def open_runners(
    device: str,
    scheduler: str | None,
    progress: Progress,
    replay: Callable[[], ReplayRunner] | None = None,
) -> Iterator[list[Runner]]:
    """`replay` opens the recording for `--device replay`, and for `auto` if there is no GPU."""
    names = ("auto", "all", "replay") if replay else ("auto", "all")
    if device not in names and not device.isdecimal():
        raise InputError(f"{device!r} is not a device. {suggestion(device, (*names, '0', '1'))}")
    if scheduler is not None and device.isdecimal():
        raise InputError(f"Each Dask worker has its own GPU. Drop --device {device}.")
    if replay and device == "auto" and scheduler is None:
        try:
            device_count()
        except NoHardwareError as error:
            progress.note(str(error))
            device = "replay"
    recording = replay() if replay and device == "replay" else None
    with contextlib.ExitStack() as stack:
        if scheduler is not None:
            yield stack.enter_context(remote_runners(scheduler, recording, progress.note))
        else:
            yield [recording] if recording else _local_runners(device, progress, stack)


def _local_runners(device: str, progress: Progress, stack: contextlib.ExitStack) -> list[Runner]:
    if device == "all":
        ordinals = list(range(device_count()))
    else:
        ordinals = [best_ordinal(registry.ARCHS) if device == "auto" else int(device)]
    compilers = stack.enter_context(contextlib.closing(CompilePool(shipped_tree())))
    runners: list[Runner] = []
    for ordinal in ordinals:
        try:
            runner = LiveRunner(open_device(ordinal), shipped_tree(), compilers)
            runners.append(stack.enter_context(contextlib.closing(runner)))
        except NoGpuError as error:
            if len(ordinals) == 1:
                raise
            progress.note(f"Left out GPU {ordinal}: {error}")
    if not runners:
        raise NoGpuError("This machine has no usable GPU. Run `attntune doctor`.")
    return runners


def replay_of(study: Study, results: Path, progress: Progress) -> ReplayRunner:
    runner = open_recording(study, results)
    progress.note(
        f"Replaying a recording of an {runner.environment.gpu.name} ({runner.replay_of}): "
        "the search is real, and nothing is measured here."
    )
    then, today = runner.environment.source_hashes, registry.source_hashes(shipped_tree())
    if any(then.get(family) != today.get(family) for family in runner.families):
        progress.note("The kernel sources differ from those that were recorded.")
    return runner
