"""The public operations. Each function's signature also defines its custom op; see `Operation`."""

import torch

from jitgemm.ops.gemm_api import BATCHED_GEMM as BATCHED_GEMM
from jitgemm.ops.gemm_api import GEMM as GEMM
from jitgemm.ops.gemm_api import GROUPED_GEMM as GROUPED_GEMM
from jitgemm.ops.gemm_api import batched_gemm as batched_gemm
from jitgemm.ops.gemm_api import gemm as gemm
from jitgemm.ops.gemm_api import grouped_gemm as grouped_gemm
from jitgemm.ops.linear import LinearArguments, check_linear_values, make_fake_linear_output, plan_linear
from jitgemm.ops.operation import Operation
from jitgemm.ops.quantize import (
    QuantizeArguments,
    check_quantize_values,
    check_scale_values,
    make_fake_quantize_output,
    plan_quantize,
    resolve_quantize_options,
)
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.moe import Activation
from jitgemm.runtime.guards import Arguments, BoundCall
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.moe import MoeArguments
from jitgemm.tensors.scales import ScaleLike

_QUANTIZE = Operation(
    "quantize",
    plan_quantize,
    QuantizeArguments,
    make_fake_quantize_output,
    resolve_quantize_options,
    check_quantize_values,
)
LINEAR = Operation("linear", plan_linear, LinearArguments, make_fake_linear_output, check_values=check_linear_values)


def _plan_moe(device_context: DeviceContext | None, arguments: Arguments, activation: Activation) -> BoundCall:
    from jitgemm.ops.moe import plan_moe  # deferred, because it would lengthen every process's first GEMM

    return plan_moe(device_context, arguments, activation)


_FUSED_MOE = Operation(
    "fused_moe", _plan_moe, MoeArguments, lambda arguments, _: arguments.x.new_empty(arguments.x.shape)
)


def quantize(
    x: torch.Tensor,
    per: ScaleKind = "row",
    *,
    scale: ScaleLike | None = None,
    scale_ub: ScaleLike | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return FP8 values and their fp32 scales, one per "tensor", "row", "group" (1×128) or "block" (128×128).

    `scale` sets static scales, and `scale_ub` bounds the amax that dynamic scales are computed from. `dtype` is the
    device's FP8 format by default.
    """
    return quantize_to_limit(x, scale, scale_ub, per, dtype, False)


@_QUANTIZE.declare_signature
def quantize_to_limit(
    x: torch.Tensor,
    scale: ScaleLike | None,
    scale_ub: ScaleLike | None,
    per: ScaleKind,
    dtype: torch.dtype | None,
    full_range: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize`, which with `full_range` scales to the format's maximum: 240 for e4m3fnuz, as FBGEMM does."""
    if scale is not None or scale_ub is not None:
        check_scale_values("scale", scale, scale_ub)
    if type(x) is torch.nn.Parameter:
        x = x.detach()  # a quantized weight has no gradient; an autograd graph would retain the original
    return run_cached_plan(plan_quantize, (x, scale, scale_ub), (per, dtype, full_range), _QUANTIZE)


@LINEAR.declare_signature
def linear(
    x: torch.Tensor,
    w: torch.Tensor,
    w_scale: ScaleLike,
    *,
    bias: torch.Tensor | None = None,
    x_scale: ScaleLike | None = None,
    scale_ub: ScaleLike | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ (w·w_scale).T + bias` in FP8, for a bf16, fp16 or fp32 x. The result has x's dtype.

    x is quantized per group if w has block scales, and otherwise per row. `x_scale` sets a static scale.
    Only x and the bias have gradients.
    """
    if x_scale is not None or scale_ub is not None:
        check_scale_values("x_scale", x_scale, scale_ub)
    return run_cached_plan(plan_linear, (x, w, w_scale, bias, x_scale, scale_ub, out), (), LINEAR)


@_FUSED_MOE.declare_signature
def fused_moe(
    x: torch.Tensor,
    w_gate_up: torch.Tensor,
    w_down: torch.Tensor,
    gate_up_scale: ScaleLike,
    down_scale: ScaleLike,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: Activation = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A mixture-of-experts layer in FP8, for a bf16 or fp16 x of [T, H]. The result has x's shape and dtype.

    `w_gate_up` is [E, 2I, H] with the gate rows first, and `w_down` is [E, H, I]. `topk_weights` and `topk_ids` are
    [T, top_k]. `expert_map` maps a global expert id to a local one or to -1. An id that is out of range is ignored.
    """
    tensors = x, w_gate_up, w_down, gate_up_scale, down_scale, topk_weights, topk_ids
    return run_cached_plan(_plan_moe, (*tensors, gate_up_bias, down_bias, expert_map, out), (activation,), _FUSED_MOE)
