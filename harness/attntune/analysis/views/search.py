"""Search: why did this config win, and is there more to gain?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attntune.analysis import labels
from attntune.analysis.accuracy import benched_peers, with_errors
from attntune.analysis.compare import compare
from attntune.analysis.knobs import causes, importance, improvements, leading_family, varied_knobs
from attntune.analysis.views import accuracy
from attntune.analysis.views import search_figures as figures
from attntune.analysis.views.blocks import (
    COUNT,
    PERCENT,
    TEXT,
    TIME,
    Answer,
    Block,
    Caption,
    Chart,
    Fold,
    Grid,
    Heading,
    Note,
    Table,
)
from attntune.analysis.views.sources import REPLAYED, library_note
from attntune.backends.base import Config, spell
from attntune.store import excerpt
from attntune.store.activity import state_of
from attntune.store.catalog import Catalog, RunHead
from attntune.store.records import Measurement, ProblemResult, Trial

_UNFINISHED = {
    "stopped": "This run stopped without finishing. `attntune tune --resume` continues it.",
    "interrupted": "This run was interrupted. `attntune tune --resume` continues it.",
}
_ENOUGH_TRIALS = 20


def first_run(catalog: Catalog, newest_first: Sequence[RunHead]) -> RunHead:
    """The user's newest tune, else a shipped one with enough trials to draw."""
    for head in sorted(newest_first, key=lambda h: h.origin == "shipped"):
        run = catalog.run(head) if head.origin == "shipped" else None
        if run is None or any(result.candidates >= _ENOUGH_TRIALS for result in run.problems):
            return head
    return newest_first[0]


@dataclass(frozen=True)
class Search:
    """One problem of one tune."""

    catalog: Catalog
    head: RunHead
    result: ProblemResult
    screened: excerpt.Excerpt
    confirmed: excerpt.Excerpt

    @staticmethod
    def read(catalog: Catalog, head: RunHead, result: ProblemResult) -> "Search":
        logs = [read(head.folder, result.name) for read in (excerpt.screened, excerpt.confirmed)]
        writing = state_of(head) == "running"
        for log in logs:
            for sentence in filter(None, (*log.troubles, None if writing else log.torn)):
                catalog.complain(sentence)
        return Search(catalog, head, result, logs[0], logs[1])

    @property
    def timed(self) -> list[Trial]:
        return [trial for trial in self.screened.trials if trial.timing]

    @property
    def within_cap(self) -> list[Trial]:
        return [trial for trial in self.timed if not trial.exceeds(self.result.max_error)]

    @property
    def comparable(self) -> list[Trial]:
        return leading_family(self.screened.trials) if self.timed else []

    @property
    def knobs(self) -> list[str]:
        return list(varied_knobs(self.comparable)) if self.timed else []

    @property
    def race(self) -> list[Measurement]:
        """The final race, fastest first. A night runs several, and a pruned run has no log."""
        result, races = self.result, list[dict[Config, Measurement]]()
        for trial in self.confirmed.trials:
            if not races or trial.config in races[-1]:
                races.append({})
            races[-1][trial.config] = trial
        if (winner := result.winner) is None:
            return []
        own = (r for r in races if any(m.timing == winner.timing for m in r.values()))
        stored = {m.config: m for m in (result.default, result.incumbent, winner) if m}
        timed = (m for m in (stored | next(own, {})).values() if m.timing)
        return sorted(timed, key=lambda measurement: measurement.time_us)


def outcome(search: Search) -> Iterator[Block]:
    head, result, race = search.head, search.result, search.race
    yield Answer(_answer(search, race))
    yield from library_note(result)
    if prospect := _prospect(search):
        yield Note(prospect)
    if note := _UNFINISHED.get(state_of(head)):
        yield Note(note)
    if head.origin == "replayed":
        yield Caption(REPLAYED)
    charts = [Chart("race", figures.race_figure(race, result))] if len(race) > 1 else []
    if len(search.timed) > 1:
        charts.append(Chart("best so far", figures.progress_figure(search.timed, result)))
    if charts:
        yield Grid(charts)
        yield Caption(
            "The search ranks configs by short timings. Its best, the untuned default and the "
            "table's entry then meet in a final race, and only those times are reported. The "
            "winner's rivals are named by the knobs in which they differ."
        )
    if result.winner and (key := labels.config_key(result.winner.config)):
        yield Caption(f"In the name of this {result.winner.config.family} config, {key}.")
    if result.trades_accuracy and (blocks := error_against_time(search)):
        yield from (Heading(accuracy.TITLE), *blocks)
    own = [t for t in (*search.screened.trials, *search.confirmed.trials) if t.outcome != "ok"]
    if own:
        tally = Counter(trial.outcome.replace("_", " ") for trial in own).most_common()
        yield Note(
            f"On this problem, {labels.counted(len(own), 'config')} failed "
            f"({', '.join(f'{count:,} {word}' for word, count in tally)}). "
            f"The commonest message is: {causes(own)[0].words}."
        )
        yield Fold("This problem's failures", lambda: [_failure_table("failures", own)])


