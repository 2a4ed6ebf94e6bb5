import numpy as np
import pytest

from attntune.errors import InputError
from attntune.workloads import traffic
from attntune.workloads.traces import read_trace

PLAIN = "prompt_tokens,output_tokens\n374,44\n1032,2000\n"
SAME = {
    "plain": PLAIN,
    "utf-16": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "bom": PLAIN.encode("utf-8-sig"),
    "other names": "TIME,GeneratedTokens,ContextTokens,max_tokens\n1,44,374,9\n2,2000,1032,9",
    "spreadsheet": "Größen;;\n;;\nNr;Input length;OUTPUT (tokens)\n#1;374;44,0\n;;\n"
    "#2;1.032;2.000\nTotal;1.406;2.044\n".encode("cp1252"),
    "quoted": 'ISL, OSL\n# a remark\n3.74E+02, 44\nISL, OSL\n"1,032", "2,000"\n',
    "with text": 'prompt,prompt_len,completion_tokens\n"a,\nb",374,44\nc,1032,2000\n',
    "json lines": '{"input_length": 374, "output_length": 44}\n\n'
    '{"output_length": "2000", "input_length": 1032.0}',
    "api log": '{"usage": {"prompt_tokens": 374, "completion_tokens": 44}}\n'
    '{"usage": {"prompt_tokens": 1032, "completion_tokens": 2000}}\n',
}


def read(folder, data):
    (folder / "trace").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_trace(folder / "trace")


@pytest.mark.parametrize("data", SAME.values(), ids=SAME)
def test_traces_as_people_save_them(tmp_path, data):
    trace = read(tmp_path, data)
    assert (list(trace.prompts), list(trace.outputs), trace.skipped) == ([374, 1032], [44, 2000], 0)


def test_requests_without_a_length_are_counted(tmp_path):
    trace = read(tmp_path, PLAIN + "5,\nn/a,7\n0,3\n6,0\n9")
    assert (list(trace.prompts), trace.skipped) == ([374, 1032, 6], 4)
    assert read(tmp_path, SAME["api log"] + '{"error": "busy"}').skipped == 1


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "no column of prompt lengths"),
        ("374,44\n", "no column of prompt lengths was found in '374,44'"),
        (b"PK\x03\x04\x00\xff", "Save the trace as CSV"),
        ("isl,osl\n", "no row gives isl and osl"),
        ("input_len,prompt_len\n1,2\n", "could each be the prompt length"),
        (PLAIN + "-5,1\n", "line 4: prompt_tokens is '-5'"),
        (PLAIN + "5,1.5\n", "line 4: output_tokens is '1.5'"),
        (PLAIN + "1e30,1\n", "line 4: prompt_tokens is '1e30'"),
        (PLAIN + "1,032,7\n", "line 4 has 3 cells"),
        (PLAIN + '"5,1\n6,1\n', "stray quote"),
        ("isl;osl\n374,000;1\n12,000;1\n", "decimals or thousands"),
        (SAME["api log"] + '{"usage": ', "line 3 is not a whole JSON object"),
    ],
)
def test_refusals_name_the_cause(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, data)


def test_a_rare_length_stays_only_if_its_tokens_matter():
    prompts = np.array([10] + [900] * 49 + [1000] * 49 + [30_000])
    assert traffic.prompt_shares(prompts) == pytest.approx({950: 0.99, 30_000: 0.01})


def test_decode_steps_are_counted_at_the_length_that_they_see():
    # Steps see 101 to 128 keys and then 129 to 200. One token of output takes no step.
    shares = traffic.context_shares(np.array([100, 5000]), np.array([101, 1]), None)
    assert shares == pytest.approx({114: 0.28, 164: 0.72})
