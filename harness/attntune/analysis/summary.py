"""The verdicts of a night or of a comparison, in words and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from attntune.analysis import labels
from attntune.analysis.regressions import Judged
from attntune.store.records import ProblemResult, Verdict, Watch

HEADERS = ("Problem", "Verdict", "Baseline (µs)", "Now (µs)", "Change", "Control", "Config")
NUMBERS = HEADERS[2:6]
_MAX_DETAIL_CHARACTERS = 300
# What Markdown reads as markup in the middle of a line, or GitHub as a link, emoji or mention.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.I)


@dataclass(frozen=True)
class Section:
    title: str
    lines: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


def headline(judged: Sequence[Judged]) -> str:
    if count := sum(item.regressions for item in judged):
        return labels.counted(count, "regression")
    verdicts = {watch.verdict for item in judged for _, watch in _watched(item)}
    if verdicts <= {"no_baseline"}:
        return "no baseline yet"
    if verdicts <= {"no_baseline", "unchecked", "disturbed"}:
        return "nothing could be judged"
    return "no regression"


def _watched(judged: Judged) -> list[tuple[ProblemResult, Watch]]:
    """The worst verdicts first."""
    pairs = [(result, result.watch) for result in judged.run.problems if result.watch]
    return sorted(pairs, key=lambda pair: get_args(Verdict).index(pair[1].verdict))


def _words(verdict: Verdict) -> str:
    return verdict.replace("_", " ")


def _change(result: ProblemResult, watch: Watch) -> str:
    if result.winner is None or watch.baseline_us is None:
        return ""
    return f"{result.winner.time_us / watch.baseline_us - 1:+.1%}"


def _row(result: ProblemResult, watch: Watch) -> tuple[str, ...]:
    return (
        result.name,
        _words(watch.verdict),
        "" if watch.baseline_us is None else f"{watch.baseline_us:,.2f}",
        f"{result.winner.time_us:,.2f}" if result.winner else "",
        _change(result, watch),
        "" if watch.machine_change is None else f"{watch.machine_change:+.1%}",
        labels.config(result.winner.config) if result.winner else result.status,
    )


def _remarks(result: ProblemResult, watch: Watch, run_id: str) -> Iterator[str]:
    detail = labels.clipped(watch.detail or "", _MAX_DETAIL_CHARACTERS)
    if watch.regressed or watch.verdict == "accepted":
        what = "Regression" if watch.regressed else "Accepted"
        how = f"time {change}" if (change := _change(result, watch)) else ""
        since = f" First seen in {watch.since}." if watch.since != run_id else ""
        blame = "; ".join(watch.causes) or "nothing that is recorded"
        facts = "; ".join(filter(None, (how, detail)))
        yield f"{what}: {result.name}: {facts}. Changed: {blame}.{since}"
    elif detail:
        yield f"{_words(watch.verdict).capitalize()}: {result.name}: {detail}."
    old, new = result.incumbent, result.winner
    if old and new and old.config != new.config:
        why = f"{old.time_us / new.time_us:.3f}x" if old.timing else old.outcome.replace("_", " ")
        if old.exceeds(result.max_error):
            why += "; the old one is over max_error"
        configs = f"{labels.config(old.config)} → {labels.config(new.config)}"
        yield f"Promoted: {result.name}: {configs} ({why})."


def section_of(judged: Judged) -> Section:
    run, watched = judged.run, _watched(judged)
    environment, tally = run.environment, Counter(watch.verdict for _, watch in watched)
    source = f"{'REPLAYED and not measured, ' if run.replayed else ''}{run.regime} regime"
    counts = ", ".join(f"{count} {_words(verdict)}" for verdict, count in tally.items())
    lines = [
        f"Run {run.id} ({source}, driver {environment.driver or 'unknown'}, NVRTC "
        f"{environment.nvrtc}) against {judged.against}: {counts}."
    ]
    if new := tally["no_baseline"]:
        lines.append(f"There is no baseline for {labels.counted(new, 'problem')} to be held to.")
    if any(r.winner and w.baseline_us and w.machine_change is None for r, w in watched):
        lines.append(
            "Where there is no control, a slower machine cannot be told from a regression."
        )
    if judged.left_out:
        lines.append(f"Left out: {labels.counted(judged.left_out, 'shape')} in one run only.")
    lines += (line for pair in watched for line in _remarks(*pair, run.id))
    title = f"{run.study} on {labels.gpu(environment.gpu.name)}"
    return Section(title, tuple(lines), tuple(_row(*pair) for pair in watched))


def _literal(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown(judged: Sequence[Judged], notes: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = row(["--:" if header in NUMBERS else "---" for header in HEADERS])
    parts = [f"# attntune: {headline(judged)}", *(f"Note: {_literal(note)}" for note in notes)]
    for section in map(section_of, judged):
        rows = (row([_literal(cell) for cell in cells]) for cells in section.rows)
        parts += [
            f"## {_literal(section.title)}",
            "\n".join(f"- {_literal(line)}" for line in section.lines),
            "\n".join((row(HEADERS), rule, *rows)),
        ]
    return "\n\n".join(parts) + "\n"
