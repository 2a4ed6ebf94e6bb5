"""Short names that a person would use."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from attntune.backends import registry
from attntune.backends.base import Config, spell
from attntune.problem import COMPILED, Problem, Variant
from attntune.store.catalog import RunHead
from attntune.store.records import ProblemResult

OURS = "attntune"
_PEERS = {"fa3": "FA3", "fa2": "FA2", "cudnn": "cuDNN", "flashinfer": "FlashInfer", "xqa": "XQA"}
_PEERS |= {"fa4": "FA4", "vllm_fa3": "vLLM's FA3", "flashmla": "FlashMLA"}
_PEERS |= {"flex": "FlexAttention", "sdpa_efficient": "SDPA efficient"}
_SPANS_S = (("day", 86400), ("hour", 3600), ("minute", 60))


def spreadsheet_text(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, even in quotes. A ' stops that."""
    runs = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if runs else text


def peer(name: str) -> str:
    return _PEERS.get(name, name)


def gpu(name: str) -> str:
    """H100 PCIe and H100 NVL are other cards than H100 80GB, so the second word stays."""
    return re.sub(r"^NVIDIA | HBM\w+", "", name)


def knob(name: str) -> str:
    return re.sub(r" mb$", " (MB)", name.replace("_", " ")).replace("l2 ", "L2 ")


def config(stored: Config) -> str:
    try:
        return registry.summary(stored)
    except (KeyError, TypeError, ValueError):  # a value that its knob no longer has
        return str(stored)


def subject(results: Iterable[ProblemResult]) -> str:
    """Whose times these are: a user's kernel by its name if it won them all, else attntune."""
    names = {result.winner.config.family for result in results if result.winner}
    return names.pop() if len(names) == 1 and not names & registry.FAMILIES.keys() else OURS


def config_key(stored: Config) -> str:
    """Says which knobs each word of the config's short name stands for.

    A word belongs to the knobs that would change it, so this works for any backend.
    """
    family = registry.FAMILIES.get(stored.family)
    words, meanings = config(stored).split(), dict[str, list[str]]()
    for name, value in stored.knobs.items():
        options = family.knob_values.get(name, ()) if family else ()
        others = [config(Config(stored.family, stored.knobs | {name: v})).split() for v in options]
        if word := next((w for w in words if any(w not in other for other in others)), None):
            meanings.setdefault(word, []).append(f"{knob(name)} {spell(value)}")
    return "; ".join(f"{word} is {', '.join(knobs)}" for word, knobs in meanings.items())


def reason(text: str | None) -> str:
    """A stored message for a reader: its first line, without source locations or backticks."""
    line = (text or "").strip().partition("\n")[0].removeprefix("refuses: ").replace("`", "")
    return re.sub(r"^\w+, /\S+:\d+, ", "", line).rstrip(".") or "no reason was recorded"


def mask(problem: Problem) -> str:
    """Such as `causal` or `documents(12) causal`. A call's or an entry's mask has no pattern."""
    band = "window" if problem.window else "causal" if problem.causal else ""
    if not problem.mask:
        return band or "full"
    pattern = "masked" if problem.kept_pairs is None else re.sub(r"\(.*/", "(", problem.mask)
    return f"{pattern} {band}".strip()


def precision(problem: Problem | Variant) -> str:
    """Such as `bf16`, `bf16 as int8` or `e4m3 to fp16`."""
    rounded = f" as {problem.quantize}" if problem.quantize else ""
    return problem.dtype + rounded + (f" to {problem.out_dtype}" if problem.out_dtype else "")


def training(problem: Problem | Variant) -> tuple[str, ...]:
    """Such as `backward` and `dropout`; nothing for inference."""
    words = {
        "backward": problem.op == "backward",
        **{name: name in problem.features for name in ("dropout", "deterministic")},
    }
    return tuple(word for word, applies in words.items() if applies)


def category(problem: Problem) -> str:
    """What keeps it out of one mean with 16-bit inference, if anything does."""
    return precision(problem) if problem.eight_bit else ", ".join(training(problem))


def dtypes(problem: Problem) -> str:
    return precision(problem) + (f", {problem.kv_dtype} cache" if problem.kv_dtype else "")


