"""Overview: are we fast?"""

from collections.abc import Iterator
from datetime import datetime

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.standings import (
    DEFAULT,
    RACE_MARGIN,
    Duel,
    Standing,
    against_default,
    against_peers,
    is_stale,
)
from attntune.analysis.suites import Finding, Selection, Suite, grouped
from attntune.analysis.views.blocks import (
    COUNT,
    PERCENT,
    RATIO,
    TEXT,
    TIME,
    Beside,
    Block,
    Chart,
    Heading,
    Note,
    Stat,
    Stats,
    Table,
    times,
)
from attntune.analysis.views.sources import selection_notes
from attntune.analysis.views.style import BLUE, Bar, lines, look_of, ranked_bars

_MAX_BARS = 20
_MAX_HALF_LABELS_PX = 260  # longer labels would leave no room for bars in half a page
_VERDICTS = {"faster": "win", "tie": "tie", "slower": "loss"}


def overview(selection: Selection, now: datetime) -> list[Block]:
    suites = selection.suites
    if not suites:
        return [*selection_notes(selection)]
    peers, default = against_peers(*suites), against_default(*suites)
    left = _ranking("the fastest peer", peers, "No peer has been timed: run `attntune bench`.")
    right = _ranking("the untuned default", default, "Nothing is tuned: run `attntune tune`.")
    return [
        *selection_notes(selection),
        _headline(suites, now),
        Heading(
            "Suites",
            "Speed-up is the rival's time over ours in the same race; a suite's is the geometric "
            f"mean. A win or a loss exceeds both {RACE_MARGIN:.0%} and twice the noise.",
        ),
        suite_table(suites, now),
        *_caveats(suites),
        *(left + right if any(map(_needs_room, left + right)) else [Beside(left, right)]),
        *_failures(suites),
        Heading("All races", "Peers first, then the default; each worst first."),
        duel_table(peers.duels + default.duels),
    ]


def _needs_room(block: Block) -> bool:
    return isinstance(block, Chart) and block.figure.layout.margin.l > _MAX_HALF_LABELS_PX


def _headline(suites: tuple[Suite, ...], now: datetime) -> Stats:
    """Of the user's own measurements if there are any. Replays never mix with measurements.

    Nor do 8-bit results mix with 16-bit ones, since they buy their speed with accuracy, nor
    backward passes with forward ones, nor the sustained regime with the burst one.
    """
    by_origin = grouped(suites, lambda suite: suite.origin)
    origin = min(by_origin, key=("measured", "shipped", "replayed").index)
    counted = by_origin[origin]
    mark = of_origin = f" ({origin})" if len(by_origin) > 1 or origin == "replayed" else ""
    if any(suite.regime == "sustained" for suite in counted):
        counted = [suite for suite in counted if suite.regime == "burst"] or counted
        mark = f", {counted[0].regime}{mark}"
    if any(suite.eight_bit for suite in counted):
        plain = [suite for suite in counted if not suite.eight_bit]
        counted, mark = plain or counted, f", in {16 if plain else 8} bits{mark}"
    if any(suite.backward for suite in counted):
        forward = [suite for suite in counted if not suite.backward]
        counted, mark = forward or counted, f", {'forward' if forward else 'backward'}{mark}"
    heads = [finding.head for suite in counted for finding in suite.findings]
    if (gpus := len({head.gpu for head in heads})) > 1:
        mark = f", on {gpus} GPUs{mark}"
    peers, default = against_peers(*counted), against_default(*counted)
    dates = [head.info.started_at for head in heads]

    def speedup(label: str, standing: Standing) -> Stat:
        if not standing.duels:
            return Stat(label, "not timed", "")
        count, worst = labels.counted(len(standing.duels), "race"), standing.duels[0].speedup
        return Stat(label + mark, times(standing.speedup), f"{count}, worst {times(worst)}")

    tally = _tally(peers) or "not timed"
    oldest = f"oldest {labels.age(min(dates), now)}"
    return Stats(
        [
            speedup("Over the fastest peer", peers),
            Stat("Wins / ties / losses", tally, "against the fastest peer"),
            speedup("Over the untuned default", default),
            Stat("Newest result" + of_origin, labels.age(max(dates), now), oldest),
        ]
    )


def _tally(standing: Standing) -> str:
    counts = (standing.count("faster"), standing.count("tie"), standing.count("slower"))
    return " / ".join(map(str, counts)) if standing.duels else ""


def suite_table(suites: tuple[Suite, ...], now: datetime) -> Table:
    rows = []
    for rival, standing_of in (("fastest peer", against_peers), ("default", against_default)):
        for suite in suites:
            if duels := (standing := standing_of(suite)).duels:
                worst = duels[0].finding
                oldest = min(duel.finding.head.info.started_at for duel in duels)
                rows.append(
                    (
                        *(suite.label, labels.gpu(worst.head.gpu), rival, standing.speedup),
                        *(standing.count("faster"), standing.count("tie")),
                        *(standing.count("slower"), duels[0].speedup, worst.result.name),
                        labels.age(oldest, now),
                    )
                )
    columns = {"Suite": TEXT, "GPU": TEXT, "Against": TEXT, "Speed-up": RATIO}
    columns |= {"Wins": COUNT, "Ties": COUNT, "Losses": COUNT}
    return Table.of("suites", columns | {"Worst": RATIO, "Worst case": TEXT, "Run": TEXT}, rows)


