"""Configs with a mask or a bias that between them take every branch, and masks to run them on."""

import dataclasses

import numpy as np
import pytest

import attntune
from attntune.backends import registry
from attntune.dispatch.lookup import Choice
from attntune.runtime import plans
from tests.support import gpu, gradients, oracle, samples
from tests.support.pinned import pose_as
from tests.support.spread import EVERYTHING, Entry

SEED = 77
MASK, BIAS = {"mask": "padding(0.5)"}, {"bias": "1,h,q,k"}
_ALL = {"dtype": "fp16", "scale": -0.2, "dropout": 0.25, "fp32_bias": True} | EVERYTHING
_ALL |= MASK | BIAS


def _entry(family, knobs=(), arch=None, gpu_only=False, **problem):
    op = "backward" if family.startswith("backward") else "prefill"
    arch = "sm_90" if family.endswith("wgmma") else arch
    problem = {"op": op, "heads": 4, "kv_heads": 2, "bias_grad": True} | problem
    return Entry(problem, dict(knobs) | {"family": family}, arch, gpu_only)


FORWARD = {
    "wgmma-mask": _entry("prefill_wgmma", **MASK),
    "wgmma-bias": _entry("prefill_wgmma", head_dim=128, **BIAS),
    "wgmma-everything": _entry("prefill_wgmma", head_dim=40, **_ALL),
    "wgmma-mask-d128": _entry("prefill_wgmma", gpu_only=True, head_dim=128, **MASK),
    "wgmma-mask-d256": _entry("prefill_wgmma", gpu_only=True, head_dim=256, **MASK),
    "wgmma-bias-d64": _entry("prefill_wgmma", gpu_only=True, **BIAS),
    "wgmma-both-four-consumers": _entry(
        "prefill_wgmma",
        {"query_tile": 256, "key_tile": 64, "query_source": "smem"},
        gpu_only=True,
        **MASK | BIAS,
    ),
    "wgmma-mask-one-consumer": _entry(
        "prefill_wgmma",
        {"query_tile": 64, "key_tile": 128, "ping_pong": False},
        gpu_only=True,
        **MASK,
    ),
    "mma-both": _entry("prefill_mma", {"query_tile": 128, "key_tile": 32}, **MASK | BIAS),
    "mma-everything": _entry(
        "prefill_mma", {"query_tile": 64, "key_tile": 128, "stages": 1}, head_dim=20, **_ALL
    ),
    "mma-mask-d128": _entry("prefill_mma", gpu_only=True, head_dim=128, **MASK),
    "sm75-both": _entry("prefill_mma", arch="sm_75", gpu_only=True, dtype="fp16", **MASK | BIAS),
}
BACKWARD = {
    "backward-wgmma-mask": _entry("backward_wgmma", **MASK),
    "backward-wgmma-both": _entry("backward_wgmma", head_dim=128, **MASK | BIAS),
    "backward-wgmma-everything": _entry("backward_wgmma", {"dq": "pass"}, head_dim=40, **_ALL),
    "backward-wgmma-mask-d128": _entry("backward_wgmma", gpu_only=True, head_dim=128, **MASK),
    "backward-wgmma-mask-d256": _entry("backward_wgmma", gpu_only=True, head_dim=256, **MASK),
    "backward-wgmma-constant-bias": _entry(
        "backward_wgmma", gpu_only=True, bias_grad=False, **BIAS
    ),
    "backward-wgmma-three-consumers": _entry(
        "backward_wgmma",
        {"tile": 192, "query_step": 32, "dq": "pass"},
        gpu_only=True,
        **MASK | BIAS,
    ),
    "backward-mma-both": _entry("backward_mma", **MASK | BIAS),
    "backward-mma-everything": _entry("backward_mma", {"dq": "pass"}, head_dim=20, **_ALL),
    "backward-sm89-d256": _entry(
        "backward_mma", arch="sm_89", gpu_only=True, head_dim=256, **MASK | BIAS
    ),
}
MASKED = FORWARD | BACKWARD


def config_of(name, arch):
    entry = MASKED[name]
    problem = samples.problem(**entry.problem)
    return problem, samples.config(problem, arch=entry.arch or arch, **entry.knobs)


