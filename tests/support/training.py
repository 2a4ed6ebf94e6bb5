"""Backward configs that between them take every branch, and a batch to run them on."""

import dataclasses

import numpy as np
import pytest

from attntune.backends import registry
from attntune.dispatch.lookup import Choice
from attntune.runtime import plans
from tests.support import gpu, gradients, oracle, samples
from tests.support.pinned import pose_as
from tests.support.spread import EVERYTHING, Entry

SEED = 2**63 + 12345
_SPARE = 3  # rows at each end of a ragged tensor that belong to no sequence
_RAGGED = {"tokens": 16}
_FUSED = {"dq": "fused-bulk", "stages": 2, "key_step": 64}


def _entry(family, knobs=(), arch=None, gpu_only=False, **problem):
    problem = {"op": "backward", "heads": 4, "kv_heads": 2} | problem
    arch = "sm_90" if family == "wgmma" else arch
    return Entry(problem, dict(knobs) | {"family": f"backward_{family}"}, arch, gpu_only)


TRAINED = {
    "wgmma-d64": _entry("wgmma"),
    "wgmma-d128": _entry("wgmma", {"dq": "bulk"}, gpu_only=True, head_dim=128),
    "wgmma-everything": _entry(
        "wgmma",
        {
            "tile": 192,
            "query_step": 32,
            "dq": "fused-atomic",
            "ping_pong": False,
            "key_source": "half",
        },
        dtype="fp16",
        head_dim=72,
        head_dim_v=40,
        scale=-0.2,
        dropout=0.25,
        **_RAGGED | EVERYTHING,
    ),
    "wgmma-deterministic": _entry(
        "wgmma", {"query_step": 64, "key_source": "registers"}, deterministic=True, **_RAGGED
    ),
    "wgmma-ordered": _entry("wgmma", head_dim=128, deterministic=True),
    "wgmma-ordered-ragged": _entry(
        "wgmma", _FUSED, gpu_only=True, deterministic=True, window=(200, 150), **_RAGGED
    ),
    "wgmma-fused": _entry("wgmma", _FUSED, gpu_only=True),
    "wgmma-fused-d200": _entry("wgmma", _FUSED, gpu_only=True, head_dim=200),
    "wgmma-d256": _entry("wgmma", head_dim=256),
    "wgmma-d96": _entry("wgmma", gpu_only=True, head_dim=96, window=(100, 0), sinks=True),
    "wgmma-d192x128": _entry("wgmma", gpu_only=True, head_dim=192, head_dim_v=128, **_RAGGED),
    "wgmma-d128-atomic": _entry(
        "wgmma", {"dq": "atomic", "ping_pong": False}, gpu_only=True, head_dim=128, dtype="fp16"
    ),
    "wgmma-d256-everything": _entry(
        "wgmma", gpu_only=True, head_dim=256, deterministic=True, dropout=0.1, **EVERYTHING
    ),
    "wgmma-d8": _entry("wgmma", gpu_only=True, head_dim=8),
    "mma-d64": _entry("mma"),
    "mma-everything": _entry(
        "mma",
        {"tile": 128, "warps": 4, "query_step": 16, "key_step": 32, "stages": 1},
        dtype="fp16",
        head_dim=20,
        scale=-0.2,
        dropout=0.25,
        deterministic=True,
        **_RAGGED | EVERYTHING,
    ),
    "mma-d256": _entry("mma", gpu_only=True, head_dim=256, **_RAGGED),
    "mma-held": _entry(
        "mma",
        {"tile": 64, "warps": 4, "query_step": 48, "stages": 3, "key_source": "registers"},
        gpu_only=True,
        head_dim=80,
    ),
    "sm80-d128": _entry("mma", arch="sm_80", gpu_only=True, head_dim=128),
    "sm89-d256": _entry("mma", arch="sm_89", gpu_only=True, head_dim=256, deterministic=True),
}


def config_of(name, arch):
    entry = TRAINED[name]
    problem = samples.problem(seqlen=16, **entry.problem)
    return problem, samples.config(problem, arch=entry.arch or arch, **entry.knobs)


def _offsets(lengths):
    return _SPARE + np.cumsum([0, *lengths], dtype=np.int32)


