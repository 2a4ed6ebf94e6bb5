"""Dispatch: what will run for my shape?"""

from collections.abc import Iterator, Sequence

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.coverage import (
    ChoiceMap,
    OpenTable,
    choice_map,
    is_shipped,
    own_evidence,
    resized,
    staleness,
)
from attntune.analysis.typed_shape import SIZES, fields_of
from attntune.analysis.views.blocks import (
    PERCENT,
    TEXT,
    TIME,
    Answer,
    Block,
    Caption,
    Chart,
    Fold,
    Note,
    Table,
)
from attntune.analysis.views.style import RED, figure, lines, link, named_ticks
from attntune.backends.base import Config, spell
from attntune.dispatch.entries import LoadedEntry
from attntune.dispatch.lookup import Choice
from attntune.dispatch.table import choose, preferred_for
from attntune.gpu.device import GpuKind
from attntune.problem import COMPILED, Problem

_MATCHES = {
    "exact": ("tuned", "#0B5FA5"),
    "nearest": ("from a nearby shape", "#9CCBEA"),
    "default": ("untuned default", "#D5D8DD"),
}


def table_note(opened: OpenTable, gpu: GpuKind) -> Note:
    entries = opened.on(gpu)
    own = [loaded for loaded in entries if not is_shipped(loaded)]
    text = f"{labels.counted(len(entries), 'shape')} on this GPU are tuned"
    if opened.shipped:
        return Note(f"{text}, all in the shipped table.")
    replays = sum(loaded.entry.evidence.replayed for loaded in own)
    replayed = f" ({replays:,} replayed; a faster measured entry outranks those)" if replays else ""
    return Note(
        f"{text}: {len(own):,} by {opened.table.path}{replayed}, and the others by the shipped "
        "table. attention() uses your table when ATTNTUNE_TABLE or table= names it."
    )


def answer(opened: OpenTable, gpu: GpuKind, problem: Problem) -> list[Block]:
    """Raises InputError if no kernel takes the problem."""
    choice = choose(opened.table, problem, gpu)
    config, source = choice.config, choice.source
    why = "the untuned default, since no tuned shape is close enough to do better"
    if source:
        shape = "this shape" if choice.match == "exact" else _shape(source.entry.problem)
        why = f"tuned for {shape}" + f" on the {labels.gpu(source.gpu.name)}" * choice.borrowed
        why += " by a replay" if choice.replayed else " in the shipped table" * is_shipped(source)
    text = f"{_shape(problem)} runs {labels.config(config)}: {why}."
    if preferred := preferred_for(opened.table, problem, gpu):
        others = ", or else ".join(
            f"{labels.config(each.config)} ({each.time_us:,.2f} µs)" for each in preferred
        )
        text = (
            f"{_shape(problem)} runs {others}, from Python where that backend is installed and "
            f"can take the call. Other calls, and C++, run {labels.config(config)}: {why}."
        )
    if evidence := own_evidence(choice):
        rate = _rate(problem, evidence.time_us)
        text += f" It took {evidence.time_us:,.2f} µs ({rate}, {evidence.regime} regime)."
    stale = "The kernel sources have changed since it was timed. `attntune tune` renews it."
    key = labels.config_key(config)
    return [
        Answer(text),
        *map(Note, (*choice.unusable, *[stale] * choice.stale)),
        *([Caption(f"In the name of this {config.family} config, {key}.")] if key else []),
    ]


def _shape(problem: Problem) -> str:
    """An entry serves any mask, bias or dropout, so the values in its key are only stand-ins."""
    label = problem.label
    for name, feature in COMPILED.items():
        if feature.tuned_as and feature.is_on(problem):
            label = label.replace(feature.tag_of(getattr(problem, name)), name)
    return label


def _rate(problem: Problem, time_us: float) -> str:
    """An entry that stands for many problems was timed on one whose work it does not record."""
    if problem.cached or problem.ragged or problem.served_as == "decode":
        return "at the tuned lengths"
    return "with the tuned mask" if problem.mask else labels.rate(problem, time_us)


def other_sizes(opened: OpenTable, gpu: GpuKind, problem: Problem) -> Iterator[Block]:
    grid = choice_map(opened, gpu, problem)
    held = "keys as long as the queries" if problem.kv_len == problem.seqlen else "keys as typed"
    held = "queries as typed" if grid.along == "kv_len" else held
    held += " and the batch as full" if problem.ragged else ""
    replayed = " A star marks a replayed entry." * any(c.replayed for c in grid.choices.values())
    plus = " A plus marks a size for which another backend comes first."
    plus *= any(map(_has_preferred, grid.choices.values()))
    yield Chart("map", map_figure(grid, problem, gpu))
    yield Caption(
        f"What runs at other sizes, with {held}. The frame is your shape, each number is a "
        f"config, and a click looks that size up.{replayed}{plus}"
    )
    yield Fold("The numbered configs", lambda: [_config_table(_numbered(grid))])


