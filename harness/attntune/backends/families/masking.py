"""The host's side of a mask and a bias: their kernel parameters, and their shared memory."""

from collections.abc import Mapping

from attntune.backends.families.grids import ceil_div, round_up
from attntune.gpu.memory import View, element_bytes
from attntune.gpu.tensor_map import Box
from attntune.problem import ELEMENT_BYTES, Variant

# As in kernels/attention/mask_layout.cuh.
CELL_SIZE, FIRST_PARTIAL = 64, 2
CELL_WORDS = 128  # of one side of a partial cell
_CELLS_PER_WORD, HEADER_WORDS = 32, 7
MAX_CELLS = 1 << 28  # so that 32 bits can count them, and the index's words

BIAS_PANEL_COLUMNS, SHARED_BIAS_ROWS = 64, 16
_STAGED_HEADER_BYTES = 128
FEATURES = ("mask", "bias", "fp32_bias")


def index_words(query_bands: int, key_bands: int) -> int:
    """Of one slice of a mask."""
    return sum(
        bands * (HEADER_WORDS + ceil_div(others, _CELLS_PER_WORD))
        for bands, others in ((query_bands, key_bands), (key_bands, query_bands))
    )


def mask_params(cells: View) -> Mapping[str, int]:
    batch, heads, query_bands, key_bands = cells.shape
    return {
        "mask_query_bands": query_bands,
        "mask_key_bands": key_bands,
        "mask_batch_stride": heads * (batch > 1),
        "mask_head_stride": int(heads > 1),
    }


def broadcast_bias(bias: View, q: View) -> View:
    """With q's batch, rows and heads, in 16-bit columns, for a tensor map."""
    columns = element_bytes(bias.dtype) // ELEMENT_BYTES
    strides = [by * columns * (size > 1) for size, by in zip(bias.shape, bias.strides, strict=True)]
    shape = (*q.shape[:3], bias.shape[3] * columns)
    return bias._replace(shape=shape, strides=(*strides[:3], 1), dtype=q.dtype)


def bias_box(bias: View, queries: int) -> Box:
    """For a block of so many queries. BiasTile in kernels/attention/hopper_mask.cuh says why."""
    return Box(queries if bias.strides[1] else SHARED_BIAS_ROWS, BIAS_PANEL_COLUMNS)


def why_step_illegal(knob: str, step: int, variant: Variant) -> str | None:
    if variant.has("mask") and step % CELL_SIZE and CELL_SIZE % step:
        return f"with a mask, {knob} must divide {CELL_SIZE} or be a multiple of it"
    return None


def bias_bytes(variant: Variant) -> int:
    """Of one value; 0 without a bias."""
    return variant.has("bias") * (4 if variant.has("fp32_bias") else ELEMENT_BYTES)


def staged_bias_bytes(variant: Variant, queries: int, keys: int) -> int:
    """As BiasTile has them."""
    return queries * round_up(keys * bias_bytes(variant), BIAS_PANEL_COLUMNS * ELEMENT_BYTES)


def staged_mask_bytes(variant: Variant, rows: int, step: int) -> int:
    """As StagedMask has them."""
    cells = ceil_div(rows, CELL_SIZE) * ceil_div(step, CELL_SIZE)
    return variant.has("mask") * (_STAGED_HEADER_BYTES + cells * CELL_WORDS * 4)
