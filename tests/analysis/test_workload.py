"""The weighted time of a tune or a bench run."""

from attntune.analysis.workload import sentences
from attntune.dispatch.table import shipped_table
from attntune.export.builder import outvoted
from attntune.store.records import PeerResult
from tests.support.samples import config, entry, measurement, problem, result, run, table, timing

SMALL, LARGE = problem(batch=64, seqlen=576), problem(batch=64, seqlen=4096)


def raced(shape, weight, time_us, old_us, peer_us=None):
    peers = (PeerResult(name="fa3", timing=peer_us and timing(peer_us)),)
    update = {"incumbent": measurement(config(), old_us), "peers": peers}
    return result(shape, config(), time_us, weight).model_copy(update=update)


def test_a_tune_adds_up_times_and_not_ratios():
    assert list(sentences(run([raced(SMALL, 9, 10, 20, 10), raced(LARGE, 1, 910, 920, 1410)]))) == [
        "By the study's weights, a call takes 100.0 us with the new table.",
        "With the old table it takes 110.0 us, 1.100 times as long.",
        "With the fastest peer of each problem it takes 150.0 us, 1.500 times as long.",
    ]


def test_what_was_not_timed_is_said():
    failed = raced(problem(), 1, 5, 5).model_copy(update={"status": "failed", "winner": None})
    first, _, last = sentences(
        run([raced(SMALL, 9, 10, 20, 15), raced(LARGE, 1, 910, 920), failed])
    )
    assert "over the 2 of 3 problems that were timed" in first
    assert "1 of 2 problems that can be compared (9.0% of that time) would take 1.500 times" in last


def test_a_winner_that_the_table_does_not_hold_is_not_counted():
    short, long = (problem(op="decode", seqlen=1, kv_len=keys) for keys in (3000, 4000))
    lighter = result(short, config(short, "decode", warps=8), 10, 1)
    tune = run([lighter, result(long, config(long, "decode", warps=4), 20, 2)])
    assert outvoted(tune) == [lighter.name]
    assert next(sentences(tune, None, outvoted(tune))) == (
        "By the study's weights, a call takes 20.0 us with the new table, over the 1 of 2 problems "
        "that were timed with it."
    )


def test_a_bench_run_gives_the_share_of_its_time_on_the_models_own_entries():
    own = table([entry(SMALL, config(key_tile=96))], below=shipped_table())
    near, other_model = problem(batch=64, seqlen=570), problem(batch=64, seqlen=570, heads=3)
    shapes = {SMALL: 60, near: 25, other_model: 10, problem(head_dim=128): 5}
    bench = run([result(shape, config(), time_us) for shape, time_us in shapes.items()])
    assert list(sentences(bench, own))[-1] == (
        "85.0% of that time goes to entries that were tuned for this model in sample.json: 60.0% "
        "at the very sizes, and 25.0% at sizes nearby."
    )
    assert len(list(sentences(bench, shipped_table()))) == 1
