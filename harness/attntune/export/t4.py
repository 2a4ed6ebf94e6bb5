"""[T4](https://github.com/odgaard/TuningSchema) is the auto-tuning community's results format.

The files follow its schema 1.0.0, as Kernel Tuner 1.5 ships it. A file holds one search space whose
times can be compared, so each run, problem and stage has its own, named
`RUN_PROBLEM_HASH[_replayed]_STAGE.json`. A config can pass screening and still fail in the
confirming file. Exporting again removes the earlier export's files, and no others.

- `metadata` has the stage, and the columns of the run and the problem.
- `configuration` has `family` and the knobs, with `null` where a family has no such knob.
- `times.runtimes` has the samples, in milliseconds. Compile and search times are not recorded.
- `measurements` has the objective `time`, which is the median in milliseconds. It also has `noise`,
  `tflops`, `relative_error`, `registers` and `smem_bytes`.
- `invalidity` is `correct`, `compile`, `constraints` (rejected), `correctness` (wrong), `runtime`
  (crashed) or `timeout`.
- `correctness` is 1 if the outcome is `ok`, and else 0.
- Each result also has `replayed`, and the other trial columns from `stage` on.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from attntune.analysis.labels import counted
from attntune.export.outputs import Outputs
from attntune.export.trials import STAGES, Search, Stage, gathered, summary
from attntune.store.folder import RunFolder
from attntune.store.records import Outcome, Run, Trial

_INVALIDITY: dict[Outcome, str] = {
    "ok": "correct",
    "compile_error": "compile",
    "rejected": "constraints",
    "wrong": "correctness",
    "crashed": "runtime",
    "timed_out": "timeout",
}
_UNITS = {
    "noise": "",
    "tflops": "TFLOP/s",
    "relative_error": "",
    "registers": "",
    "smem_bytes": "B",
}


def write(runs: Sequence[tuple[RunFolder, Run]], out: Path, force: bool = False) -> str:
    """`out` is a folder. An earlier export's files go, and any others stay."""
    files = 0
    with Outputs(out, force) as outputs, gathered(runs, out) as searches:
        for search, stage in itertools.product(searches, STAGES):
            if next(search.trials(stage), None):
                files += 1
                with outputs.open(name := _file_name(search, stage)) as file:
                    file.writelines(_document(search, stage, name))
        for path in filter(_is_exported, out.glob("*.json")):
            outputs.remove_unless_written(path.name)
    return f"{summary(searches)}, in {counted(files, 'file')}"


def _is_exported(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        signature = _signature(path.name).encode()
        return file.read(len(signature)) == signature


def _file_name(search: Search, stage: Stage) -> str:
    """The hash keeps apart names that differ only in case, or in what is dropped."""
    names = (search.run.id, search.result.name)
    slugs = [re.sub(r"[^A-Za-z0-9]+", "-", name)[:70].strip("-") for name in names]
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]
    parts = (*slugs, digest, "replayed" if search.run.replayed else "", stage)
    return f"{'_'.join(filter(None, parts))}.json"


def _signature(name: str) -> str:
    """How an exported file starts. It has the file's name, so a renamed copy is never deleted."""
    return f'{{"attntune_export": {json.dumps(name)},'


def _document(search: Search, stage: Stage, name: str) -> Iterable[str]:
    metadata = {"timeunit": "milliseconds", "stage": stage} | search.context()
    yield f'{_signature(name)} "schema_version": "1.0.0",\n'
    yield f'"metadata": {json.dumps(metadata)},\n"results": ['
    for number, trial in enumerate(search.trials(stage)):
        yield f"{',' if number else ''}\n{json.dumps(_result(search, trial, stage))}"
    yield "\n]}\n"


def _result(search: Search, trial: Trial, stage: Stage) -> dict[str, Any]:
    facts = {key: value for key, value in search.facts(trial, stage).items() if value is not None}
    measured = [(name, facts.pop(name), unit) for name, unit in _UNITS.items() if name in facts]
    if trial.timing:
        measured.insert(0, ("time", _ms(facts.pop("time_us")), "ms"))
    samples_us = trial.timing.samples_us if trial.timing else ()
    knobs = {name: trial.config.knobs.get(name) for name in search.knob_names}
    return {
        "configuration": {"family": trial.config.family} | knobs,
        "times": {"runtimes": [_ms(sample) for sample in samples_us]},
        "invalidity": _INVALIDITY[trial.outcome],
        "correctness": int(trial.outcome == "ok"),
        "objectives": ["time"],
        "measurements": [{"name": n, "value": value, "unit": unit} for n, value, unit in measured],
        "replayed": search.run.replayed,
    } | facts


def _ms(time_us: float) -> float:
    return round(time_us / 1000, 12)
