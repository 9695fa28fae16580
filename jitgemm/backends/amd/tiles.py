"""The AMD tile configurations. Each compiles to one binary for every shape, layout, bias and output type."""

from functools import cache, partial
from typing import Literal, NamedTuple

from jitgemm.problem.gemm import ScaleFormat
from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import get_target

WAVE_SIZE = 64


class Tile(NamedTuple):
    family: Literal["ck_row", "ck_block", "starter"]  # the last is the fallback kernel
    m: int
    n: int
    k: int
    mfma: int  # the M and N of one MFMA instruction
    waves_m: int
    waves_n: int
    pipeline: int = 3  # the version of CK's blockwise pipeline
    is_preshuffled: bool = False  # the layout of w that it reads

    @property
    def prefix(self) -> str:
        return self.family + self.layout_suffix

    @property
    def layout_suffix(self) -> str:
        return "_preshuffled" if self.is_preshuffled else ""

    @property
    def name(self) -> str:
        return f"{self.prefix}_{self.m}x{self.n}x{self.k}"

    @property
    def threads(self) -> int:
        return WAVE_SIZE * self.waves_m * self.waves_n

    @property
    def shared_bytes(self) -> int:
        """The mainloop's LDS size. A preshuffled w bypasses LDS, and pipeline v3 then double-buffers x."""
        if self.is_preshuffled:
            return self.m * self.k * (2 if self.pipeline == 3 else 1)
        return (self.m + self.n) * self.k

    @property
    def waves_per_simd(self) -> int:
        """The occupancy for register allocation: 2, unless the accumulators would use half of a wave's registers."""
        return 2 if self.m * self.n // self.threads < 128 else 1

    @property
    def is_batch_invariant(self) -> bool:
        """CK assigns K to MFMA lanes by MFMA size, K tile and pipeline, so only tiles equal in all three sum in the
        same order. This is the only such class with both small and large tiles. A preshuffled weight's layout fixes
        the assignment, so all of its CK tiles sum in one order.
        """
        return (self.is_preshuffled and self.family != "starter") or (self.mfma, self.k, self.pipeline) == (32, 128, 3)

    @cache  # noqa: B019  (tiles live as long as the process)
    def get_kernel(self, target: str) -> KernelSpec:
        # Such a workgroup is the only one on its compute unit, so a lower register limit would only cause spills.
        fills_lds = self.shared_bytes >= get_target(target).shared_bytes_per_compute_unit
        constants = {
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "THREADS": self.threads,
            "WAVES_PER_SIMD": 1 if fills_lds else self.waves_per_simd,
            "MFMA": self.mfma,
            "REPEATS_M": self.m // (self.mfma * self.waves_m),
            "REPEATS_N": self.n // (self.mfma * self.waves_n),
            "PIPELINE": self.pipeline,
        }
        template = f"amd/{'fallback' if self.family == 'starter' else self.family}{self.layout_suffix}.hip"
        return KernelSpec(target, self.name, template, tuple(constants.items()))


ROW_TILES = (
    Tile("ck_row", m=16, n=32, k=512, mfma=16, waves_m=1, waves_n=2),
    Tile("ck_row", m=16, n=64, k=512, mfma=16, waves_m=1, waves_n=4),
    Tile("ck_row", m=32, n=64, k=512, mfma=16, waves_m=2, waves_n=2),
    Tile("ck_row", m=64, n=64, k=128, mfma=32, waves_m=2, waves_n=2),
    Tile("ck_row", m=64, n=64, k=512, mfma=32, waves_m=2, waves_n=2),
    Tile("ck_row", m=64, n=128, k=256, mfma=32, waves_m=2, waves_n=2),
    Tile("ck_row", m=128, n=128, k=128, mfma=32, waves_m=2, waves_n=2),
    # With 16×16 MFMAs, clang 21 moved these tiles' accumulators between registers in the mainloop.
    Tile("ck_row", m=224, n=256, k=128, mfma=32, waves_m=1, waves_n=4),
    Tile("ck_row", m=256, n=160, k=128, mfma=32, waves_m=4, waves_n=1),
    Tile("ck_row", m=256, n=224, k=128, mfma=32, waves_m=4, waves_n=1),
)

BLOCK_TILES = (
    Tile("ck_block", m=16, n=64, k=256, mfma=16, waves_m=1, waves_n=4, pipeline=1),
    Tile("ck_block", m=32, n=64, k=256, mfma=16, waves_m=2, waves_n=2, pipeline=1),
    Tile("ck_block", m=64, n=64, k=256, mfma=32, waves_m=2, waves_n=2, pipeline=1),
    Tile("ck_block", m=64, n=128, k=128, mfma=32, waves_m=2, waves_n=2),
    # With 32×32 MFMAs, clang 21 spilled in this tile's loop on gfx942.
    Tile("ck_block", m=128, n=128, k=128, mfma=16, waves_m=2, waves_n=2),
)

# The layout requires 16×16 MFMAs. Each wave loads its own columns of w, so the waves divide only N.
_make_preshuffled_tile = partial(Tile, mfma=16, waves_m=1, waves_n=4, is_preshuffled=True)

PRESHUFFLED_ROW_TILES = (
    _make_preshuffled_tile("ck_row", m=16, n=32, k=512, waves_n=2, pipeline=1),
    _make_preshuffled_tile("ck_row", m=64, n=64, k=256),
    _make_preshuffled_tile("ck_row", m=128, n=128, k=128),
    _make_preshuffled_tile("ck_row", m=128, n=128, k=256),
)

PRESHUFFLED_BLOCK_TILES = (
    _make_preshuffled_tile("ck_block", m=16, n=64, k=256, pipeline=1),
    _make_preshuffled_tile("ck_block", m=64, n=64, k=256, pipeline=1),
    _make_preshuffled_tile("ck_block", m=64, n=128, k=128, pipeline=1),
    _make_preshuffled_tile("ck_block", m=64, n=256, k=128, pipeline=1),
)

TILES = {  # by scale format and `is_preshuffled`
    (ScaleFormat.ROW, False): ROW_TILES,
    (ScaleFormat.BLOCK, False): BLOCK_TILES,
    (ScaleFormat.ROW, True): PRESHUFFLED_ROW_TILES,
    (ScaleFormat.BLOCK, True): PRESHUFFLED_BLOCK_TILES,
}
CK_TILES = (*ROW_TILES, *BLOCK_TILES, *PRESHUFFLED_ROW_TILES, *PRESHUFFLED_BLOCK_TILES)

FALLBACK_TILE = Tile("starter", m=64, n=64, k=128, mfma=16, waves_m=2, waves_n=2)
PRESHUFFLED_FALLBACK_TILE = FALLBACK_TILE._replace(is_preshuffled=True)

# Users' bans and tuning results may name these. 256×256 accumulators fill the AGPRs, and clang 22 and 23 spill.
REMOVED_TILE_NAMES = frozenset({"ck_row_256x256x128"})
