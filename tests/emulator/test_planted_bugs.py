"""The emulator is worth only what it catches."""

import shutil

import pytest

from attntune import paths
from attntune.errors import CudaError
from attntune.gpu import loader
from attntune.gpu.sources import KernelTree
from tests.emulator.build import HERE
from tests.support.eight_bit import EIGHT_BIT, EightBit, real
from tests.support.pinned import Pinned
from tests.support.served import Served
from tests.support.spread import SERVED
from tests.support.training import Training

WRONG = (AssertionError, None)

# name: (config, file, right, wrong, (error, words))
BUGS = {
    "mask off by one": (
        "d64-default",
        "attention/mask.cuh",
        "params.causal ? shift + 1",
        "params.causal ? shift",
        WRONG,
    ),
    "wrong swizzle": (
        "d64-default",
        "ptx/descriptor.cuh",
        "== 128 ? 1 :",
        "== 128 ? 2 :",
        WRONG,
    ),
    "missing rescale": (
        "mma-d40-eager",
        "attention/softmax.cuh",
        "must_rescale = !kFirst;",
        "",
        WRONG,
    ),
    "wrong barrier phase": (
        "d64-default",
        "attention/pipeline.cuh",
        "wait(at.lap ^ 1)",
        "wait(at.lap)",
        (CudaError, r"(?s)deadlock.*threads 0-0 wait on parity 0 of the mbarrier"),
    ),
    "tail not masked": (
        "d64-default",
        "attention/mask.cuh",
        "return min(kv_len, row + reach);",
        "return row + reach;",
        WRONG,
    ),
    "tail read": (
        "mma-d64",
        "attention/tile_copy.cuh",
        "< length_;",
        "<= length_;",
        (CudaError, "out of bounds"),
    ),
    "LSE past its end": (
        "mma-d64",
        "attention/lse.cuh",
        "row < queries.length",
        "row <= queries.length",
        (CudaError, "out of bounds"),
    ),
    "copies not awaited": (
        "mma-d64",
        "prefill_mma.cu",
        "2 * kStages - 2>",
        "2 * kStages - 1>",
        WRONG,
    ),
    "V's tail not clipped": (
        "wgmma-paged",
        "attention/hopper_loader.cuh",
        "end - (position - place.row)",
        "kPageSize",
        WRONG,
    ),
    "split left out": (
        "decode-paged",
        "attention/decode_team.cuh",
        "merged<kAtOnce>(share.splits,",
        "merged<kAtOnce>(share.splits - 1,",
        WRONG,
    ),
    "cluster not awaited": (
        "decode-cluster",
        "attention/decode_team.cuh",
        "ptx::cluster_wait();  // every",
        "//",
        (CudaError, "before the cluster's barrier"),
    ),
    "inbox not awaited": (
        "decode-cluster",
        "attention/decode_team.cuh",
        "smem.inbox_full.wait(",
        "(",
        (CudaError, "in flight"),
    ),
    "one level of sums": (
        "e4m3",
        "attention/output_flush.cuh",
        "= blocks_left > 0;",
        "= false;",
        WRONG,
    ),
    "weights past 448": ("int8", "attention/softmax.cuh", "? 3.75f", "? 7.f", WRONG),
    "LSE without the mean": (
        "int8",
        "attention/prepared.cuh",
        "total.reference +=",
        "",
        WRONG,
    ),
    "wgmma not awaited": (
        "d64-default",
        "prefill_wgmma.cu",
        "wgmma_wait<1>",
        "wgmma_wait<2>",
        WRONG,
    ),
    "dS not awaited": (
        "wgmma-d128",
        "backward_wgmma.cu",
        "control_.score_pipe.wait(score_at_.previous());\n    issue_share",
        "issue_share",
        WRONG,
    ),
    "dQ's last share overwritten": (
        "wgmma-d128",
        "backward/dq_shares.cuh",
        "ptx::tma_wait_for_store_reads<0>();",
        "",
        WRONG,
    ),
    "padded keys not masked": ("mma-d64", "backward/pass.cuh", "row < rows ?", "true ?", WRONG),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(emulator, monkeypatch, tmp_path, bug):
    name, file, right, wrong, (error, words) = BUGS[bug]
    source = shutil.copytree(paths.KERNELS, tmp_path / "kernels") / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    backward = file.startswith("backward")
    if name in SERVED:
        cases = [Served(emulator, monkeypatch, name, [(1, 900)], heads=1, kv_heads=1)]
    elif backward:
        cases = [case := Training(emulator, monkeypatch, name, [(170, 75)], heads=2)]
        case.sequences[0]["q"][..., 0], case.sequences[0]["k"][..., 0] = 40, -40
    elif name in EIGHT_BIT:
        cases = [case := EightBit(emulator, monkeypatch, name, seqlen=16, kv_len=8192, heads=1)]
        case.v[...], case.k[...] = real(case.v) + 1, real(case.k) + (name == "int8")
        case.k[0, 0, 0], case.v[0, 0, 0] = real(case.k[0, 0, 0]) + real(case.q[0, 0, 0]), -8
        # A lesser key, which is past the weights' headroom but not far.
        case.k[0, 999, 0] = (name == "int8") + 0.6 * real(case.q[0, 1, 0])
        case.v[0, 999, 0] = 20
    else:
        shape = {"seqlen": 70, "kv_len": 150}
        cases = [Pinned(emulator, monkeypatch, name, causal=c, **shape) for c in (True, False)]
    monkeypatch.setattr(loader, "shipped_tree", lambda: KernelTree(tmp_path / "kernels"))
    with pytest.raises(error, match=words):
        for case in cases:
            found = case.run()
            case.assert_right(*[found] if backward else found)


def test_every_ptx_header_has_a_twin():
    with_ptx = {
        path.name for path in (paths.KERNELS / "ptx").iterdir() if "asm" in path.read_text()
    }
    assert with_ptx <= {path.name for path in (HERE / "ptx").iterdir()}
