"""Trees of drafts and FP8 queries, beyond what test_serving.py asks of every config."""

import numpy as np
import pytest

from attntune.gpu.stream import Stream
from attntune.measure.batch import upload
from attntune.measure.candidates import ApiCandidate
from attntune.measure.fixture import ForwardFixture
from tests.support import gpu, samples
from tests.support.marks import on_gpu

# The first has both features, so that the emulator needs one kernel for all of this file.
BOTH = "serving-drafts-fp8"
configs = pytest.mark.parametrize(
    "name", [BOTH, *map(on_gpu, ("serving-drafts", "serving-mma-drafts-fp8"))]
)


@configs
@pytest.mark.parametrize(
    ("lengths", "causal"),
    [
        ([(9, 69), (9, 9), (9, 4)], False),
        ([(7, 700), (40, 90), (1, 33), (0, 5), (20, 130)], True),
        on_gpu([(150, 400), (150, 150)], True),
    ],
    ids=["across a block's edge", "beside a prefill", "over several blocks"],
)
def test_the_mask_narrows_the_new_tokens_alone(serve, name, lengths, causal):
    case = serve(name, lengths, causal=causal)
    case.drafts[:, 2] = False  # in the sequence with no older keys, this row sees nothing
    case.assert_right(*case.run())


@configs
def test_a_hidden_token_that_would_take_the_whole_row(serve, name):
    case = serve(name, [(12, 520)], causal=True)
    (q, k, _), p = case.sequences[0], case.problem
    case.drafts[0] = np.eye(12, dtype=bool)
    earlier = k[-13:-1].astype(np.float32).repeat(p.group, axis=1)
    q[...] = earlier * 16 / np.sqrt(p.head_dim) / (32 if p.kv_dtype else 1)
    case.scales[0], case.q_scales[...] = 1 / 32, 1
    case.assert_right(*case.run())


@configs
def test_views_of_one_mask_are_read_in_place(serve, name):
    """The calls differ only in the mask's shape and strides, and in what it holds."""
    case = serve(name, [(6, 50), (3, 70)], causal=False)
    whole = gpu.Mirror(np.random.default_rng(1).random((2, 12, 12)) < 0.5)
    masks = whole.host
    for view in (masks[:, :6, :6], masks[:, :4, :4], masks[1:, :6, :6], masks.mT[:, ::2, ::-2]):
        case.drafts = view
        case.assert_right(*case.run(case.lay_out() | {"draft_mask": whole.twin(view)}))


def test_one_negative_scale_for_all_queries(serve):
    case = serve(BOTH, [(5, 40), (5, 90)], causal=True)
    case.q_scales[...] = -0.5
    case.assert_right(*case.run(case.lay_out() | {"q_scale": -0.5}))


def test_the_tuners_check_passes_them_and_rejects_a_plain_causal_mask(serve, device, monkeypatch):
    pinned = serve(BOTH, [(8, 8)]).problem
    sizes = {"batch": 2, "seqlen": 8, "kv_len": 300, "heads": pinned.heads, "kv_heads": 2}
    cache = {"page_size": pinned.page_size, "kv_dtype": "e4m3", "fp8_queries": True}
    problem = samples.problem(causal=True, draft_mask=True, **sizes, **cache)
    monkeypatch.setattr(device, "l2_bytes", 1)
    fixture, table = ForwardFixture(device, problem, Stream()), samples.table([], device.kind)
    assert fixture.copies[0].q.view.dtype == "e4m3"
    assert ApiCandidate(fixture, table).check().complaint is None
    everything = upload(device, np.ones((2, 8, 8)), "bool8")
    assert ApiCandidate(fixture, table, draft_mask=everything).check().complaint
