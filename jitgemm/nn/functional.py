"""Drop-ins for `scaled_mm` and `scaled_grouped_mm` of `torch.nn.functional`."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import ScalingType, SwizzleType

from jitgemm.ops.adapters import AdaptedOperation
from jitgemm.ops.api import GEMM, batched_gemm, grouped_gemm
from jitgemm.ops.scaled_mm import scaled_mm as scaled_mm_without_recipes
from jitgemm.problem.gemm import ScaleKind, round_up
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, check_tensor
from jitgemm.tensors.scales import get_quantized_scale_shape

__all__ = ["ScalingType", "SwizzleType", "scaled_grouped_mm", "scaled_mm"]

_NO_SWIZZLE = SwizzleType.NO_SWIZZLE


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: Any,
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Multiply `mat_a` [M, K] by `mat_b` [K, N].

    The recipes are TensorWise and RowWise in any pair, or BlockWise1x128 for `mat_a` with BlockWise128x128 for
    `mat_b`. `use_fast_accum` has no effect.
    """
    if (
        not is_dynamo_compiling()
        and (operation := _ADAPTED_GEMMS.get((id(scale_recipe_a), id(scale_recipe_b))))
        and (swizzle_a is None or swizzle_a is _NO_SWIZZLE)
        and (swizzle_b is None or swizzle_b is _NO_SWIZZLE)
        and contraction_dim == ()
        and output_dtype in FLOAT_DTYPES
        and isinstance(scale_a, Tensor)
        and isinstance(scale_b, Tensor)
    ):
        arguments = mat_a, mat_b, scale_a, scale_b, bias, None, None
        return run_cached_plan(operation.planner, arguments, (output_dtype,), operation)
    _check_operands(mat_a, mat_b, [(2, 2)], swizzle_a, swizzle_b, contraction_dim)
    x_scale, w_scale = _read_scales(mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b)
    return scaled_mm_without_recipes(mat_a, mat_b, x_scale, w_scale.t(), bias, out_dtype=output_dtype)


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: Any,
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """Multiply by each matrix of `mat_b` [G, K, N], with the recipes of `scaled_mm`.

    `mat_a` is [G, M, K], or [M, K] with `offs` holding the end row of each group. Rows past the last end are zeros.
    """
    _check_operands(mat_a, mat_b, [(2, 3), (3, 3)], swizzle_a, swizzle_b, contraction_dim)
    scales = _read_scales(mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b)
    if (offs is None) != (mat_a.dim() == 3):
        raise ValueError(f"offs is required for a 2-D mat_a and not allowed otherwise; mat_a is {list(mat_a.shape)}")
    if offs is None:
        return batched_gemm(mat_a, mat_b.mT, *scales, bias=bias, out_dtype=output_dtype)
    check_tensor("offs", offs, (torch.int32, torch.int64))
    if offs.shape != mat_b.shape[:1]:
        raise ValueError(f"offs has shape {list(offs.shape)}, but mat_b holds {mat_b.shape[0]} matrices")
    group_sizes = offs.diff(prepend=offs.new_zeros(1))
    return grouped_gemm(mat_a, mat_b.mT, *scales, group_sizes, bias=bias, out_dtype=output_dtype)


def _adapt_arguments(
    recipe_a: Any, recipe_b: Any, mat_a: Tensor, mat_b: Tensor, scale_a: Tensor, scale_b: Tensor, *others: Any
) -> Arguments:
    _check_operands(mat_a, mat_b, [(2, 2)], None, None, ())
    return mat_a, mat_b.t(), *_read_scales(mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b), *others


