"""Every page through Streamlit's AppTest."""

import html
import json
import os
import sys
import time
from pathlib import Path

import pytest
from streamlit.testing.v1 import AppTest

from attntune import paths
from attntune.backends import registry
from attntune.backends.base import Config
from attntune.cli.dashboard import RESULTS_VARIABLE
from attntune.dispatch.schema import TableFile
from attntune.export.table import merged
from attntune.store.catalog import Catalog
from attntune.store.records import PeerResult
from tests.support import caps, folders, nights, samples, serving, training_runs
from tests.support.folders import MARKUP, SHORT

PAGES = ("overview", "performance", "search", "history", "dispatch")


@pytest.fixture
def open_page(tmp_path, monkeypatch):
    monkeypatch.setenv(RESULTS_VARIABLE, str(tmp_path))
    # AppTest leaves its script as __main__, which a later test's spawned workers would import.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def opened(name, *folds, **query):
        app = AppTest.from_file(str(paths.DASHBOARD / "app.py"), default_timeout=60)
        app.switch_page(f"views/{name}.py")
        app.query_params.update(query)
        for title in folds:
            app.session_state[f"fold {title}"] = True
        return rerun(app)

    return opened


def rerun(app_or_widget):
    app = app_or_widget.run()
    assert not app.exception
    return app


def texts(app):
    marked_up = (
        html.unescape(e.proto.body) for e in app.get("html") if 'class="text' in e.proto.body
    )
    return "\n".join((*marked_up, *(element.value for element in app.text)))


def figures(app):
    return [json.loads(chart.proto.spec) for chart in app.get("plotly_chart")]


def table(app, column):
    return next(frame.value for frame in app.dataframe if column in frame.value.columns)


@pytest.mark.parametrize("name", PAGES)
def test_an_empty_folder_shows_the_shipped_results(open_page, name):
    app = open_page(name)
    assert "shipped" in texts(app) and figures(app) and not app.warning


@pytest.mark.parametrize("name", PAGES[:4])
def test_nothing_at_all_gets_a_sentence(open_page, name):
    app = open_page(name, shipped="false")
    assert "There are no runs" in texts(app) and not figures(app)


@pytest.mark.parametrize("name", PAGES)
def test_damaged_runs_get_a_message_and_the_rest_shows(open_page, tmp_path, name):
    folders.write_history(tmp_path)
    folders.write_damaged_runs(tmp_path)
    app = open_page(name)
    assert "not valid JSON" in texts(app) and "schema version 99" in texts(app)
    assert app.warning and figures(app)


@pytest.mark.parametrize("name", PAGES)
def test_only_the_search_page_reads_trials(open_page, tmp_path, monkeypatch, name):
    folders.write_history(tmp_path)
    opened, real_open = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: opened.append(path.name) or real_open(path, *a, **k)
    )
    open_page(name)
    assert "run.json" in opened
    assert any(".jsonl" in file for file in opened) == (name == "search")


@pytest.mark.parametrize("name", PAGES)
def test_users_text_reaches_no_markdown_and_no_plotly_markup(open_page, tmp_path, name):
    gpu = folders.samples.GpuKind(f"NVIDIA {MARKUP}", "9.0", 132)
    folders.write_history(tmp_path, MARKUP, MARKUP, gpu, MARKUP)
    app = open_page(name, "All speed-ups, worst first", "All tuned shapes")
    marked_up = (*app.markdown, *app.caption, *app.header, *app.subheader, *app.warning)
    assert not any("**y**" in str(element.proto) for element in (*marked_up, *app.expander))
    assert not any("<img" in element.proto.body for element in app.get("html"))
    assert not any(bit in json.dumps(figures(app)) for bit in ("<b>x", "<img", "$z$", "%{x} "))
    assert MARKUP in texts(app) + "".join(frame.value.to_csv() for frame in app.dataframe)


def test_overview_filters_go_to_the_url_and_come_from_it(open_page, tmp_path):
    folders.write_history(tmp_path)
    app = open_page("overview", "All speed-ups, worst first")
    assert "on 1 of 2 problems and slower on 1" in texts(app)
    assert list(table(app, "Result")["Problem"][:2]) == ["wide", "short"]
    app = rerun(app.multiselect(key="head_dim").select("64"))
    for view in (app, open_page("overview", **app.query_params)):
        assert "mean speed-up is 2.00" in texts(view)
    assert "pass these filters" in texts(open_page("overview", study="gone"))


def test_a_link_to_a_run_that_is_gone_says_so(open_page, tmp_path):
    folders.write_history(tmp_path)
    app = open_page("overview", as_of="gone")
    assert "run gone is not here" in texts(app) and figures(app)


