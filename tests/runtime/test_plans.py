"""What a call with new sizes works out again, and what it finds."""

import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.backends.families.launch import ForwardLauncher
from attntune.backends.space import space_of
from attntune.dispatch import shortlist
from attntune.dispatch.table import candidates_for, choose, shipped_table
from attntune.gpu import cache, kernel, loader
from attntune.gpu.memory import Array, View, dense_strides
from attntune.gpu.nvrtc import Build
from attntune.runtime import plans, signature
from attntune.workloads.study import Case
from tests.support import gpu, oracle, samples


def tensor(*shape, dtype="bf16"):
    return Array(None, View(1 << 40, shape, dense_strides(shape), dtype, 0))


def dense(q_len, kv_len, batch=1, **options):
    q, k = tensor(batch, q_len, 32, 128), tensor(batch, kv_len, 8, 128)
    out = Array(None, q.view._replace(address=1 << 44))
    attntune.attention(q, k, k, out=out, causal=True, **options)


def ragged(total, batch, **options):
    q, k, offsets = tensor(total, 32, 128), tensor(total, 8, 128), tensor(batch + 1, dtype="int32")
    out = Array(None, q.view._replace(address=1 << 44))
    attntune.attention(q, k, k, out=out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)


@pytest.fixture
def compiled(emulator, monkeypatch):
    """An H100 whose kernels are neither built nor run. Gives the specs that were compiled."""
    specs = []
    monkeypatch.setattr(emulator, "kind", samples.H100)
    monkeypatch.setattr(cache, "build", lambda _, spec: specs.append(spec) or Build(b"", ""))
    monkeypatch.setattr(loader, "loaded_cubin", lambda *_: object.__new__(kernel.Kernel))
    monkeypatch.setattr(kernel.Kernel, "launch", lambda *_: None)
    return specs


@pytest.fixture
def counted(monkeypatch):
    def count(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or real(*a))
        return calls

    return count


def test_new_lengths_are_validated_once_and_looked_up_once_a_size_class(compiled, counted):
    plans._signatures.clear()
    validations, lookups = counted(signature.Signature, "__init__"), counted(plans, "choose")
    for kv_len in range(513, 2049):
        dense(1, kv_len)
    assert (len(validations), len(lookups)) == (1, 2)
    for total in range(1025, 2049):
        ragged(total, 5, max_seqlen_q=900, max_seqlen_k=900)
    assert (len(validations), len(lookups)) == (2, 2 + 4)


@pytest.mark.loads_variant
@pytest.mark.parametrize("kind", ["dense", "ragged", "decode"])
def test_a_first_call_compiles_a_few_kernels_and_no_later_size_compiles(compiled, kind):
    chance = random.Random(0)

    def call():
        length, batch = round(2 ** chance.uniform(4.1, 15)), round(2 ** chance.uniform(0, 7))
        length = chance.choice((length, 1 << length.bit_length()))
        if kind == "ragged":
            return ragged(length * batch, batch, max_seqlen_q=length, max_seqlen_k=length)
        return dense(1 if kind == "decode" else length, length, batch)

    call()
    first = list(compiled)
    assert 1 < len(first) <= shortlist.KERNELS + 2
    for _ in range(500):
        call()
    assert compiled == first


@pytest.mark.loads_variant
def test_uneven_drafts_compile_nothing_after_even_ones(compiled):
    sizes = {"batch": 8, "seqlen": 4, "kv_len": 1024, "tokens": 20, "page_size": 16}
    uneven = samples.problem(heads=32, kv_heads=8, head_dim=128, causal=True, **sizes)
    # So many kernels that none is offered to another model just for being the user's.
    configs = space_of(Case("", 1, uneven), "sm_90").configs[::40][: shortlist.KERNELS + 1]
    tuned = (replace(uneven, tokens=20 + n) for n in range(len(configs)))
    table = samples.table(list(map(samples.entry, tuned, configs)))
    pages, page_table = tensor(9999, 16, 8, 128), tensor(8, 64, dtype="int32")
    options = {"cu_seqlens_q": tensor(9, dtype="int32"), "max_seqlen_q": 4, "table": table}
    counts = []
    for tokens in (32, 20):
        q, lengths = tensor(tokens, 32, 128), tensor(8, dtype="int32")
        out = Array(None, q.view._replace(address=1 << 44))
        attntune.paged_attention(q, pages, pages, page_table, lengths, out=out, **options)
        counts.append(len(compiled))
    assert [plan.choice.match for plan in table._plans.values()][1] == "exact"
    assert counts[0] == counts[1]


