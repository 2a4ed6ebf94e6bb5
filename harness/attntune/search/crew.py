"""Several GPUs at work under one budget. Every kind gets every problem; its cards share them.

The search and the run folders stay in this process, with a thread for each card, so a card that is
lost takes nothing with it. The others then stop, and what is left is dealt out again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from attntune.analysis.suites import grouped
from attntune.dispatch.table import table_in_results
from attntune.errors import AttntuneError, CudaError, NoGpuError
from attntune.export.caps import overruled
from attntune.export.table import update_table
from attntune.measure.rig import GpuLostError, OutOfTimeError, Rig
from attntune.measure.worker import WorkerCrashedError, WorkerTimeoutError
from attntune.search.ledger import Ledger, Order, open_ledger
from attntune.search.planning import MAX_WAVE, OUT_OF_BUDGET, wave_order
from attntune.search.tuner import Options, Progress
from attntune.store.folder import RunFolder, now
from attntune.workloads.study import Study, common_regime

_LOSSES = (GpuLostError, NoGpuError, CudaError, WorkerCrashedError, WorkerTimeoutError)


class _RegroupError(Exception):
    """Ends a card's turn early, because another card was lost or the run is being stopped."""


class Card:
    def __init__(self, rig: Rig, ledger: Ledger, spent_s: float, halt: threading.Event) -> None:
        self.rig, self.ledger, self._halt = rig, ledger, halt
        self._zero_s = rig.elapsed_s() - spent_s
        self.bandwidth_gbs: float | None = None
        self.waiting: list[Order] = []  # its share of the stage; a stage removes what it finishes

    @property
    def elapsed_s(self) -> float:
        return self.rig.elapsed_s() - self._zero_s

    def stop_at(self, elapsed_s: float) -> None:
        self.rig.stop_at(self._zero_s + elapsed_s)

    def check_in(self) -> None:
        if self._halt.is_set():
            raise _RegroupError

    def waves(self) -> Iterator[list[Order]]:
        """As many of the waiting orders as fit in GPU memory together, until none are left."""
        while self.waiting:
            self.check_in()
            room = self.rig.make_room([order.case.problem for order in self.waiting[:MAX_WAVE]])
            if room.count == 0:
                self.waiting.pop(0).give_up("skipped", room.reason)
            else:
                yield self.waiting[: room.count]
                self.ledger.save(self.elapsed_s)

    def search_waves(self) -> Iterator[tuple[list[Order], float]]:
        """Each with its share of the time that is left."""
        self.waiting.sort(key=lambda order: wave_order(order.case))
        for wave in self.waves():
            yield wave, sum(o.priority for o in wave) / sum(o.priority for o in self.waiting)


@dataclass(frozen=True)
class Outcome:
    folders: tuple[RunFolder, ...]  # one for each kind of GPU
    notes: tuple[str, ...]  # about cards that were left out or lost, and about caps
    stranded: bool  # whether some kind lost all its cards