# Common calls check their recipes and create their views only when they are planned. The keys are identities, since
# hashing a member of these enums is slow.
_ADAPTED_GEMMS = {
    (id(recipe_a), id(recipe_b)): AdaptedOperation(GEMM, partial(_adapt_arguments, recipe_a, recipe_b))
    for recipe_a, recipe_b in (
        *product((ScalingType.TensorWise, ScalingType.RowWise), repeat=2),
        (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
    )
}


def _check_operands(
    mat_a: Tensor,
    mat_b: Tensor,
    supported_ranks: list[tuple[int, int]],
    swizzle_a: Any,
    swizzle_b: Any,
    contraction_dim: Sequence[int],
) -> None:
    check_tensor("mat_a", mat_a, FP8_DTYPES)
    check_tensor("mat_b", mat_b, FP8_DTYPES)
    if (mat_a.dim(), mat_b.dim()) not in supported_ranks or mat_a.shape[-1] != mat_b.shape[-2]:
        ranks = " or ".join(f"{a}-D by {b}-D" for a, b in supported_ranks)
        raise ValueError(
            f"mat_a is {list(mat_a.shape)} and mat_b is {list(mat_b.shape)}; they must be {ranks}, with the same K"
        )
    for name, swizzle in (("swizzle_a", swizzle_a), ("swizzle_b", swizzle_b)):
        if swizzle != [] and _unpack_single(name, swizzle) not in (None, SwizzleType.NO_SWIZZLE):
            raise ValueError(f"{name} is {swizzle}, but only unswizzled scales are supported")
    if tuple(contraction_dim) not in ((), (-1, -2), (mat_a.dim() - 1, mat_b.dim() - 2)):
        raise ValueError(f"contraction_dim is {contraction_dim}, but only mat_a's columns by mat_b's rows is supported")


def _unpack_single(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) != 1:
        raise ValueError(f"{name} has {len(value)} levels, but only one level of scaling is supported")
    return value[0]


def _read_scales(
    mat_a: Tensor, mat_b: Tensor, scale_a: Any, recipe_a: Any, scale_b: Any, recipe_b: Any
) -> tuple[Tensor, Tensor]:
    """Return the scales of `mat_a` and `mat_b.mT` in the shapes of `jitgemm.quantize`, which are unambiguous."""
    recipes = _unpack_single("scale_recipe_a", recipe_a), _unpack_single("scale_recipe_b", recipe_b)
    kinds: list[ScaleKind]
    if recipes == (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128):
        kinds = ["group", "block"]
    elif all(recipe in (ScalingType.TensorWise, ScalingType.RowWise) for recipe in recipes):
        kinds = ["row" if recipe == ScalingType.RowWise else "tensor" for recipe in recipes]
    else:
        raise ValueError(
            f"scale_recipe_a is {recipes[0]} and scale_recipe_b is {recipes[1]}; use TensorWise and RowWise in any "
            "pair, or BlockWise1x128 with BlockWise128x128"
        )
    return (
        _read_scale("scale_a", _unpack_single("scale_a", scale_a), kinds[0], mat_a.shape),
        _read_scale("scale_b", _unpack_single("scale_b", scale_b), kinds[1], mat_b.mT.shape),
    )


def _read_scale(name: str, scale: Any, kind: ScaleKind, operand_shape: Sequence[int]) -> Tensor:
    if not isinstance(scale, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(scale).__name__}")
    *stack, row_count, _ = operand_shape
    shape = get_quantized_scale_shape(kind, operand_shape)
    if kind == "tensor":
        accepted_shapes = [tuple(stack), (*stack, 1, 1), (), (1,), (1, 1)]
    elif kind == "row":
        accepted_shapes = [shape if name == "scale_a" else (*stack, 1, row_count), (*stack, row_count)]
    elif kind == "group":
        accepted_shapes = [shape]
    else:  # for cuBLAS, torch pads the count of K blocks to a multiple of 4
        accepted_shapes = [(*stack, count, shape[-2]) for count in (round_up(shape[-1], 4), shape[-1])]
    if tuple(scale.shape) not in accepted_shapes:
        raise ValueError(f"{name} has shape {list(scale.shape)}, but its recipe requires {list(accepted_shapes[0])}")
    if kind == "tensor":
        return scale.reshape(()) if scale.numel() == 1 else scale.reshape(*stack, 1, 1)
    return scale.mT.narrow(-1, 0, shape[-1]) if kind == "block" else scale.reshape(shape)
