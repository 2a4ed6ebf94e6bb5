"""Overview: is it faster than what I use, where, and where not? What did my last run find?"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

import plotly.graph_objects as go

from attntune.analysis import labels, summary
from attntune.analysis.compare import Comparison
from attntune.analysis.labels import counted, times
from attntune.analysis.regressions import Judged
from attntune.analysis.standings import (
    DEFAULT,
    RACE_MARGIN,
    Duel,
    Standing,
    against_default,
    against_other_sources,
    against_peers,
    is_stale,
)
from attntune.analysis.suites import Finding, Selection, Suite, grouped
from attntune.analysis.views.blocks import (
    PERCENT,
    RATIO,
    TEXT,
    TIME,
    Answer,
    Block,
    Caption,
    Chart,
    Fold,
    Heading,
    Note,
    Table,
)
from attntune.analysis.views.sources import REPLAYED, selection_notes
from attntune.analysis.views.style import (
    BLUE,
    GREY,
    RED,
    Look,
    axis,
    dots,
    lines,
    link,
    rows_figure,
)
from attntune.store.catalog import RunHead

# By the kind of run that races them.
_RIVALS: dict[str, tuple[str, Callable[..., Standing]]] = {
    "bench": ("the fastest peer", against_peers),
    "tune": ("the untuned default", against_default),
    "against": ("the other kernel sources", against_other_sources),
}
_VERDICTS: dict[Comparison, tuple[str, Look]] = {
    "faster": ("faster", Look(BLUE, "circle")),
    "tie": ("level", Look(GREY, "square")),
    "slower": ("slower", Look(RED, "triangle-left")),
}
_HOW_TO_READ = (
    "A dot is a problem, and a click opens it. A speed-up compares two times from one race. A row "
    "is a suite, or one study's problems of one kind, with their geometric mean and their number. "
    "Peers are the other attention libraries. "
    f"Level means within {RACE_MARGIN:.0%} or twice the noise."
)
_SUSTAINED = " Sustained is under continuous load; the other rows were timed in short bursts."


def overview(selection: Selection, now: datetime) -> Iterator[Block]:
    """Measured, replayed and shipped results never share a sentence or a picture."""
    yield from selection_notes(selection)
    by_origin = grouped(selection.suites, lambda suite: suite.head.origin)
    for number, (origin, suites) in enumerate(by_origin.items()):
        if number:
            yield Heading(f"The {origin} results")
        yield from _of_origin(suites, now, Note if number else Answer)
    suites = list(selection.suites)
    if failed := [(s.label, f) for s in suites for f in s.findings if f.timing is None]:
        yield Fold(f"Without a result ({len(failed):,})", lambda: [failure_table(failed)])
    if caveats := [(suite.label, caveat) for suite in suites for caveat in _caveats_of(suite)]:
        title = f"What could flatter a speed-up ({len(caveats):,})"
        yield Fold(title, lambda: [Table.of("caveats", {"Suite": TEXT, "Caveat": TEXT}, caveats)])
    if suites:
        yield Fold("All speed-ups, worst first", lambda: [duel_table(suites)])


def _of_origin(suites: list[Suite], now: datetime, lead: type[Answer | Note]) -> Iterator[Block]:
    findings = [finding for suite in suites for finding in suite.findings]
    last = max((finding.head for finding in findings), key=lambda head: head.info.started_at)
    standings = {kind: of(*suites) for kind, (_, of) in _RIVALS.items()}
    kinds = [kind for kind, standing in standings.items() if standing.duels]
    if kinds:
        yield lead(verdict(standings[kinds[0]], _RIVALS[kinds[0]][0]))
    else:
        yield lead("No problem has been timed beside a rival yet.")
    if last.origin == "shipped":
        yield Caption(
            f"These are the shipped results, from {labels.age(last.info.started_at, now)}."
        )
    else:
        yield Note(_last_run(last, [f for f in findings if f.head == last], standings, now))
    if last.origin == "replayed":
        yield Caption(REPLAYED)
    elif "bench" not in kinds:
        yield Note("No peer has been timed. `attntune bench` times other libraries beside it.")

    for kind in kinds:
        rival, standing = _RIVALS[kind][0], standings[kind]

        def picture(kind: str = kind, rival: str = rival, of: Standing = standing) -> list[Block]:
            chart = Chart(f"{last.origin} over {rival}", speedup_figure(of, rival))
            return [chart] if kind == kinds[0] else [Note(verdict(of, rival)), chart]

        if kind == kinds[0] or (kind == last.info.kind and last.origin != "shipped"):
            yield from picture()
        else:
            yield Fold(f"Over {rival} ({last.origin})", picture)
        if kind == kinds[0] and lead is Answer:
            sustained = any(suite.head.info.regime == "sustained" for suite in suites)
            yield Caption(_HOW_TO_READ + _SUSTAINED * sustained)


def verdict(standing: Standing, rival: str) -> str:
    """Its counts are those of the picture's dots. Its mean is of like with like."""
    duels, worst = standing.duels, standing.duels[0]
    gpus = labels.listed(sorted({f"the {labels.gpu(d.finding.head.gpu)}" for d in duels}))
    replayed = "In a replay of" if worst.finding.head.origin == "replayed" else "On"
    (first, count), *rest = ((name, n) for name in _VERDICTS if (n := standing.count(name)))
    how = "level with" if first == "tie" else f"{first} than"
    tally = [f"{how} {rival} on {count:,} of {counted(len(duels), 'problem')}"]
    tally += [f"{_VERDICTS[name][0]} on {n:,}" for name, n in rest]
    who = labels.subject(duel.finding.result for duel in duels)
    text = f"{replayed} {gpus}, {who} is {labels.listed(tally)}"
    if lost := next((duel for duel in duels if duel.verdict == "slower"), None):
        text += f". It is worst on {lost.finding.result.name} ({lost.suite.label}), at "
        text += f"{times(lost.speedup)} the speed of {labels.peer(lost.rival)}"

    groups = grouped(duels, _mean_group)
    group = min(groups, key=lambda key: (key != "16-bit forward", "sustained" in key, key))
    mean = times(Standing(tuple(groups[group])).speedup)
    burst = " in bursts" * ("sustained" not in group and any("sustained" in key for key in groups))
    scope = f" on {group} passes{burst} ({counted(len(groups[group]), 'problem')})"
    text += f". The mean speed-up is {mean}{scope if len(groups) > 1 else ''}."
    if handed := sum(bool(d.finding.result.library) for d in duels if d.rival != DEFAULT):
        text += f" On {counted(handed, 'problem')} its table now runs the faster library."
    if rounded := sum(duel.is_over_16_bits for duel in duels):
        text += f" On {counted(rounded, 'problem')} it computes in 8 bits and the peers in 16."
    return text