def _has_preferred(choice: Choice) -> bool:
    return bool(own_evidence(choice) and choice.source and choice.source.entry.preferred)


def gpu_key(gpu: GpuKind) -> str:
    return f"{gpu.name}, {gpu.sm_count} SMs"


def _config_table(numbers: dict[Config, int]) -> Table:
    knobs = list(dict.fromkeys(knob for config in numbers for knob in config.knobs))
    rows = [
        (str(number), config.family, *(spell(config.knobs.get(knob, "")) for knob in knobs))
        for config, number in numbers.items()
    ]
    return Table.of("configs", dict.fromkeys(("Config", "Family", *knobs), TEXT), rows)


def _numbered(grid: ChoiceMap) -> dict[Config, int]:
    configs = dict.fromkeys(choice.config for choice in grid.choices.values())
    return {config: number for number, config in enumerate(configs, start=1)}


def map_figure(grid: ChoiceMap, around: Problem, gpu: GpuKind) -> go.Figure:
    numbers = _numbered(grid)

    def text(choice: Choice | None) -> str:
        if choice is None:
            return ""
        return f"{numbers[choice.config]}{'*' * choice.replayed}{'+' * _has_preferred(choice)}"

    def link_to(batch: int, length: int) -> str:
        return link("dispatch", gpu=gpu_key(gpu), **fields_of(resized(around, batch, length)))

    cells = [[grid.choices.get((b, length)) for length in grid.lengths] for b in grid.batches]
    colours = [colour for _, colour in _MATCHES.values()]
    heat = {
        "type": "heatmap",
        "z": [[c and list(_MATCHES).index(c.match) for c in row] for row in cells],
        "zmin": 0,
        "zmax": len(colours) - 1,
        "colorscale": colours,
        "showscale": False,
        "text": [[text(choice) for choice in row] for row in cells],
        "texttemplate": "%{text}",
        "textfont": {"size": 12},
        "hovertext": [
            [lines(labels.config(c.config), c.reason) if c else "" for c in row] for row in cells
        ],
        "hoverinfo": "text",
        "customdata": [
            [link_to(b, n) if (b, n) in grid.choices else None for n in grid.lengths]
            for b in grid.batches
        ],
        "xgap": 2,
        "ygap": 2,
    }
    key = {"type": "scatter", "mode": "markers", "x": [None], "y": [None]}
    legend = [
        key | {"name": name, "marker": {"color": colour, "symbol": "square", "size": 14}}
        for name, colour in _MATCHES.values()
    ]
    x, y = grid.lengths.index(getattr(around, grid.along)), grid.batches.index(around.batch)
    frame = {"type": "rect", "x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
    length = f"{SIZES[grid.along]} (tokens)"
    return figure(
        [heat, *legend],
        100 + 30 * len(grid.batches),
        xaxis=named_ticks([labels.tokens(n) for n in grid.lengths], title=length),
        yaxis=named_ticks([str(batch) for batch in grid.batches], title="Batch (sequences)"),
        shapes=[frame | {"line": {"color": RED, "width": 3}}],
    )


def entries(shown: Sequence[LoadedEntry]) -> Fold:
    caption = "A stale entry was timed with other kernel sources than those installed."
    return Fold("All tuned shapes", lambda: [_entry_table(shown), Caption(caption)])


def _entry_table(shown: Sequence[LoadedEntry]) -> Table:
    rows = []
    for loaded in shown:
        entry, evidence, fate = loaded.entry, loaded.entry.evidence, staleness(loaded)
        source = "replayed" if evidence.replayed else "shipped" if is_shipped(loaded) else "yours"
        rows.append(
            (
                *(_shape(entry.problem), labels.config(entry.config), evidence.time_us),
                ", ".join(labels.config(each.config) for each in entry.preferred or ()),
                *(100 * evidence.noise, 100 * evidence.relative_error, evidence.regime),
                *(source, f"stale, {fate}" if fate else "current"),
                *(evidence.study, labels.moment(evidence.measured_at)),
            )
        )
    columns = {
        "Shape": TEXT,
        "Config": TEXT,
        "Time (µs)": TIME,
        "Runs first": TEXT,
        "Noise (%)": PERCENT,
    }
    columns |= {"Error (%)": "%.3f"}
    columns |= dict.fromkeys(("Regime", "Source", "State", "Study", "Run (UTC)"), TEXT)
    return Table.of("entries", columns, rows)
