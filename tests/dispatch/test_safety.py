"""An entry's max_error and a table's failures hold in a JSON table and in an exported folder."""

import pytest

from attntune import DispatchTable
from attntune.dispatch.schema import Failure, GpuEntries, TableFile
from attntune.dispatch.table import choose, shipped_table
from attntune.export.table_text import write_table
from tests.support import exports
from tests.support.samples import EPOCH, H100, config, entry, problem

SHAPE = {"heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}
CAPPED = problem(seqlen=2000, **SHAPE)
SLOW = config(CAPPED, "prefill_mma")  # no estimate would choose it on an H100


@pytest.fixture(params=["json", "cpp"])
def load(request, tmp_path):
    def saved(entries, **lists):
        parts = [GpuEntries(gpu=H100, entries=entries, **lists)]
        if request.param == "json":
            write_table(tmp_path / "dispatch.json", TableFile(gpus=parts))
        else:
            request.getfixturevalue("nvrtc")
            exports.export_parts(tmp_path, parts, exports.hollow_build)
        return DispatchTable.load(tmp_path)

    return saved


def capped(of=CAPPED, chosen=SLOW, cap=0.003):
    return entry(of, chosen).model_copy(update={"max_error": cap})


def test_sizes_near_a_capped_entry_get_its_config_even_where_a_shipped_entry_is_exact(load):
    table = load([capped()])
    sizes = [problem(batch=b, seqlen=n, **SHAPE) for b in (1, 3) for n in (700, 1999, 2048, 5000)]
    assert "exact" in {choose(shipped_table(), asked, H100).match for asked in sizes}
    sizes += [problem(seqlen=2000, dtype="fp16", **SHAPE), problem(seqlen=2000, **SHAPE, scale=-1)]
    assert {choose(table, asked, H100).config for asked in sizes} == {SLOW}
    assert choose(table, problem(seqlen=17, **SHAPE), H100).config != SLOW


def test_the_nearest_entry_decides_whether_a_cap_holds(load):
    free = problem(seqlen=500, **SHAPE)
    table = load([capped(), entry(free, config(free))])
    assert choose(table, free, H100).config == config(free)
    assert choose(table, problem(seqlen=600, **SHAPE), H100).config != SLOW
    assert choose(table, problem(seqlen=1500, **SHAPE), H100).config == SLOW


def test_a_cap_outlasts_a_config_that_no_longer_runs(tmp_path):
    too_large = config(CAPPED, query_tile=256, key_tile=192, stages=4)
    parts = [GpuEntries(gpu=H100, entries=[capped(chosen=too_large)])]
    write_table(tmp_path / "dispatch.json", TableFile(gpus=parts))
    table = DispatchTable.load(tmp_path)
    for asked in (CAPPED, problem(seqlen=2048, **SHAPE)):
        with pytest.raises(ValueError, match=r"within the max_error of 0\.003"):
            choose(table, asked, H100)
    assert choose(table, problem(seqlen=17, **SHAPE), H100).config != too_large


def test_a_failed_default_is_no_fallback(load):
    asked = problem(seqlen=300, tokens=900, batch=9, **SHAPE)
    entries = [entry(CAPPED, SLOW)]
    wrong = choose(load(entries), asked, H100).config
    failure = Failure(problem=asked, config=wrong, outcome="wrong", run="r", measured_at=EPOCH)
    assert choose(load(entries, failures=[failure]), asked, H100).config != wrong