def test_performance_switches_its_axes(open_page, tmp_path):
    folders.write_history(tmp_path)
    app = open_page("performance", metric="time", against="batch", mask="full")
    drawn = {trace["name"]: trace["x"][0] for trace in figures(app)[1]["data"]}
    assert drawn == {"attntune": 11, "FA3": 22, "cuDNN": 30}
    assert "There is no metric 'joules'" in texts(open_page("performance", metric="joules"))


def test_search_shows_failures_and_survives_a_half_written_line(open_page, tmp_path):
    with (folders.write_history(tmp_path).path / "trials.jsonl").open("a") as log:
        log.write('{"config":{"fam')
    app = open_page("search", "Which knobs matter", "This problem's failures", "All trials")
    assert "half-written" in texts(app) and len(table(app, "Outcome")) == 19
    assert list(table(app, "Cause")["Message"]) == ["no such type"]
    assert len(figures(app)) == 5
    assert "failed" not in texts(open_page("search", problem="wide"))


def test_a_running_tune_shows_while_its_writer_holds_the_folder(open_page, tmp_path):
    pending = [folders.unfinished(SHORT)]
    running = {"status": "running", "finished_at": None, "legal_configs": 4}
    folder = folders.write(tmp_path, pending, 9999, **running)
    with folder.appending() as logs:
        assert "Running now" in texts(open_page("overview"))
        app = open_page("search")
        assert "no timed trial yet" in texts(app)
        logs.trials.append(folders.trial(SHORT.label, 5, at_s=600))
        logs.trials.file.write(b'{"config"')
        logs.trials.file.flush()
        assert "5.00 µs, not confirmed" in texts(rerun(app)) and not app.warning
        assert "25% done, about 3" in texts(app)  # 30 min, and three times this test's own
    for file in folder.path.iterdir():
        os.utime(file, (time.time() - 600,) * 2)
    assert "stopped without finishing" in texts(rerun(app)) and "Running now" not in texts(app)


def test_replays_are_marked_and_kept_out_of_the_history(open_page, tmp_path):
    results = [folders.tuned(SHORT, 10, 12)]
    folders.write(tmp_path, results, 0, folders.sweep(SHORT.label), replay_of="recording")
    for name in PAGES[:3]:
        assert "nothing was measured" in texts(open_page(name))
    assert "no measured run" in texts(open_page("history", shipped="false"))


def test_history_compares_any_two_runs(open_page, tmp_path):
    folders.write_history(tmp_path)
    app = open_page("history", "This problem's times")
    assert list(table(app, "Driver")["Time (µs)"]) == [10, 11]
    assert list(app.dataframe[1].value["Driver"]) == ["590.1", "590.1", "580.0"]
    app = open_page("history", before="day0-H100")
    assert "1 slower, 1 same" in texts(app) and "Changed: driver: 580.0 → 590.1" in texts(app)


def test_a_throttled_night_is_not_slower_when_two_are_compared(open_page, tmp_path, untuned):
    nights.write_week(tmp_path)
    before, after = (head.info.id for head in Catalog(tmp_path).heads[1:3])
    app = open_page("history", before=before, after=after)
    assert set(table(app, "Verdict")["Verdict"]) == {"disturbed"}


def test_history_opens_on_the_study_whose_last_night_found_a_regression(
    open_page, tmp_path, untuned
):
    nights.write_week(tmp_path)
    for day in (9998, 9999):
        folders.write(tmp_path, [folders.tuned(SHORT, 10)], day, study="other")
    assert "2 of 2 problems got worse" in texts(open_page("history"))
    assert "found a regression too" in texts(open_page("history", study="other"))


def test_dispatch_answers_a_typed_shape(open_page, tmp_path):
    folders.write_history(tmp_path)
    shape = {"seqlen": "1k", "heads": "2", "kv_heads": "", "head_dim": "64", "mask": "full"}
    assert "It took 11.00 µs" in texts(open_page("dispatch", **shape))
    for change, words in (
        ({"batch": "2"}, "the untuned default"),
        ({"head_dim": "300"}, "No kernel takes"),
        ({"batch": "-1"}, "whole number"),
    ):
        text = texts(open_page("dispatch", **shape | change))
        assert words in text and "It took" not in text


