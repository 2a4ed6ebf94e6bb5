"""Forward attention on Hopper: the host's side of kernels/prefill_wgmma.cu."""

from dataclasses import dataclass

from attntune.families.base import Family, knob
from attntune.families.params import TILE_ORDERS, Boxes, LaunchPlan, common_defines
from attntune.families.wgmma_shapes import HEADER, wgmma_header
from attntune.gpu.archs import ARCHS
from attntune.gpu.sources import KernelSpec
from attntune.gpu.tensor_map import Box
from attntune.problem import ELEMENT_BYTES, Problem, Variant

HEAD_DIMS = (64, 96, 128, 256)

_GROUP_ROWS, _WARP_ROWS, _GROUP_THREADS = 64, 16, 128
_BARRIER_BYTES = 1024  # barriers and tile slots, padded to the tiles' alignment
# (producer, consumer) registers by the number of consumers. They must add up to no more than the
# block was launched with, or setmaxnreg waits for ever.
_REGISTER_SPLIT = {1: (24, 232), 2: (24, 240), 3: (32, 160), 4: (32, 112)}
_BOOKKEEPING_REGISTERS = 28  # the fewest that any config has needed beside its matrices


@dataclass(frozen=True, kw_only=True)
class Knobs:
    query_tile: int = knob(64, 128, 192, 256)
    key_tile: int = knob(64, 80, 96, 112, 128, 144, 160, 176, 192)
    stages: int = knob(2, 3, 4)
    query_stages: int = knob(1, 2)
    query_source: str = knob("smem", "half", "registers")
    ping_pong: bool = knob(False, True)
    lazy_rescale: bool = knob(False, True)
    tile_order: str = knob(*TILE_ORDERS)
    l2_group_mb: int = knob(0, 8, 16, 32)


@dataclass(frozen=True)
class _Layout:
    """The sizes that follow from the knobs and the head dim."""

    knobs: Knobs
    head_dim: int

    @property
    def consumers(self) -> int:
        return self.knobs.query_tile // _GROUP_ROWS

    @property
    def panel_columns(self) -> int:
        return 64 if self.head_dim % 64 == 0 else 32

    @property
    def query_register_dims(self) -> int:
        return self.head_dim * {"smem": 0, "half": 1, "registers": 2}[self.knobs.query_source] // 2

    @property
    def matrix_registers(self) -> int:
        """Scores and output in fp32, weights and queries packed in pairs."""
        return (3 * self.knobs.key_tile + 2 * self.head_dim + self.query_register_dims) // 4

    @property
    def blocks_per_sm(self) -> int:
        """A lone consumer idles the tensor cores in its softmax, so two blocks share an SM."""
        return 2 if self.consumers == 1 else 1

    @property
    def smem_limit_bytes(self) -> int:
        return ARCHS["sm_90"].smem_per_block(self.blocks_per_sm)

    @property
    def out_buffers(self) -> int:
        """As many of the output's panels as fit; each one missing makes a store wait."""
        panels = self.head_dim // self.panel_columns
        fitting = (
            count
            for count in range(1, panels + 1)
            if panels % count == 0 and self._smem_bytes(count) <= self.smem_limit_bytes
        )
        return max(fitting, default=1)

    @property
    def smem_bytes(self) -> int:
        return self._smem_bytes(self.out_buffers)

    def _smem_bytes(self, out_buffers: int) -> int:
        knobs = self.knobs
        rows = knobs.query_stages * knobs.query_tile + 2 * knobs.stages * knobs.key_tile
        out = out_buffers * knobs.query_tile * self.panel_columns
        return (rows * self.head_dim + out) * ELEMENT_BYTES + _BARRIER_BYTES


class PrefillWgmma(Family[Knobs]):
    name = "prefill_wgmma"
    archs = ("sm_90",)
    knobs_type = Knobs

    def why_unsuited(self, variant: Variant) -> str | None:
        if variant.head_dim not in HEAD_DIMS:
            return f"takes head dims {', '.join(map(str, HEAD_DIMS))}, not {variant.head_dim}"
        if variant.value_dim != variant.head_dim:
            return "needs V to have the head dim of Q and K"
        return None

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout = _Layout(knobs, variant.head_dim)
        if knobs.ping_pong and layout.consumers == 1:
            return "ping_pong needs a query_tile of at least 128"
        if layout.smem_bytes > layout.smem_limit_bytes:
            return (
                f"needs {layout.smem_bytes} bytes of shared memory, and a block can have "
                f"{layout.smem_limit_bytes}"
            )
        needed = layout.matrix_registers + _BOOKKEEPING_REGISTERS
        if needed > (available := _REGISTER_SPLIT[layout.consumers][1]):
            return f"needs at least {needed} registers, and a thread can have {available}"
        return None

    def default_knobs(self, problem: Problem, arch: str) -> Knobs:
        query_tile, key_tile, query_stages, query_source = {
            64: (192, 128, 2, "smem"),
            96: (128, 128, 1, "registers"),
            128: (128, 128, 1, "registers"),
            256: (128, 64, 1, "smem"),
        }[problem.head_dim]
        return Knobs(
            query_tile=query_tile,
            key_tile=key_tile,
            stages=2,
            query_stages=query_stages,
            query_source=query_source,
            ping_pong=True,
            lazy_rescale=True,
            tile_order="dynamic",
            l2_group_mb=16 if problem.causal else 0,
        )

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant.head_dim)
        producer_registers, consumer_registers = _REGISTER_SPLIT[layout.consumers]
        defines = common_defines(
            variant,
            self.plan(knobs, variant),
            CONSUMERS=layout.consumers,
            KEY_TILE=knobs.key_tile,
            STAGES=knobs.stages,
            QUERY_STAGES=knobs.query_stages,
            QUERY_REGISTER_DIMS=layout.query_register_dims,
            PING_PONG=knobs.ping_pong,
            LAZY_RESCALE=knobs.lazy_rescale,
            PANEL_COLUMNS=layout.panel_columns,
            OUT_BUFFERS=layout.out_buffers,
            BLOCKS_PER_SM=layout.blocks_per_sm,
            PRODUCER_REGISTERS=producer_registers,
            CONSUMER_REGISTERS=consumer_registers,
        )
        shapes = wgmma_header(variant.dtype, (knobs.key_tile, variant.head_dim))
        return KernelSpec(self.file, "sm_90a", defines, ((HEADER, shapes),))

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        layout = _Layout(knobs, variant.head_dim)
        rows = (_GROUP_ROWS, knobs.key_tile, _WARP_ROWS)
        return LaunchPlan(
            threads=(1 + layout.consumers) * _GROUP_THREADS,
            smem_bytes=layout.smem_bytes,
            query_tile=knobs.query_tile,
            l2_group_bytes=knobs.l2_group_mb << 20,
            resident_blocks_per_sm=layout.blocks_per_sm,
            tile_order=knobs.tile_order,
            boxes=Boxes(*(Box(count, layout.panel_columns) for count in rows)),
        )

    def summary(self, knobs: Knobs) -> str:
        words = (
            f"{knobs.query_tile}x{knobs.key_tile}",
            f"st{knobs.stages}/{knobs.query_stages}",
            {"smem": "Qsmem", "half": "Qhalf", "registers": "Qreg"}[knobs.query_source],
            "pp" if knobs.ping_pong else "",
            "lazy" if knobs.lazy_rescale else "",
            f"{knobs.tile_order}/{knobs.l2_group_mb}",
        )
        return " ".join(filter(None, words))
