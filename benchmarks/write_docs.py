"""Rewrites the marked blocks of the README and the pages of timings from results/reference."""

import argparse
import re
import statistics
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from attntune import paths
from attntune.analysis import labels
from attntune.analysis.compare import SuiteSpeedup, speedup, suite_speedup, training_speedup
from attntune.analysis.history import measured_runs
from attntune.analysis.suites import grouped, newest_findings, of_kind
from attntune.analysis.views.style import rank_of
from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.dispatch.schema import TableFile
from attntune.errors import InputError
from attntune.export.table import merged
from attntune.gpu.sources import shipped_tree
from attntune.search.confirming import TIE_MARGIN
from attntune.store.catalog import Catalog
from attntune.store.records import Measurement, PeerResult, ProblemResult, Run

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/performance.md", "docs/reference/timings.md")
# In the order in which they are shown. Any other study follows, under its name alone.
STUDIES = {
    "grid": "head dims 64 to 256, 1k to 16k tokens",
    "models": "Llama, Qwen, Phi, BERT, ViT, FLUX, Stable Diffusion",
    "varlen": "ragged batches",
    "decode": "paged, over 16-bit and FP8 caches",
    "serving": "paged prefill, mixed batches, drafts, windows",
    "steps": "a server's steps, over vLLM's cache layout",
    "latent": "latent attention (MLA) decode",
    "wide": "head dim 512",
    "masks": "sparse masks and a bias",
    "fp8": "e4m3 queries, keys and values",
    "int8": "bf16 tensors that the call rounds to 8 bits, against 16-bit peers",
    "backward": "the backward pass",
    "deterministic": "the backward pass, with gradients whose bits repeat",
    "training": "both passes of language and image models",
}
_SUITE_HEADERS = ("Study", "GPU", "Regime", "Peers timed", ">Geometric mean", ">Worst case")
_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n)(?:(?!<!-- generated: ).)*?(<!-- end -->)", re.S)


@dataclass(frozen=True)
class Bench:
    """The newest result for each problem of one study, on one GPU and in one regime."""

    runs: tuple[Run, ...]  # that the results are from, newest first
    results: tuple[ProblemResult, ...]
    tune: Run | None  # the study's last on that GPU before them

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def gpu(self) -> str:
        return labels.gpu(self.run.environment.gpu.name)


class Suite(NamedTuple):
    words: str  # that follow the study's name
    results: Sequence[ProblemResult]
    speedup: SuiteSpeedup


def read_runs(results: Path) -> tuple[Catalog, list[Run]]:
    """Measured and finished, newest first. A run that cannot be read must not vanish unseen."""
    catalog = Catalog(results, shipped=False)
    runs = [catalog.run(head) for head in measured_runs(catalog)]
    if catalog.troubles:
        raise InputError(catalog.troubles[0])
    return catalog, [run for run in runs if run and run.status == "complete"]


def read_benches(results: Path) -> list[Bench]:
    catalog, runs = read_runs(results)
    heads, benches = of_kind(measured_runs(catalog), "bench"), []
    for group in grouped(heads, lambda h: (h.info.study, h.gpu, h.info.regime)).values():
        newest, findings = group[0].info, list(newest_findings(catalog, group))
        sources = {finding.head.info.id for finding in findings}
        used = tuple(run for run in runs if run.id in sources)
        names = [result.name for run in reversed(used) for result in run.problems]
        ordered = sorted((f.result for f in findings), key=lambda r: names.index(r.name))
        tunes = (
            run
            for run in runs
            if (run.kind, run.study) == ("tune", newest.study)
            and run.environment.gpu == newest.environment.gpu
            and run.started_at < newest.started_at
        )
        benches.append(Bench(used, tuple(ordered), next(tunes, None)))
    return sorted(benches, key=lambda bench: (bench.gpu, _place(bench)))