class Training:
    """`sequences` hold q, k, v, d_out and d_lse for each, to be changed at will before `run`.

    The forward pass is NumPy's. Unless the entry is ragged, all must have the same lengths.
    """

    def __init__(self, device, monkeypatch, name, lengths, **changes):
        pose_as(device, TRAINED[name].arch or device.kind.arch, monkeypatch)
        if device.kind.arch not in registry.FAMILIES["backward_mma"].archs:
            pytest.skip("needs Ampere or newer")
        problem, config = config_of(name, device.kind.arch)
        self.problem = p = dataclasses.replace(problem, **changes)
        assert registry.why_illegal(config, p.variant(device.kind.arch)) is None
        monkeypatch.setattr(plans, "choose", lambda *_: Choice(config, "exact"))
        self.table = samples.table([], device.kind)

        random = np.random.default_rng(0)
        self.math = {key: getattr(p, key) for key in ("causal", "scale", "window", "softcap")}
        self.math |= {"dropout": p.dropout or 0.0, "seed": SEED}
        self.math["sinks"] = random.normal(2, 2, p.heads).astype(np.float32) if p.sinks else None
        slopes = random.uniform(0, 0.1, (len(lengths), p.heads)).astype(np.float32)
        self.slopes = slopes if p.alibi else None
        self.sequences = [
            {
                "q": oracle.gaussian((1, queries, p.heads, p.head_dim), p.dtype, 4 * b),
                "k": oracle.gaussian((1, keys, p.kv_heads, p.head_dim), p.dtype, 4 * b + 1),
                "v": oracle.gaussian((1, keys, p.kv_heads, p.value_dim), p.dtype, 4 * b + 2),
                "d_out": oracle.gaussian((1, queries, p.heads, p.value_dim), p.dtype, 4 * b + 3),
                "d_lse": random.normal(size=(1, p.heads, queries)).astype(np.float32),
            }
            for b, (queries, keys) in enumerate(lengths)
        ]

    def _options(self, b):
        slopes = None if self.slopes is None else self.slopes[b]
        return self.math | {"alibi_slopes": slopes, "first_batch": b}

    def _each(self, **how):
        return [
            gradients.differentiate(**own, **self._options(b), **how)
            for b, own in enumerate(self.sequences)
        ]

    def _joined(self, parts, axis):
        if not self.problem.ragged:
            return np.concatenate(parts)
        margins = [(_SPARE, _SPARE) if a == axis else (0, 0) for a in range(parts[0].ndim)]
        return np.pad(np.concatenate(parts, axis), margins, constant_values=np.nan)[0]

    def lay_out(self):
        """The call's arguments, on the host."""
        dtype, forward = self.sequences[0]["q"].dtype, self._each()
        parts = {name: [own[name] for own in self.sequences] for name in self.sequences[0]}
        parts["out"] = [own.out.astype(dtype) for own in forward]
        parts["lse"] = [own.lse.astype(np.float32) for own in forward]
        named = {name: self._joined(own, 2 if "lse" in name else 1) for name, own in parts.items()}
        named |= {f"d{name}": gpu.nans(named[name].shape, dtype) for name in "qkv"}
        if self.problem.ragged:
            for name in "qk":
                named[f"cu_seqlens_{name}"] = _offsets(x.shape[1] for x in parts[name])
        extras = {"alibi_slopes": self.slopes, "deterministic": self.problem.deterministic}
        return named | self.math | extras | {"table": self.table}

    def run(self, named=None):
        named = self.lay_out() if named is None else named
        on_gpu = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in named.items()}
        found = gpu.backward(**on_gpu)
        return {name: gpu.download(array) for name, array in found.items() if array is not None}

    def assert_right(self, found, by_blocks=True):
        dtype = self.sequences[0]["q"].dtype
        expected, plain = self._each(), self._each(rounded=True)
        for name in ("dq", "dk", "dv"):
            parts = np.split(found[name], len(expected)) if not self.problem.ragged else None
            if parts is None:
                ends = _offsets(getattr(own, name).shape[1] for own in expected)
                before, *parts, after = np.split(found[name][None], ends, axis=1)
                assert not before.astype(np.float32).any(), name
                assert not after.astype(np.float32).any(), name
            for ours, exact, theirs in zip(parts, expected, plain, strict=True):
                trio = (ours, getattr(exact, name), getattr(theirs, name))
                gradients.assert_near(name, *trio, dtype)
                if by_blocks:
                    gradients.assert_blocks_near(name, *trio, dtype)
        if self.problem.sinks:
            sums = (sum(own.d_sinks for own in each) for each in (expected, plain))
            gradients.assert_near("d_sinks", found["d_sinks"], *sums, dtype)
