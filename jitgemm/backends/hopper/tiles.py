"""The tile shapes of kernel_src/hopper/gemm.cu. Each has one binary per scale format that it supports."""

from functools import cache
from math import gcd
from typing import NamedTuple

from jitgemm.problem.gemm import ScaleFormat
from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import HOPPER_TARGET, get_target

BLOCK_K = 128
MAX_SHARED_BYTES = get_target(HOPPER_TARGET).max_shared_bytes_per_workgroup
MAX_SPLITS = 8
# The constants of a fused kernel, which kernel_src/hopper/producer_quantizer.h describes.
QUANTIZER_WARPS, SEGMENT_K, MAX_ROW_SEGMENTS, MAX_WARP_SEGMENTS = 16, 1024, 8, 2


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    row_cycles: int  # per K block with row scales; fitted together with the constants of cost_model.py
    block_cycles: int = 0  # per K block with block scales, if the tile supports them
    parts: int = 1  # operand B is divided among this many sequential wgmma, to reduce register use
    splittable: bool = False  # has shared memory for split-K partials
    swapped: bool = False  # w is wgmma's 64-row operand A, so the tile's M can be any multiple of 8

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}{'s' if self.splittable else ''}"

    @property
    def has_tma_epilogue(self) -> bool:
        """A tile with fewer rows is bound by the loads of w, and always stores from registers."""
        return self.m >= 64

    @property
    def has_fused_kernel(self) -> bool:
        """Each CTA quantizes all rows of x over its K range, which is too slow for a larger tile."""
        return (self.m, self.n) == (16, 64)

    @property
    def consumer_warps(self) -> int:
        return max(4, (self.n if self.swapped else self.m) // 16)

    def count_threads(self, is_fused: bool) -> int:
        """The consumers, the TMA producer, the scale producer and the store warp.

        With several consumer warpgroups, the other warps are padded to a warpgroup, which setmaxnreg requires.
        In a fused kernel, the consumers are among the quantizer warps.
        """
        producer_warps = 4 if self.consumer_warps > 4 else 3 if self.has_tma_epilogue else 2
        return 32 * ((QUANTIZER_WARPS if is_fused else self.consumer_warps) + producer_warps)

    @property
    def store_box_columns(self) -> int:
        return gcd(self.n, 64)

    @property
    def store_box_rows(self) -> int:
        return self.m // 2 if self.swapped else 64

    def supports_scale_format(self, scale_format: ScaleFormat) -> bool:
        """In a swapped tile, each thread needs a register for one block scale of x per four rows."""
        return scale_format is ScaleFormat.ROW or self.m <= 64 or not self.swapped

    def supports_narrowing(self, scale_format: ScaleFormat) -> bool:
        """Whether the tile can use fewer than `n` columns.

        That requires a single store box along N and, for block scales, support for a block boundary at any column.
        """
        return self.n <= 64 and (self.swapped or scale_format is ScaleFormat.ROW)

    def get_cycles_per_k_block(self, scale_format: ScaleFormat) -> int:
        return self.block_cycles if scale_format is ScaleFormat.BLOCK else self.row_cycles

    def get_kernel(self, scale_format: ScaleFormat, is_fused: bool = False) -> KernelSpec:
        return _make_kernel_spec(self, scale_format, is_fused)

    def count_stages(self, scale_format: ScaleFormat) -> int:
        if not self.has_tma_epilogue and self.n == 64:
            return 5  # a deeper pipeline reduces DRAM throughput
        return (MAX_SHARED_BYTES - self._compute_auxiliary_bytes(scale_format)) // self._stage_bytes

    def compute_shared_bytes(self, scale_format: ScaleFormat, is_fused: bool = False) -> int:
        """Reserve over half of an SM's shared memory, so that a dependent launch schedules one CTA per SM."""
        used_bytes = self.count_stages(scale_format) * self._stage_bytes + self._compute_auxiliary_bytes(scale_format)
        if is_fused:  # the stages hold only 4 rows of x, as padding
            used_bytes -= self.count_stages(scale_format) * (self.m - 4) * self.k
            scale_bytes, alignment_bytes = 4 * self.m * MAX_ROW_SEGMENTS * SEGMENT_K // BLOCK_K, 2048
            used_bytes += self.m // 2 * MAX_ROW_SEGMENTS * SEGMENT_K + scale_bytes + alignment_bytes
        return max(used_bytes, MAX_SHARED_BYTES // 2 + 2048)

    @property
    def _stage_bytes(self) -> int:
        return (self.m + self.n) * self.k

    def _compute_auxiliary_bytes(self, scale_format: ScaleFormat) -> int:
        """Return the size of `struct SharedStorage` without its `stages`. layout.h asserts that the total suffices."""
        has_block_scales = scale_format is ScaleFormat.BLOCK
        staging_bytes = 2 * self.m * self.n if self.has_tma_epilogue else 0
        split_k_partials_bytes = 4 * self.m * self.n + (MAX_SPLITS - 1) * 512 if self.splittable else 512
        context_bytes = 2 * (48 + 4 * self.n + (0 if has_block_scales else 4 * (self.m + self.n)))
        scale_k_blocks = 16 if self.k > 2 * BLOCK_K else 8
        scale_bytes = (8 * scale_k_blocks + 16) * self.m + 64 * scale_k_blocks if has_block_scales else 176
        mbarrier_bytes = 496
        overrun_bytes = max(0, 64 - self.n) * BLOCK_K  # wgmma reads 64 rows of w
        return max(
            overrun_bytes, max(staging_bytes, split_k_partials_bytes) + context_bytes + scale_bytes + mbarrier_bytes
        )


@cache
def _make_kernel_spec(tile: Tile, scale_format: ScaleFormat, is_fused: bool) -> KernelSpec:
    constants = {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "SWAPPED": tile.swapped,
        "PARTS": tile.parts,
        "SPLITTABLE": tile.splittable,
        "BLOCK_SCALED": scale_format is ScaleFormat.BLOCK,
        "STAGES": tile.count_stages(scale_format),
        "SHARED_BYTES": tile.compute_shared_bytes(scale_format, is_fused),
        "THREADS": tile.count_threads(is_fused),
        "QUANTIZES_X": is_fused,
        "NATIVE_FNUZ": False,
    }
    integer_constants = tuple((name, int(value)) for name, value in constants.items())
    name = f"gemm_{scale_format}_{tile.name}{'_fused' if is_fused else ''}"
    return KernelSpec(HOPPER_TARGET, name, "hopper/gemm.cu", integer_constants)


TILES = (
    Tile(16, 64, 256, row_cycles=168, block_cycles=200, splittable=True, swapped=True),
    Tile(32, 64, 256, row_cycles=171, block_cycles=218, splittable=True, swapped=True),
    Tile(48, 64, 256, row_cycles=191, block_cycles=260, splittable=True, swapped=True),
    Tile(64, 64, 256, row_cycles=217, block_cycles=313, splittable=True, swapped=True),
    Tile(80, 64, 256, row_cycles=255, splittable=True, swapped=True),
    Tile(16, 32, 1024, row_cycles=103, block_cycles=130, swapped=True),
    Tile(16, 48, 512, row_cycles=110, block_cycles=146, swapped=True),
    Tile(32, 48, 512, row_cycles=129, block_cycles=193, swapped=True),
    Tile(64, 128, 256, row_cycles=343, block_cycles=310),
    Tile(128, 64, 256, row_cycles=271, block_cycles=323),
    Tile(128, 64, 128, row_cycles=330, block_cycles=411, splittable=True),
    Tile(128, 96, 256, row_cycles=395, block_cycles=424),
    Tile(128, 96, 128, row_cycles=367, block_cycles=462),
    Tile(128, 96, 128, row_cycles=430, block_cycles=516, splittable=True),
    Tile(128, 128, 128, row_cycles=461, block_cycles=540),
    Tile(128, 128, 128, row_cycles=499, block_cycles=583, splittable=True),
    Tile(128, 160, 128, row_cycles=589, block_cycles=694),
    Tile(128, 192, 128, row_cycles=705, block_cycles=754),
    Tile(128, 224, 128, row_cycles=851, block_cycles=959, parts=2),
    Tile(128, 256, 128, row_cycles=946, block_cycles=976, parts=2),
    Tile(192, 128, 128, row_cycles=686, block_cycles=753),
    Tile(80, 128, 128, row_cycles=337, swapped=True),
    Tile(80, 192, 128, row_cycles=493, swapped=True),
    Tile(112, 128, 128, row_cycles=407, swapped=True),
    Tile(112, 192, 128, row_cycles=612, swapped=True),
    Tile(144, 128, 128, row_cycles=505, swapped=True),
    Tile(160, 128, 128, row_cycles=561, swapped=True),
    Tile(176, 128, 128, row_cycles=620, swapped=True),
    Tile(208, 128, 128, row_cycles=746, parts=2, swapped=True),
)