def test_a_library_and_a_users_kernel_that_won_show_on_every_page(open_page, tmp_path):
    cudnn, mine = (
        samples.measurement(config, time_us).model_copy(update={"serves": ("out",)})
        for config, time_us in ((Config("cudnn", {}), 8), (Config("mine", {"block": 64}), 9))
    )
    ours = folders.tuned(SHORT, 10, 12, "short")
    peer = PeerResult(name="cudnn", version="9", config=cudnn.config, timing=cudnn.timing)
    won = {"winner": mine, "fallback": ours.winner, "library": cudnn, "peers": (peer,)}
    won["space"] = {"mine": {"block": (64,)}}
    environment = samples.environment()
    environment.source_hashes["mine"] = "not registered here"
    run = folders.write(tmp_path, [ours.model_copy(update=won)], environment=environment).read()
    (tmp_path / "dispatch.json").write_text(merged(TableFile(), [run]).model_dump_json())
    assert "its table now runs the faster library" in texts(open_page("overview"))
    for name in ("performance", "search"):
        assert (
            "cuDNN won at 8.00 µs" in (text := texts(open_page(name))) and "mine block=64" in text
        )
    assert list(table(open_page("history"), "Config")["Config"]) == ["mine block=64"]
    app = open_page("dispatch", "All tuned shapes")
    assert "runs cudnn (8.00 µs), or else mine block=64 (9.00 µs)" in texts(app)
    assert "cudnn, mine block=64" in set(table(app, "Runs first")["Runs first"])


def test_a_damaged_table_gets_a_message(open_page, tmp_path):
    (tmp_path / "dispatch.json").write_text("{")
    app = open_page("dispatch")
    assert "not valid JSON" in texts(app) and figures(app)


def test_every_page_shows_serving_problems(open_page, tmp_path):
    serving.write_serving(tmp_path)
    assert "mean speed-up is 1.10" in texts(open_page("overview", op="decode"))
    timings = table(open_page("performance", "All timings", mask="window"), "Kernel")
    assert set(timings["Problem"]) == {"sinks", "window"}
    assert {"FlashInfer", "XQA"} < set(timings["Kernel"])
    assert "GB/s" in texts(open_page("search"))
    assert "skewed on 2026-01-03" in texts(open_page("history", problem="skewed"))


def test_dispatch_maps_a_decode_over_its_key_length(open_page, tmp_path, monkeypatch):
    # The made-up runs give every problem one prefill config.
    for check in ("why_unsuited", "why_illegal"):
        monkeypatch.setattr(registry, check, lambda *_: None)
    serving.write_serving(tmp_path)
    app = open_page("dispatch", op="decode", kv_len="2500")
    time_us = serving.time_us(serving.PROBLEMS["b8"])
    assert f"It took {time_us:.2f} µs (at the tuned lengths" in texts(app)  # of 3,000 keys
    assert figures(app)[0]["layout"]["xaxis"]["title"]["text"] == "Key length (tokens)"
    app = open_page("dispatch", batch="2", seqlen="900", tokens="960")
    assert "ragged960" in texts(app) and "tuned for this shape" in texts(app)


def test_a_quantized_problem_is_plotted_against_its_cap_and_can_be_looked_up(open_page, tmp_path):
    caps.write_runs(tmp_path)
    app = open_page("search", "All trials")
    assert "max_error 3%" in [trace["name"] for trace in figures(app)[-1]["data"]]
    assert "over the cap" in set(table(app, "Outcome").Outcome)
    assert "prefill_wgmma8" in texts(open_page("dispatch", quantize="int8"))


def test_training_problems_are_shown_and_can_be_looked_up(open_page, tmp_path):
    training_runs.write_runs(tmp_path)
    app = open_page("performance", op="backward")
    assert app.selectbox(key="suite").options == [
        "sample [backward]",
        "sample [backward, deterministic]",
    ]
    assert "repeatable on" in texts(open_page("history", problem="repeatable"))
    assert "backward_wgmma" in texts(open_page("dispatch", op="backward"))


def test_the_history_page_shows_one_regime_at_a_time(open_page, tmp_path):
    for day, (regime, time_us) in enumerate([("burst", 10), ("sustained", 16)] * 2):
        folders.write(tmp_path, [folders.tuned(SHORT, time_us)], day, regime=regime)
    app = open_page("history", "This problem's times", "Compare any two runs", regime="sustained")
    assert list(table(app, "Driver")["Time (µs)"]) == [16, 16]
    assert all("sustained" in option for option in app.selectbox(key="before").options)


def test_dispatch_gives_a_masked_entry_no_rate_and_no_pattern(open_page, tmp_path):
    masked = samples.problem(seqlen=1024, mask="documents(12)", bias="b,1,1,k")
    table = samples.table_file([samples.entry(masked, samples.config(masked))])
    (tmp_path / "dispatch.json").write_text(table.model_dump_json())
    text = texts(open_page("dispatch"))
    assert "bf16-b1-s1024-h2-d64-full-mask-bias runs" in text
    assert "It took 10.00 µs (with the tuned mask" in text and "TFLOP/s" not in text