def _answer(search: Search, race: list[Measurement]) -> str:
    result, winner = search.result, search.result.winner
    name = labels.marked(result.name, search.head)
    if winner is None:
        if result.reason:
            return f"{name} has no winner: {labels.reason(result.reason)}."
        best = min(search.within_cap, key=lambda trial: trial.time_us, default=None)
        if best is None:
            return f"{name} has no timed trial{' within its max_error' * bool(search.timed)} yet."
        config = labels.config(best.config)
        return f"The best so far for {name} is {config} at {best.time_us:,.2f} µs, not confirmed."
    facts = [labels.rate(result.problem, winner.time_us)]
    if result.trades_accuracy and winner.relative_error:
        facts.append(f"error {labels.error(winner.relative_error)}")
    text = f"The best config for {name} is {labels.config(winner.config)}, at "
    text += f"{winner.time_us:,.2f} µs "
    text += f"({', '.join(facts)})"
    if result.default and result.default.config == winner.config:
        text += ", which is the untuned default"
    elif result.default and result.default.timing:
        gain = labels.times(result.default.time_us / winner.time_us)
        text += f", {gain} the speed of the untuned default"
    return f"{text}. {why_it_won(result, winner, race)}"


def why_it_won(result: ProblemResult, winner: Measurement, race: Sequence[Measurement]) -> str:
    others = [each for each in race if each.config != winner.config]
    if not others:
        return "No other config is on record in its final race."
    faster = [each for each in others if each.time_us < winner.time_us]
    if not faster:
        lead = others[0].time_us / winner.time_us - 1
        times = (winner.timing, others[0].timing)
        tied = times[0] and times[1] and compare(times[0], times[1], 0) == "tie"
        margin = ", within the noise of the next" if tied else f" by {lead:.2%}"
        return f"It won the final race of {len(race)} configs{margin}."

    def barred(rival: Measurement) -> str | None:
        if rival.exceeds(result.max_error):
            return "its error is over max_error"
        if result.space and rival.config.family not in result.space:
            return "the study rules it out"
        allowed = result.space.get(rival.config.family, {})
        outside = any(rival.config.knobs.get(k) not in values for k, values in allowed.items())
        return "the study rules it out" if outside else None

    rival = next((each for each in faster if not barred(each)), faster[0])
    ratio = winner.time_us / rival.time_us
    how = f"{ratio - 1:.2%} faster" if ratio < 1.1 else f"{labels.times(ratio)} as fast"
    is_default = result.default and result.default.config == rival.config
    lost = f"{'The default' if is_default else labels.config(rival.config)} was {how}"
    if why := barred(rival):
        return f"{lost} in the final race, but {why}."
    if winner.disturbed:
        return f"{lost}, but the race was disturbed ({winner.disturbed}), so it stays."
    return (
        f"{lost} in the final race, but it was kept: it was already in use, and is replaced only "
        "by a lead that is clear of the noise."
    )


def _prospect(search: Search) -> str | None:
    """Whether there is more to gain."""
    tried, end = (
        search.result.candidates or len(search.screened.trials),
        search.result.search,
    )
    if end and end.stopped_by == "exhausted":
        return f"All {end.legal_configs:,} legal configs were tried, so more budget gains nothing."
    if end:
        verdict = "has not settled: a larger --budget may well pay"
        verdict = (
            verdict if end.more_may_pay else "has settled: a larger --budget is unlikely to pay"
        )
        return (
            f"The budget ended the search after {tried:,} of {end.legal_configs:,} legal configs. "
            f"The last gain came at trial {end.last_gain_at:,}, and the search {verdict}."
        )
    if not (leaders := improvements(search.within_cap)):
        return None
    close = next(trial for trial in leaders if trial.time_us <= 1.01 * leaders[-1].time_us)
    trials = search.screened.trials
    found = f"Trial {trials.index(close) + 1:,} of {len(trials):,} came within 1% of the best"
    if search.head.info.exhaustive and search.result.winner:
        return f"{found}. Every legal config was tried, so more budget gains nothing."
    return f"{found}{', but so few prove little' * (len(trials) < _ENOUGH_TRIALS)}."


