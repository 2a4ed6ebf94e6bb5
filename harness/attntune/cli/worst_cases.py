"""What `bench --random` prints: a line for each problem as it ends, and then the worst of all."""

import statistics
from collections import Counter
from collections.abc import Sequence

from attntune.analysis import labels
from attntune.analysis.compare import fastest_peer, speedup
from attntune.analysis.throughput import floor_us
from attntune.cli.output import microseconds, show, show_table
from attntune.cli.run_text import heading, show_troubles
from attntune.store.records import ProblemResult, Run

_LISTED = 10
_SPELLED_LENGTHS = 4
_HEADERS = ("Problem", "Queries", "Keys", "Config", ">Time (us)", "Peer", ">Peer (us)", ">Speed-up")


def _lengths(lengths: Sequence[int]) -> str:
    """Such as `512, 31 x 1`, or `40 from 90 to 8000, mean 700`."""
    counts = sorted(Counter(lengths).items(), reverse=True)
    if len(counts) <= _SPELLED_LENGTHS:
        return ", ".join(f"{n} x {length}" if n > 1 else str(length) for length, n in counts)
    mean = statistics.fmean(lengths)
    return f"{len(lengths)} from {min(lengths)} to {max(lengths)}, mean {mean:.0f}"


def _cells(result: ProblemResult) -> list[str]:
    assert result.winner
    problem, peer, ratio = result.problem, fastest_peer(result), speedup(result)
    rival = ["-"] * 3
    if peer and peer.timing:
        rival = [peer.way or peer.name, microseconds(peer.timing.time_us), f"{ratio:.3f}"]
    return [
        result.name,
        *map(_lengths, (problem.query_lengths, problem.key_lengths)),
        labels.config(result.winner.config),
        microseconds(result.winner.time_us),
        *rival,
    ]


def progress_line(result: ProblemResult) -> str:
    """It has the result, so that a run which is cut off is not lost."""
    if not result.winner:
        return f"{result.name} {result.status}: {result.reason}"
    name, queries, keys, config, time_us, peer, peer_us, ratio = _cells(result)
    rival = f"; {peer} {peer_us} us; speed-up {ratio}" if fastest_peer(result) else ""
    return f"{name}: queries {queries}; keys {keys}; {config} {time_us} us{rival}"


def show_worst(run: Run) -> None:
    show(heading(run))
    timed = {result.name: (result, result.winner) for result in run.problems if result.winner}
    floors = {name: us for name, (result, _) in timed.items() if (us := floor_us(run, result))}
    shares = {name: us / timed[name][1].time_us for name, us in floors.items()}
    speedups = {name: ratio for name, (result, _) in timed.items() if (ratio := speedup(result))}

    def row(name: str) -> list[str]:
        floor = [microseconds(floors[name]), f"{shares[name]:.3f}"] if name in floors else ["-"] * 2
        return _cells(timed[name][0]) + floor

    summary = []
    for rival, measure, ratios in (
        ("the peers", "Speed-up over the fastest peer", speedups),
        ("the floor", "Floor over our time", shares),
    ):
        if ratios:
            worst = sorted(ratios, key=ratios.__getitem__)[:_LISTED]
            show(f"\nThe worst against {rival}:")
            show_table((*_HEADERS, ">Model floor (us)", ">Floor / time"), map(row, worst))
            summary.append(
                f"{measure}: {statistics.geometric_mean(ratios.values()):.3f} (geometric mean of "
                f"{len(ratios)}); worst {ratios[worst[0]]:.3f} on {worst[0]}."
            )
    show_troubles(run)
    _show_unraced([result for name, (result, _) in timed.items() if name not in speedups])
    if floors:
        show(
            "The floor is a model: the larger of the time to read the problem's bytes and, where "
            "the GPU's peak rate is known, the time of its FLOPs at that rate."
        )
    for line in summary:
        show(line)


def _show_unraced(results: Sequence[ProblemResult]) -> None:
    if results:
        show(f"No peer was timed on {labels.counted(len(results), 'problem')}:")
    # A reason may end in the figures of one problem, after a colon.
    reasons = Counter(
        (peer.name, labels.reason(peer.reason).partition(":")[0])
        for result in results
        for peer in result.peers
    )
    for (name, reason), count in reasons.items():
        show(f"  {name} on {count}: {reason}")
