"""Backward passes over a frozen FP8 weight.

Quantization of the input counts as the identity (a straight-through estimator). The weight is dequantized inside a
custom op, so that a compiler cannot move that to the forward pass and keep a 16-bit copy.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitgemm.errors import JitGemmError
from jitgemm.ops.conversions import dequantize
from jitgemm.tensors.torch_internals import is_any_autocast_enabled

_GROUPED_MM_ALIGNMENT = 16  # in bytes, of each row


def raise_gradient_error() -> Tensor:
    raise JitGemmError(
        "jitgemm has backward-mode gradients only for the input and bias of linear and of its layers; FP8 weights, "
        "scales and other operations are for inference. Freeze those tensors, or run under torch.no_grad()"
    )


@torch.library.custom_op("jitgemm::gradient", mutates_args=())
def reject_gradient(upstream: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Raises only when it runs: torch.compile traces the backward pass even if it is never called."""
    return raise_gradient_error()


def multiply_by_weight(upstream: Tensor, w: Tensor, w_scale: Tensor, group_sizes: Tensor | None) -> Tensor:
    """For w of [N, K], or of [G, N, K] with `group_sizes`."""
    weight = dequantize(w, w_scale, upstream.dtype)
    with torch.autocast(upstream.device.type, enabled=False) if is_any_autocast_enabled() else nullcontext():
        return (
            upstream @ weight if group_sizes is None else multiply_groups(upstream, weight, group_sizes)
        ).contiguous()


compute_input_gradient = torch.library.custom_op("jitgemm::input_gradient", multiply_by_weight, mutates_args=())
reject_gradient.register_fake(lambda upstream, shape, dtype: upstream.new_empty(shape, dtype=dtype))
compute_input_gradient.register_fake(lambda upstream, w, *_: upstream.new_empty((*upstream.shape[:-1], w.shape[-1])))


def multiply_groups(x: Tensor, matrices: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiply the next `group_sizes[g]` rows of x [M, K] by `matrices[g]` [K, N], unquantized; other rows are 0."""
    ends = group_sizes.cumsum(0, dtype=torch.int32)
    if x.numel() and all(size * x.element_size() % _GROUPED_MM_ALIGNMENT == 0 for size in matrices.shape[1:]):
        is_unused = torch.arange(len(x), device=x.device).unsqueeze(1) >= ends[-1]
        # grouped_mm leaves those rows uninitialized, in its result and in the gradient of x.
        return F.grouped_mm(x.masked_fill(is_unused, 0), matrices, offs=ends).masked_fill(is_unused, 0)
    *groups, unused_rows = x.tensor_split(ends.tolist())
    group_results = [rows @ matrix for rows, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*group_results, x.new_zeros(len(unused_rows), matrices.shape[-1])])


def sum_bias_gradient(upstream: Tensor) -> Tensor:
    """Sum over all leading axes in fp32. It avoids `flatten`, which vectorized Jacobians do not support."""
    return upstream.unsqueeze(0).sum(tuple(range(upstream.dim())), dtype=torch.float32)


def register_backward(name: str, library: torch.library.Library) -> None:
    is_linear = name == "linear"
    torch.library.register_autograd(
        f"jitgemm::{name}",
        _compute_linear_gradients if is_linear else _reject_gradients,
        setup_context=_save_linear_context if is_linear else _save_input_metadata,
        lib=library,
    )


def _save_input_metadata(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.input_metadata = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in inputs]


def _reject_gradients(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.input_metadata, ctx.needs_input_grad, strict=False)
    return tuple(reject_gradient(upstream[0], *metadata) if is_needed else None for metadata, is_needed in pairs)


def _save_linear_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save_input_metadata(ctx, inputs, output)
    _, w, w_scale, w_scale_value = inputs[:4]
    if w_scale is None:
        w_scale = w.new_full((), w_scale_value, dtype=torch.float32)
    if w.is_inference() or w_scale.is_inference():  # these have no version to check, and torch cannot save them
        ctx.inference_tensors = w, w_scale
    else:
        ctx.save_for_backward(w, w_scale)


def _compute_linear_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    def compute_gradient(index: int) -> Tensor:
        shape, dtype = ctx.input_metadata[index]
        if index == 0:  # x
            return compute_input_gradient(upstream, *(ctx.saved_tensors or ctx.inference_tensors), None)
        if index == 4:  # bias
            return sum_bias_gradient(upstream).to(dtype).reshape(shape)
        return reject_gradient(upstream, shape, dtype)

    return tuple(compute_gradient(index) if is_needed else None for index, is_needed in enumerate(ctx.needs_input_grad))
