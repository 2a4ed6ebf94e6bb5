"""How a night's time is shared out: by weight, staleness and likely gain."""

from datetime import datetime

from attntune.backends.base import Config
from attntune.search.confirming import TIE_MARGIN
from attntune.search.screening import Screening
from attntune.search.task import ProblemState, Task

_WEEK_S = 7 * 86400
_NEVER_WEEKS = 4
_PATIENCE_TRIALS = 200
_LEAST_GAIN = 0.01  # so that a fully tried space's best configs still race the incumbent


def staleness(state: ProblemState, now: datetime) -> float:
    """1 plus the weeks since the problem's last search. It has no limit, so each gets a turn."""
    searched_at = state.earlier and state.earlier.searched_at
    if not searched_at:
        return 1 + _NEVER_WEEKS
    return 1 + max((now - searched_at).total_seconds(), 0) / _WEEK_S


def likely_gain(state: ProblemState) -> float:
    """The untried share of the problem's space, scaled down by the trials since its last gain."""
    fruitless = len(state.times_us) - state.last_gain_at(TIE_MARGIN)
    untried = 1 - len(state.times_us) / max(len(state.space.configs), 1)
    return max(untried / (1 + fruitless / _PATIENCE_TRIALS), _LEAST_GAIN)


def priority(state: ProblemState, now: datetime) -> float:
    return state.case.priority * staleness(state, now) * likely_gain(state)


class RationedScreening(Screening):
    """Keeps to its deadline, and gives problems trials in proportion to their priorities."""

    tries_past_deadline = 0

    def _takes(self, task: Task, asker: Task, config: Config) -> bool:
        """A compiled config is not timed on a problem that has had more than its share already."""
        ahead = task.claims / task.state.priority > asker.claims / asker.state.priority
        if ahead or not task.proposer.claim(config):
            return False
        task.claims += 1
        return True