@pytest.mark.loads_variant
@pytest.mark.parametrize(("size", "kept"), [(8, True), (16, False)])
def test_a_call_gets_no_kernel_that_spills_over_8_bytes(compiled, monkeypatch, size, kept):
    problem = samples.problem(
        batch=3, seqlen=1, kv_len=3000, heads=32, kv_heads=8, head_dim=128, causal=True
    )

    def spec_of(choice):
        return registry.recipe(choice.config, problem.variant("sm_90")).spec

    table = attntune.DispatchTable.load(paths.REFERENCE)
    spilling = spec_of(choose(table, problem, samples.H100))
    monkeypatch.setattr(
        cache,
        "build",
        lambda _, spec: Build(b"", f"{size * (spec == spilling)} bytes spill stores"),
    )
    dense(1, 3000, 3, table=table)
    (plan,) = table._plans.values()
    assert (spec_of(plan.choice) == spilling) == kept
    assert plan.choice == choose(table, problem, samples.H100)


@pytest.mark.parametrize(("queries", "hint"), [(1, 1), (1, None), (4, 4)])
def test_a_decode_with_cu_seqlens_gets_the_dense_ones_entry(compiled, queries, hint):
    batch, keys = (64, 8192) if queries == 1 else (16, 4096)
    table = attntune.DispatchTable.load(paths.REFERENCE)
    pages, lengths = tensor(9999, 16, 8, 128), tensor(batch, dtype="int32")
    cache_arguments = (pages, pages, tensor(batch, keys // 16, dtype="int32"), lengths)
    starts = {"cu_seqlens_q": tensor(batch + 1, dtype="int32"), "max_seqlen_q": hint}
    for shape, options in (((batch, queries), {}), ((batch * queries,), starts)):
        q = tensor(*shape, 32, 128)
        out = Array(None, q.view._replace(address=1 << 44))
        attntune.paged_attention(q, *cache_arguments, out=out, table=table, **options)
    plain, packed = (plan.choice for plan in table._plans.values())
    assert plain.match == "exact" and packed == plain


@pytest.mark.parametrize("kind", [samples.H100, samples.H200])
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_decode_under_a_graph_has_a_block_for_most_sms(kind, batch):
    sizes = {"batch": batch, "seqlen": 1, "kv_len": 128 << 10, "page_size": 16}
    problem = samples.problem(heads=32, kv_heads=8, head_dim=128, causal=True, **sizes)
    recipe = registry.recipe(
        choose(shipped_table(), problem, kind).config, problem.variant("sm_90")
    )
    assert recipe.plan.rule.grid(problem, kind.sm_count).blocks >= 96


def test_uneven_drafts_get_the_configs_of_dense_neighbours():
    sizes = {"batch": 16, "seqlen": 4, "kv_len": 4096, "tokens": 50, "page_size": 16}
    problem = samples.problem(heads=32, kv_heads=8, head_dim=128, causal=True, **sizes)
    assert choose(shipped_table(), problem, samples.H100).match == "nearest"


def test_every_shipped_entry_stays_on_its_shortlist():
    table = shipped_table()
    for each in table._entries:
        assert choose(table, each.key, each.gpu).match == "exact"
        options = candidates_for(table, each.key, each.gpu).options
        kernels = {registry.recipe(option.config, each.variant).spec for option in options}
        assert len(kernels) <= shortlist.KERNELS + 4


def test_a_call_gets_lookups_choice_whichever_size_came_first(compiled):
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}
    tuned = samples.problem(seqlen=1000, **heads)
    table = samples.table([samples.entry(tuned, samples.config(tuned, key_tile=64))])
    lengths = list(range(940, 1100, 4))
    random.Random(0).shuffle(lengths)
    for length in lengths:
        dense(length, length, table=table)
        chosen = list(table._calls.values())[-1].plan.choice
        assert chosen == choose(table, samples.problem(seqlen=length, **heads), samples.H100)
        assert (chosen.match == "exact") == (length == 1000)


@pytest.mark.parametrize(
    "kind", ["dense", "decode", "ragged", "paged", "mixed", "cache", "mixed cache"]
)
def test_a_launch_from_a_template_is_the_one_that_would_be_prepared(
    compiled, counted, monkeypatch, kind
):
    monkeypatch.setattr(plans, "MAX_CALLS", 1000)
    chance, table = random.Random(kind), samples.table([])
    prepares = counted(ForwardLauncher, "prepare")

    def padded(*shape):
        spare = chance.choice((0, 0, 0, 8))
        strides = dense_strides((*shape[:-1], shape[-1] + spare))
        return Array(None, View(1 << 40, shape, strides, "bf16" if shape[2:] else "int32", 0))

    for _ in range(1000):
        batch, length = chance.choice((1, 9, 10)), chance.choice((1, 1, 2, 130, 131, 140))
        keys, named = chance.choice((0, 1, 1030, 1031, 1040)), {"max_seqlen_k": 1, "table": table}
        rows = (batch, 1 if kind in ("decode", "paged") else length)
        if kind in ("ragged", "mixed", "mixed cache"):
            rows, named["cu_seqlens_q"] = (length,), tensor(batch + 1, dtype="int32")
        q, named["out"] = (
            padded(*rows, 8, 64),
            Array(None, padded(*rows, 8, 64).view._replace(address=1 << 44)),
        )
        lengths = tensor(batch, dtype="int32")
        if kind in ("paged", "mixed"):
            k = padded(chance.choice((1, 7, 8)), 16, 2, 64)
            attntune.paged_attention(q, k, k, padded(batch, keys), lengths, **named)
        elif kind in ("cache", "mixed cache"):
            k = padded(10, 2, keys, 64)
            k = Array(None, k.view._replace(shape=(batch, 2, keys, 64)))
            attntune.paged_attention(q, k, k, None, lengths, kv_layout="HND", **named)
        else:
            k = padded(*rows[:-1], keys, 2, 64)
            attntune.attention(q, k, k, cu_seqlens_k=named.get("cu_seqlens_q"), **named)

    assert len(table._calls) - len(prepares) >= (kind != "dense")
    for prepared in table._calls.values():
        addresses = [1 << (44 if name == "out" else 40) for name in prepared.signature.names]
        plan, views = prepared.plan, prepared.views(addresses)
        expected = plan.prepare(prepared._sizes, views, prepared._strides)
        assert prepared._launch == expected


def test_caches_are_bounded_and_give_up_their_oldest_entry(compiled, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 10)
    monkeypatch.setattr(plans, "MAX_CALLS", 10)
    table = samples.table([])
    for length in range(100, 3000, 64):
        before = list(table._calls)
        dense(length, length, table=table)
        assert list(table._calls)[:-1] == before[-9:]
    assert len(table._calls) == len(table._plans) == 10


def test_a_table_is_freed_with_its_prepared_calls(compiled):
    table = samples.table([])
    dense(100, 100, table=table)
    references = [weakref.ref(table), weakref.ref(next(iter(table._plans.values())))]
    del table
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_size_class_still_checks_each_calls_shapes(compiled):
    dense(1, 600)
    q, k = tensor(1, 1, 32, 128), tensor(1, 601, 8, 128)
    with pytest.raises(ValueError, match=r"v has shape \(1, 602, 8, 128\)"):
        attntune.attention(q, k, tensor(1, 602, 8, 128), out=q, causal=True)


@pytest.mark.parametrize("q_len", [1, 70])
def test_sizes_and_strides_of_one_class_are_each_right(device, q_len):
    for kv_len, heads_first in ((130, False), (141, True), (133, False), (130, False)):
        shape = {"batch": 2, "seqlen": q_len, "kv_len": kv_len, "heads": 4, "kv_heads": 2}
        q, k, v = oracle.gaussian_qkv(samples.problem(**shape))
        mirrors = [gpu.Mirror(np.ascontiguousarray(x.swapaxes(1, 2))) for x in (k, v)]
        transposed = [mirror.twin(mirror.host.swapaxes(1, 2)) for mirror in mirrors]
        keys = transposed if heads_first else map(gpu.upload, (k, v))
        out = gpu.upload(gpu.nans(q.shape, "bf16"))
        attntune.attention(gpu.upload(q), *keys, out=out, causal=True)
        oracle.assert_right(gpu.download(out), None, q, k, v, causal=True)


def test_an_option_that_can_change_in_place_is_read_on_every_call(device):
    inputs, window, scale = oracle.gaussian_qkv(samples.problem(seqlen=40)), [5, 0], np.array(0.1)
    for left, factor in ((5, 0.1), (9, 0.3)):
        window[0], scale[...] = left, factor
        found = gpu.run(*inputs, window=window, scale=scale)
        oracle.assert_right(*found, *inputs, window=(left, 0), scale=factor)
