"""A batch as a server holds it, with NaN wherever a kernel has no business to look."""

import dataclasses

import ml_dtypes
import numpy as np

import attntune
from attntune.backends import registry
from attntune.dispatch.lookup import Choice
from attntune.runtime import plans
from tests.support import gpu, oracle, samples
from tests.support.pinned import pose_as
from tests.support.spread import SERVED

_STORED = {"e4m3": ml_dtypes.float8_e4m3fn, "int8": np.int8}
_SPARE = 3  # rows after a ragged tensor, and pages that nobody owns


def config_of(name, arch):
    """The entry's problem, with any lengths, and its config."""
    entry = SERVED[name]
    problem = samples.problem(**{"seqlen": 16, "tokens": 16} | entry.problem)
    knobs = {"query_rows": 8} if entry.knobs["family"] == "decode" else {}
    return problem, samples.config(problem, arch=entry.arch or arch, **knobs | entry.knobs)


def _offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def _garbage(shape, dtype):
    return np.full(shape, 127 if dtype == np.int8 else np.nan, dtype)


class Served:
    """`sequences` are (q, k, v) a sequence, to be changed at will before `lay_out` or `run`."""

    def __init__(self, device, monkeypatch, name, lengths, kv_layout="NHD", **changes):
        pose_as(device, SERVED[name].arch or device.kind.arch, monkeypatch)
        problem, config = config_of(name, device.kind.arch)
        # Any config takes any lengths, though lookup would pass some of them over as wasteful.
        monkeypatch.setattr(plans, "choose", lambda *_: Choice(config, "exact"))
        self.problem = p = dataclasses.replace(problem, **changes)
        self.kv_layout, self.table = kv_layout, samples.table([], device.kind)
        assert (
            registry.why_unsuited(registry.FAMILIES[config.family], p.variant(device.kind.arch))
            is None
        )

        random = self._random = np.random.default_rng(0)
        self.math = {key: getattr(p, key) for key in ("causal", "scale", "window", "softcap")}
        self.sinks = random.normal(2, 2, p.heads).astype(np.float32) if p.sinks else None
        self.slopes = (
            random.uniform(0, 0.1, (len(lengths), p.heads)).astype(np.float32) if p.alibi else None
        )
        self.scales = 2 ** random.uniform(-6, -4, (2, len(lengths), p.kv_heads)).astype(np.float32)
        # Powers of two, so that the true queries are exact in 16 bits.
        self.q_scales = np.float32(2.0 ** random.integers(-1, 2, self.scales[0].shape))
        # Any bits, and not only trees. The side is that of the longest sequence up to 32.
        side = max(n for n, _ in ((1, 0), *lengths) if n <= 32 or len({n for n, _ in lengths}) == 1)
        self.drafts = random.random((len(lengths), side, side)) < 0.6 if p.draft_mask else None
        self.sequences = [
            (
                self._queries((queries, p.heads, p.head_dim), seed=3 * b),
                self._stored((keys, p.kv_heads, p.head_dim), seed=3 * b + 1),
                self._stored((keys, p.kv_heads, p.value_dim), seed=3 * b + 2),
            )
            for b, (queries, keys) in enumerate(lengths)
        ]
        if p.latent:
            self.sequences = [(q, k, k[..., : p.value_dim]) for q, k, _ in self.sequences]

    def _queries(self, shape, seed):
        values = oracle.gaussian(shape, self.problem.dtype, seed)
        return values.astype(_STORED["e4m3"]) if self.problem.fp8_queries else values

    def _stored(self, shape, seed):
        values = oracle.gaussian(shape, self.problem.dtype, seed)
        if not self.problem.kv_dtype:
            return values
        return (
            (32 * values.astype(np.float32)).clip(-128, 127).astype(_STORED[self.problem.kv_dtype])
        )

    def _packed(self, rows):
        return np.concatenate([*rows, _garbage((_SPARE, *rows[0].shape[1:]), rows[0].dtype)])

    def _cache(self, table_width):
        """Pages are shuffled, the table is padded with -1, and those before a window are gone."""
        p, lengths = self.problem, [len(k) for _, k, _ in self.sequences]
        size = p.page_size or max(lengths) + _SPARE
        counts = [-(-n // size) if p.page_size else 1 for n in lengths]
        free = iter(
            self._random.permutation(sum(counts) + _SPARE) if p.page_size else range(len(counts))
        )
        table = np.full((len(counts), table_width or max(counts) + 1), -1, np.int32)
        pages = sum(counts) + (_SPARE if p.page_size else 0)
        caches = [_garbage((pages, size, *x.shape[1:]), x.dtype) for x in self.sequences[0][1:]]
        for b, (q, *kv) in enumerate(self.sequences):
            for index in range(counts[b]):
                if p.page_size and (index + 1) * size <= lengths[b] - len(q) - p.sides[0]:
                    continue
                table[b, index] = page = next(free)
                for cache, rows in zip(caches, kv, strict=True):
                    own = rows[index * size : (index + 1) * size]
                    cache[page, : len(own)] = own
        if self.kv_layout == "HND":
            caches = [cache.swapaxes(1, 2) for cache in caches]
        named = {"k_cache": caches[0], "v_cache": caches[1], "kv_lens": np.int32(lengths)}
        return named | {"page_table": table if p.page_size else None, "kv_layout": self.kv_layout}

    def lay_out(self, table_width=None):
        """The call's arguments, on the host. Queries of one length are not ragged in a cache."""
        p, (qs, ks, vs) = self.problem, zip(*self.sequences, strict=True)
        named = self.math | {"sinks": self.sinks, "alibi_slopes": self.slopes, "table": self.table}
        if p.cached and len({len(q) for q in qs}) == 1:
            named["q"] = np.stack(qs)
        else:
            named |= {"q": self._packed(qs), "cu_seqlens_q": _offsets(map(len, qs))}
            named["max_seqlen_q"] = max(map(len, qs))
        if p.fp8_queries:
            named["q_scale"] = self.q_scales
        if p.draft_mask:
            named["draft_mask"] = self.drafts
        if p.kv_dtype:
            named |= {"k_scale": self.scales[0], "v_scale": self.scales[1]}
        if p.cached:
            named |= self._cache(table_width)
        else:
            named |= {
                "k": self._packed(ks),
                "v": self._packed(vs),
                "cu_seqlens_k": _offsets(map(len, ks)),
            }
        return named | {"out": gpu.nans((*named["q"].shape[:-1], p.value_dim), p.dtype)}

    def launch(self, on_gpu):
        function = attntune.paged_attention if self.problem.cached else attntune.attention
        return function(**on_gpu, return_lse=True)

    def run(self, named=None):
        named = self.lay_out() if named is None else named
        on_gpu = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in named.items()}
        if self.problem.latent:
            cache = gpu.Mirror(np.ascontiguousarray(named["k_cache"]))
            values = cache.twin(cache.host[..., : self.problem.value_dim])
            on_gpu |= {"k_cache": cache.twin(), "v_cache": values}
        return tuple(map(gpu.download, self.launch(on_gpu)))

    def assert_right(self, out, lse, only=None):
        ends = _offsets(len(q) for q, _, _ in self.sequences)
        if out.ndim == 4:
            out, lse = np.concatenate(out), None if lse is None else np.concatenate(lse, axis=1)
        assert np.isnan(out[ends[-1] :].astype(np.float32)).all()
        for b, (q, k, v) in enumerate(self.sequences):
            if len(q) == 0 or (only is not None and b not in only):
                continue
            if self.problem.kv_dtype:
                k, v = (
                    x.astype(np.float64) * s[b, :, None]
                    for x, s in zip((k, v), self.scales, strict=True)
                )
            if (p := self.problem).fp8_queries:
                q = q.astype(np.float32) * self.q_scales[b].repeat(p.group)[:, None]
                q = q.astype(oracle.DTYPES[p.dtype])
            rows = slice(ends[b], ends[b + 1])
            oracle.assert_right(
                out[None, rows],
                None if lse is None else lse[None, :, rows],
                *(x[None] for x in (q, k, v)),
                **self.math,
                sinks=self.sinks,
                alibi_slopes=None if self.slopes is None else self.slopes[b],
                mask=oracle.draft_keeps(self.drafts, b, len(q), len(k)),
            )
