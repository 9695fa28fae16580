"""An FP8 linear layer."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from jitgemm.nn import checkpoints, e4m3fnuz
from jitgemm.nn.quantized_module import QuantizedModule
from jitgemm.nn.quantized_weight import QuantizedWeight
from jitgemm.nn.weight_scales import check_scale_kind, infer_scale_layout
from jitgemm.ops import custom_ops  # noqa: F401  (registers the ops)
from jitgemm.ops.api import LINEAR
from jitgemm.ops.gradients import compute_input_gradient, multiply_by_weight, sum_bias_gradient
from jitgemm.ops.quantize import check_scale_values
from jitgemm.problem.gemm import ScaleKind
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.formats import FN, FNUZ
from jitgemm.tensors.scales import get_quantized_scale_shape
from jitgemm.tensors.torch_internals import (
    is_any_autocast_enabled,
    is_functorch_transform_active,
    is_instrumentation_active,
)

_IS_ROCM = bool(torch.version.hip)
_LINEAR_OP = torch.ops.jitgemm.linear.default


class Linear(QuantizedModule, torch.nn.Linear):
    """A `torch.nn.Linear` with a frozen FP8 weight. The result has the input's dtype, or autocast's.

    A new layer holds zeros: initialize it with `load_state_dict`, or use `convert`. `dtype` is the compute dtype.
    """

    weight_names = ("weight",)
    weight_scale: Parameter
    input_scale: Parameter | None  # a static scale for the input
    input_scale_ub: Parameter | None  # an upper bound on the amax that the input's scales are computed from
    _has_loaded_weight = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        scales: ScaleKind = "row",
    ) -> None:
        super().__init__()
        check_scale_kind(scales)
        self.in_features, self.out_features, self.scales = in_features, out_features, scales
        self._has_loaded_weight = False
        for name in ("weight", "weight_scale", "bias", "input_scale", "input_scale_ub"):
            self.register_parameter(name, None)
        shape = (out_features, in_features)
        scale = torch.ones(get_quantized_scale_shape(scales, shape), dtype=torch.float32, device=device)
        self.set_weight("weight", scale.new_zeros(shape, dtype=FN), scale, dtype or torch.get_default_dtype())
        if bias:
            self.set_frozen_parameter("bias", torch.zeros(out_features, dtype=dtype, device=device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weight = self._parameters.get("weight")
        if weight is not None and not isinstance(weight, QuantizedWeight):
            # Version 0.1 pickled a plain weight, with scales for the FP8 format of its device.
            data, scale = checkpoints.convert_to_e4m3fn(weight.detach(), self.weight_scale.detach())
            self.set_weight("weight", data, scale, torch.bfloat16 if self.bias is None else self.bias.dtype)
            if weight.dtype == FNUZ and self.input_scale is not None:
                self.set_frozen_parameter("input_scale", self.input_scale / 2)

    def forward(self, input: Tensor) -> Tensor:
        if is_any_autocast_enabled():
            input = cast_for_autocast(input)
        parameters = self._parameters  # Module.__getattr__ would cost as much as the launch
        weight = parameters.get("weight")
        if type(weight) is QuantizedWeight and not (is_grad_enabled() and weight.requires_grad):
            data, scale = weight.fp8_data, parameters["weight_scale"]
            if (_IS_ROCM or not data.is_cuda) and e4m3fnuz.requires_e4m3fnuz(data):
                data, scale = e4m3fnuz.view_as_e4m3fnuz(data, scale)
        elif operands := self.get_operands("weight"):
            data, scale = operands
        else:
            return F.linear(input, self.weight, self.bias)
        input_scale = parameters["input_scale"]
        if input_scale is not None and data.dtype == FNUZ:
            input_scale = input_scale * 2  # so that the same real values clip
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401  (the default is slow)
        upper_bound = parameters["input_scale_ub"]
        if is_dynamo_compiling():  # Dynamo adds guards for each function that it traces, and checks them at every call
            return _LINEAR_OP(input, data, scale, None, bias, input_scale, None, upper_bound, None)
        if input_scale is not None or upper_bound is not None:
            check_scale_values("x_scale", input_scale, upper_bound)
        arguments = input, data, scale, bias, input_scale, upper_bound, None
        if (
            is_grad_enabled()
            and type(input) is Tensor
            and (input.requires_grad or (bias is not None and bias.requires_grad))
            and _can_use_eager_autograd(arguments)
        ):
            return _apply_frozen_linear(input, bias, arguments)
        return run_cached_plan(LINEAR.planner, arguments, (), LINEAR)

    def jitgemm_shapes(self) -> Iterator[tuple[int, int, ScaleKind]]:
        """Yield N, K and the kind of scales, for `warm`."""
        yield self.out_features, self.in_features, infer_scale_layout(self.weight_scale, self.weight.shape)[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scales={self.scales!r}"

    def read_checkpoint(self, tensors: dict[str, Any], assign: bool) -> dict[str, Tensor]:
        result = super().read_checkpoint(tensors, assign)
        for name in result.keys() & checkpoints.ZERO_POINT_NAMES:
            checkpoints.check_zero_point(name, result.pop(name))
        if result.keys() >= {"input_scale", "activation_scale"}:
            raise ValueError("input_scale and activation_scale are names for the same tensor; keep one of them")
        for name in result.keys() & checkpoints.INPUT_SCALE_NAMES:
            result[checkpoints.INPUT_SCALE_NAMES[name]] = checkpoints.read_input_scale(name, result.pop(name))
        if "input_scale" in result:
            result.pop("input_scale_ub", None)  # it bounds only a dynamic scale
            if getattr(tensors.get("weight"), "dtype", None) == FNUZ:
                result["input_scale"] = result["input_scale"] / 2
        return result

    def allocate_parameters(self, tensors: dict[str, Tensor]) -> None:
        super().allocate_parameters(tensors)
        # A second weight starts a new checkpoint. Before the first, input scales may have loaded from an earlier shard.
        starts_checkpoint = "weight" in tensors and self._has_loaded_weight
        self._has_loaded_weight |= "weight" in tensors
        has_input_scale = bool(tensors.keys() & checkpoints.INPUT_SCALE_NAMES)
        for name in ("input_scale", "input_scale_ub"):
            if name in tensors and getattr(self, name) is None:
                self.set_frozen_parameter(name, torch.empty_like(tensors[name], device=self.weight.device))
            elif name not in tensors and (starts_checkpoint or has_input_scale):
                self.register_parameter(name, None)


class _FrozenLinear(torch.autograd.Function):
    """`linear` with gradients for x and the bias. It takes less host time than the custom op, which tracers need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, arguments: Arguments) -> Tensor:
        """`arguments` includes x and the bias. Autograd's time grows with the number of tensors that it is passed."""
        ctx.save_for_backward(*arguments[1:3])
        return run_cached_plan(LINEAR.planner, arguments, (), LINEAR)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        w, w_scale = ctx.saved_tensors
        needs_x, needs_bias, _ = ctx.needs_input_grad
        multiply = compute_input_gradient if is_compiling() else multiply_by_weight
        x_gradient = multiply(upstream, w, w_scale, None) if needs_x else None
        bias_gradient = sum_bias_gradient(upstream) if needs_bias else None
        return x_gradient, bias_gradient, None


# Skips the Python wrapper of `Function.apply`, which handles only functorch and `setup_context`.
_apply_frozen_linear = super(torch.autograd.Function, _FrozenLinear).apply


def _can_use_eager_autograd(arguments: Arguments) -> bool:
    _, w, w_scale, _, x_scale, scale_ub, _ = arguments
    if is_compiling() or is_instrumentation_active() or is_functorch_transform_active():
        return False
    return not (
        w.is_inference()
        or w_scale.is_inference()
        or w_scale.requires_grad
        or (x_scale is not None and x_scale.requires_grad)
        or (scale_ub is not None and scale_ub.requires_grad)
    )


def cast_for_autocast(input: Tensor) -> Tensor:
    device_type = input.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and input.is_floating_point():
        return input.to(torch.get_autocast_dtype(device_type))
    return input