def patchwork(shape, seed=0):
    """Empty, full and partial cells of 64 x 64, with whole rows and tiles that see nothing."""
    random, (*_, rows, columns) = np.random.default_rng(seed), shape
    kinds = random.choice(
        [0.0, 0.0, 0.03, 0.6, 1.0, 1.0], (*shape[:-2], rows // 64 + 1, columns // 64 + 1)
    )
    keep = random.random(shape) < kinds.repeat(64, -2).repeat(64, -1)[..., :rows, :columns]
    keep[..., 5:40:3, :] = False
    if len(shape) == 4 and rows > 1:
        keep[0, -1, :256] = keep[-1, 0, :, 128:384] = False
    return keep


class Masked:
    """`inputs`, `mask` and `bias` may be changed before a run. Backward, NumPy gives `out`."""

    def __init__(self, device, monkeypatch, name, batch, q_len, kv_len, **changes):
        pose_as(device, MASKED[name].arch or device.kind.arch, monkeypatch)
        problem, config = config_of(name, device.kind.arch)
        if device.kind.arch not in registry.FAMILIES[config.family].archs:
            pytest.skip("needs Ampere or newer")
        self.problem = p = dataclasses.replace(
            problem, batch=batch, seqlen=q_len, kv_len=kv_len, **changes
        )
        assert registry.why_illegal(config, p.variant(device.kind.arch)) is None
        monkeypatch.setattr(plans, "choose", lambda *_: Choice(config, "exact"))
        self.table = samples.table([], device.kind)

        self.inputs = dict(zip("qkv", oracle.gaussian_qkv(p), strict=True))
        self.inputs["d_out"] = oracle.gaussian(p.out_shape, p.dtype, 3)
        self.math = {key: getattr(p, key) for key in ("causal", "scale", "window", "softcap")}
        self.math |= {"dropout": p.dropout or 0.0, "seed": SEED}
        if p.sinks:
            self.math["sinks"] = np.linspace(-1, 3, p.heads, dtype=np.float32)
        if p.alibi:
            self.math["alibi_slopes"] = np.linspace(0, 0.1, p.heads, dtype=np.float32)
        self.reshape((batch, p.heads, q_len, kv_len))

    def reshape(self, shape):
        """Makes a new mask and bias, if the config has them. Some of the bias is -inf."""
        p, random = self.problem, np.random.default_rng(1)
        bias = np.where(random.random(shape) < 0.05, -np.inf, random.normal(0, 2, shape))
        self.bias = bias.astype(np.float32 if p.fp32_bias else oracle.DTYPES[p.dtype])
        self.mask = patchwork((1, 1, *shape)[-max(len(shape), 2) :]).reshape(shape)

    @property
    def options(self):
        own = {"mask": self.mask, "bias": self.bias}
        return self.math | {name: x for name, x in own.items() if getattr(self.problem, name)}

    def run(self, **given):
        """`given` arguments are on the GPU already."""
        p, named = self.problem, self.inputs | self.options
        if p.op == "backward":
            forward = gradients.differentiate(**named)
            named |= {"out": forward.out.astype(named["q"].dtype)}
            named |= {"lse": forward.lse.astype(np.float32), "bias_grad": p.bias_grad}
            if p.bias:
                named["lse_residual"] = forward.lse_residual.astype(np.float32)
            named |= {f"d{name}": gpu.nans(named[name].shape, p.dtype) for name in "qkv"}
        else:
            named |= {"out": gpu.nans(named.pop("d_out").shape, p.dtype)}
        on_gpu = {
            name: gpu.Mirror(np.array(x, order="C")).twin() if isinstance(x, np.ndarray) else x
            for name, x in named.items()
        } | given
        if p.op == "backward":
            found = gpu.backward(**on_gpu, table=self.table)
        else:
            results = attntune.attention(**on_gpu, table=self.table, return_lse=True)
            found = dict(zip(("out", "lse"), results, strict=True))
        return {name: gpu.download(array) for name, array in found.items()}

    def assert_right(self, found):
        assert ("d_bias" in found) == self.problem.bias_grad
        gradients.assert_right(found, **self.inputs, **self.options)