def _place(bench: Bench) -> tuple[int, str, str]:
    study = bench.run.study
    return [*STUDIES, study].index(study), study, bench.run.regime


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A header that starts with `>` is for numbers."""
    rule = "|".join("--:" if header.startswith(">") else "---" for header in headers)
    lines = [f"| {' | '.join(row)} |" for row in ([h.lstrip(">") for h in headers], *rows)]
    return "\n".join((lines[0], f"|{rule}|", *lines[1:]))


def paragraph(*sentences: str | None) -> str:
    return textwrap.fill(" ".join(filter(None, sentences)), 100, break_on_hyphens=False)


def hardware(runs: Sequence[Run]) -> str:
    def setup(run: Run) -> tuple[str, ...]:
        gpu, driver = run.environment.gpu, run.environment.driver or "unknown"
        return (gpu.name, str(gpu.sm_count), driver, run.environment.nvrtc)

    rows = [(*key, str(len(group))) for key, group in sorted(grouped(runs, setup).items())]
    return table(("GPU", ">SMs", "Driver", "NVRTC", ">Runs"), rows)


def staleness(runs: Sequence[Run]) -> str:
    """A change to a kernel changes this, so the page cannot pass old figures off as today's."""
    today = registry.source_hashes(shipped_tree())
    entries = [entry for part in merged(TableFile(), runs).gpus for entry in part.entries]
    stale = sum(e.evidence.source_hash != today.get(e.config.family) for e in entries)
    return paragraph(
        f"Of the shipped table's entries, {len(entries) - stale} were measured on today's kernel",
        f"sources, and {stale or 'none'} on earlier ones.",
    )


def peers_timed(results: Sequence[ProblemResult]) -> str:
    """Those that ran, each with its number of problems unless it ran them all."""
    counts = Counter(peer.name for result in results for peer in result.peers if peer.timing)
    names = sorted(counts, key=lambda name: (rank_of(name), name))
    shares = {name: f" ({n} of {len(results)})" for name, n in counts.items() if n < len(results)}
    return ", ".join(labels.peer(name) + shares.get(name, "") for name in names) or "none"


def _reads_pages(peer: PeerResult) -> bool:
    library = LIBRARIES[peer.name]
    return peer.config is not None and library.takes_pages(library.knobs_of(peer.config))


def suites(bench: Bench) -> Iterator[Suite]:
    """The study as a whole, and then each other way in which its times are worth comparing."""
    results = bench.results
    if whole := suite_speedup(results):
        yield Suite("", results, whole)
    if both := training_speedup(results):
        backward = [result for result in results if result.problem.op == "backward"]
        yield Suite(", forward plus backward", backward, both)
    if all(result.problem.page_size for result in results):
        paged = [
            r.model_copy(update={"peers": tuple(filter(_reads_pages, r.peers))}) for r in results
        ]
        if (over_pages := suite_speedup(paged)) and over_pages != whole:
            yield Suite(", against peers that read the pages", paged, over_pages)


def _figures(bench: Bench, suite: Suite) -> tuple[str, ...]:
    ratios = (f"{suite.speedup.geometric_mean:.2f}", f"{suite.speedup.worst:.2f}")
    return (bench.gpu, bench.run.regime, peers_timed(suite.results), *ratios)


def headline(benches: Sequence[Bench]) -> str:
    """A row for each study and regime, from the GPU on which it ran last."""
    rows, untold = [], dict(STUDIES)
    alike = grouped(sorted(benches, key=_place), lambda bench: (bench.run.study, bench.run.regime))
    for (study, _), group in alike.items():
        bench = max(group, key=lambda bench: bench.run.started_at)
        if suite := next(suites(bench), None):
            words = f": {untold.pop(study)}" if study in untold else ""
            rows.append((f"`{study}`{words}", *_figures(bench, suite)))
    return table(_SUITE_HEADERS, rows)


