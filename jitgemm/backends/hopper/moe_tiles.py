"""The tile shapes of kernel_src/hopper/moe_gemm.cu. Each is one binary, for every scale format and activation."""

from functools import cache
from typing import NamedTuple

from jitgemm.problem.gemm import SCALE_BLOCK, ceil_div
from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import HOPPER_TARGET


class MoeTile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    k_block_microseconds: float  # this and the next are fitted together with moe_cost_model.py, and are not timings
    overhead_microseconds: float  # per tile
    fuses_activation: bool = False
    is_unsorted: bool = False

    @property
    def name(self) -> str:
        suffix = "_gated" if self.fuses_activation else "_unsorted" if self.is_unsorted else ""
        return f"moe_{self.m}x{self.n}x{self.k}{suffix}"

    @property
    def swapped(self) -> bool:
        """Whether w is wgmma's operand A, which has 64 rows per warpgroup."""
        return self.m <= 64

    @property
    def threads(self) -> int:
        """The consumer warpgroups, and one producer warpgroup."""
        return 128 * ((self.n if self.swapped else self.m) // 64 + 1)

    @property
    def shared_bytes(self) -> int:
        """An upper bound on `struct SharedStorage` in moe_layout.h, which checks it."""
        staging_bytes = 16 if self.swapped else self.m * ((SCALE_BLOCK if self.fuses_activation else 2 * self.n) + 16)
        context_bytes = (4 if self.swapped else 2) * (32 + 8 * self.n)
        scales, local_pairs, mbarriers = 80 * self.m + 512, 272 if self.is_unsorted else 16, 16 * self.stages + 144
        return (
            self.stages * (self.m + self.n) * self.k + staging_bytes + context_bytes + scales + local_pairs + mbarriers
        )

    @property
    def kernel(self) -> KernelSpec:
        return _make_kernel_spec(self)


@cache
def _make_kernel_spec(tile: MoeTile) -> KernelSpec:
    constants = {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "SWAPPED": tile.swapped,
        "PARTS": 1 if tile.swapped else ceil_div(tile.n, 128),
        "BLOCK_SCALED": True,
        "FUSES_ACTIVATION": tile.fuses_activation,
        "UNSORTED": tile.is_unsorted,
        "QUANTIZES_X": False,
        "NATIVE_FNUZ": False,
        "STAGES": tile.stages,
        "SHARED_BYTES": tile.shared_bytes,
        "THREADS": tile.threads,
    }
    integer_constants = tuple((name, int(value)) for name, value in constants.items())
    return KernelSpec(HOPPER_TARGET, tile.name, "hopper/moe_gemm.cu", integer_constants)


MOE_TILES = (
    MoeTile(16, 256, 128, stages=6, k_block_microseconds=0.26, overhead_microseconds=1.8, is_unsorted=True),
    MoeTile(16, 256, 128, stages=6, k_block_microseconds=0.51, overhead_microseconds=0.37),
    MoeTile(16, 128, 256, stages=5, k_block_microseconds=0.25, overhead_microseconds=0.55),
    MoeTile(64, 128, 128, stages=8, k_block_microseconds=0.27, overhead_microseconds=0.85),
    MoeTile(128, 256, 128, stages=3, k_block_microseconds=0.62, overhead_microseconds=1.4),
    MoeTile(128, 256, 128, stages=4, k_block_microseconds=0.46, overhead_microseconds=4.6, fuses_activation=True),
)
