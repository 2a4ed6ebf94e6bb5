from concurrent.futures import ThreadPoolExecutor

from attntune.dispatch.schema import TableFile, read_table_file
from attntune.export.table import merged, update_table
from attntune.store.folder import RunFolder
from tests.support.samples import H100, H200, config, entry, problem, result, run, table_file

P, Q = problem(seqlen=512), problem(seqlen=4096)
A, B = config(key_tile=64), config(key_tile=96)


def configs(table):
    return {(part.gpu, e.problem): e.config for part in table.gpus for e in part.entries}


def test_the_newest_winner_stands_and_other_entries_and_gpus_stay():
    before = table_file([entry(P, A), entry(Q, A)])
    runs = [
        run([result(P, B, 99)], day=2),
        run([result(P, A)], day=1),
        run([result(P, A)], 3, H200),
    ]
    assert configs(merged(before, runs)) == {(H100, P): B, (H100, Q): A, (H200, P): A}


def test_a_replay_never_replaces_a_measurement_but_a_measurement_replaces_it():
    replay = run([result(P, B), result(Q, B)], day=9, replay_of="recording")
    table = merged(table_file([entry(P, A)]), [replay])
    assert [(e.config, e.evidence.replayed) for e in table.gpus[0].entries] == [
        (A, False),
        (B, True),
    ]
    assert configs(merged(table, [run([result(Q, A)], day=1)]))[H100, Q] == A


def test_unfinished_runs_and_bench_runs_give_no_entries():
    runs = [run([result(P, A)], status="interrupted"), run([result(P, A)], kind="bench")]
    assert merged(TableFile(), runs) == TableFile()


def test_problems_that_share_a_key_get_the_winner_with_most_weight():
    scaled = problem(seqlen=512, scale=0.5)
    results = [result(P, A, 1, weight=3), result(scaled, B, 9, 2), result(P, B, 9, 2, name="x")]
    assert configs(merged(TableFile(), [run(results)])) == {(H100, P): B}


def test_updates_at_the_same_time_lose_nothing(tmp_path):
    def tune(day):
        RunFolder.create(tmp_path, run([result(problem(seqlen=day), A)], day=day))
        update_table(tmp_path)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(tune, range(1, 17)))
    assert [
        e.problem.seqlen for e in read_table_file(tmp_path / "dispatch.json").gpus[0].entries
    ] == list(range(1, 17))