def summary(benches: Sequence[Bench]) -> str:
    rows = []
    for bench in benches:
        for suite in suites(bench):
            raced = " of ".join(
                map(str, dict.fromkeys((suite.speedup.problems, len(suite.results))))
            )
            slower = str(suite.speedup.slower)
            rows.append(
                (f"`{bench.run.study}`{suite.words}", *_figures(bench, suite), raced, slower)
            )
    return table((*_SUITE_HEADERS, ">Problems", ">Slower on"), rows)


def _commands(bench: Bench) -> Iterator[str]:
    def flag(run: Run) -> str:
        return "" if run.regime == "burst" else f" --regime {run.regime}"

    if tune := bench.tune:
        limit = f"--budget {tune.budget_s:g}s" if tune.budget_s else "--exhaustive"
        yield f"    attntune tune {tune.study} {limit}{flag(tune)}"
    peers = [peer for result in bench.results for peer in result.peers]
    timed = {peer.name for peer in peers if peer.timing}
    left_out = {
        way if peer.name in timed else peer.name
        for peer in peers
        for way, reason in peer.untimed_ways.items()
        if "--without" in reason
    }
    without = (f" --without {name}" for name in sorted(left_out))
    yield f"    attntune bench {bench.run.study}{flag(bench.run)}{''.join(without)}"


def _time(candidate: Measurement | PeerResult | None, result: ProblemResult) -> str:
    if candidate is None or candidate.timing is None:
        return "n/a"
    error = candidate.relative_error if result.trades_accuracy else None
    return f"{candidate.timing.time_us:.1f}" + (f" ({labels.error(error)})" if error else "")


def _cases(results: Sequence[ProblemResult]) -> str:
    timed = {peer.name for result in results for peer in result.peers if peer.timing}
    peers = sorted(timed, key=lambda name: (rank_of(name), name))
    floors, rates = any(r.floor for r in results), any(r.winner and not r.floor for r in results)

    def row(result: ProblemResult) -> tuple[str, ...]:
        if result.winner is None:
            return (result.name, result.status, *["n/a"] * (len(peers) + floors + rates + 2))
        floor = f"{result.floor.time_us:.1f}" if result.floor else "n/a"
        theirs, ratio = {peer.name: peer for peer in result.peers}, speedup(result)
        return (
            *(result.name, labels.config(result.winner.config), _time(result.winner, result)),
            *[floor] * floors,
            *[f"{result.problem.tflops(result.winner.time_us):.0f}"] * rates,
            *(_time(theirs.get(name), result) for name in peers),
            f"{ratio:.2f}" if ratio else "n/a",
        )

    headers = ("Problem", "Config", ">Ours (µs)", *[">Floor"] * floors, *[">TFLOP/s"] * rates)
    return table((*headers, *(f">{labels.peer(p)}" for p in peers), ">Speed-up"), map(row, results))


def _with_version(peer: PeerResult) -> str:
    version = peer.version or "unknown version"
    if parts := re.fullmatch(r"(9|\d\d)(\d\d)(\d\d)", version):  # cuDNN gives 9.19.0 as 91900
        version = ".".join(str(int(part)) for part in parts.groups())
    return f"{labels.peer(peer.name)} ({version})"


def _throttling(bench: Bench) -> str | None:
    clocks = {result.name: bench.run.unexpected(result.clock) for result in bench.results}
    races = [
        f"{name} ({', '.join(clock.throttle_reasons)}, at {clock.sm_mhz:,} MHz)"
        for name, clock in clocks.items()
        if clock and clock.throttle_reasons
    ]
    return f"The GPU was throttled in {' and '.join(races)}." if races else None


