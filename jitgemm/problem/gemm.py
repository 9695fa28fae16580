"""The sizes, layouts and dtypes of a GEMM, independent of tensors."""

from enum import IntEnum, StrEnum
from typing import Literal, NamedTuple

ScaleKind = Literal["tensor", "row", "group", "block"]
Mode = Literal["dense", "batched", "grouped"]
WeightLayout = Literal["plain", "preshuffled"]

SCALE_BLOCK = 128  # a group is 1×128 and a block 128×128
VECTOR_BYTES = 16  # the widest load or store, and therefore the largest alignment that matters
PRESHUFFLE_BLOCK = 16  # a preshuffled weight consists of contiguous 16×16 blocks
FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

MAX_M = 2**30
MAX_N = 2**24
MAX_K = 2**20
MAX_OUTPUT_ELEMENTS = 2**38
MAX_GROUPS = 2**15
MAX_STACKED_ROWS = 2**30  # groups × N; each group may add a row of tiles, and tile indices have 31 bits


class ScaleFormat(StrEnum):
    """Where a kernel applies the scales. Each format has its own binaries; the values appear in stored tuning keys."""

    ROW = "row"  # constant along K, so applied in the epilogue; includes per-tensor scales
    BLOCK = "block"  # one per 128 of K, so applied in the mainloop


class Quantization(IntEnum):
    """How a GEMM kernel quantizes x: per group with block scales, and otherwise per row.

    Except for NONE, x has the output's 16-bit dtype, and `GemmProblem.x` is its layout.
    """

    NONE = 0  # x is FP8
    DYNAMIC = 1  # the kernel computes the scales, and the x_scale operand is `scale_ub`
    STATIC = 2  # the x_scale operand holds the scales


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Layout(NamedTuple):
    """The memory layout of a matrix or a batch of matrices. Strides are in elements."""

    row_stride: int
    column_stride: int = 1
    group_stride: int = 0
    alignment: int = VECTOR_BYTES  # the largest power of two, up to 16, that divides its address
    is_preshuffled: bool = False  # see tensors/preshuffle.py; the strides are then those of the padded plain weight

    @staticmethod
    def make_packed(rows: int, columns: int, stacked: bool = False) -> "Layout":
        return Layout(columns, group_stride=rows * columns if stacked else 0)

    @staticmethod
    def make_preshuffled(rows: int, columns: int, stacked: bool = False) -> "Layout":
        padded_sizes = round_up(rows, PRESHUFFLE_BLOCK), round_up(columns, PRESHUFFLE_BLOCK)
        return Layout.make_packed(*padded_sizes, stacked)._replace(is_preshuffled=True)

    @property
    def weight_layout(self) -> WeightLayout:
        return "preshuffled" if self.is_preshuffled else "plain"


BROADCAST = Layout(0, 0)  # every index maps to the same element


class ScaleLayout(NamedTuple):
    """The kind and layout of an operand's scales. A broadcast axis has stride 0."""

    kind: ScaleKind
    layout: Layout = BROADCAST
    dtype: str = "float32"


def get_scale_shape(kind: ScaleKind, rows: int, k: int) -> tuple[int, int]:
    k_blocks = ceil_div(k, SCALE_BLOCK)
    shapes = {"tensor": (1, 1), "row": (rows, 1), "group": (rows, k_blocks)}
    return shapes.get(kind) or (ceil_div(rows, SCALE_BLOCK), k_blocks)


def make_packed_scale(kind: ScaleKind, rows: int, k: int, stacked: bool = False) -> ScaleLayout:
    """Return the layout of contiguous row-major scales for an operand of `rows`×`k`."""
    height, width = get_scale_shape(kind, rows, k)
    row_stride = 0 if kind == "tensor" else width
    return ScaleLayout(kind, Layout(row_stride, int(kind in ("group", "block")), height * width if stacked else 0))


class GemmProblem(NamedTuple):
    """out[m, n] = sum over k of (x[m, k]·x_scale) · (w[n, k]·w_scale), plus bias[n]. No size is zero.

    Batched: `groups` GEMMs of `m` rows each. Grouped: `m` rows in total, of which weight g multiplies the next
    `group_sizes[g]`. The group sizes are known only on the device.
    """

    m: int
    n: int
    k: int
    x: Layout
    w: Layout
    out: Layout
    x_scale: ScaleLayout
    w_scale: ScaleLayout
    out_dtype: str = "bfloat16"
    bias_dtype: str | None = None
    bias: Layout = BROADCAST  # one row
    mode: Mode = "dense"
    groups: int = 1
    group_sizes_bytes: int = 4  # int32 or int64, contiguous
    # Set by planner/fusion.py, only for an instance that `has_fused_kernel`.
    quantization: Quantization = Quantization.NONE
    # Batched, with only `group_sizes[g]` rows in matrix g. It does not affect selection, so a warmed cache covers it.
    is_masked: bool = False
    # Set by the planner: only instances and launch arguments that give a row the same bits at every M are supported.
    batch_invariant: bool = False

    @property
    def label(self) -> str:
        suffix = "" if self.mode == "dense" else f" ({self.mode} by {self.groups})"
        return f"{self.m}×{self.n}×{self.k}{suffix}"

    @property
    def scale_format(self) -> ScaleFormat:
        """Up to K = 128 no scale varies along K, so the row format supports every scale kind."""
        return ScaleFormat.BLOCK if self.w_scale.kind == "block" and self.k > SCALE_BLOCK else ScaleFormat.ROW


def make_packed_problem(
    m: int,
    n: int,
    k: int,
    x_scale: ScaleKind = "row",
    w_scale: ScaleKind = "row",
    *,
    out_dtype: str = "bfloat16",
    bias_dtype: str | None = None,
    mode: Mode = "dense",
    groups: int = 1,
    weight_layout: WeightLayout = "plain",
) -> GemmProblem:
    """Return the problem for contiguous, aligned tensors of these sizes."""
    check_limits(m, n, k, groups)
    batched, stacked = mode == "batched", mode != "dense"
    return GemmProblem(
        m,
        n,
        k,
        x=Layout.make_packed(m, k, batched),
        w=(Layout.make_preshuffled if weight_layout == "preshuffled" else Layout.make_packed)(n, k, stacked),
        out=Layout.make_packed(m, n, batched),
        x_scale=make_packed_scale(x_scale, m, k, batched),
        w_scale=make_packed_scale(w_scale, n, k, stacked),
        out_dtype=out_dtype,
        bias_dtype=bias_dtype,
        bias=Layout(0, int(bias_dtype is not None)),
        mode=mode,
        groups=groups,
    )


def check_limits(m: int, n: int, k: int, groups: int = 1) -> None:
    sizes = (("M", m, MAX_M), ("N", n, MAX_N), ("K", k, MAX_K), ("the group count", groups, MAX_GROUPS))
    element_counts = (("M×N", m * n, MAX_OUTPUT_ELEMENTS), ("the group count × N", groups * n, MAX_STACKED_ROWS))
    for name, size, limit in (*sizes, *element_counts):
        if size > limit:
            raise ValueError(f"{name} is {size:,}, above jitgemm's limit of {limit:,}; split the GEMM")