def error(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def exact_error(fraction: float) -> str:
    """With every digit that is recorded, so that it can be compared with a cap, or made one."""
    return f"{100 * fraction:g}%"


def kind(problem: Problem) -> str:
    """Such as `bf16 d128 causal`."""
    extent = ""
    if problem.window:
        left, right = problem.window
        extent = f" {tokens(left + 1)}" if problem.causal else f" {left}:{right}"
    value_dim = f"/{problem.head_dim_v}" if problem.head_dim_v else ""
    return f"{precision(problem)} d{problem.head_dim}{value_dim} {mask(problem)}{extent}"


def features(problem: Problem) -> tuple[str, ...]:
    """What else makes its times unlike those of other problems of its kind."""
    words = (
        "ragged" if problem.ragged else "uneven" if len(set(problem.kv_lens or ())) > 1 else "",
        f"{problem.kv_dtype} cache" if problem.kv_dtype else "",
        f"page {problem.page_size}" if problem.page_size else "",
        "packed K and V" if problem.packed_kv else "",
        "fp16 sums" if problem.accumulate == "fp16" else "",
        *(
            f"{feature.title} {_short(getattr(problem, name))}" if feature.tag else feature.title
            for name, feature in COMPILED.items()
            if feature.is_on(problem) and name not in ("window", "mask")  # which are in its kind
        ),
    )
    return tuple(filter(None, words))


def _short(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def rate(problem: Problem, time_us: float) -> str:
    """Memory bounds a decode, and the tensor cores most prefills."""
    if problem.served_as == "decode":
        return f"{problem.gbs(time_us):,.0f} GB/s"
    return f"{problem.tflops(time_us):,.0f} TFLOP/s"


def tokens(count: int) -> str:
    return f"{count // 1024}k" if count and count % 1024 == 0 else str(count)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (min(values), max(values))))


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"


def times(ratio: float) -> str:
    """With a third digit where two would show a small lead as none."""
    return f"{ratio:.{3 if abs(ratio - 1) < 0.02 else 2}f}\N{MULTIPLICATION SIGN}"


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def age(when: datetime, now: datetime) -> str:
    seconds = (now - when).total_seconds()
    for unit, span_s in _SPANS_S:
        if seconds >= span_s:
            return f"{counted(int(seconds // span_s), unit)} ago"
    return "just now"


def marked(text: str, head: RunHead) -> str:
    """What is not marked was measured, in the burst regime."""
    marks = [word for word in (head.origin, head.info.regime) if word in ("replayed", "sustained")]
    return f"{text} ({', '.join(marks)})" if marks else text


def load(results: Iterable[ProblemResult]) -> str | None:
    """What a sustained load did to the card."""
    clocks = [result.clock for result in results if result.clock]
    if not clocks:
        return None
    mhz = span([clock.sm_mhz for clock in clocks])
    capped = sum("power cap" in clock.throttle_reasons for clock in clocks)
    races = counted(len(clocks), "race")
    return f"Under our kernels the clock was {mhz} MHz, at the power limit in {capped} of {races}."


def run_kind(head: RunHead) -> str:
    kind = "nightly" if head.info.nightly else head.info.kind
    return "bench --against" if kind == "against" else kind


def run(head: RunHead) -> str:
    """Ends with the id's random part, which tells apart runs that began in the same minute."""
    info = head.info
    origin = "" if head.origin == "measured" else f" ({head.origin})"
    regime = ", sustained" if info.regime == "sustained" else ""
    words = (
        f"{info.study} {run_kind(head)}{regime}{origin}",
        moment(info.started_at),
        gpu(head.gpu),
    )
    return " · ".join((*words, info.id.rpartition("-")[2]))


def clipped(text: str, limit: int = 48) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[: half - 1]}…{text[-half:]}"


def distinctive(names: Sequence[str], limit: int) -> list[str]:
    """Where names are too long, the words that they all share go first."""
    split = [name.split("-") for name in names]
    if len(names) > 1 and max(map(len, names)) > limit:
        shared = set(split[0]).intersection(*split)
        split = [[word for word in words if word not in shared] or words for words in split]
    return [clipped("-".join(words), limit) for words in split]
