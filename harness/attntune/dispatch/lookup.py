"""Lookup chooses the config for a call. `attntune lookup` shows its choices and their reasons.

A problem gets its own entry for this kind of GPU, from your table or else from the shipped one.
Without such an entry, these configs compete:

- Those of the 16 nearest entries, up to a distance of 4. An entry must have the same op, head dims,
  types of 8-bit data and `accumulate`, and the same features except sinks, a draft mask and FP8
  queries. It must be ragged or cached only if the problem is, though dense and ragged decodes count
  as alike. If this kind of GPU has no such entry, they are *borrowed* from another kind with the
  same architecture.
- The family's few *standard* configs, which need no tuning. The best of those is the problem's
  *default*.
- The standard configs of a serving family, if a KV head has more than 16 query rows. They win where
  the keys should be split.

Each config gets a rough estimate of its time, which counts the waves of tiles over the SMs, masked
and padded work, and splits. A unit of distance adds 2%, being untuned adds 3%, and the lowest
estimate wins. The host knows only the longest length in a cache, so a batch is judged with both
even and skewed lengths. The estimate is fitted to an H100 and an H200, and is never shown.

A kind of GPU that also has as many SMs, as the H100 and the H200 do, lends more readily. Its entry
counts as this GPU's for any problem that this GPU lacks, so tuning a few shapes does not hide the
shipped entries. Your own entries for such a kind count so only if your table has none for this one.

An entry that was measured with other kernel sources is *stale*, and is still used. Knobs that were
added since take their defaults, and removed ones are dropped. An entry that cannot run is passed
over with a warning.

Distance:
    | A doubling of | Counts in a prefill or a backward pass | Counts in a decode |
    |---|---|---|
    | `seqlen` | 1/2, up to 4k | 1 |
    | the keys that a query sees, up to 32k | 1/2 | 1/4 |
    | query rows x heads, or in a decode batch x KV heads | 1/2, up to 1M | 1/2, up to 1k |
    | the ratio of heads to KV heads | 1/4 | 1/4 |

    Another dtype adds 1/4, and so does another page size. So does any difference in sinks, a draft
    mask or FP8 queries. Nothing is added past the limits, so very large problems get the largest
    entries.

Lengths that change on every call:
    Sizes are first rounded up to a *size class*, and a whole class gets one choice. A dense length
    rounds to a multiple of 16, or of 64 above 2,048. A ragged batch's total and its number of
    sequences round to one of four steps in each doubling.

    For given heads, types and features, only about eight kernels compete, so that the first call
    can compile them all. They are those tuned for these heads, those of your own table if it has at
    most eight, a default of each family, and then those that gain most over typical sizes. A kernel
    may spill registers with another type, page size or NVRTC than it was tuned with. Past 8 bytes,
    it then leaves the list, unless its entry has a `max_error`. `attntune lookup` and the dashboard
    compile nothing, so they do not see that.

Special cases:
    - A cache with room for more than 64k keys is taken to hold any length from 1k up, as under a
      CUDA graph. All configs are then judged on four lengths, being untuned adds nothing, and a
      decode that leaves many SMs idle counts as slower.
    - A ragged prefill over pages is a server's step, whose mix of lengths no estimate can see. If
      your own table has an entry for the same heads within a distance of 3/4, the nearest such
      entry serves it, and nothing competes.
    - If the nearest entry of your own table has a `max_error`, the problem gets that entry's
      config, even if the shipped table has an entry for the problem itself. An entry whose config
      is legal only for other problems does not count as nearest. If the config has failed, or no
      longer runs at all, the nearest other entry with a cap as tight serves. Without one, the call
      raises until you tune the study again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.backends.families.estimates import OCTAVE, log_estimate, may_have_any_length
from attntune.backends.families.params import LaunchPlan
from attntune.dispatch.distance import MAX_DISTANCE, Position, distances, position_of
from attntune.dispatch.entries import LoadedEntry
from attntune.errors import NoSafeConfigError
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.problem import Problem, size_class

# cpp/attntune/lookup.hpp makes the same choices, and a test holds the two together.
NEIGHBOURS = 16
# Handicaps add to the estimates' logarithms. A unit of distance counts as about 2% of time, and
# being untuned as 3%.
DISTANCE_PER_HANDICAP, STANDARD_HANDICAP = 32, 48
STEP_DISTANCE = 3 * OCTAVE // 4


@dataclass(frozen=True)
class Prebuilt:
    """A kernel of an exported folder."""

    cubin: bytes
    plan: LaunchPlan
    source_hash: str
    nvrtc: str


@dataclass(frozen=True)
class Choice:
    """The config that a problem gets, and the entry that it comes from."""

    config: Config
    match: Literal["exact", "nearest", "default"]
    source: LoadedEntry | None = None
    borrowed: bool = False
    unusable: tuple[str, ...] = ()  # why closer entries were passed over
    prebuilt: Prebuilt | None = None

    @property
    def replayed(self) -> bool:
        return self.source is not None and self.source.entry.evidence.replayed

    @property
    def stale(self) -> bool:
        """Whether the entry was measured with other kernel sources than those that will run."""
        if self.source is None:
            return False
        measured = self.source.entry.evidence.source_hash
        if self.prebuilt:
            return measured != self.prebuilt.source_hash
        return measured != registry.source_hashes(shipped_tree())[self.config.family]

    @property
    def reason(self) -> str:
        if self.source is None:
            return "the family's default, as nothing tuned fits as well"
        notes = (
            "tuned" if self.match == "exact" else f"nearest is {self.source.entry.problem.label}",
            "shipped table" if self.source.is_shipped else "",
            f"borrowed from {self.source.gpu.name}" if self.borrowed else "",
            "replayed" if self.replayed else "",
            "stale: the kernel sources have changed" if self.stale else "",
        )
        return "; ".join(filter(None, notes))

    @property
    def why_not_strict(self) -> str | None:
        if self.unusable:
            return self.unusable[0]
        if self.source is None:
            return "No entry fits it, so it would fall back to a default. Tune it."
        if self.borrowed:
            return f"Its entry is for the {self.source.gpu.name}. Tune it on this GPU."
        if self.stale:
            return "Its entry is stale, as the kernel sources have changed. Tune it again."
        return None


class Option(NamedTuple):
    """A config that is legal for a variant, with its launch plan and any exported cubin."""

    config: Config
    plan: LaunchPlan
    prebuilt: Prebuilt | None = None


class Neighbour(NamedTuple):
    """An entry whose config is legal for a variant, or a cap that has lost its entry."""

    position: Position
    key: Problem
    source: LoadedEntry | None
    option: Option | None  # None if there is no kernel to offer: only its cap counts
    max_error: float = math.inf
    borrowed: bool = False
    shipped: bool = False  # whether it comes from the table below the user's
    exact_only: bool = False  # its config has failed on another problem
    stands_in: bool = False  # it is borrowed, but competes with this GPU's own entries

    @property
    def last_resort(self) -> bool:
        return self.borrowed and not self.stands_in

    @property
    def has_cap(self) -> bool:
        return self.max_error < math.inf


@dataclass(frozen=True)
class Candidates:
    """All that lookup chooses from, for one kind of GPU, one variant and one model.

    Nothing in it depends on a problem's sizes, so a table works it out once.
    """

    neighbours: Sequence[Neighbour]
    defaults: Sequence[Option]  # without those that have failed
    unusable: Sequence[LoadedEntry] = ()  # entries that cannot run even their own problem

    @property
    def options(self) -> list[Option]:
        tuned = (each.option for each in self.neighbours if each.option)
        return list({option.config: option for option in (*tuned, *self.defaults)}.values())


Near = list[tuple[int, Neighbour]]  # with their distances


def near_to(candidates: Candidates, sized: Problem, key: Problem) -> Near:
    """The entries within reach, nearest first, and then those that are only a last resort."""
    neighbours = candidates.neighbours
    away = distances(position_of(sized), (each.position for each in neighbours))
    near = [pair for pair in zip(away, neighbours, strict=True) if pair[0] <= MAX_DISTANCE]
    # The sort is stable, so the user's entry comes before a shipped one that is equally near.
    near.sort(key=lambda pair: (pair[1].last_resort, pair[0], pair[0] or pair[1].key != key))
    return near


def scored(
    near: Near, defaults: Sequence[Option], sized: Problem, gpu: GpuKind
) -> list[tuple[int, Option, Neighbour | None]]:
    """The nearest entries' configs and the defaults, each with a score. The least is best."""
    offered = [(distance, each.option, each) for distance, each in near if each.option]
    rivals: list[tuple[int, Option, Neighbour | None]] = [
        (distance // DISTANCE_PER_HANDICAP, option, each)
        for distance, option, each in offered[:NEIGHBOURS]
        if each.last_resort == offered[0][2].last_resort
    ]
    # Having been tuned on one length is no advantage where any length may come.
    untuned = 0 if may_have_any_length(sized) else STANDARD_HANDICAP
    rivals += [(untuned, option, None) for option in defaults]
    rules = {option.plan.rule for _, option, _ in rivals}  # estimating is most of a lookup's time
    estimates = {rule: log_estimate(rule, sized, gpu.sm_count) for rule in rules}
    return [(cost + estimates[option.plan.rule], option, each) for cost, option, each in rivals]


def look_up(candidates: Candidates, key: Problem, gpu: GpuKind) -> Choice:
    """Chooses a key's config. Without an entry of its own, it gets that of its size class."""
    tuned = any(each.key == key for each in candidates.neighbours)
    sized = key if tuned else key.resized(size_class(key.sizes))
    position, near = position_of(sized), near_to(candidates, sized, key)
    offered = [(d, n) for d, n in near if n.option and (not n.exact_only or n.key == key)]

    passed_over = distances(position, (each.position for each in candidates.unusable))
    unusable = tuple(
        str(each.why_unusable)
        for distance, each in zip(passed_over, candidates.unusable, strict=True)
        if distance <= (offered[0][0] if offered else MAX_DISTANCE)
    )

    def choice(chosen: Neighbour) -> Choice:
        assert chosen.option
        match: Literal["exact", "nearest"] = "exact" if chosen.key == key else "nearest"
        config, _, prebuilt = chosen.option
        return Choice(config, match, chosen.source, chosen.borrowed, unusable, prebuilt)

    if (cap := _cap_of_nearest(near, key)) < math.inf:
        # An error that was measured without a cap, or on far other sizes, proves nothing here.
        if within := next((each for _, each in offered if each.max_error <= cap), None):
            return choice(within)
        raise NoSafeConfigError(
            f"No config is known to keep {key.label} within the max_error of {cap:g} on the "
            f"{gpu.name}. Tune the study with that cap again."
        )

    for distance, each in offered:
        if distance or each.last_resort != offered[0][1].last_resort:
            break
        # On another number of SMs, the same problem falls into other waves.
        if each.key == key and each.source and each.source.gpu.sm_count == gpu.sm_count:
            return choice(each)
    if step := _similar_step(offered, key, gpu):
        return choice(step)
    rivals = scored(offered, candidates.defaults, sized, gpu)
    if not rivals:
        raise NoSafeConfigError(
            f"Every config that {key.label} could get has failed its check on the {gpu.name}. "
            "Tune this problem, or those under `failures` in the table."
        )

    _, best, source = min(rivals, key=lambda rival: rival[0])
    if source:
        return choice(source)
    return Choice(best.config, "default", unusable=unusable, prebuilt=best.prebuilt)


def _similar_step(offered: Near, key: Problem, gpu: GpuKind) -> Neighbour | None:
    """The user's nearest entry for the same heads, if the key is a ragged prefill over pages.

    A server's steps never repeat, and no estimate sees their mix of lengths. So a step that was
    tuned says more about those near it than an estimate does.
    """
    if key.op != "prefill" or not (key.ragged and key.page_size):
        return None
    for distance, each in offered:
        source, heads = each.source, (each.key.heads, each.key.kv_heads)
        is_own = source and not source.is_shipped and source.gpu.sm_count == gpu.sm_count
        if is_own and distance <= STEP_DISTANCE and heads == (key.heads, key.kv_heads):
            return each
    return None


def _cap_of_nearest(near: Near, key: Problem) -> float:
    """The `max_error` of the user's nearest entry. Among equally near ones, the tightest."""
    if not any(each.has_cap for _, each in near):
        return math.inf
    own = ((n.borrowed, d, n.key != key, n.max_error) for d, n in near if not n.shipped)
    return min(own, default=(math.inf,))[-1]
