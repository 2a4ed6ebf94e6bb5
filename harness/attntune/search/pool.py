"""One or more GPUs under one budget. Each problem is tuned once on each kind of GPU.

The search and the run folders stay in this process, with a thread for each card, so losing a card
loses no trial. The other cards then stop, and the unfinished problems are assigned again.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from attntune.analysis.suites import grouped
from attntune.dispatch.table import table_in_results
from attntune.errors import AttntuneError, CudaError, InputError, NoGpuError
from attntune.export.caps import shared_cap_notes
from attntune.export.table import update_table
from attntune.measure.runner import GpuLostError, OutOfTimeError, Runner
from attntune.measure.worker import WorkerCrashedError, WorkerTimeoutError
from attntune.search.options import Options, Progress
from attntune.search.resume import find_unfinished
from attntune.search.run_log import RunLog, new_run
from attntune.search.task import ProblemState, Task, states_for
from attntune.store.folder import TABLE_PENDING, RunFolder, now
from attntune.store.records import Measurement
from attntune.workloads.study import Study, common_regime

OUT_OF_BUDGET = "the budget ran out first; raise --budget"
_MAX_WAVE = 32
_LOSSES = (GpuLostError, NoGpuError, CudaError, WorkerCrashedError, WorkerTimeoutError)


class _HaltedError(Exception):
    """Ends a card's stage early, because another card was lost or the run is being stopped."""


class Card:
    """One GPU of the pool, with its share of the problems and its clock for the budget."""

    def __init__(self, runner: Runner, log: RunLog, spent_s: float, halt: threading.Event) -> None:
        self.runner, self.log, self._halt = runner, log, halt
        self._zero_s = runner.elapsed_s() - spent_s
        self.bandwidth_gbs: float | None = None
        self.waiting: list[ProblemState] = []  # a stage removes those that it finishes

    @property
    def elapsed_s(self) -> float:
        return self.runner.elapsed_s() - self._zero_s

    def stop_at(self, elapsed_s: float) -> None:
        self.runner.stop_at(self._zero_s + elapsed_s)

    def raise_if_halted(self) -> None:
        """Ends this card's stage if the pool has been halted."""
        if self._halt.is_set():
            raise _HaltedError

    def screened(self, task: Task, measurement: Measurement) -> None:
        self.log.screened(task, measurement, self.elapsed_s)
        self.raise_if_halted()

    def waves(self) -> Iterator[list[ProblemState]]:
        """As many of the waiting problems as fit in GPU memory together, until none are left."""
        while self.waiting:
            self.raise_if_halted()
            room = self.runner.make_room([state.case.problem for state in self.waiting[:_MAX_WAVE]])
            if room.count == 0:
                self.waiting.pop(0).give_up("skipped", room.reason)
            else:
                yield self.waiting[: room.count]
                self.log.save(self.elapsed_s)

    def search_waves(self) -> Iterator[tuple[list[ProblemState], float]]:
        """Each wave and its share of the time left. Problems are sorted so as to share cubins."""
        self.waiting.sort(key=lambda state: (state.case.problem.dtype, state.case.problem.head_dim))
        for wave in self.waves():
            yield wave, sum(s.priority for s in wave) / sum(s.priority for s in self.waiting)


@dataclass(frozen=True)
class Outcome:
    folders: tuple[RunFolder, ...]  # one for each kind of GPU whose run is complete
    notes: tuple[str, ...]  # about cards that were left out or lost, and about caps
    lost_a_kind: bool  # whether some kind of GPU lost all its cards
    table_error: str | None  # why the table was not written


