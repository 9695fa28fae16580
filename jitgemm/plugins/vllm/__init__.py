"""The vLLM adapter: kernel classes for vLLM's FP8 linear and MoE kernel selection."""

import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear as linear_registry
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.platforms import PlatformEnum, current_platform

from jitgemm.ops import custom_ops  # noqa: F401  (an engine may load a cached graph that names the ops)
from jitgemm.plugins import ENABLE_VARIABLE, PRESHUFFLE_VARIABLE, compatibility
from jitgemm.plugins.report import describe_layers
from jitgemm.plugins.vllm import experts, linear, preshuffle

logger = init_logger("vllm.plugins.jitgemm")  # vLLM attaches its handler to the "vllm" logger only

_LAYERS = "vllm.model_executor.layers"
_MEMBERS = {
    "vllm.envs": "environment_variables VLLM_BATCH_INVARIANT VLLM_RELOAD_MODE VLLM_STRICT_QUANT_SCHEME",
    "vllm.config:VllmConfig": "weight_transfer_config",
    "vllm.config:ParallelConfig": "enable_eplb",
    f"{_LAYERS}.fused_moe.config:FusedMoEQuantConfig": "is_block_quantized",
    "vllm.platforms.interface:Platform": "get_moe_backends fp8_dtype",
    "vllm.model_executor.kernels.linear": (
        "_POSSIBLE_FP8_KERNELS _POSSIBLE_FP8_BLOCK_KERNELS TritonFp8LinearKernel TritonFp8BlockLinearKernel "
        "fp8_scaled_mm_is_batch_invariant"
    ),
    "vllm.model_executor.kernels.linear.fp8.base:Fp8LinearLayerConfig": (
        "weight_quant_key activation_quant_key out_dtype"
    ),
    "vllm.model_executor.kernels.linear.fp8.block_base:FP8BlockParams": "weight block_scale block_scale_attr",
    f"{_LAYERS}.fused_moe.oracle.base:MoEKernelOracle": "select_oot_backend",
    f"{_LAYERS}.fused_moe.config:FusedMoEConfig": (
        "activation in_dtype num_local_experts experts_per_token hidden_dim intermediate_size_per_partition "
        "swiglu_limit swiglu_alpha swiglu_beta moe_backend"
    ),
    f"{_LAYERS}.fused_moe.config:FusedMoEParallelConfig": "use_all2all_kernels use_ag_rs_all2all_kernels",
    f"{_LAYERS}.fused_moe.modular_kernel:FusedMoEExperts": "w1_scale w2_scale w1_bias w2_bias",
}
_SIGNATURES = {
    "vllm.model_executor.model_loader.utils:finalize_model_weights": "model target_device",
    "vllm.model_executor.kernels.linear:choose_scaled_mm_linear_kernel": (
        "config possible_kernels compute_capability force_kernel quantization activation_quant_key"
    ),
    "vllm.model_executor.kernels.linear:_batch_invariant_fp8_kernel": "kernel config quantization",
    "vllm.model_executor.kernels.linear:_get_linear_backend": "quantization",
    "vllm.model_executor.kernels.linear:is_supported_and_can_implement_kernel": "kernel config compute_capability",
}


def find_mismatches() -> Iterator[str]:
    yield from compatibility.find_missing_members(_MEMBERS)
    yield from compatibility.find_changed_signatures(_SIGNATURES)
    for subclass in (linear.JitGemmLinearKernel, linear.JitGemmBlockLinearKernel, experts.JitGemmExperts):
        yield from compatibility.find_invalid_overrides(subclass)


