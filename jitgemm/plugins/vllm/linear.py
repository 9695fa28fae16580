"""FP8 linear kernels. vLLM quantizes the input, so that it can fuse that step into the preceding norm or activation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels import linear as linear_registry
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel, Fp8LinearLayerConfig
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8DynamicTensorSym,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from jitgemm.ops.adapters import AdaptedOperation
from jitgemm.ops.api import GEMM, gemm
from jitgemm.ops.prepare import prepare
from jitgemm.plugins import support
from jitgemm.plugins.vllm.platform import apply_batch_invariance, find_platform_reason
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import run_cached_plan
from jitgemm.tensors.formats import FLOAT_DTYPES

KERNEL_BASE_CLASSES = (Fp8LinearKernel, Fp8BlockLinearKernel)


def list_kernel_owners(layer: torch.nn.Module) -> list[object]:
    """Return the objects that may have the layer's kernel as an attribute."""
    owners = getattr(layer, "quant_method", None), getattr(layer, "scheme", None), layer
    return [owner for owner in owners if hasattr(owner, "__dict__")]


def is_batched_layer(layer: torch.nn.Module) -> bool:
    """Whether the model multiplies the weight itself, in a layout that vLLM's kernel creates (DeepSeek V4's wo_a).

    The model sets the attribute after vLLM has selected the kernel, so `can_implement` cannot reject the layer.
    """
    return getattr(layer, "is_bmm", False)


def find_unsupported_reason(config: Fp8LinearLayerConfig) -> str | None:
    if reason := find_platform_reason():
        return reason
    if config.out_dtype not in (None, *FLOAT_DTYPES):
        return f"the output is {config.out_dtype}"
    w_key, x_key = config.weight_quant_key, config.activation_quant_key
    if x_key is None:
        return "the input is not quantized"
    w_groups, x_groups = w_key.scale.group_shape, x_key.scale.group_shape
    if x_groups.is_per_group():
        reason = support.find_block_shape_reason(w_groups)
        is_supported = x_key == kFp8Dynamic128Sym
    else:
        is_supported = w_groups.is_per_tensor() or w_groups.is_per_channel() or w_groups.is_per_token()
    return reason or (None if is_supported else f"the weight is {w_key} and the input is {x_key}")


def _adapt_operands(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, *others: Any) -> Arguments:
    return A, B.t(), As.reshape(As.numel()), Bs.reshape(Bs.numel()), *others


_GEMM = AdaptedOperation(GEMM, _adapt_operands)  # creating the views at each call would double its host time


class JitGemmLinearKernel(Fp8LinearKernel):
    """Per-tensor and per-row scales. vLLM stores the weight as a [K, N] view."""

    @override
    def __init__(self, c: Fp8LinearLayerConfig, layer_param_names: Sequence[str]) -> None:
        config = replace(c, activation_quant_key=self.executed_activation_key(c.activation_quant_key))
        super().__init__(config, layer_param_names)

    @classmethod
    @override
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> QuantKey | None:
        # A dynamic per-tensor scale depends on every row, so vLLM would dequantize the weight at each call instead.
        if envs.VLLM_BATCH_INVARIANT and activation_quant_key == kFp8DynamicTensorSym:
            return kFp8DynamicTokenSym
        return activation_quant_key

    @classmethod
    @override
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        reason = find_platform_reason()
        return reason is None, reason

    @classmethod
    @override
    def can_implement(cls, config: Fp8LinearLayerConfig) -> tuple[bool, str | None]:
        reason = find_unsupported_reason(config)
        return reason is None, reason

    @override
    def input_quant_key(self) -> QuantKey | None:
        key = self.config.activation_quant_key
        return key if key in (kFp8StaticTensorSym, kFp8DynamicTokenSym) else None

    @override
    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.load_kernels(layer)

    def load_kernels(self, layer: torch.nn.Module) -> None:
        apply_batch_invariance()
        w, w_scale, _, _ = self._get_layer_params(layer)
        prepare(w.t(), w_scale.reshape(-1), out_dtype=self.config.out_dtype)

    @override
    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:
        result = run_cached_plan(_GEMM.planner, (A, B, As, Bs, bias, None, None), (out_dtype,), _GEMM)
        return result if len(output_shape) == 2 else result.view(output_shape)


class JitGemmBlockLinearKernel(Fp8BlockLinearKernel):
    """128×128 block scales. Kernels load after the model has, when the weight's layout is final."""

    @classmethod
    @override
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return JitGemmLinearKernel.is_supported(compute_capability)

    @classmethod
    @override
    def can_implement(cls, config: Fp8LinearLayerConfig) -> tuple[bool, str | None]:
        return JitGemmLinearKernel.can_implement(config)

    @override
    def input_quant_key(self) -> QuantKey | None:
        return kFp8Dynamic128Sym

    @override
    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if is_batched_layer(layer):
            self._restore_builtin_kernel(layer).process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)  # on ROCm, converts to e4m3fnuz and pads the rows
        parameters = self._get_layer_params(layer)
        if parameters.block_scale.dtype != torch.float32:  # the kernels' fastest scale loads need fp32
            replace_parameter(layer, parameters.block_scale_attr, parameters.block_scale.float())

    def load_kernels(self, layer: torch.nn.Module) -> None:
        if is_batched_layer(layer):  # its weight was preprocessed, so process_weights_after_loading did not run
            self._restore_builtin_kernel(layer)
            return
        apply_batch_invariance()
        parameters = self._get_layer_params(layer)
        prepare(parameters.weight, parameters.block_scale, out_dtype=self.config.out_dtype)

    def _restore_builtin_kernel(self, layer: torch.nn.Module) -> Fp8BlockLinearKernel:
        """Replace this kernel with the one that vLLM selects without the plugin, and return that one."""
        candidates = {
            platform: [kernel_class for kernel_class in kernel_classes if kernel_class is not type(self)]
            for platform, kernel_classes in linear_registry._POSSIBLE_FP8_BLOCK_KERNELS.items()
        }
        is_forced = envs.VLLM_BATCH_INVARIANT and current_platform.is_rocm()  # as in vLLM's init_fp8_linear_kernel
        kernel_class = linear_registry.choose_scaled_mm_linear_kernel(
            self.config,
            candidates,
            force_kernel=linear_registry.TritonFp8BlockLinearKernel if is_forced else None,
            quantization="fp8_block_w8a8",
        )
        kernel = kernel_class(self.config)
        for owner in list_kernel_owners(layer):
            for name in [name for name, value in vars(owner).items() if value is self]:
                setattr(owner, name, kernel)
        return kernel

    @override
    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return gemm(A, B, As, Bs, out_dtype=self.config.out_dtype)
