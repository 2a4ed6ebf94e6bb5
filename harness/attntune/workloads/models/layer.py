"""What a config says about attention."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from attntune.errors import InputError
from attntune.problem import MAX_HEAD_DIM, MAX_LENGTH, Dtype, KvDtype, Problem, why_not_wide_dims


class MediaSize(NamedTuple):
    """Of an image or a video, in pixels."""

    height: int
    width: int
    frames: int | None = None

    def __str__(self) -> str:
        sides = f"{self.width} x {self.height}"
        return f"{self.frames} frames of {sides}" if self.frames else f"a {sides} image"


@dataclass(frozen=True)
class Layer:
    """One kind of attention layer."""

    name: str
    count: int
    shape: Problem  # its batch, lengths and dtype mean nothing
    tokens: tuple[int, ...] = ()  # where the model sets the lengths, and not its requests
    keys: int | None = None  # of a cross-attention
    longest: int | None = None
    batches: tuple[int, ...] = (1, 32)
    decodes: bool = False
    optional: bool = False  # it runs only for requests with images or sound
    # Latent attention has one shape for prompts and another for decodes, so it makes two Layers.
    only: Literal["prompts", "decodes"] | None = None
    chosen_keys: int | None = None  # the most that an indexer picks for a query

    @property
    def is_wide(self) -> bool:
        return max(self.shape.head_dim, self.shape.value_dim) > MAX_HEAD_DIM

    def split(self, gpus: int) -> "Layer":
        """One GPU's part under tensor parallelism. KV heads are copied where they are too few."""
        heads, kv_heads = self.shape.heads, self.shape.kv_heads

        def fits(n: int) -> bool:
            return heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)

        if fits(gpus):
            shape = replace(self.shape, heads=heads // gpus, kv_heads=max(1, kv_heads // gpus))
            return replace(self, shape=shape)
        if self.optional:
            return self
        valid = ", ".join(str(n) for n in range(1, min(heads, 128) + 1) if fits(n))
        raise InputError(
            f"{heads} query heads and {kv_heads} KV heads do not split over {gpus} GPUs. "
            f"Give --tp one of {valid}."
        )


def shape(heads: int, head_dim: int, kv_heads: int | None = None, **features: Any) -> Problem:
    sizes: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads or heads, "head_dim": head_dim}
    return Problem(dtype="bf16", batch=1, seqlen=1, kv_len=1, **sizes | features)


def describe(problem: Problem) -> str:
    heads = f"{problem.heads} heads"
    if problem.group > 1:
        heads = f"{problem.heads} query heads over {problem.kv_heads} KV"
    values = f" ({problem.head_dim_v} for V)" if problem.head_dim_v else ""
    return f"{heads}, head dim {problem.head_dim}{values}"


def layers_text(count: int, name: str) -> str:
    return f"{count} {name} layer{'' if count == 1 else 's'}"


@dataclass
class Model:
    name: str
    size: MediaSize | None = None  # as the user gave it
    sized: bool = False  # whether any layer's lengths follow that
    dtype: Dtype = "bf16"
    kv_dtype: KvDtype | None = None
    layers: list[Layer] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what cannot be tuned, and why
    notes: list[str] = field(default_factory=list)  # what was assumed

    def size_for(self, frames: int | None) -> MediaSize | None:
        """The user's size, for a part that usually takes so many frames, or None for images."""
        if self.size is None:
            return None
        if self.size.frames and not frames:
            raise InputError("it takes images, and --size has frames. Give HEIGHTxWIDTH.")
        self.sized = True
        return self.size._replace(frames=self.size.frames or frames)

    def add(self, layer: Layer, unsupported: str | None = None) -> None:
        dims = (layer.shape.head_dim, layer.shape.value_dim)
        if layer.is_wide and (reason := why_not_wide_dims(*dims)):
            unsupported = unsupported or f"the kernels take {reason}"
        if max((*layer.tokens, layer.keys or 0)) > MAX_LENGTH:
            unsupported = unsupported or f"the kernels take up to {MAX_LENGTH:,} tokens"
        if unsupported:
            what = layers_text(layer.count, layer.name)
            self.left_out.append(f"{what} ({describe(layer.shape)}): {unsupported}.")
        elif layer.count:
            self.layers.append(layer)