class WorkerPool:
    """The cards that are still working, and a run log for each kind of GPU."""

    def __init__(self, progress: Progress) -> None:
        self.logs: list[RunLog] = []
        self.cards: list[Card] = []
        self.notes: list[str] = []
        self.halt = threading.Event()
        self._progress = progress
        self._measured: set[Card] = set()

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._progress.note(text)

    def cards_of(self, log: RunLog) -> list[Card]:
        return [card for card in self.cards if card.log is log]

    def work(
        self,
        stage: Callable[[Card], None],
        wanted: Callable[[ProblemState], bool],
        home: Callable[[ProblemState], str | None] = lambda state: None,
    ) -> None:
        """Runs `stage` on every card. A problem goes to the card that `home` names, if any."""
        left = {log: list(filter(wanted, log.states)) for log in self.logs}
        while busy := [c for item in left.items() for c in self._assign(*item, home) if c.waiting]:
            self._run_together(stage, busy)
            left = {
                log: [state for card in busy if card.log is log for state in card.waiting]
                for log in self.logs
            }

    def _assign(
        self,
        log: RunLog,
        states: list[ProblemState],
        home: Callable[[ProblemState], str | None],
    ) -> list[Card]:
        """Shares the problems among the run's cards, heaviest first, and returns those cards."""
        loads = dict.fromkeys(self.cards_of(log), 0.0)
        homes = {card.runner.environment.card: card for card in loads}
        for card in loads:
            card.waiting = []
        for state in sorted(states, key=lambda state: -state.priority) if loads else ():
            card = homes.get(home(state) or "") or min(loads, key=loads.__getitem__)
            card.waiting.append(state)
            loads[card] += state.priority
        return list(loads)

    def _run_together(self, stage: Callable[[Card], None], cards: list[Card]) -> None:
        self.halt.clear()
        if len(cards) == 1:
            self._run_stage(stage, cards[0])
            return
        with ThreadPoolExecutor(len(cards)) as threads:
            try:
                for turn in as_completed(
                    [threads.submit(self._run_stage, stage, c) for c in cards]
                ):
                    turn.result()
            except BaseException:
                self.halt.set()
                for card in cards:  # a card that waits for its worker would delay the exit
                    card.stop_at(-math.inf)
                raise

    def _run_stage(self, stage: Callable[[Card], None], card: Card) -> None:
        try:
            if card not in self._measured:
                card.bandwidth_gbs = card.runner.bandwidth_gbs()
                card.log.save(bandwidth_gbs=card.log.run.bandwidth_gbs or card.bandwidth_gbs)
                self._measured.add(card)
            stage(card)
            card.waiting.clear()
        except OutOfTimeError:
            card.waiting.clear()
        except _HaltedError:
            pass
        except _LOSSES as error:
            self._lose(card, error)
        finally:
            card.log.save(card.elapsed_s)

    def _lose(self, card: Card, error: AttntuneError) -> None:
        self.cards.remove(card)
        self.halt.set()
        environment = card.runner.environment
        cause = str(error).removesuffix(".")
        rest = "The others take over" if self.cards_of(card.log) else "No such GPU is left"
        self.note(f"Lost the {environment.gpu.name} (card {environment.card}): {cause}. {rest}.")

    def publish(self, logs: Sequence[RunLog], results: Path) -> Outcome:
        """Completes the runs and updates the table.

        The runs get the same end time, so that `export --as-of` with any of them includes all.
        """
        finished_at, table_error = now(), None
        for log in logs:
            (log.folder.path / TABLE_PENDING).touch()
            log.save(status="complete", finished_at=finished_at)
        notes = [note for log in logs for note in shared_cap_notes(log.run)]
        try:
            notes += update_table(results)
        except (OSError, InputError) as error:
            table_error = f"The table was not written: {str(error).removesuffix('.')}."
        else:
            for log in logs:
                (log.folder.path / TABLE_PENDING).unlink()
        for note in dict.fromkeys(notes):
            self.note(note)
        lost_a_kind = not all(map(self.cards_of, self.logs))
        return Outcome(
            tuple(log.folder for log in logs), tuple(self.notes), lost_a_kind, table_error
        )


@contextlib.contextmanager
def open_pool(
    studies: Sequence[Study],
    runners: Sequence[Runner],
    options: Options,
    progress: Progress,
    *,
    nightly: bool = False,
    spent_s: float = 0.0,
) -> Iterator[WorkerPool]:
    """Starts or resumes a run for each kind of GPU. `spent_s` of the budget has gone already."""
    began_s, regime = runners[0].elapsed_s(), common_regime(studies)
    for runner in runners:
        runner.time_in(regime)
    pool, table = WorkerPool(progress), table_in_results(options.results)
    name = " + ".join(study.name for study in studies)
    budget_s = None if options.exhaustive else options.budget_s or sum(s.budget_s for s in studies)
    by_kind = grouped(runners, lambda runner: runner.environment.gpu)
    kinds = {gpu: _with_same_software(group, pool) for gpu, group in by_kind.items()}
    states = {gpu: states_for(studies, group[0]) for gpu, group in kinds.items()}
    for note in dict.fromkeys(n for own in states.values() for s in own for n in s.space.shut_out):
        progress.note(f"Note: {note}.")
    runs = {gpu: new_run(name, kinds[gpu], states[gpu], budget_s, nightly) for gpu in kinds}
    resumed = find_unfinished(options.results, [*runs.values()], progress) if options.resume else {}
    # A resumed run keeps its budget unless it is given another.
    limits = {"budget_s": budget_s, "exhaustive": options.exhaustive}
    limits = limits if options.budget_s or options.exhaustive else {}

    with contextlib.ExitStack() as stack:
        for gpu, group in kinds.items():
            if resumed and gpu not in resumed:
                pool.note(f"Left out the {gpu.name}: it has no unfinished run.")
                continue
            folder = resumed.get(gpu) or RunFolder.create(options.results, runs[gpu])
            log = RunLog(folder, states[gpu], table, progress)
            stack.enter_context(log.opened(len(group), **limits))
            used_s = log.run.elapsed_s + spent_s + runners[0].elapsed_s() - began_s
            pool.logs.append(log)
            pool.cards += [Card(runner, log, used_s, pool.halt) for runner in group]
        yield pool


def _with_same_software(runners: list[Runner], pool: WorkerPool) -> list[Runner]:
    """The runners with the commonest driver and NVRTC. Times from others would not compare."""
    groups = grouped(
        runners, lambda runner: (runner.environment.driver or "unknown", runner.environment.nvrtc)
    )
    common = max(groups, key=lambda software: (len(groups[software]), software))
    for (driver, nvrtc), others in groups.items():
        for runner in others if (driver, nvrtc) != common else ():
            pool.note(
                f"Left out the {runner.environment.gpu.name} (card {runner.environment.card}): "
                f"it has driver {driver} and NVRTC {nvrtc}, and the others {' and '.join(common)}."
            )
    return groups[common]