def _mean_group(duel: Duel) -> str:
    problem = duel.finding.result.problem
    words = "16-bit forward" if problem.op != "backward" else "backward"
    sustained = "sustained " * (duel.finding.head.info.regime == "sustained")
    return sustained + ("8-bit" if problem.eight_bit else words)


def _last_run(
    head: RunHead, findings: list[Finding], standings: dict[str, Standing], now: datetime
) -> str:
    info, rival = head.info, _RIVALS[head.info.kind][0]
    timed = [finding for finding in findings if finding.timing]
    facts = [f"{counted(len(timed), 'problem')} timed"]
    if info.nightly:
        run = info.model_copy(update={"problems": tuple(f.result for f in findings)})
        facts.append(summary.headline([Judged(run, "")]))
    if duels := tuple(d for d in standings[info.kind].duels if d.finding.head == head):
        best = duels[-1]
        facts.append(f"{times(Standing(duels).speedup)} over {rival}")
        if best.verdict == "faster" and len(duels) > 1:
            facts[-1] += f", at best {times(best.speedup)} on {best.finding.result.name}"
    if unraced := len(timed) - len(duels):
        why = "the recording has no time for" if info.replayed else "there is no time for"
        facts.append(f"on {unraced:,} {why} {rival}")
    if handed := sum(bool(finding.result.library) for finding in timed):
        facts.append(f"a library won {handed:,}")
    if failed := len(findings) - len(timed):
        facts.append(f"{failed:,} without a result")
    what = f"{info.study} {labels.run_kind(head)}, {labels.age(info.started_at, now)}"
    unfinished = "" if info.status == "complete" else ", unfinished"
    return f"Your last run ({what}{unfinished}): {'; '.join(facts)}."