@functools.cache
def register_adapter() -> None:
    # vLLM hashes these variables into its compile cache key, so a graph that was traced with its own kernels misses.
    envs.environment_variables[ENABLE_VARIABLE] = lambda: metadata.version("jitgemm")
    envs.environment_variables[PRESHUFFLE_VARIABLE] = lambda: preshuffle.has_preshuffled_weights

    # The public register_linear_kernel appends at the lowest priority, where a kernel is never selected.
    for platform in {PlatformEnum.CUDA, PlatformEnum.ROCM, current_platform._enum}:
        linear_registry._POSSIBLE_FP8_KERNELS.setdefault(platform, []).insert(0, linear.JitGemmLinearKernel)
        linear_registry._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(platform, []).insert(0, linear.JitGemmBlockLinearKernel)

    # In batch-invariant mode, vLLM forces its Triton kernels on ROCm. On any platform, it dequantizes a weight at each
    # call unless the layer's kernel is an instance of a class that it knows to be invariant.
    linear_registry._batch_invariant_fp8_kernel = _prefer_jitgemm(linear_registry._batch_invariant_fp8_kernel)
    linear_registry.TritonFp8LinearKernel.register(linear.JitGemmLinearKernel)

    get_platform_backends = current_platform.get_moe_backends
    type(current_platform).get_moe_backends = staticmethod(
        lambda: {"jitgemm": experts.JitGemmExperts, **get_platform_backends()}
    )
    loader_utils.finalize_model_weights = _add_layer_report(loader_utils.finalize_model_weights)


def _prefer_jitgemm(select_forced_kernel: Callable[..., type]) -> Callable[..., type]:
    @functools.wraps(select_forced_kernel)
    def select_kernel(kernel: type, config: Any, quantization: str) -> type:
        has_groups = config.activation_quant_key.scale.group_shape.is_per_group()
        candidate = linear.JitGemmBlockLinearKernel if has_groups else linear.JitGemmLinearKernel
        is_usable, _ = linear_registry.is_supported_and_can_implement_kernel(candidate, config, None)
        is_permitted = not envs.VLLM_STRICT_QUANT_SCHEME or (
            candidate.executed_activation_key(config.activation_quant_key) == config.activation_quant_key
        )
        if is_usable and is_permitted and linear_registry._get_linear_backend(quantization=quantization) == "auto":
            return candidate
        return select_forced_kernel(kernel, config, quantization)

    return select_kernel


def _add_layer_report(finalize_model_weights: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(finalize_model_weights)
    def finalize_and_report(model: torch.nn.Module, target_device: torch.device | None = None) -> None:
        # vLLM skips the kernels' own hooks for preprocessed weights and for some online quantization methods.
        kernels = {layer: kernel for layer in model.modules() if _runs_on_jitgemm(kernel := _find_kernel(layer))}
        preshuffle.preshuffle_layers(model, kernels)
        for layer, kernel in kernels.items():
            kernel.load_kernels(layer)
        finalize_model_weights(model, target_device)
        logger.info("%s", describe_layers(model, _get_unsupported_reason))

    return finalize_and_report


def _find_kernel(layer: torch.nn.Module) -> Any:
    """Return the layer's experts or FP8 linear kernel, which belongs to its quantization method or scheme."""
    for owner in linear.list_kernel_owners(layer):
        if (moe_kernel := getattr(owner, "moe_kernel", None)) is not None:
            return moe_kernel.fused_experts
        for value in vars(owner).values():
            if isinstance(value, linear.KERNEL_BASE_CLASSES):
                return value
    return None


def _runs_on_jitgemm(kernel: object) -> bool:
    return isinstance(kernel, (linear.JitGemmLinearKernel, linear.JitGemmBlockLinearKernel, experts.JitGemmExperts))


def _get_unsupported_reason(layer: torch.nn.Module) -> str | None:
    kernel = _find_kernel(layer)
    if _runs_on_jitgemm(kernel):
        return None
    if linear.is_batched_layer(layer):
        return "the model reads the weight in its own batched GEMM"
    if isinstance(kernel, linear.KERNEL_BASE_CLASSES):
        reason = linear.find_unsupported_reason(kernel.config)
    else:
        reason = experts.get_recorded_reason(layer)
    selected = type(kernel or getattr(layer, "quant_method", layer)).__name__
    return reason or f"the quantization method or vLLM's options selected {selected}"