def section(bench: Bench) -> str:
    results, sustained = bench.results, bench.run.regime == "sustained"
    timed = (peer for result in results for peer in result.peers if peer.timing)
    peers = sorted({(rank_of(p.name), _with_version(p)) for p in timed})
    borrowed = sum("borrowed from" in (result.reason or "") for result in results)
    notes = paragraph(
        f"From {', '.join(f'`{run.id}`' for run in bench.runs)},",
        f"beside {', '.join(name for _, name in peers) or 'no peer'}.",
        f"Lookup took {labels.counted(borrowed, 'config')} from another GPU." if borrowed else None,
        "In brackets is each one's [relative error](rules.md#the-check)."
        if any(result.trades_accuracy for result in results)
        else None,
        labels.load(results) if sustained else None,
        _throttling(bench),
    )
    title = f"### {bench.run.study} on the {bench.gpu}, {bench.run.regime}"
    return "\n\n".join((title, "\n".join(_commands(bench)), notes, _cases(results)))


def against_fa2(bench: Bench) -> str:
    ratios = {
        (r.problem.head_dim, r.problem.causal, r.problem.seqlen): p.timing.time_us
        / r.winner.time_us
        for r in bench.results
        for p in r.peers
        if p.name == "fa2" and p.timing and r.winner
    }
    if not ratios:
        raise InputError(f"{bench.run.id} has no time for FA2. Bench it again, with PyTorch.")
    columns = sorted({key[1:] for key in ratios})
    headers = [f">{labels.tokens(seqlen)}{' causal' * causal}" for causal, seqlen in columns]
    rows = [
        (str(dim), *(f"{ratios[dim, *c]:.2f}" if (dim, *c) in ratios else "n/a" for c in columns))
        for dim in sorted({key[0] for key in ratios})
    ]
    claim = paragraph(
        f"On the {bench.gpu}, in the {bench.run.regime} regime, the speed-up over FA2 is",
        f"{statistics.geometric_mean(ratios.values()):.2f} in the geometric mean, and",
        f"{min(ratios.values()):.2f} at worst.",
    )
    return f"{claim}\n\n{table(('Head dim', *headers), rows)}"


def self_gaps(runs: Sequence[Run]) -> str:
    rows = []
    alike = grouped(runs, lambda run: (labels.gpu(run.environment.gpu.name), run.regime))
    for key, group in sorted(alike.items()):
        if gaps := [r.self_gap for run in group for r in run.problems if r.self_gap is not None]:
            sizes = (f"{statistics.median(gaps):.2%}", f"{max(gaps):.2%}")
            rows.append((*key, str(len(gaps)), *sizes, str(sum(g > TIE_MARGIN for g in gaps))))
    headers = ("GPU", "Regime", ">Races", ">Median gap", ">Largest", f">Over {TIE_MARGIN:.1%}")
    return table(headers, rows)


def rewritten(page: str, reference: Path) -> str:
    benches, mma = read_benches(reference), reference / "mma"
    shipped = read_runs(reference)[1]
    runs = shipped + read_runs(mma)[1]
    marked = [match[2] for match in _BLOCK.finditer(page)]
    if len(marked) != page.count("<!-- generated: "):
        raise InputError("A generated block has no end. Close it with <!-- end -->.")
    blocks = {
        "cases": "\n\n".join(map(section, benches)),
        "hardware": hardware(runs),
        "staleness": staleness(shipped),
        "headline": headline(benches),
        "summary": summary(benches),
        "prefill_mma": "\n\n".join(map(against_fa2, read_benches(mma))),
        "self gaps": self_gaps(runs),
    }
    if unknown := [name for name in marked if name not in blocks]:
        raise InputError(f"There is no block {unknown[0]!r}. There are: {', '.join(blocks)}.")

    def filled(match: re.Match[str]) -> str:
        text = blocks[match[2]]
        return match[1] + (f"\n{text}\n\n" if text else "") + match[3]

    return _BLOCK.sub(filled, page)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name in PAGES:
        before = (ROOT / name).read_text(encoding="utf-8")
        try:
            after = rewritten(before, paths.REFERENCE)
        except InputError as error:
            sys.exit(f"Error: {name}: {error}")
        if after != before:
            (ROOT / name).write_text(after, encoding="utf-8")
        print(f"{name}: {'rewritten' if after != before else 'up to date'}")


if __name__ == "__main__":
    main()
