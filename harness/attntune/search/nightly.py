"""A night: re-time every incumbent, search where it is most likely to pay, judge, and publish."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from attntune.analysis.regressions import judge
from attntune.errors import NoGpuError
from attntune.measure.rig import FINALISTS, Rig
from attntune.search.challenge import Challenge, race_cost_s, why_failed
from attntune.search.crew import Card, Outcome, assemble
from attntune.search.earlier import recall_trials, recall_watches
from attntune.search.ledger import Ledger, Order
from attntune.search.priority import RationedScreening, priority
from attntune.search.task import Task
from attntune.search.tuner import Options, Progress
from attntune.store.catalog import Catalog
from attntune.store.records import Measurement, Run
from attntune.workloads.study import Study

_WRAP_UP_S = 5.0  # for the table, the summary and the report
_GRACE = 0.03  # of the budget; then whatever is on the GPU is cut off
_LOOK_EVERY_S = 2.0


@dataclass(frozen=True)
class Night:
    options: Options
    accept: bool = False
    spent_s: float = 0.0  # of the budget, before the night began


def run_night(
    studies: Sequence[Study], rigs: Sequence[Rig], night: Night, progress: Progress
) -> Outcome:
    if any(rig.replay_of for rig in rigs):
        raise NoGpuError("A nightly measures, and never replays. Run it on a GPU.")
    options = night.options
    with assemble(studies, rigs, options, progress, nightly=True, spent_s=night.spent_s) as crew:
        budget_s = crew.ledgers[0].run.budget_s or 0.0
        end_s = budget_s - min(_WRAP_UP_S, budget_s / 2)
        for card in crew.cards:
            card.stop_at(end_s + _GRACE * budget_s)

        catalog = Catalog(options.results, shipped=False)
        for ledger in crew.ledgers:
            recall_watches(ledger, catalog)
        crew.work(functools.partial(_retime, end_s=end_s), _has_configs, home=_baseline_card)

        for ledger in crew.ledgers:
            recall_trials(ledger, catalog, functools.partial(_in_time, crew.cards, end_s))
            for order in ledger.orders:
                order.priority = priority(order, ledger.run.started_at)
        crew.work(functools.partial(_search, end_s=end_s), _has_configs)

        for trouble in catalog.troubles:
            crew.note(trouble)
        crew.give_up_the_rest("skipped")
        for ledger in crew.ledgers:
            _judge_all(ledger, night.accept)
        return crew.publish(options)


def _in_time(cards: list[Card], end_s: float) -> bool:
    return any(card.elapsed_s < end_s for card in cards)


def _has_configs(order: Order) -> bool:
    return bool(order.space.configs) and order.result.status != "skipped"


def _baseline_card(order: Order) -> str | None:
    """Cards of one kind differ a little, so a problem stays with its own where it can."""
    baseline = order.earlier.baseline if order.earlier else None
    return baseline.environment.card if baseline else None


def _retime(card: Card, end_s: float) -> None:
    """Whatever has waited longest comes first, in case the budget does not reach them all."""

    def checked_at(order: Order) -> float:
        moment = order.earlier.checked_at if order.earlier else None
        return moment.timestamp() if moment else -math.inf

    card.waiting.sort(key=checked_at)
    for wave in card.waves():
        challenges = [Challenge(card, order, end_s) for order in wave]
        for challenge in challenges:
            challenge.compile_ahead([])
        for order, challenge in zip(wave, challenges, strict=True):
            challenge.run([], allowance_s=(end_s - card.elapsed_s) / (4 * len(card.waiting)))
            card.waiting.remove(order)
        if card.elapsed_s + card.rig.confirm_cost_s(0) > end_s:
            return


def _search(card: Card, end_s: float) -> None:
    """Races may take half the time. Problems beyond that wait for another night, and grow stale."""
    left_s = end_s - card.elapsed_s
    while len(card.waiting) > 1 and _races_s(card, card.waiting) > left_s / 2:
        card.waiting.remove(min(card.waiting, key=lambda order: order.priority))
    if _races_s(card, card.waiting) > left_s:
        return
    for wave, share in card.search_waves():
        spare_s = end_s - card.elapsed_s - _races_s(card, card.waiting)
        _search_wave(card, wave, _races_s(card, wave) + share * spare_s, end_s)


def _races_s(card: Card, orders: list[Order]) -> float:
    return sum(race_cost_s(card, order) for order in orders)


def _search_wave(card: Card, wave: list[Order], seconds: float, end_s: float) -> None:
    rig, lookout = card.rig, _Lookout(card.rig, card.ledger.run)
    spare_s = rig.confirm_cost_s(0)  # for the trial that crosses the line, and a repeated race
    deadline_s = rig.elapsed_s() + seconds - spare_s
    challenges = {order: Challenge(card, order, end_s) for order in wave}
    orders = {challenge.task: order for order, challenge in challenges.items()}

    def screened(task: Task, measurement: Measurement) -> None:
        marked = measurement.model_copy(update={"disturbed": lookout.disturbance()})
        card.ledger.screened(orders[task], marked, card.elapsed_s)
        task.add(marked)
        card.check_in()

    RationedScreening(rig, list(orders), deadline_s, screened).run()
    by_priority = sorted(wave, key=lambda order: -order.priority)
    for done, order in enumerate(by_priority):
        challenge = challenges[order]
        allowance_s = (deadline_s - rig.elapsed_s()) / (len(wave) - done)
        # Should all its entrants fail, the next best get their turn.
        while best := list(filter(order.may_race, challenge.task.ranked()))[:FINALISTS]:
            in_time = challenge.run(best, allowance_s)
            order.searched |= in_time
            if not in_time or order.result.winner:
                break
        card.waiting.remove(order)


class _Lookout:
    """Runs the control every few seconds, to learn whether the trials are being disturbed."""

    def __init__(self, rig: Rig, run: Run) -> None:
        self._rig, self._run, self._looked_s = rig, run, -math.inf
        self._found: str | None = None

    def disturbance(self) -> str | None:
        if self._rig.elapsed_s() - self._looked_s >= _LOOK_EVERY_S:
            control = self._rig.control()
            clock = self._run.unexpected(control.clock if control else None)
            self._found = clock.disturbance if clock else None
            self._looked_s = self._rig.elapsed_s()
        return self._found


def _judge_all(ledger: Ledger, accept: bool) -> None:
    for order in ledger.orders:
        if order.result.status == "failed" and order.over_cap:  # the search has learnt more since
            order.result = order.result.model_copy(update={"reason": why_failed(order)})
        earlier = order.earlier.searched_at if order.earlier else None
        watch = judge(order.earlier, ledger.run, order.result, accept=accept).model_copy(
            update={"searched_at": ledger.run.started_at if order.searched else earlier}
        )
        update = {"watch": watch, "candidates": len(order.times_us)}
        order.result = order.result.model_copy(update=update)