def _caveats(suites: tuple[Suite, ...]) -> list[Block]:
    rows = [(suite.label, caveat) for suite in suites for caveat in _caveats_of(suite)]
    heading = Heading("Caveats", "What could make a speed-up look better than it is.")
    return [heading, Table.of("caveats", {"Suite": TEXT, "Caveat": TEXT}, rows)] if rows else []


def _caveats_of(suite: Suite) -> Iterator[str]:
    findings = [finding for finding in suite.findings if finding.timing]
    if stale := sum(map(is_stale, findings)):
        yield f"{labels.counted(stale, 'result')} of other kernel sources than those installed"
    clocks = (finding.head.info.unexpected(finding.result.clock) for finding in findings)
    if slowed := sum(bool(clock and clock.throttle_reasons) for clock in clocks):
        yield f"the GPU was throttled in {labels.counted(slowed, 'race')}"
    if over := sum(finding.result.over_cap for finding in findings):
        yield f"the table's choice is over max_error on {labels.counted(over, 'problem')}"
    absent = [p for f in suite.benched for p in f.result.peers if p.timing is None]
    by_peer = grouped(absent, lambda peer: peer.name)
    excuses = {name: (len(group), group[0].reason) for name, group in by_peer.items()}
    for (count, reason), names in grouped(excuses, excuses.__getitem__).items():
        who, problems = ", ".join(map(labels.peer, names)), labels.counted(count, "problem")
        yield f"{who} not timed on {problems} ({reason})"


def _ranking(rival: str, standing: Standing, when_empty: str) -> list[Block]:
    count = len(standing.duels)
    part = (
        f"The worst {_MAX_BARS} of {count:,}; the table below has all."
        if count > _MAX_BARS
        else "Worst first."
    )
    if not count:
        return [Heading(f"Over {rival}"), Note(when_empty)]
    chart = Chart(f"over {rival}", speedup_figure(standing.duels[:_MAX_BARS], rival))
    return [Heading(f"Over {rival}", f"{part} Whiskers show the noise."), chart]


def speedup_figure(duels: tuple[Duel, ...], rival: str) -> go.Figure:
    namesakes = grouped(
        duels, lambda duel: (duel.finding.result.name, duel.finding.head.info.regime)
    )
    bars = []
    for duel in duels:
        name, head = duel.finding.result.name, duel.finding.head
        label = labels.clipped(name, 32)
        ambiguous = len(namesakes[name, head.info.regime]) > 1 and head.origin != "replayed"
        suite = duel.suite.replace(" (sustained)", "")  # the whole label gets that mark
        label += f" · {labels.clipped(suite, 26)}" if ambiguous else ""
        if (category := labels.category(duel.finding.result.problem)) and not ambiguous:
            label += f" [{category}]"
        theirs = f"{labels.peer(duel.rival)} {duel.theirs.time_us:,.2f} µs"
        hover = lines(name, duel.suite, f"{labels.OURS} {duel.ours.time_us:,.2f} µs", theirs)
        tuned = duel.rival == DEFAULT
        group = f"{labels.OURS}, tuned" if tuned else f"against {labels.peer(duel.rival)}"
        colour = BLUE if tuned else look_of(duel.rival).colour
        error, text = duel.speedup * duel.noise, times(duel.speedup)
        bars.append(
            Bar(labels.marked(label, head), duel.speedup, error, text, hover, group, colour)
        )
    return ranked_bars(bars, 1, f"Speed-up over {rival} (\N{MULTIPLICATION SIGN})")


def _failures(suites: tuple[Suite, ...]) -> list[Block]:
    failed = [(suite.label, f) for suite in suites for f in suite.findings if f.timing is None]
    if not failed:
        return []
    return [Heading("Without a result", "These count in no speed-up."), failure_table(failed)]


def failure_table(failed: list[tuple[str, Finding]], name: str = "without a result") -> Table:
    rows = [
        (s, f.result.name, f.head.info.kind, f.result.status, f.result.reason) for s, f in failed
    ]
    return Table.of(name, dict.fromkeys(("Suite", "Problem", "Run", "Status", "Why"), TEXT), rows)


def duel_table(duels: tuple[Duel, ...]) -> Table:
    rows = [
        (
            *(duel.suite, duel.finding.result.name, labels.peer(duel.rival), duel.speedup),
            *(_VERDICTS[duel.verdict], duel.ours.time_us, duel.theirs.time_us, 100 * duel.noise),
            labels.moment(duel.finding.head.info.started_at),
        )
        for duel in duels
    ]
    columns = {"Suite": TEXT, "Problem": TEXT, "Against": TEXT, "Speed-up": RATIO, "Result": TEXT}
    columns |= {"Ours (µs)": TIME, "Theirs (µs)": TIME, "Noise (%)": PERCENT, "Run (UTC)": TEXT}
    return Table.of("races", columns, rows, downloadable=True)
