"""Hooks for FP8 linear layers. Parameters keep the shapes that SGLang gives them on CUDA, since models read them."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend, triton_w8a8_block_fp8_linear
from sglang.srt.utils.aiter import use_aiter
from torch import Tensor

from jitgemm.ops.api import gemm, linear
from jitgemm.ops.conversions import convert_fp8
from jitgemm.ops.prepare import prepare
from jitgemm.plugins.preshuffle import should_preshuffle_linear
from jitgemm.plugins.sglang import preshuffle, weights
from jitgemm.tensors.formats import FP8_DTYPES, convert_scale, fp8_dtype

LayerInput = Tensor | tuple[Any, ...]  # a tuple is (FP8 values, scales), optionally followed by the output dtype


def process_weights(original: Callable[..., None], method: Any, layer: Any) -> None:
    # SGLang calls this again after a weight update, when it may have quantized or shuffled a rejected layer's weight.
    if not weights.has_recorded_reason(layer):
        weights.record_reason(layer, _find_unsupported_reason(method, layer))
    if not weights.runs_on_jitgemm(layer):
        return original(method, layer)
    if not weights.is_converted(layer):
        _convert_weights(method, layer)
    if _has_block_scales(method) and should_preshuffle_linear(layer):
        preshuffle.preshuffle_weights(layer, "weight")
    weights.apply_batch_invariance()
    prepare(*_get_weight_and_scale(method, layer), out_dtype=_get_output_dtype(layer))
    return None


def apply_layer(
    original: Callable[..., Tensor], method: Any, layer: Any, x: LayerInput, bias: Tensor | None = None
) -> Tensor:
    if not weights.runs_on_jitgemm(layer):
        return original(method, layer, x, bias)
    return _compute_output(method, layer, x, bias, None)


def apply_layer_into(
    original: Callable[..., Tensor], method: Any, layer: Any, x: LayerInput, output: Tensor, bias: Tensor | None = None
) -> Tensor:
    if not weights.runs_on_jitgemm(layer):
        return original(method, layer, x, output, bias)
    return _compute_output(method, layer, x, bias, output)


def _find_unsupported_reason(method: Any, layer: Any) -> str | None:
    if not (backend := get_fp8_gemm_runner_backend()).is_auto():
        return f"--fp8-gemm-backend is {backend.value}"
    if use_aiter() and getattr(method, "per_token", False) and ".in_proj_" in getattr(layer, "prefix", ""):
        return "Qwen3.5 reads this Quark weight in AITER's shuffled layout"
    return weights.find_method_reason(method, layer.weight)


def _has_block_scales(method: Any) -> bool:
    return getattr(method, "weight_block_size", None) is not None


def _convert_weights(method: Any, layer: Any) -> None:
    scale_name = weights.get_scale_name(layer, "weight")
    w, w_scale, x_scale = layer.weight.data, getattr(layer, scale_name).data, getattr(layer, "input_scale", None)
    native_dtype = fp8_dtype(w.device)
    if _has_block_scales(method):
        method.w8a8_block_fp8_linear = triton_w8a8_block_fp8_linear  # tells other SGLang code that w is not shuffled
        layer.deepgemm_mxfp8_input = False  # a model's request to pass MXFP8 inputs, which SGLang would refuse here
    else:
        w_scale = _expand_to_row_scales(w_scale, layer.logical_widths)
    if x_scale is None:
        layer.input_scale = None
    else:
        weights.store_parameter(
            layer, "input_scale", torch.as_tensor(convert_scale(x_scale.max(), w.dtype, native_dtype))
        )
    w, w_scale = convert_fp8(w, w_scale, native_dtype)
    # Transposed after the conversion, whose result is contiguous: K must remain the innermost axis in memory.
    weights.store_parameter(layer, "weight", w if _has_block_scales(method) else w.t())
    weights.store_parameter(layer, scale_name, w_scale)


def _expand_to_row_scales(scale: Tensor, shard_widths: list[int]) -> Tensor:
    """Return [N, 1] scales. A fused layer may have one scale per projection, and this avoids requantizing it."""
    if scale.numel() == len(shard_widths):
        # A checkpoint that is already fused sets only the first scale; the others keep their negative initial value.
        scale = torch.where(scale < 0, scale.max(), scale).flatten()
        scale = scale.repeat_interleave(torch.tensor(shard_widths, device=scale.device))
    return scale.reshape(-1, 1)


def _get_weight_and_scale(method: Any, layer: Any) -> tuple[Tensor, Tensor]:
    w = layer.weight if _has_block_scales(method) else layer.weight.t()
    return w, getattr(layer, weights.get_scale_name(layer, "weight"))


def _get_output_dtype(layer: Any) -> torch.dtype:
    # The replica of q_b_proj that decode context parallelism creates is a plain Module with only orig_dtype.
    return getattr(layer, "params_dtype", None) or layer.orig_dtype


def _compute_output(method: Any, layer: Any, x: LayerInput, bias: Tensor | None, out: Tensor | None) -> Tensor:
    w, w_scale = _get_weight_and_scale(method, layer)
    if not isinstance(x, tuple):
        if x.dtype not in FP8_DTYPES:
            return linear(x, w, w_scale, bias=bias, x_scale=layer.input_scale, out=out)
        x = x, layer.input_scale
    values, x_scale, *extra = x
    out_dtype = extra[0] if extra and isinstance(extra[0], torch.dtype) else _get_output_dtype(layer)
    return gemm(values, w, x_scale, w_scale, bias=bias, out_dtype=out_dtype, out=out)
