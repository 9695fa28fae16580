"""The experts of vLLM's modular MoE kernel, as one `fused_moe` call."""

from typing import Any, override

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
)

from jitgemm.ops.api import fused_moe
from jitgemm.ops.prepare import prepare
from jitgemm.plugins import support
from jitgemm.plugins.vllm.platform import apply_batch_invariance, find_platform_reason
from jitgemm.problem.moe import Activation

_ACTIVATIONS: dict[MoEActivation, Activation] = {
    MoEActivation.SILU: "silu",
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.SWIGLUOAI: "swigluoai_interleaved",
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: "swigluoai",
}
# The (limit, alpha, beta) that jitgemm implements, for the activations in which vLLM reads them from the config.
_ACTIVATION_CONSTANTS = {
    MoEActivation.SILU: (None, 1.0, 0.0),
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: (support.SWIGLU_LIMIT, support.SWIGLU_ALPHA, 1.0),
}
# fused_moe computes the input scales at each call, at the granularity that the weight's scales require.
_INPUT_KEYS = {
    kFp8StaticTensorSym: kFp8DynamicTokenSym,
    kFp8StaticChannelSym: kFp8DynamicTokenSym,
    kFp8Static128BlockSym: kFp8Dynamic128Sym,
}


def get_recorded_reason(layer: torch.nn.Module) -> str | None:
    return getattr(getattr(layer, "moe_config", None), "jitgemm_unsupported_reason", None)


def _find_config_reason(config: FusedMoEConfig, w_key: QuantKey | None, x_key: QuantKey | None) -> str | None:
    """Return a reason for the limits that vLLM's `_supports_*` methods cannot express."""
    if reason := find_platform_reason():
        return reason
    if w_key is None or x_key is None:
        return "the weight or the input is not quantized"
    has_block_scales = min(w_key.scale.group_shape) > 0
    if has_block_scales and (reason := support.find_block_shape_reason(w_key.scale.group_shape)):
        return f"{reason} (vLLM subdivides the blocks that tensor parallelism splits)"
    alpha = 1.0 if config.swiglu_alpha is None else config.swiglu_alpha
    constants = config.swiglu_limit, alpha, config.swiglu_beta or 0.0
    if constants != _ACTIVATION_CONSTANTS.get(config.activation, constants):
        return f"the {config.activation.value} activation has (limit, alpha, beta) = {constants}"
    sizes = config.experts_per_token, config.hidden_dim, config.intermediate_size_per_partition
    return support.find_experts_reason(config.in_dtype, config.num_local_experts, *sizes, has_block_scales)


class JitGemmExperts(FusedMoEExpertsModular):
    @staticmethod
    @override
    def is_supported_config(
        cls: Any,
        moe_config: FusedMoEConfig,
        weight_key: QuantKey | None,
        activation_key: QuantKey | None,
        activation_format: FusedMoEActivationFormat,
    ) -> tuple[bool, str | None]:
        reason = _find_config_reason(moe_config, weight_key, activation_key)
        if reason is None:
            _, reason = FusedMoEExpertsModular.is_supported_config(
                cls, moe_config, weight_key, activation_key, activation_format
            )
        moe_config.jitgemm_unsupported_reason = reason
        return reason is None, reason

    @staticmethod
    @override
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    @override
    def executed_activation_key(weight_key: QuantKey | None, activation_key: QuantKey | None) -> QuantKey | None:
        return _INPUT_KEYS.get(weight_key, activation_key)

    @staticmethod
    @override
    def _supports_current_device() -> bool:
        return find_platform_reason() is None

    @staticmethod
    @override
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    @override
    def _supports_quant_scheme(weight_key: QuantKey | None, activation_key: QuantKey | None) -> bool:
        return (weight_key, activation_key) in _INPUT_KEYS.items()

    @staticmethod
    @override
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    @override
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        # Most other all-to-all backends quantize the tokens before they send them.
        return not moe_parallel_config.use_all2all_kernels or moe_parallel_config.use_ag_rs_all2all_kernels

    @staticmethod
    @override
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    @override
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def load_kernels(self, layer: Any) -> None:
        apply_batch_invariance()
        prepare(layer.w13_weight, self.w1_scale, mode="moe")

    @override
    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: MoEActivation,
    ) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        return (0,), (0,), (M, K)

    @override
    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    @override
    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has multiplied hidden_states by the weights
            topk_weights = torch.ones_like(topk_weights)
        fused_moe(
            hidden_states,
            w1,
            w2,
            self.w1_scale,
            self.w2_scale,
            topk_weights,
            topk_ids,
            activation=_ACTIVATIONS[activation],
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            expert_map=expert_map,
            out=output,
        )
