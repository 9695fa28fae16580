"""The stacked experts of a mixture-of-experts layer, in FP8."""

import copy
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor

from jitgemm.nn.linear import cast_for_autocast
from jitgemm.nn.quantized_module import QuantizedModule
from jitgemm.nn.weight_scales import infer_scale_layout
from jitgemm.ops.api import fused_moe, grouped_gemm, quantize
from jitgemm.ops.gradients import compute_input_gradient, multiply_groups, reject_gradient
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.moe import MAX_EXPERTS, Activation
from jitgemm.tensors.moe_reference import apply_activation


def get_expert_weight_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the weight names of a module with Transformers' experts interface, and none for any other."""
    if not (hasattr(module, "has_gate") and hasattr(module, "_apply_gate")):
        return ()
    return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")


class Experts(QuantizedModule):
    """Replaces a Transformers experts module, with the same parameter names and shapes. `convert` creates it.

    A weight is [E, N, K], or [E, K, N] if `is_transposed`. K is its contiguous axis in both cases.
    Inference runs on `fused_moe`. Gradients, fp32 inputs and other activations use two grouped GEMMs instead.
    """

    def __init__(self, source: Any, weights: dict[str, tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        """`weights` has the e4m3fn data and the scale of each weight of `source`, in the order of their use."""
        super().__init__()
        self.weight_names, self.is_transposed = tuple(weights), getattr(source, "is_transposed", False)
        for name, (data, scale) in weights.items():
            self.set_weight(name, data, scale, dtype)
            self.share_parameter(f"{name}_bias", getattr(source, f"{name}_bias", None))
        self.num_experts, self.scales = len(data), infer_scale_layout(scale, data.shape)[0]
        self.activation = _Activation(source)
        self.fused_activation = _identify_activation(self.activation) if len(data) <= MAX_EXPERTS else None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` is [T, H], and the others are [T, top_k]. An index that is out of range is ignored."""
        x = cast_for_autocast(hidden_states)
        output = self._run_fused_moe(x, top_k_index, top_k_weights)
        return (self._compute_output(x, top_k_index, top_k_weights) if output is None else output).to(
            hidden_states.dtype
        )

    def _run_fused_moe(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
        """Return None if `fused_moe` does not apply."""
        if self.fused_activation is None or x.dtype not in (torch.bfloat16, torch.float16):
            return None
        gate_up, down = map(self._get_row_major_operands, self.weight_names)
        if gate_up is None or down is None:
            return None
        gate_up_bias, down_bias = (getattr(self, f"{name}_bias") for name in self.weight_names)
        inputs = (x, top_k_weights, gate_up[1], down[1], gate_up_bias, down_bias)
        if torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in inputs):
            return None
        return fused_moe(
            x,
            gate_up[0],
            down[0],
            gate_up[1],
            down[1],
            top_k_weights,
            top_k_index,
            activation=self.fused_activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
        )

    def _get_row_major_operands(self, name: str) -> tuple[Tensor, Tensor] | None:
        """`get_operands`, with the weight as [E, N, K]."""
        operands = self.get_operands(name)
        return (operands[0].mT, operands[1].mT) if operands is not None and self.is_transposed else operands

    def _compute_output(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (token_count, top_k), expert_count = top_k_index.shape, self.num_experts
        expert_ids = top_k_index.flatten().long()
        # Invalid ids sort last, past the sum of the group sizes, where a grouped GEMM writes zeros.
        expert_ids = expert_ids.masked_fill((expert_ids < 0) | (expert_ids > expert_count), expert_count)
        order = expert_ids.argsort(stable=True)
        counts = expert_ids.new_zeros(expert_count + 1).scatter_add(0, expert_ids, torch.ones_like(expert_ids))

        up_name, down_name = self.weight_names
        hidden = self.activation(self._apply_projection(up_name, x[order // top_k], counts[:-1]))
        rows = self._apply_projection(down_name, hidden.to(x.dtype), counts[:-1])

        rows = torch.empty_like(rows).index_copy(0, order, rows).view(token_count, top_k, rows.shape[-1])
        return (rows * top_k_weights.unsqueeze(-1)).sum(1)

    def _apply_projection(self, name: str, x: Tensor, group_sizes: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias")
        if (operands := self._get_row_major_operands(name)) is None:
            weight = getattr(self, name).to(x.dtype)
            result = multiply_groups(x, weight if self.is_transposed else weight.mT, group_sizes)
            return result if bias is None else result + _get_group_membership(x, group_sizes) @ bias.to(x.dtype)
        data, scale = operands
        if torch.is_grad_enabled():
            return _GroupedLinear.apply(x, data, scale, bias, group_sizes)
        return _GroupedLinear.forward(x, data, scale, bias, group_sizes)

    def jitgemm_shapes(self) -> Iterator[tuple[int, int, ScaleKind, str, int]]:
        """Yield N, K, the kind of scales, the mode and the group count of each weight, for `warm`."""
        for name in self.weight_names:
            weight = getattr(self, name)
            n, k = weight.shape[:0:-1] if self.is_transposed else weight.shape[1:]
            yield n, k, infer_scale_layout(weight.scale, weight.shape)[0], "grouped", self.num_experts
        if self.fused_activation is not None:
            yield k, n, self.scales, "moe", self.num_experts  # the down projection's K is the inner size

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={list(getattr(self, name).shape)}" for name in self.weight_names)
        return f"{shapes}, scales={self.scales!r}"


class _Activation:
    """The source module's own activation function, on a copy of that module with no parameters."""

    def __init__(self, source: Any) -> None:
        self.module = copy.copy(source)
        self.module._parameters = {}
        for name in ("forward", "_old_forward", "_hf_hook"):  # these refer to the source, and so to its weights
            vars(self.module).pop(name, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module._apply_gate(x) if self.module.has_gate else self.module.act_fn(x)


def _identify_activation(activation: _Activation) -> Activation | None:
    """Return the activation of `fused_moe` that computes the same values, if any.

    Models override `_apply_gate` and set clamp limits in many ways, so it is evaluated instead of inspected.
    """
    if not activation.module.has_gate or any(True for _ in activation.module.parameters()):
        return None
    magnitudes = torch.logspace(-2, 5, 128, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    gate_up = torch.stack([values.roll(37 * shift) for shift in range(8)], dim=1)
    try:
        expected = activation(gate_up)
    except (RuntimeError, ValueError, IndexError):  # it depends on the layer's width
        return None
    if expected.shape != (len(gate_up), gate_up.shape[1] // 2):
        return None
    errors = {
        name: ((apply_activation(name, gate_up) - expected).abs() / (expected.abs() + 0.1)).max().item()
        for name in get_args(Activation)
    }
    nearest_name = min(errors, key=errors.__getitem__)
    return nearest_name if errors[nearest_name] < 1e-3 else None


class _GroupedLinear(torch.autograd.Function):
    """Quantizes x, then runs a grouped GEMM. Saves only the FP8 weight for the backward pass."""

    @staticmethod
    def forward(x: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor | None, group_sizes: Tensor) -> Tensor:
        is_block_scaled = infer_scale_layout(w_scale, w.shape)[0] == "block"
        q, x_scale = quantize(x, "group" if is_block_scaled else "row", dtype=w.dtype)
        return grouped_gemm(q, w, x_scale, w_scale, group_sizes, bias=bias, out_dtype=x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, w, w_scale, _, group_sizes = inputs
        ctx.save_for_backward(w, w_scale, group_sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        w, w_scale, group_sizes = ctx.saved_tensors
        needs_x, _, needs_scale, needs_bias, _ = ctx.needs_input_grad
        return (
            compute_input_gradient(gradient, w, w_scale, group_sizes) if needs_x else None,
            None,
            reject_gradient(gradient, w_scale.shape, w_scale.dtype) if needs_scale else None,
            _get_group_membership(gradient, group_sizes).T @ gradient if needs_bias else None,
            None,
        )


def _get_group_membership(rows: Tensor, group_sizes: Tensor) -> Tensor:
    """Return a [M, G] matrix in the dtype of `rows` that is 1 where a row belongs to a group."""
    ends, indices = group_sizes.cumsum(0), torch.arange(rows.shape[0], device=rows.device).unsqueeze(1)
    return ((indices >= ends - group_sizes) & (indices < ends)).to(rows.dtype)