def speedup_figure(standing: Standing, rival: str) -> go.Figure:
    by_suite = grouped(standing.duels, lambda duel: duel.suite.label)
    rows, places = [], dict[int, float]()
    for row, (label, duels) in enumerate(sorted(by_suite.items())):
        mean = times(statistics.geometric_mean(duel.speedup for duel in duels))
        unlike = " over 16-bit peers" if duels[0].is_over_16_bits else ""
        rows.append((label.replace(" 80GB", ""), f"{mean}{unlike} ({len(duels):,})"))
        # Neighbours take turns above and below the line, so that close ones stay apart.
        places |= {id(duel): row + 0.1 * ((i + 1) % 3 - 1) for i, duel in enumerate(duels)}
    traces = [
        dots(
            f"{word} ({len(duels):,})",
            look,
            x=[duel.speedup for duel in duels],
            y=[places[id(duel)] for duel in duels],
            hovertext=[_hover(duel) for duel in duels],
            customdata=[
                link("performance", suite=duel.suite.key, problem=duel.finding.result.name)
                for duel in duels
            ],
        )
        for name, (word, look) in _VERDICTS.items()
        if (duels := [duel for duel in standing.duels if duel.verdict == name])
    ]
    low, high = min(0.97, standing.duels[0].speedup), max(1.03, standing.duels[-1].speedup)
    extent = [math.log10(low) - 0.04 * math.log10(high / low), 1.06 * math.log10(high)]
    scale = {"type": "log", "range": extent, "tickformat": "~f", "minorloglabels": "complete"}
    xaxis = axis(f"Speed-up over {rival}", ticksuffix="\N{MULTIPLICATION SIGN}", **scale)
    return rows_figure(rows, traces, xaxis, rule_at=1)


def _hover(duel: Duel) -> str:
    winner = duel.finding.result.winner
    return lines(
        f"{duel.finding.result.name}: {times(duel.speedup)}",
        f"{labels.OURS} {duel.ours.time_us:,.2f} µs: {winner and labels.config(winner.config)}",
        f"{labels.peer(duel.rival)} {duel.theirs.time_us:,.2f} µs",
    )


def _caveats_of(suite: Suite) -> Iterator[str]:
    findings = [finding for finding in suite.findings if finding.timing]

    def on(chosen: Sequence[Finding]) -> str:
        return f"on {counted(len({finding.result.name for finding in chosen}), 'problem')}"

    if stale := [finding for finding in findings if is_stale(finding)]:
        yield f"Timed with other kernel sources than those installed, {on(stale)}"
    clocks = [(f, f.head.info.unexpected(f.result.clock)) for f in findings]
    for cause, group in grouped(clocks, lambda pair: pair[1] and pair[1].disturbance).items():
        if cause:
            yield f"Disturbed {on([finding for finding, _ in group])} ({cause})"
    if over := [finding for finding in findings if finding.result.over_cap]:
        yield f"The table's choice is over max_error {on(over)}"
    if rounded := [duel.finding for duel in against_peers(suite).duels if duel.is_over_16_bits]:
        yield f"attntune computes in 8 bits and the peers in 16, {on(rounded)}"
    absent = Counter(
        (labels.peer(peer.name), labels.reason(peer.reason))
        for finding in suite.beside_peers
        for peer in finding.result.peers
        if peer.timing is None
    )
    for (count, why), alike in grouped(absent, lambda key: (absent[key], key[1])).items():
        who = labels.listed(name for name, _ in alike)
        yield f"{who} not timed on {counted(count, 'problem')}: {why}"


def failure_table(failed: list[tuple[str, Finding]]) -> Table:
    rows = [
        (suite, f.result.name, f.result.status, labels.reason(f.result.reason))
        for suite, f in failed
    ]
    return Table.of(
        "without a result", dict.fromkeys(("Suite", "Problem", "Status", "Why"), TEXT), rows
    )


def duel_table(suites: Sequence[Suite]) -> Table:
    rows = [
        (
            *(duel.suite.label, duel.finding.result.name),
            labels.peer(duel.rival) + " in 16 bits" * duel.is_over_16_bits,
            *(duel.speedup, _VERDICTS[duel.verdict][0], duel.ours.time_us, duel.theirs.time_us),
            *(100 * duel.noise, labels.moment(duel.finding.head.info.started_at)),
        )
        for _, standing_of in _RIVALS.values()
        for duel in standing_of(*suites).duels
    ]
    columns = {"Suite": TEXT, "Problem": TEXT, "Against": TEXT, "Speed-up": RATIO, "Result": TEXT}
    columns |= {"Ours (µs)": TIME, "Theirs (µs)": TIME, "Noise (%)": PERCENT, "Run (UTC)": TEXT}
    return Table.of("races", columns, rows)
