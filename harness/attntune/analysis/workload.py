"""What a run's times add up to, by its study's weights."""

from collections.abc import Callable, Container, Iterator, Sequence

from attntune import paths
from attntune.analysis.compare import fastest_peer
from attntune.dispatch.table import DispatchTable, choose
from attntune.store.records import Measurement, PeerResult, ProblemResult, Run

Rival = Callable[[ProblemResult], Measurement | PeerResult | None]


def _ours(result: ProblemResult) -> Measurement | None:
    return result.library or result.winner


def _earlier(result: ProblemResult) -> Measurement | None:
    return result.incumbent


def _time_us(results: Sequence[ProblemResult], of: Rival) -> float:
    timed = ((result.weight, of(result)) for result in results)
    return sum(weight * each.timing.time_us for weight, each in timed if each and each.timing)


def _with_timing(results: Sequence[ProblemResult], of: Rival) -> list[ProblemResult]:
    return [result for result in results if (each := of(result)) and each.timing]


def sentences(
    run: Run, table: DispatchTable | None = None, outvoted: Container[str] = ()
) -> Iterator[str]:
    """Of a tune, or of a bench run of this table. A rival is compared where it was timed.

    `outvoted` names the problems whose shared entry has another problem's winner, so that their
    time with the table is not known.
    """
    done = [each for each in _with_timing(run.problems, _ours) if each.name not in outvoted]
    if not done or len(run.problems) < 2:
        return
    total_us = _time_us(done, _ours)
    mean_us = total_us / sum(result.weight for result in done)
    part = f", over the {len(done)} of {len(run.problems)} problems that were timed with it"
    yield (
        f"By the study's weights, a call takes {mean_us:,.1f} us with the "
        f"{'table' if table else 'new table'}{part * (len(done) < len(run.problems))}."
    )
    rivals: dict[str, Rival] = {"the fastest peer of each problem": fastest_peer}
    for name, rival in (rivals if table else {"the old table": _earlier} | rivals).items():
        if raced := _with_timing(done, rival):
            own_us, theirs_us = _time_us(raced, _ours), _time_us(raced, rival)
            ratio = f"{theirs_us / own_us:.3f} times as long"
            if len(raced) == len(done):
                yield f"With {name} it takes {mean_us * theirs_us / own_us:,.1f} us, {ratio}."
            else:
                yield (
                    f"With {name}, the {len(raced)} of {len(done)} problems that can be compared "
                    f"({own_us / total_us:.1%} of that time) would take {ratio}."
                )
    if table and table.path != paths.table_in(paths.REFERENCE):
        matches = {result.name: _own_match(result, run, table) for result in done}
        exact, nearest = (
            _time_us([result for result in done if matches[result.name] == match], _ours) / total_us
            for match in ("exact", "nearest")
        )
        yield (
            f"{exact + nearest:.1%} of that time goes to entries that were tuned for this model in "
            f"{table.path}: {exact:.1%} at the very sizes, and {nearest:.1%} at sizes nearby."
        )


def _own_match(result: ProblemResult, run: Run, table: DispatchTable) -> str | None:
    """None for a default, and for an entry of another table, GPU or model."""
    choice = choose(table, result.problem, run.environment.gpu)
    source, shipped = choice.source, paths.table_in(paths.REFERENCE)
    if source is None or choice.borrowed or source.table == shipped:
        return None

    models = {key.resized((1, 1, 1, None)) for key in (source.key, result.problem.key)}
    return choice.match if len(models) == 1 else None
