"""Dropout's mask and attention's gradients in NumPy, and the rule that holds a kernel to them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.oracle import DTYPES, RELATIVE_BOUND

_LOW_WORD = np.uint64(0xFFFFFFFF)


def _splitmix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def philox(left, right, key):
    """Philox2x32-10."""
    left, right = np.broadcast_arrays(np.uint64(left), np.uint64(right))
    for step in range(10):
        product = left * np.uint64(0xD256D193)
        round_key = np.uint64((key + step * 0x9E3779B9) % 2**32)
        left, right = product >> np.uint64(32) ^ round_key ^ right, product & _LOW_WORD
    return left, right


def kept(seed, dropout, batches, heads, q_len, kv_len):
    """Whether each weight stays, `[len(batches), heads, q_len, kv_len]`."""
    query, key = np.arange(q_len)[:, None], np.arange(kv_len)[None, :]
    mask = np.empty((len(batches), heads, q_len, kv_len), bool)
    for index, head in np.ndindex(len(batches), heads):
        bits = _splitmix(_splitmix(seed % 2**64) + (batches[index] << 32 | head))
        words = philox(query & ~8 ^ bits >> 32, key & ~8, bits % 2**32)
        word = np.where(query & 8, words[1], words[0]).astype(np.int64)
        mask[index, head] = np.where(key & 8, word >> 16, word & 0xFFFF) >= round(dropout * 65536)
    return mask


class Trained(NamedTuple):
    out: np.ndarray
    lse: np.ndarray
    lse_residual: np.ndarray  # what the LSE lacks once it is rounded to float32
    probs: np.ndarray  # as they meet V
    dq: np.ndarray
    dk: np.ndarray
    dv: np.ndarray
    d_sinks: np.ndarray
    d_bias: np.ndarray


def differentiate(
    q,
    k,
    v,
    d_out,
    d_lse=None,
    *,
    rounded=False,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    mask=True,
    bias=0.0,
    dropout=0.0,
    seed=0,
    first_batch=0,
):
    """In float64; `rounded` rounds each step to the inputs' type, as plain attention would."""
    dtype = q.dtype

    def step(x):
        return x.astype(dtype).astype(np.float64) if rounded else x

    (batch, q_len, heads, dim), (kv_len, kv_heads) = q.shape, k.shape[1:3]
    scale = dim**-0.5 if scale is None else scale
    q, k, v, d_out = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    k, v = (x.repeat(heads // kv_heads, axis=1) for x in (k, v))
    gains = 1.0
    if dropout:
        batches = range(first_batch, first_batch + batch)
        gains = kept(seed, dropout, batches, heads, q_len, kv_len) / (1 - dropout)

    with np.errstate(all="ignore"):
        scaled = step(q * scale)
        scores, slopes = step(scaled @ k.swapaxes(2, 3)), 1.0
        if softcap:
            capped = np.tanh(scores / softcap)
            scores, slopes = step(softcap * capped), 1 - capped**2
        ahead = np.arange(kv_len) - (np.arange(q_len)[:, None] + kv_len - q_len)
        if alibi_slopes is not None:
            scores -= alibi_slopes[..., None, None] * np.abs(ahead)
        left, right = (np.inf if side < 0 else side for side in window or (-1, -1))
        scores[:, :, (ahead < -left) | (ahead > (0 if causal else right))] = -np.inf
        if np.any(bias):  # a huge one rounds the scores away, in PyTorch's float32 too
            scores = (scores + np.asarray(bias, np.float64)).astype(np.float32).astype(np.float64)
        scores = np.where(mask, scores, -np.inf)
        sink = (np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64))[:, None]
        top = np.maximum(scores.max(axis=3, initial=-np.inf), sink)
        finite_top = np.where(np.isneginf(top), 0, top)
        weights, sink_weights = np.exp(scores - finite_top[..., None]), np.exp(sink - finite_top)
        total = weights.sum(axis=3) + sink_weights
        divisor = np.where(total == 0, 1, total)
        probs = step(weights / divisor[..., None])
        dropped = step(probs * gains)

        d_probs = step(step(d_out @ v.swapaxes(2, 3)) * gains)
        delta = (probs * d_probs).sum(axis=3) - (0 if d_lse is None else d_lse)
        d_biased = step(probs * (d_probs - delta[..., None]))
        d_scores = step(d_biased * slopes)
        repeated = [size == 1 for size in (1, 1, 1, 1, *np.shape(bias))[-4:]]

        def by_kv_head(x):
            grouped = step(x).reshape(batch, kv_heads, heads // kv_heads, kv_len, x.shape[3])
            return step(grouped.sum(axis=2)).swapaxes(1, 2)

        return Trained(
            out=step(dropped @ v).swapaxes(1, 2),
            lse=top + np.log(total),
            lse_residual=np.nan_to_num(top - np.float32(top + np.log(total)) + np.log(total)),
            probs=dropped,
            dq=step(step(d_scores @ k) * scale).swapaxes(1, 2),
            dk=by_kv_head(d_scores.swapaxes(2, 3) @ scaled),
            dv=by_kv_head(dropped.swapaxes(2, 3) @ d_out),
            d_sinks=-(step(sink_weights / divisor) * delta).sum(axis=(0, 2)),
            d_bias=d_biased.sum(axis=tuple(np.flatnonzero(repeated)), keepdims=True),
        )


def assert_near(name, found, expected, plain, dtype, times=3):
    """flash-attn's rule: so many times the error of plain attention, plus an ulp."""
    error = np.abs(found.astype(np.float64) - expected)
    assert np.isfinite(error).all(), name
    magnitude = max(np.abs(expected).max(initial=0), 2.0**-14)
    ulp = float(ml_dtypes.finfo(dtype).eps) * 2 ** np.floor(np.log2(magnitude))
    plain_error = np.nan_to_num(np.abs(plain - expected), nan=np.inf).max(initial=0)
    assert error.max(initial=0) <= times * plain_error + ulp, name


def assert_blocks_near(name, found, expected, plain, dtype):
    """The largest error says little of rows whose gradients are small, such as the last keys'."""
    bound = RELATIVE_BOUND[next(key for key, known in DTYPES.items() if known == dtype)]

    def rms(x):
        return np.sqrt((x**2).mean(axis=(1, 3)))

    for row in range(0, found.shape[1], 16):
        ours, exact, theirs = (x[:, row : row + 16] for x in (found, expected, plain))
        allowed = 3 * rms(theirs - exact) + bound * rms(exact) + 1e-5
        assert (rms(ours.astype(np.float64) - exact) <= allowed).all(), f"{name} from row {row}"


def assert_right(found, q, k, v, d_out, d_lse=None, *, by_blocks=True, **options):
    """`found` maps some of Trained's names to host arrays."""
    expected = differentiate(q, k, v, d_out, d_lse, **options)._asdict()
    plain = differentiate(q, k, v, d_out, d_lse, rounded=True, **options)._asdict()
    for name, values in found.items():
        if name == "lse":
            np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-3)
            continue
        assert_near(name, values, expected[name], plain[name], q.dtype, 2 if name == "out" else 3)
        if by_blocks and name in ("out", "dq", "dk", "dv"):
            assert_blocks_near(name, values, expected[name], plain[name], q.dtype)
