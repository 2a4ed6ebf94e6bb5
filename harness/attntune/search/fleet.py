"""`tune` on several GPUs."""

import functools
from collections.abc import Sequence

from attntune.measure.rig import Rig
from attntune.search.confirming import confirm
from attntune.search.crew import Card, Outcome, assemble
from attntune.search.ledger import Order
from attntune.search.screening import Screening
from attntune.search.task import Task
from attntune.search.tuner import Options, Progress
from attntune.store.records import Measurement
from attntune.workloads.study import Study


def tune_fleet(study: Study, rigs: Sequence[Rig], options: Options, progress: Progress) -> Outcome:
    with assemble([study], rigs, options, progress, nightly=False) as crew:
        crew.work(_tune, lambda order: order.result.status == "pending")
        crew.give_up_the_rest("failed")
        return crew.publish(options)


def _tune(card: Card) -> None:
    """As on one GPU, the first wave gets a correct kernel however little time is left."""
    budget_s = card.ledger.run.budget_s or 0.0
    for wave, share in card.search_waves():
        _tune_wave(card, wave, card.rig.elapsed_s() + share * (budget_s - card.elapsed_s))
        if card.elapsed_s >= budget_s:
            return


def _tune_wave(card: Card, wave: list[Order], deadline_s: float) -> None:
    rig, ledger = card.rig, card.ledger
    orders = {ledger.task(order): order for order in wave}

    def screened(task: Task, measurement: Measurement) -> None:
        ledger.screened(orders[task], measurement, card.elapsed_s)
        task.add(measurement)
        card.check_in()

    def raced(order: Order, measurement: Measurement) -> None:
        ledger.raced(order, measurement, card.elapsed_s)

    Screening(rig, list(orders), deadline_s, screened).run()
    for done, (task, order) in enumerate(orders.items()):
        card.check_in()
        allowance_s = (deadline_s - rig.elapsed_s()) / (len(orders) - done)
        result = confirm(rig, task, order.result, allowance_s, functools.partial(raced, order))
        order.result = result.model_copy(update={"card": rig.environment.card})
        card.waiting.remove(order)
