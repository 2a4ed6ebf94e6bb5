"""Times the dashboard in headless Chromium on a year of generated runs. Needs Linux, and no GPU.

The runs' timings are random numbers. They live in a temporary folder, and go with it.
"""

import argparse
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from attntune import paths
from attntune.dispatch.schema import TableFile
from attntune.export.table import merged
from attntune.families import registry
from attntune.families.base import Config
from attntune.gpu.nvml import Clock
from attntune.measure.stats import summarize
from attntune.problem import Problem
from attntune.store.folder import RunFolder
from attntune.store.records import Measurement, PeerResult, ProblemResult, Run, Timing, Trial
from tests.support import browser, samples

# Each page, with a list on it and the options to pick in turn.
CHANGES = {
    "": ("Head dim", ("64", "128", "256")),
    "performance": ("Head dim", ("64", "128", "256")),
    "search": ("Run", ("day100", "day200", "day300")),
    "history": ("Problem", ("p017", "p101", "p150")),
    "dispatch": ("Mask", ("full", "causal", "full")),
}


class Generator:
    def __init__(self, problems: int) -> None:
        self._random = random.Random(0)
        sizes = itertools.product((1, 2, 4, 8, 16), range(9, 16), (64, 128, 256), (False, True))
        shapes = [
            samples.problem(batch=batch, seqlen=1 << power, heads=32, head_dim=dim, causal=causal)
            for batch, power, dim, causal in itertools.islice(sizes, problems)
        ]
        self._problems = {f"p{index:03}": shape for index, shape in enumerate(shapes)}
        self._knobs = samples.FAMILY.knob_values
        self._winners = {name: samples.config(shape) for name, shape in self._problems.items()}

    def _config(self) -> Config:
        knobs = {name: self._random.choice(values) for name, values in self._knobs.items()}
        return Config(samples.FAMILY.name, knobs)

    def _timing(self, problem: Problem, factor: float, count: int = 9) -> Timing:
        time_us = factor * (5 + problem.flops / 6e8) * self._random.uniform(1, 1.02)
        return summarize([time_us * self._random.uniform(1, 1.005) for _ in range(count)])

    def _measurement(self, config: Config, timing: Timing) -> Measurement:
        sizes = {"registers": 168, "smem_bytes": 1024 * self._random.randrange(96, 227)}
        return Measurement(config=config, outcome="ok", timing=timing, relative_error=3e-3, **sizes)

    def trials(self, count: int) -> bytes:
        lines = []
        for index, name in zip(range(count), itertools.cycle(self._problems)):
            timing = self._timing(self._problems[name], self._random.uniform(1, 1.5), 3)
            fields = dict(self._measurement(self._config(), timing))
            if self._random.random() < 0.03:
                fields |= {"outcome": "rejected", "detail": "spills 8 bytes", "timing": None}
            trial = Trial(problem=name, at_s=index / 20, **fields)
            lines.append(trial.model_dump_json(exclude_none=True) + "\n")
        return "".join(lines).encode()

    def _result(self, name: str, kind: str) -> ProblemResult:
        problem = self._problems[name]
        if self._random.random() < 0.02:
            tried = self._config()
            if registry.why_illegal(tried, problem.variant) is None:
                self._winners[name] = tried
        winner = self._measurement(self._winners[name], self._timing(problem, 1))
        update = {"winner": winner, "clock": Clock(1980, ())}
        if kind == "tune":
            default = self._measurement(samples.config(problem), self._timing(problem, 1.04))
            update |= {"default": default, "space": {samples.FAMILY.name: self._knobs}}
        else:
            factors = {"fa3": 1.01, "cudnn": 1.2, "fa2": 2}
            timings = {peer: self._timing(problem, factor) for peer, factor in factors.items()}
            update["peers"] = tuple(PeerResult(name=n, timing=t) for n, t in timings.items())
        return samples.result(problem, winner.config, name=name).model_copy(update=update)

    def run(self, kind: str, day: int, started_at: datetime) -> Run:
        return samples.run(
            [self._result(name, kind) for name in self._problems],
            id=f"{kind}-day{day:03}",
            kind=kind,
            study="generated",
            started_at=started_at,
            finished_at=started_at,
            bandwidth_gbs=3100.0,
            environment=samples.environment(driver=f"580.{day // 90}"),
        )


def generate(results: Path, runs: int, problems: int, trials: int) -> None:
    """A tune each day and a bench each week. Hard links to one log save 3 GB."""
    generator, log = Generator(problems), results / "trials.jsonl"
    log.write_bytes(generator.trials(trials))
    for day in range(runs):
        started_at = datetime.now(UTC) - timedelta(days=runs - day)
        tune = generator.run("tune", day, started_at)
        os.link(log, RunFolder.create(results, tune).path / log.name)
        if day % 7 == 0:
            RunFolder.create(results, generator.run("bench", day, started_at + timedelta(hours=1)))
    paths.table_in(results).write_text(merged(TableFile(), [tune]).model_dump_json())


def peak_memory_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def time_page(results: Path, name: str) -> tuple[float, float, float, float]:
    """With a new server and a new browser, so that neither has anything cached."""
    label, options = CHANGES[name]
    began = time.perf_counter()
    with browser.serving(results) as server:
        start_s = time.perf_counter() - began
        with browser.chromium() as chromium:
            page = chromium.new_page(viewport={"width": 1440, "height": 900})
            began = time.perf_counter()
            browser.visit(page, f"{server.url}/{name}")
            first_s, changes_s = time.perf_counter() - began, []
            for option in options:
                found = browser.offer(page, label, option)
                with browser.redrawing(page):
                    began = time.perf_counter()
                    found.click()
                changes_s.append(time.perf_counter() - began)
                page.keyboard.press("Escape")
        return start_s, first_s, max(changes_s), peak_memory_mb(server.process.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    if browser.CHROMIUM is None:
        sys.exit(f"This benchmark {browser.NO_CHROMIUM}.")
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), runs=365, problems=200, trials=20_000)
        print(f"365 tunes of 200 problems and 20,000 trials, and 53 benches; median of {repeats}")
        headers = ("start (s)", "first page (s)", "slowest change (s)", "peak memory (MB)")
        print(f"{'page':12}" + "".join(f"{header:>20}" for header in headers))
        for name in CHANGES:
            rows = [time_page(Path(folder), name) for _ in range(repeats)]
            medians = (statistics.median(column) for column in zip(*rows, strict=True))
            print(f"{name or 'overview':12}" + "".join(f"{m:20.2f}" for m in medians), flush=True)


if __name__ == "__main__":
    main()
