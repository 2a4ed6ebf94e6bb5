"""Results with decode, ragged, paged and windowed problems. Their timings are made up."""

from attntune.dispatch.schema import TableFile
from attntune.export.table import merged
from tests.support import folders, samples

HEADS = {"heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}


def decode(batch, kv_len, **changes):
    shape = HEADS | {"op": "decode", "seqlen": 1, "page_size": 16}
    return samples.problem(batch=batch, kv_len=kv_len, **shape | changes)


PROBLEMS = {
    "b1-short": decode(1, 1024),
    "b1-long": decode(1, 32768),
    "b8": decode(8, 3000),
    "fp8": decode(8, 3000, kv_dtype="e4m3"),
    "draft": decode(8, 3000, seqlen=4),
    "skewed": decode(3, 65536, kv_lens=(65536, 1000, 1000)),
    "sinks": decode(32, 4096, window=(127, 0), sinks=True, heads=64, head_dim=64),
    "dense": samples.problem(seqlen=2048, **HEADS),
    "paged": samples.problem(seqlen=2048, page_size=16, **HEADS),
    "window": samples.problem(seqlen=4096, window=(127, 0), **HEADS),
    "ragged": samples.problem(batch=2, seqlen=900, seqlens=(900, 60), kv_lens=(900, 60), **HEADS),
}


def time_us(problem):
    return 4 + max(problem.moved_bytes / 2.8e6, problem.flops / 6e8)


def write_serving(results, problems=PROBLEMS, study="serving", day=0):
    """Two tunes, a bench and a table."""
    tuned, benched = [], []
    for name, problem in problems.items():
        ours, own = time_us(problem), {"problem": problem}
        xqa = 1.1 * ours if problem.op == "decode" else None
        peers = {"fa3": 1.5 * ours, "cudnn": 1.2 * ours, "flashinfer": 1.3 * ours, "xqa": xqa}
        tuned.append(folders.tuned(folders.WIDE, ours, 1.2 * ours, name).model_copy(update=own))
        benched.append(folders.benched(folders.WIDE, ours, name, **peers).model_copy(update=own))
    folders.write(results, tuned, day, study=study)
    newest = folders.write(results, tuned, day + 1, folders.sweep(tuned[0].name), study=study)
    folders.write(results, benched, day + 2, kind="bench", study=study)
    (results / "dispatch.json").write_text(merged(TableFile(), [newest.read()]).model_dump_json())
