"""The limits of wgmma and TMA, which all the Hopper families share."""

import math

from attntune.backends.families.grids import ceil_div
from attntune.gpu.archs import REGISTERS_PER_SM
from attntune.problem import Variant

GROUP_ROWS, GROUP_THREADS = 64, 128  # of a warpgroup
WARP_ROWS = 16
PANEL_COLUMNS = 64  # the 16-bit values in one row of the widest swizzle pattern
SMALLEST_BOX = 8  # a TMA box of fewer rows would start inside a swizzle pattern
_WGMMA_SPARE_REGISTERS = 30


def key_box_rows(variant: Variant, key_tile: int) -> int:
    """A TMA box of K or V lies within a page. A window may begin at any box."""
    if not variant.page_size:
        return key_tile
    return math.gcd(variant.page_size, 16 if variant.has("window") else key_tile)


def query_register_dims(query_source: str, columns: int) -> int:
    """How many of Q's columns stay in registers, in whole steps of a product."""
    halves = {"smem": 0, "half": 1, "registers": 2}[query_source]
    return 16 * (ceil_div(columns, 16) * halves // 2)


def why_product_too_wide(columns: int, threads_per_sm: int) -> str | None:
    """ptxas holds any one wgmma to the registers that a thread is launched with."""
    launched = REGISTERS_PER_SM // threads_per_sm
    if columns // 2 + _WGMMA_SPARE_REGISTERS > launched:
        return f"has a product too wide for the {launched} registers that it starts with"
    return None
