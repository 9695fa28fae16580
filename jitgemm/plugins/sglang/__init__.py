"""The SGLang adapter: hooks around the FP8 quantization methods.

The hooks replace SGLang's weight processing, which would shuffle weights for AITER and requantize fused ones.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from jitgemm.ops import custom_ops  # noqa: F401  (an engine may load a cached graph that names the ops)
from jitgemm.plugins import compatibility, support
from jitgemm.plugins.report import describe_layers
from jitgemm.plugins.sglang import experts, linear, preshuffle, weights

logger = logging.getLogger("sglang.plugins.jitgemm")


class Hook(NamedTuple):
    function: Callable[..., Any]  # receives the original function, then its arguments
    parameters: str  # of the original function


def _add_layer_report(get_model_loader: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    loader = get_model_loader(*arguments, **options)
    load_model = loader.load_model

    @functools.wraps(load_model)
    def load_and_report(*load_arguments: Any, **load_options: Any) -> torch.nn.Module:
        with preshuffle.enable_for_model(load_options.get("model_config")):
            model = load_model(*load_arguments, **load_options)
        logger.info("%s", describe_layers(model, weights.get_recorded_reason))
        return model

    loader.load_model = load_and_report
    return loader


def _enable_batch_invariance(enable_engine_mode: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """A program can enter the mode without the server's option, and after the weights have loaded."""
    enable_engine_mode(*arguments, **options)
    support.enable_batch_invariance()


_QUANTIZATION = "sglang.srt.layers.quantization"
_NATIVE_LINEAR = f"{_QUANTIZATION}.fp8:Fp8LinearMethod"
_NATIVE_MOE = f"{_QUANTIZATION}.fp8:Fp8MoEMethod"
_COMPRESSED_LINEAR = f"{_QUANTIZATION}.compressed_tensors.schemes:CompressedTensorsW8A8Fp8"
_COMPRESSED_MOE = f"{_QUANTIZATION}.compressed_tensors.schemes:CompressedTensorsW8A8Fp8MoE"
_QUARK_LINEAR = f"{_QUANTIZATION}.quark.schemes:QuarkW8A8Fp8"
_QUARK_MOE = f"{_QUANTIZATION}.quark.schemes:QuarkW8A8FP8MoE"

_HOOKS = {
    "sglang.srt.model_loader.loader:get_model_loader": Hook(_add_layer_report, "load_config model_config"),
    "sglang.srt.batch_invariant_ops.batch_invariant_ops:enable_batch_invariant_mode": Hook(
        _enable_batch_invariance, "enable_bmm"
    ),
    **{
        f"{method}.process_weights_after_loading": Hook(linear.process_weights, "self layer")
        for method in (_NATIVE_LINEAR, _COMPRESSED_LINEAR, _QUARK_LINEAR)
    },
    f"{_NATIVE_LINEAR}.apply": Hook(linear.apply_layer, "self layer x bias"),
    f"{_COMPRESSED_LINEAR}.apply_weights": Hook(linear.apply_layer, "self layer x bias"),
    f"{_COMPRESSED_LINEAR}.apply_weights_into": Hook(linear.apply_layer_into, "self layer x output bias"),
    f"{_QUARK_LINEAR}.apply_weights": Hook(linear.apply_layer, "self layer x bias"),
    **{
        f"{method}.{name}": hook
        for method, apply in ((_NATIVE_MOE, "apply"), (_COMPRESSED_MOE, "apply_weights"), (_QUARK_MOE, "apply_weights"))
        for name, hook in (
            ("create_moe_runner", Hook(experts.create_runner, "self layer moe_runner_config")),
            ("process_weights_after_loading", Hook(experts.process_weights, "self layer")),
            (apply, Hook(experts.apply_layer, "self layer dispatch_output")),
        )
    },
}
_MEMBERS = {
    "sglang.srt.layers.moe.moe_runner.base:MoeRunnerConfig": (
        "activation is_gated apply_router_weight_on_input inplace no_combine routed_scaling_factor gemm1_alpha "
        "gemm1_beta gemm1_clamp_limit swiglu_limit top_k num_experts params_dtype "
        "intermediate_size_per_partition gate_up_interleaved"
    ),
    "sglang.srt.layers.moe.token_dispatcher.standard:StandardDispatchOutput": "hidden_states topk_output",
    "sglang.srt.layers.moe.topk:StandardTopKOutput": "topk_weights topk_ids",
}


def find_mismatches() -> Iterator[str]:
    yield from compatibility.find_missing_members(_MEMBERS)
    yield from compatibility.find_changed_signatures({path: hook.parameters for path, hook in _HOOKS.items()})


@functools.cache
def register_adapter() -> None:
    for path, hook in _HOOKS.items():
        HookRegistry.register(path.replace(":", "."), hook.function, HookType.AROUND)
