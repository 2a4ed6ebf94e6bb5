"""Attention in NumPy, and the rule that holds a kernel to it."""

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
RELATIVE_BOUND = {"fp16": 0.002, "bf16": 0.01}


def gaussian(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(DTYPES[dtype])


def gaussian_qkv(problem):
    shapes = (problem.q_shape, problem.k_shape, problem.v_shape)
    return [gaussian(shape, problem.dtype, seed) for seed, shape in enumerate(shapes)]


def draft_keeps(draft_mask, sequence, q_len, kv_len):
    """What a call's draft_mask, if it has one, keeps of one sequence's scores."""
    if draft_mask is None or q_len > draft_mask.shape[1]:
        return True
    own = draft_mask[sequence % len(draft_mask), :q_len, :q_len]
    return np.concatenate([np.ones((q_len, kv_len), bool), own], axis=1)[:, q_len:]


def attend(
    q,
    k,
    v,
    causal=False,
    scale=None,
    rounded=False,
    window=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    mask=True,
    bias=0.0,
):
    """In float64; `rounded` rounds each step to the inputs' type, as plain attention would."""
    dtype = q.dtype

    def step(x):
        return x.astype(dtype).astype(np.float64) if rounded else x

    q_len, kv_len, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    with np.errstate(all="ignore"):
        keys = k.swapaxes(2, 3)
        scores = step(step(q * scale) @ keys) if rounded else (q @ keys) * scale
        ahead = np.arange(kv_len) - (np.arange(q_len)[:, None] + kv_len - q_len)
        if softcap:
            scores = step(softcap * np.tanh(scores / softcap))
        if alibi_slopes is not None:
            scores -= alibi_slopes[..., None, None] * np.abs(ahead)
        left, right = (np.inf if side < 0 else side for side in window or (-1, -1))
        scores[:, :, (ahead < -left) | (ahead > (0 if causal else right))] = -np.inf
        scores = np.where(mask, scores + np.asarray(bias, np.float64), -np.inf)
        if sinks is not None:  # one more key, whose value is 0
            column = np.broadcast_to(
                sinks.astype(np.float64)[:, None, None], (*scores.shape[:3], 1)
            )
            scores, v = (
                np.concatenate((scores, column), 3),
                np.pad(v, [(0, 0), (0, 0), (0, 1), (0, 0)]),
            )
        top = scores.max(axis=3, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
        total = weights.sum(axis=3, keepdims=True)
        out = step(step(weights / np.where(total == 0, 1, total)) @ v)
        return out.transpose(0, 2, 1, 3), (top + np.log(total))[..., 0]


def assert_right(out, lse, q, k, v, causal=False, scale=None, accumulate="fp32", **features):
    slack = 5 if accumulate == "fp16" else 1
    name = next(name for name, dtype in DTYPES.items() if dtype == q.dtype)
    expected, expected_lse = attend(q, k, v, causal, scale, **features)
    plain, _ = attend(q, k, v, causal, scale, rounded=True, **features)
    error = out.astype(np.float64) - expected
    assert np.isfinite(error).all()

    magnitude = max(np.abs(expected).max(), 2.0**-14)
    ulp = float(ml_dtypes.finfo(q.dtype).eps) * 2 ** np.floor(np.log2(magnitude))
    plain_error = np.nan_to_num(np.abs(plain - expected), nan=np.inf).max()
    assert np.abs(error).max() <= slack * (2 * plain_error + ulp)

    for row in range(0, q.shape[1], 16):
        block_error, block = (x[:, row : row + 16] for x in (error, expected))
        rms_error, rms = (np.sqrt((x**2).mean(axis=(1, 3))) for x in (block_error, block))
        assert (rms_error / np.maximum(rms, 1e-4)).max() < slack * RELATIVE_BOUND[name], (
            f"from row {row}"
        )
    if lse is not None:
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-4 * slack**2, atol=1e-3 * slack)
