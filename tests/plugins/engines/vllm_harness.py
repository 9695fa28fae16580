"""Runs vLLM's models, loaders and plugin discovery on a minimal platform, without vLLM's compiled extensions."""

# ruff: noqa: E402  (the platform must be set before most of vLLM is imported)

import os
from contextlib import contextmanager

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")

import torch
import vllm.platforms
from engine_environment import DEVICE, USES_FNUZ
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

FP8_DTYPE, FP8_LIMIT = (torch.float8_e4m3fnuz, 224) if USES_FNUZ else (torch.float8_e4m3fn, 448)


class MinimalPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = DEVICE.type
    dispatch_key = DEVICE.type.upper()
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def is_fp8_fnuz(cls):
        return USES_FNUZ

    @classmethod
    def fp8_dtype(cls):
        return FP8_DTYPE

    @classmethod
    def import_kernels(cls):
        """There are none; `_define_kernel` replaces those that the tests reach."""

    @classmethod
    def get_moe_backends(cls):
        return {"builtin": BuiltinExperts}

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **options):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"


vllm.platforms.current_platform = MinimalPlatform()

from vllm import distributed
from vllm.config import (
    CompilationConfig,
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear import TritonFp8BlockLinearKernel, register_linear_kernel
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.models import ModelRegistry, qwen3, qwen3_moe
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

LOGGER_NAME = "vllm.plugins.jitgemm"


class BuiltinLinearKernel(TritonFp8BlockLinearKernel):
    """vLLM's own kernel, which is selectable on this platform. The tests do not run it."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None


class BuiltinExperts(TritonExperts):
    """vLLM's own experts, which are selectable on this platform. The tests do not run them."""

    @staticmethod
    def is_supported_config(*arguments):
        return True, None


def _define_kernel(name, *mutated_names):
    return torch.library.custom_op(name, mutates_args=mutated_names)


def _quantize(x, scale):
    return (x.float() / scale).clamp(-FP8_LIMIT, FP8_LIMIT).to(FP8_DTYPE)


def _compute_silu_and_mul(x):
    gate, up = x.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@_define_kernel("_C::static_scaled_fp8_quant", "out")
def quantize_static(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: list[int] | None) -> None:
    out.copy_(_quantize(x, scale))


@_define_kernel("_C::silu_and_mul_quant", "out")
def activate_and_quantize(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_(_quantize(_compute_silu_and_mul(x), scale))


@_define_kernel("_C::silu_and_mul_per_block_quant", "out", "scales")
def activate_and_quantize_groups(
    out: torch.Tensor,
    input: torch.Tensor,
    scales: torch.Tensor,
    group_size: int,
    scale_ub: torch.Tensor | None,
    is_scale_transposed: bool,
) -> None:
    groups = _compute_silu_and_mul(input).unflatten(-1, (-1, group_size))
    scales.copy_(groups.abs().amax(-1).clamp(min=1e-10) / FP8_LIMIT)
    out.copy_(_quantize(groups, scales[..., None]).flatten(-2))


@_define_kernel("_moe_C::topk_softmax", "weights", "ids")
def select_experts(
    weights: torch.Tensor,
    ids: torch.Tensor,
    row_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
) -> None:
    selected = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(selected.values / selected.values.sum(-1, keepdim=True) if renormalize else selected.values)
    ids.copy_(selected.indices)


def start_engine(store_path, rank=0, rank_count=1):
    register_linear_kernel(BuiltinLinearKernel, PlatformEnum.OOT, "fp8_block")
    load_general_plugins()
    for model_class in (qwen3.Qwen3ForCausalLM, qwen3_moe.Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model_class.__name__, model_class)  # or vLLM inspects it in a new process
    torch.accelerator.empty_cache = torch.accelerator.empty_cache if DEVICE.type == "cuda" else lambda: None
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig(DEVICE.type))):
        distributed.init_distributed_environment(rank_count, rank, f"file://{store_path}", rank, "gloo")
    init_workspace_manager(DEVICE)
    current_workspace_manager().get_simultaneous(((2**20,), torch.uint8))  # as vLLM's profile run does before capture


@contextmanager
def load_model(directory, expert_parallel=False, **options):
    """Yield the model that vLLM's default loader builds from `directory`, in a forward context."""
    rank_count = torch.distributed.get_world_size()
    config = VllmConfig(
        model_config=ModelConfig(str(directory), skip_tokenizer_init=True, enforce_eager=True),
        device_config=DeviceConfig(DEVICE.type),
        parallel_config=ParallelConfig(
            tensor_parallel_size=rank_count,
            enable_expert_parallel=expert_parallel,
            distributed_executor_backend="mp" if rank_count > 1 else None,
        ),
        compilation_config=CompilationConfig(custom_ops=["none"]),
        **options,
    )
    with set_current_vllm_config(config), torch.no_grad():
        distributed.initialize_model_parallel(rank_count)
        try:
            model = get_model(vllm_config=config)
            with set_forward_context(None, config):
                yield model
        finally:
            distributed.destroy_model_parallel()


def run_mlp(model, x):
    return model.model.layers[0].mlp(x.to(DEVICE, copy=True))


def update_weights(model, weights):
    reload_weights_from_iterator(get_current_vllm_config(), model, weights, is_checkpoint_format=True)
