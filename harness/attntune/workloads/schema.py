"""A study is a TOML file that lists the problems to tune.

```toml
name = "llama-3.1-8b"
budget = "10m"

[[workload]]
dtype = "bf16"
heads = 32
kv_heads = 8
head_dim = 128
causal = true
batch = [1, 4]
seqlen = [512, "2k", "8k"]
```

The study's own keys come first, and then one or more `[[workload]]` tables. A workload stands for
every combination of its lists, so this one has six problems. `attntune check FILE` validates a
study and lists its problems.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attntune.problem import FEATURES
from attntune.workloads import masks, values

REQUIRED = "required"


@dataclass(frozen=True)
class Key:
    """A key of a study or a workload. `default` and `description` are text for the reference."""

    parse: Callable[[object], Any] | None  # None where another layer reads the value
    default: str
    description: str
    holds: str | None = None  # the name of its type, where it has no `parse`

    @property
    def type_name(self) -> str:
        return self.holds or getattr(self.parse, "__name__", "")


STUDY_KEYS = {
    "schema_version": Key(values.count, "`1`", "The version of this format."),
    "name": Key(values.name, "the file's name", "The name of the study's runs."),
    "budget": Key(values.duration_s, '`"10m"`', "How long `tune` may take."),
    "regime": Key(
        values.regime,
        '`"burst"`',
        "How kernels are timed. It holds for the whole study, and `--regime` overrides it.",
    ),
    "search_by": Key(
        values.search_by, '`"weight"`', "How the budget is divided among the problems."
    ),
    "max_error": Key(
        values.max_error,
        '`"none"`',
        "A cap on the winner's relative error, which is that of its worst block of 16 rows on the "
        "check's inputs. It never loosens the check. A config over the cap keeps its time in the "
        "trials, but cannot win, and the winner replaces an entry that is over the cap even if it "
        "is slower. If no config is within the cap, the problem fails and the table keeps what it "
        "had. The entry keeps the cap, until a study without one replaces that entry. That run "
        "says so if the new error is over the old cap.",
    ),
    "workload": Key(None, REQUIRED, "The `[[workload]]` tables.", "list of tables"),
    "backends": Key(
        None,
        "none",
        "Kernels of your own to search too: the names of installed backends, or `.py` files. A "
        "path is relative to the study's folder. Any command that reads the study runs the files.",
        "list of strings",
    ),
    "families": Key(
        None,
        "all",
        "The kernel families and backends to search, and the libraries that may win. "
        '`"libraries"` stands for every library.',
        "list of strings",
    ),
    "space": Key(None, "all values", "Restricts knobs, in a table `[space.FAMILY]`.", "table"),
}


def _feature_keys() -> dict[str, Key]:
    keys = {}
    for name, feature in FEATURES.items():
        if feature.value == "mask":
            keys[name] = Key(masks.spelled, "none", feature.description)
        elif feature.value:
            default = "`false`" if feature.value == "switch" else "none"
            parse = getattr(values, feature.value)
            keys[name] = Key(parse, feature.default or default, feature.description)
    return keys


# Each is a field of Problem, and takes a list of values too.
PROBLEM_KEYS = {
    "op": Key(
        values.op,
        '`"prefill"`',
        "The kind of call. A training step has an entry for each pass, so it needs "
        '`["prefill", "backward"]`. The backward pass takes 16-bit tensors without a cache.',
    ),
    "dtype": Key(values.tensor_dtype, REQUIRED, "The type of Q, K and V."),
    "quantize": Key(
        values.quantize,
        '`"none"`',
        "The call rounds its 16-bit tensors to this type, and that is part of its time. It is for "
        "prefill without a cache. The search never chooses 8 bits by itself.",
    ),
    "out_dtype": Key(
        values.tensor_dtype,
        "as `dtype`, or bf16 for e4m3",
        "The type of the output. Only e4m3 inputs have a choice.",
    ),
    "batch": Key(values.count, "`1`", "The number of sequences."),
    "seqlen": Key(values.count, "required; 1 for a decode", "The queries of each sequence."),
    "kv_len": Key(values.count, "as `seqlen`; required for a decode", "The keys of each sequence."),
    "heads": Key(values.count, REQUIRED, "The number of query heads."),
    "kv_heads": Key(values.count, "as `heads`", "The number of KV heads. It must divide `heads`."),
    "head_dim": Key(values.count, REQUIRED, "The head dim of Q and K."),
    "head_dim_v": Key(values.count, "as `head_dim`", "The head dim of V and of the output."),
    **_feature_keys(),
    "fp32_bias": Key(values.switch, "`false`", "The bias is float32, instead of `dtype`."),
    "accumulate": Key(
        values.accumulate,
        '`"fp32"`',
        '`"fp16"` allows sums in fp16. Such an entry serves only calls that allow them too.',
    ),
    "kv_dtype": Key(values.kv_dtype, "as `dtype`", "The type of the KV cache."),
    "fp8_queries": Key(
        values.switch,
        "`false`",
        "Over an e4m3 cache, the queries are e4m3 too. `dtype` is then the type of the output.",
    ),
    "page_size": Key(
        values.count,
        "none",
        "The keys in a page of the cache: a power of two up to 256. Without it, a decode's cache "
        "is contiguous.",
    ),
    "packed_kv": Key(
        values.switch,
        "`false`",
        "Each head's K and V lie side by side in one cache, as in vLLM. Both layouts share one "
        "table entry.",
    ),
    "latent": Key(
        values.switch,
        "`false`",
        "Latent attention (MLA): V is the first `head_dim_v` columns of K's cache, so the cache's "
        "bytes count once.",
    ),
    "seqlens": Key(
        values.lengths,
        "none",
        "The query lengths of one ragged batch. They set `batch` and `seqlen`.",
    ),
    "kv_lens": Key(
        values.lengths,
        "as `seqlens`, unless `kv_len` is given",
        "The key lengths of that batch. Without `seqlens`, the keys are in a cache. Over pages, a "
        "larger `kv_len` or `seqlen` beside the lists is passed as the call's hint, as in a CUDA "
        "graph that was captured for longer sequences.",
    ),
}

WORKLOAD_KEYS = {
    "name": Key(
        values.name,
        "made from the shape",
        "The name of its problems. Where a list has several values, each is appended.",
    ),
    "weight": Key(
        values.weight,
        "`1`",
        "Each problem's share of the search, and of the calls in a run's weighted time.",
    ),
    "max_error": Key(
        values.max_error,
        "the study's",
        'Overrides the study\'s cap, upwards or downwards. `"none"` lifts it.',
    ),
    **PROBLEM_KEYS,
    "families": Key(None, "the study's", "Overrides the study's list.", "list of strings"),
    "space": Key(
        None,
        "the study's",
        "Overrides the study's restrictions knob by knob, in a table `[workload.space.FAMILY]`.",
        "table",
    ),
}