def error_against_time(search: Search) -> list[Block]:
    """A night may screen nothing new, and then its race is all there is."""
    trials = with_errors(search.screened.trials) or with_errors(search.confirmed.trials)
    if not trials:
        return []
    head = search.head
    benched = benched_peers(search.catalog, head.gpu, search.result.problem, head.info.regime)
    source = f" The peers are from another run: {labels.run(benched.head)}." if benched else ""
    figure = accuracy.accuracy_figure(trials, search.result, benched)
    return [Chart("error against time", figure), Caption(accuracy.CAPTION + source)]


def knob_effects(search: Search) -> Iterator[Block]:
    timed = [trial for trial in search.comparable if trial.timing]
    if found := importance(timed):
        yield Chart("importance", figures.importance_figure(found))
        yield Caption(
            f"What each knob alone explains. Together they explain {found.explained:.0%}."
        )
    else:
        yield Note("Too few trials differ to rank the knobs.")
    if timed and varied_knobs(timed):
        yield Chart("parallel coordinates", figures.parallel_figure(timed), wide=True)
        yield Caption("Each trial is a line through its knobs' values to its time.")


def heat_map(search: Search, across: str, up: str) -> list[Block]:
    scope = ", whatever its error" if search.result.max_error else ""
    chart = Chart("heat map", figures.heat_figure(search.comparable, across, up), wide=True)
    return [chart, Caption(f"The best time in µs for each pair{scope}. Blank is untried.")]


def details(search: Search) -> Iterator[Block]:
    result, trials = search.result, search.screened.trials
    if search.timed and not result.trades_accuracy:
        yield Fold(accuracy.TITLE, lambda: error_against_time(search))
    if search.timed:
        yield Fold("Registers and shared memory", lambda: [_resources(search)])
    # A problem that was confirmed again after a resume keeps its later figures.
    if finalists := list({trial.config: trial for trial in search.confirmed.trials}.values()):
        yield Fold("Finalists", lambda: [trial_table("finalists", search, finalists)])
    if trials:
        yield Fold("All trials", lambda: [trial_table("trials", search, trials)])
    failures = (*search.screened.failures, *search.confirmed.failures)
    if others := [trial for trial in failures if trial.problem != result.name]:
        title = f"Failures on the run's other problems ({len(others):,})"
        yield Fold(title, lambda: [_failure_table("other failures", others)])


def _resources(search: Search) -> Grid:
    drawn = figures.resource_figures(search.timed, search.result)
    return Grid([Chart(name, figure) for name, figure in drawn.items()])


def _failure_table(name: str, failures: Sequence[Trial]) -> Table:
    rows = [
        (
            *(cause.outcome.replace("_", " "), cause.trials, cause.words),
            *(labels.config(cause.example.config), cause.example.problem),
        )
        for cause in causes(failures)
    ]
    columns = {"Cause": TEXT, "Trials": COUNT, "Message": TEXT, "For example": TEXT, "On": TEXT}
    return Table.of(name, columns, rows)


def trial_table(name: str, search: Search, trials: Sequence[Trial]) -> Table:
    names = list(dict.fromkeys(knob for trial in trials for knob in trial.config.knobs))
    numeric = {k for k in names if all(type(t.config.knobs.get(k)) is int for t in trials)}
    result, rows = search.result, []
    for trial in sorted(trials, key=lambda trial: trial.time_us):
        timing, knobs = trial.timing, trial.config.knobs
        roles = {"winner": result.winner, "default": result.default}
        role = ", ".join(word for word, m in roles.items() if m and m.config == trial.config)
        verdict = role if timing and role else trial.outcome.replace("_", " ")
        if trial.exceeds(result.max_error):
            verdict = f"{role}, over the cap" if role else "over the cap"
        rows.append(
            (
                labels.marked(verdict, search.head),
                *(timing and timing.time_us, timing and 100 * timing.noise),
                *(knobs[k] if k in numeric else spell(knobs.get(k, "")) for k in names),
                *(trial.registers, trial.smem_bytes and trial.smem_bytes / 1024),
                *(trial.relative_error, trial.at_s, trial.config.family, trial.detail or ""),
            )
        )
    columns = {"Outcome": TEXT, "Time (µs)": TIME, "Noise (%)": PERCENT}
    columns |= {knob: COUNT if knob in numeric else TEXT for knob in names}
    columns |= {"Registers": COUNT, "Shared (KiB)": "%.1f", "Relative error": "%.4f"}
    columns |= {"At (s)": "%.1f", "Family": TEXT, "Message": TEXT}
    return Table.of(name, columns, rows)
