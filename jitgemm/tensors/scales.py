"""Infers a scale's granularity from its shape."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind, ceil_div, get_scale_shape
from jitgemm.tensors.formats import check_scale

ScaleLike = torch.Tensor | float


class ScaleGranularity(NamedTuple):
    """One interpretation of a scale tensor: `matrix_count` consecutive matrices of scales of `kind`."""

    kind: ScaleKind
    matrix_count: int = 1


def get_quantized_scale_shape(kind: ScaleKind, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of `quantize`'s scales for a tensor of `shape`. A block never spans two matrices."""
    *leading, k = shape
    height, width = get_scale_shape(kind, leading[-1] if leading else 1, k)
    if kind == "tensor":
        return ()
    return (*leading[:-1], height, width) if kind == "block" else (*leading, width)


def infer_scale_granularities(
    name: str, scale: ScaleLike, shape: Sequence[int], stacked: bool = False
) -> list[ScaleGranularity]:
    """Return each granularity that matches an operand of `shape`. A `stacked` one is [G, R, K], scaled per matrix."""
    check_scale(name, scale)
    if not isinstance(scale, torch.Tensor):
        return [ScaleGranularity("tensor")]
    candidates = _list_stacked_scale_shapes(shape) if stacked else _list_scale_shapes(shape)
    matches = [granularity for granularity, shapes in candidates if tuple(scale.shape) in shapes]
    if scale.numel() == 1:
        matches.insert(0, ScaleGranularity("tensor"))
    if not matches:
        choices = ", ".join(
            f"{list(shapes[0])} (per {granularity.kind})" for granularity, shapes in candidates[: 4 if stacked else 3]
        )
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, which matches no granularity of an operand "
            f"of shape {list(shape)}; use one value, {choices}"
        )
    return matches


def is_scaled_along_k(w: torch.Tensor, w_scale: ScaleLike) -> bool:
    """Whether `w_scale` is per group or per block."""
    return infer_scale_granularities("w_scale", w_scale, w.shape, stacked=w.dim() == 3)[0].kind in ("group", "block")


def check_unambiguous(name: str, scale: ScaleLike, operand_name: str, shape: Sequence[int]) -> None:
    """Reject a scale whose shape matches two granularities that give different results.

    Only the block scales of a flattened [B, S, K] operand are ambiguous; other equal shapes give equal results.
    """
    if len(shape) != 3 or not isinstance(scale, torch.Tensor) or scale.numel() <= 1:
        return
    matrix_count, row_count, k = shape
    if scale.shape != get_scale_shape("block", matrix_count * row_count, k):
        return
    is_per_row = scale.shape == (matrix_count, row_count)
    if is_per_row or (scale.shape == (matrix_count, 1) and row_count != SCALE_BLOCK):
        replacement = f"{name}[..., None]" if is_per_row else f"{name}[..., None].expand(-1, {row_count}, 1)"
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, which for {operand_name} of {list(shape)} is ambiguous between "
            f"per-{'row' if is_per_row else 'matrix'} scales and per-block scales of the flattened rows; "
            f"pass {replacement} for the first, or flatten {operand_name} to two dimensions for the second"
        )


def select_supported_pair(
    x_granularities: list[ScaleGranularity], w_granularities: list[ScaleGranularity], k: int
) -> tuple[ScaleGranularity, ScaleGranularity]:
    for w in w_granularities:
        for x in x_granularities:
            if k <= SCALE_BLOCK or (x.kind in ("group", "block"), w.kind) in _SUPPORTED_PAIRS:
                return x, w
    if w_granularities[0].kind == "group":
        raise ValueError('w_scale is per 1×128 group, which only x_scale may be; quantize w with per="block" or "row"')
    raise ValueError(
        f"x_scale is per {x_granularities[0].kind} and w_scale per {w_granularities[0].kind}. "
        "Per-tensor and per-row scales combine in any pair; "
        'a per-block w_scale needs x quantized with per="group" or per="block"'
    )


# Whether x's scale varies along K, and w's kind.
_SUPPORTED_PAIRS = {(False, "tensor"), (False, "row"), (True, "block")}


def view_scale_as_batch(
    scale: torch.Tensor, granularity: ScaleGranularity, matrix_count: int, row_count: int, k: int
) -> tuple[torch.Tensor, ScaleKind]:
    """Reshape `scale` to [matrix_count, height, width], as a view where possible. Also return its resulting kind."""
    if granularity.kind == "tensor":
        return scale.reshape(granularity.matrix_count, 1, 1).expand(matrix_count, 1, 1), "tensor"
    if granularity.kind == "block" and granularity.matrix_count != matrix_count:
        rows_per_matrix = row_count // max(granularity.matrix_count, 1)
        block_scales = scale.reshape(granularity.matrix_count, *get_scale_shape("block", rows_per_matrix, k))
        group_scales = expand_block_rows(block_scales, rows_per_matrix)
        return group_scales.reshape(1, *get_scale_shape("group", row_count, k)), "group"
    return scale.reshape(matrix_count, *get_scale_shape(granularity.kind, row_count, k)), granularity.kind


def expand_block_rows(block_scales: torch.Tensor, row_count: int) -> torch.Tensor:
    """Expand block scales [G, block_count, width] to fp32 group scales [G, row_count, width]."""
    return block_scales.float().repeat_interleave(SCALE_BLOCK, dim=1)[:, :row_count]


def _list_scale_shapes(shape: Sequence[int]) -> list[tuple[ScaleGranularity, list[tuple[int, ...]]]]:
    *leading, k = shape
    row_count, k_blocks = math.prod(leading), ceil_div(k, SCALE_BLOCK)
    return [
        (ScaleGranularity("row"), [(*leading, 1), tuple(leading), (row_count, 1), (row_count,)]),
        (ScaleGranularity("group"), [(*leading, k_blocks), (row_count, k_blocks)]),
        (ScaleGranularity("block"), [get_scale_shape("block", row_count, k)]),
        (ScaleGranularity("block", math.prod(leading[:-1])), [get_quantized_scale_shape("block", shape)]),
    ]


def _list_stacked_scale_shapes(shape: Sequence[int]) -> list[tuple[ScaleGranularity, list[tuple[int, ...]]]]:
    group_count, row_count, _ = shape
    return [
        (ScaleGranularity("row", group_count), [(group_count, row_count, 1), (group_count, row_count)]),
        (ScaleGranularity("group", group_count), [get_quantized_scale_shape("group", shape)]),
        (ScaleGranularity("block", group_count), [get_quantized_scale_shape("block", shape)]),
        (ScaleGranularity("tensor", group_count), [(group_count,), (group_count, 1), (group_count, 1, 1)]),
    ]
