"""Problems, configs, tables and runs for tests. Their timings are made up, and never shipped."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import attntune
from attntune.backends import registry
from attntune.dispatch.schema import Entry, Evidence, GpuEntries, TableFile
from attntune.dispatch.table import DispatchTable
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.problem import Problem
from attntune.store.records import Environment, Measurement, ProblemResult, Run, Timing

H100 = GpuKind("NVIDIA H100 80GB HBM3", "9.0", 132)
H200 = GpuKind("NVIDIA H200", "9.0", 132)
EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


def problem(**changes):
    values = {"dtype": "bf16", "batch": 1, "seqlen": 256, "heads": 2, "head_dim": 64} | changes
    return Problem(**{"kv_len": values["seqlen"], "kv_heads": values["heads"]} | values)


def config(for_problem=None, family="prefill_wgmma", arch="sm_90", **knobs):
    return registry.FAMILIES[family].complete(knobs, for_problem or problem(), arch)


def timing(time_us, noise=0.0):
    return Timing(time_us=time_us, noise=noise, samples_us=(time_us,))


def measurement(chosen, time_us):
    return Measurement(config=chosen, outcome="ok", timing=timing(time_us), relative_error=0.002)


def environment(gpu=H100, **changes):
    values = {
        "gpu": gpu,
        "card": "0123456789ab",
        "driver": "580.0",
        "nvrtc": "13.0.88",
        "source_hashes": registry.source_hashes(shipped_tree()),
        "attntune": attntune.__version__,
    }
    return Environment(**values | changes)


def result(for_problem, chosen, time_us=10.0, weight=1.0, name=None):
    return ProblemResult(
        name=name or for_problem.label,
        weight=weight,
        problem=for_problem,
        status="done",
        winner=measurement(chosen, time_us),
    )


def run(results, day=0, gpu=H100, **changes):
    moment = EPOCH + timedelta(days=day)
    values = {
        "id": f"day{day}-{gpu.name.split()[1]}",
        "kind": "tune",
        "study": "sample",
        "status": "complete",
        "started_at": moment,
        "finished_at": moment,
        "environment": environment(gpu),
        "problems": tuple(results),
    }
    return Run(**values | changes)


def entry(for_problem, chosen, **changes):
    values = {
        "run": "sample",
        "study": "sample",
        "measured_at": EPOCH,
        "replayed": False,
        "time_us": 10.0,
        "noise": 0.001,
        "default_time_us": 11.0,
        "relative_error": 0.002,
        "candidates": 1,
        "source_hash": registry.source_hashes(shipped_tree()).get(chosen.family, ""),
        "nvrtc": "13.0.88",
        "driver": None,
    }
    return Entry(problem=for_problem.key, config=chosen, evidence=Evidence(**values | changes))


def table_file(entries, gpu=H100):
    return TableFile(gpus=[GpuEntries(gpu=gpu, entries=entries)])


def table(entries, gpu=H100, below=None):
    return DispatchTable(Path("sample.json"), table_file(entries, gpu), below)


def write_study(folder, text):
    path = folder / "study.toml"
    path.write_text(text)
    return path