class Crew:
    def __init__(self, progress: Progress) -> None:
        self.ledgers: list[Ledger] = []
        self.cards: list[Card] = []
        self.notes: list[str] = []
        self.halt = threading.Event()
        self._progress = progress
        self._measured: set[Card] = set()

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._progress.note(text)

    def cards_of(self, ledger: Ledger) -> list[Card]:
        return [card for card in self.cards if card.ledger is ledger]

    def work(
        self,
        stage: Callable[[Card], None],
        wanted: Callable[[Order], bool],
        home: Callable[[Order], str | None] = lambda order: None,
    ) -> None:
        """Runs `stage` on every card. An order goes to the card that `home` names, if any."""
        left = {ledger: list(filter(wanted, ledger.orders)) for ledger in self.ledgers}
        while busy := [c for item in left.items() for c in self._deal(*item, home) if c.waiting]:
            self._run_together(stage, busy)
            left = {
                ledger: [order for card in busy if card.ledger is ledger for order in card.waiting]
                for ledger in self.ledgers
            }

    def _deal(
        self, ledger: Ledger, orders: list[Order], home: Callable[[Order], str | None]
    ) -> list[Card]:
        loads = dict.fromkeys(self.cards_of(ledger), 0.0)
        homes = {card.rig.environment.card: card for card in loads}
        for card in loads:
            card.waiting = []
        for order in sorted(orders, key=lambda order: -order.priority) if loads else ():
            card = homes.get(home(order) or "") or min(loads, key=loads.__getitem__)
            card.waiting.append(order)
            loads[card] += order.priority
        return list(loads)

    def _run_together(self, stage: Callable[[Card], None], cards: list[Card]) -> None:
        self.halt.clear()
        if len(cards) == 1:
            self._turn(stage, cards[0])
            return
        with ThreadPoolExecutor(len(cards)) as threads:
            try:
                for turn in as_completed([threads.submit(self._turn, stage, c) for c in cards]):
                    turn.result()
            finally:
                self.halt.set()

    def _turn(self, stage: Callable[[Card], None], card: Card) -> None:
        try:
            if card not in self._measured:
                card.bandwidth_gbs = card.rig.bandwidth_gbs()
                card.ledger.save(bandwidth_gbs=card.ledger.run.bandwidth_gbs or card.bandwidth_gbs)
                self._measured.add(card)
            stage(card)
            card.waiting.clear()
        except OutOfTimeError:
            card.waiting.clear()
        except _RegroupError:
            pass
        except _LOSSES as error:
            self._lose(card, error)
        card.ledger.save(card.elapsed_s)

    def _lose(self, card: Card, error: AttntuneError) -> None:
        self.cards.remove(card)
        self.halt.set()
        environment = card.rig.environment
        cause = error.cause if isinstance(error, GpuLostError) else str(error).removesuffix(".")
        rest = "The others take over" if self.cards_of(card.ledger) else "No such GPU is left"
        self.note(f"Lost the {environment.gpu.name} (card {environment.card}): {cause}. {rest}.")

    def give_up_the_rest(self, status: str) -> None:
        for ledger in self.ledgers:
            for order in ledger.orders:
                if self.cards_of(ledger):
                    order.give_up(status, OUT_OF_BUDGET)
                else:
                    order.give_up("skipped", "its GPU was lost")

    def publish(self, options: Options) -> Outcome:
        """The runs end at one moment, so that `export --as-of` any of them has them all."""
        finished_at = now()
        for ledger in self.ledgers:
            ledger.save(status="complete", finished_at=finished_at)
        notes = [note for ledger in self.ledgers for note in overruled(ledger.run)]
        for note in dict.fromkeys((*notes, *update_table(options.results))):
            self.note(note)
        stranded = not all(map(self.cards_of, self.ledgers))
        return Outcome(tuple(ledger.folder for ledger in self.ledgers), tuple(self.notes), stranded)


@contextlib.contextmanager
def assemble(
    studies: Sequence[Study],
    rigs: Sequence[Rig],
    options: Options,
    progress: Progress,
    *,
    nightly: bool,
    spent_s: float = 0.0,
) -> Iterator[Crew]:
    """`spent_s` of the budget went on getting this far."""
    regime = common_regime(studies)
    for rig in rigs:
        rig.time_in(regime)
    crew, table = Crew(progress), table_in_results(options.results)
    budget_s = options.budget_s or sum(study.budget_s for study in studies)
    with contextlib.ExitStack() as stack:
        for kind in grouped(rigs, lambda rig: rig.environment.gpu).values():
            alike, started_s = _alike(kind, crew), kind[0].elapsed_s()
            ledger = stack.enter_context(
                open_ledger(
                    studies,
                    alike,
                    options.results,
                    table,
                    progress,
                    budget_s=budget_s,
                    nightly=nightly,
                )
            )
            spent_s += kind[0].elapsed_s() - started_s
            crew.ledgers.append(ledger)
            crew.cards += [Card(rig, ledger, spent_s, crew.halt) for rig in alike]
        yield crew


def _alike(rigs: list[Rig], crew: Crew) -> list[Rig]:
    """A run has one driver and one NVRTC, or its times could not be ranked or attributed."""
    groups = grouped(rigs, lambda rig: (rig.environment.driver or "unknown", rig.environment.nvrtc))
    common = max(groups, key=lambda software: (len(groups[software]), software))
    for (driver, nvrtc), others in groups.items():
        for rig in others if (driver, nvrtc) != common else ():
            crew.note(
                f"Left out the {rig.environment.gpu.name} (card {rig.environment.card}): it has "
                f"driver {driver} and NVRTC {nvrtc}, and the others {' and '.join(common)}."
            )
    return groups[common]
