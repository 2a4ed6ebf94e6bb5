"""Results folders for the dashboard's and the report's tests. Their timings are made up."""

import itertools
import json

from attntune.dispatch.schema import TableFile
from attntune.export.table import merged
from attntune.gpu.nvml import Clock
from attntune.store.folder import RunFolder
from attntune.store.records import PeerResult, Trial
from tests.support import samples

MARKUP = "<b>x</b> **y** $z$ :red[r] [l](/l) <img src=x> %{x} </script>"
SHORT = samples.problem(seqlen=1024)
LONG = samples.problem(seqlen=4096)
WIDE = samples.problem(seqlen=1024, head_dim=128, causal=True)


def tuned(problem, time_us, default_us=None, name=None, **knobs):
    default = samples.measurement(samples.config(problem), default_us or time_us)
    result = samples.result(problem, samples.config(problem, **knobs), time_us, name=name)
    return result.model_copy(update={"default": default, "clock": Clock(1500, ())})


def benched(problem, time_us, name=None, **peers_us):
    """A peer given None refuses."""
    peers = tuple(
        PeerResult(name=peer, timing=samples.timing(peer_us))
        if peer_us
        else PeerResult(name=peer, reason="refuses: no")
        for peer, peer_us in peers_us.items()
    )
    return tuned(problem, time_us, name=name).model_copy(update={"peers": peers, "default": None})


def unfinished(problem, status="pending", reason=None):
    changes = {"status": status, "reason": reason, "winner": None, "default": None}
    return tuned(problem, 1).model_copy(update=changes)


def trial(name, time_us, at_s=1.0, detail=None, **knobs):
    fields = dict(samples.measurement(samples.config(**knobs), time_us or 1))
    if time_us is None:
        fields |= {"outcome": "compile_error", "timing": None, "detail": detail}
    return Trial(problem=name, at_s=at_s, **fields | {"registers": 128, "smem_bytes": 65536})


def sweep(name):
    """The query tile matters most, the key tile a little, and the stages not at all."""
    points = itertools.product((192, 128), (128, 96, 64), (2, 3, 4))
    return [
        trial(name, query * (1 + key / 1000), at_s, query_tile=query, key_tile=key, stages=stages)
        for at_s, (query, key, stages) in enumerate(points)
    ]


def write(results, problems, day=0, trials=(), **changes):
    run = samples.run(problems, day, **{"bandwidth_gbs": 3000.0} | changes)
    folder = RunFolder.create(results, run)
    if trials:
        with folder.appending() as logs:
            for item in trials:
                logs.trials.append(item)
    return folder


def write_history(results, study="sample", name="short", gpu=samples.H100, detail="no such type"):
    """Two tunes, between which `name` got slower and the driver changed; a bench; and a table."""
    trials = [*sweep(name), *sweep("wide"), trial(name, None, 20, detail, key_tile=80)]
    common = {"study": study, "environment": samples.environment(gpu)}
    write(results, [tuned(SHORT, 10, 12, name), tuned(WIDE, 20, 20, "wide")], 0, trials, **common)
    common["environment"] = samples.environment(gpu, driver="590.1")
    problems = [tuned(SHORT, 11, 12, name, key_tile=64), tuned(WIDE, 20, 20, "wide")]
    newest = write(results, problems, 1, trials, **common)
    races = [
        benched(SHORT, 11, name, fa3=22, cudnn=30),
        benched(WIDE, 20, "wide", fa3=16, fa2=None),
    ]
    write(results, races, 2, kind="bench", **common)
    (results / "dispatch.json").write_text(merged(TableFile(), [newest.read()]).model_dump_json())
    return newest


def write_damaged_runs(results):
    """One cut short, and one from a newer attntune."""
    cut = write(results, [tuned(SHORT, 1)], 7, id="cut").path / "run.json"
    cut.write_bytes(cut.read_bytes()[:-40])
    newer = write(results, [tuned(SHORT, 1)], 8, id="newer").path / "run.json"
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"schema_version": 99}))
