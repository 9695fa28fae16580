"""Building jitgemm's modules from other libraries' 16-bit or FP8 modules."""

from typing import Any

import torch
from torch import Tensor, nn

from jitgemm.nn import checkpoints
from jitgemm.nn.experts import Experts, get_expert_weight_names
from jitgemm.nn.linear import Linear
from jitgemm.nn.quantized_module import QuantizedModule
from jitgemm.nn.weight_scales import quantize_weight
from jitgemm.ops.api import quantize
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind
from jitgemm.tensors.formats import FLOAT_DTYPES, FN, FP8_DTYPES, check_tensor

_LINEAR_TENSOR_NAMES = (
    "weight",
    "weight_scale",
    "weight_scale_inv",
    *checkpoints.INPUT_SCALE_NAMES,
    *checkpoints.ZERO_POINT_NAMES,
)


def get_weight_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the weights of a linear layer or an experts module, and none for any other module."""
    if isinstance(module, QuantizedModule):
        return module.weight_names
    is_linear = isinstance(module, nn.Linear) or (
        (hasattr(module, "in_features") or type(module).__name__.lower().endswith("fp8linear"))
        and _has_fp8_weight(module, "weight")
    )
    return ("weight",) if is_linear else get_expert_weight_names(module)


def is_adoptable(module: nn.Module) -> bool:
    """Whether `module` is another library's FP8 module. One with `n_groups` computes a different GEMM."""
    names = get_weight_names(module)
    is_external = bool(names) and not isinstance(module, QuantizedModule) and not hasattr(module, "n_groups")
    return is_external and _has_fp8_weight(module, names[0])


def find_unsupported_reason(module: Any) -> str | None:
    """Return why the unquantized linear layer or experts module cannot be replaced, or None if it can."""
    names = get_weight_names(module)
    forward = vars(module).get("_old_forward", module.forward)  # Accelerate's hook wraps the original method
    is_wrapped = getattr(forward, "__func__", None) is not type(module).forward
    if is_wrapped or (isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward):
        return "it has a custom forward method"
    expected_names = {*names, "bias", *(f"{name}_bias" for name in names)}
    if module.state_dict(keep_vars=True).keys() - expected_names or getattr(module, "has_post_expert_norm", False):
        return "it has more than weights and biases"
    for name in names:
        weight = getattr(module, name, None)
        if type(weight) is not nn.Parameter or weight.dim() != (2 if name == "weight" else 3):
            return f"its {name} is a {type(weight).__name__}, not a plain parameter"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its {name} is {weight.dtype}"
    return None


def quantize_module(source: Any, scales: ScaleKind) -> QuantizedModule:
    names = get_weight_names(source)
    dtype = getattr(source, names[0]).dtype
    if isinstance(source, nn.Linear):
        return _build_linear(source, {"weight": source.weight}, scales, dtype)
    kind: ScaleKind = "block" if scales == "block" else "row"
    is_transposed = getattr(source, "is_transposed", False)
    return Experts(source, {name: quantize_weight(getattr(source, name), kind, is_transposed) for name in names}, dtype)


def adopt_module(source: Any, scales: ScaleKind, default_dtype: torch.dtype) -> QuantizedModule:
    """Return a module that shares the FP8 data of `source`. `scales` only resolves an ambiguous scale shape."""
    if _get_block_size(source) not in (None, (SCALE_BLOCK, SCALE_BLOCK)):
        raise ValueError(f"its scales are for blocks of {_get_block_size(source)}, and only 128×128 is supported")
    if get_expert_weight_names(source):
        return _adopt_experts(source, default_dtype)
    _check_tensor_names(source, {*_LINEAR_TENSOR_NAMES, "bias"})
    tensors = {name: tensor for name in _LINEAR_TENSOR_NAMES if (tensor := getattr(source, name, None)) is not None}
    if _is_torchao_weight(source.weight):
        tensors["weight"], tensors["weight_scale"] = source.weight.qdata, source.weight.scale
        default_dtype = source.weight.dtype
    elif any(base.__name__ == "CompressedTensorsFP8Linear" for base in type(source).__mro__):
        tensors["weight_scale"] = tensors["weight_scale"].reshape(-1, 1)  # Transformers stores row scales as [1, N]
    scales = "block" if _get_block_size(source) else scales
    if _is_decompressed(source):
        scale, scales = checkpoints.read_weight_scale("weight_scale", source.weight_scale, source.weight.shape, scales)
        tensors["weight"] = quantize(source.weight.detach(), scales, scale=scale, dtype=FN)[0]
    return _build_linear(source, tensors, scales, default_dtype)


def _build_linear(source: Any, tensors: dict[str, Tensor], scales: ScaleKind, dtype: torch.dtype) -> Linear:
    row_count, column_count = tensors["weight"].shape
    in_features, out_features = getattr(source, "in_features", column_count), getattr(source, "out_features", row_count)
    layer = Linear(in_features, out_features, bias=False, device="meta", dtype=dtype, scales=scales)
    tensors = layer.read_checkpoint(tensors, assign=True)  # raises a more specific error than load_state_dict
    layer.allocate_parameters(tensors)
    layer.load_state_dict(tensors, assign=True)
    layer.share_parameter("bias", getattr(source, "bias", None))
    return layer


def _adopt_experts(source: Any, dtype: torch.dtype) -> Experts:
    """A static per-expert input scale is discarded: the input is scaled dynamically, which does not clip."""
    names, weights = get_expert_weight_names(source), {}
    suffixes = ("", "_bias", "_activation_scale", *checkpoints.SCALE_SUFFIXES)
    _check_tensor_names(source, {name + suffix for name in names for suffix in suffixes})
    for name in names:
        data, scale = getattr(source, name), _find_scale(source, name)
        if _is_torchao_weight(data):
            data, scale, dtype = data.qdata, data.scale, data.dtype
        check_tensor(name, data, FP8_DTYPES)
        scale = checkpoints.read_float_tensor(f"the scale of {name}", scale)
        if _get_block_size(source) is None and scale.dim() == 3 and scale.shape[1:] in ((1, 1), (2, 1)):
            # One scale for each matrix, or for its gate and up halves.
            scale = scale.repeat_interleave(data.shape[1] // scale.shape[1], dim=1)
        elif name == "gate_up_proj" and _get_block_size(source) and data.shape[1] % (2 * SCALE_BLOCK):
            raise ValueError(f"its gate and up halves have {data.shape[1] // 2} rows, which is not a multiple of 128")
        scale = checkpoints.read_weight_scale(f"the scale of {name}", scale, data.shape, "block")[0]
        weights[name] = checkpoints.convert_to_e4m3fn(data.detach(), scale)
    return Experts(source, weights, dtype)


def _check_tensor_names(source: nn.Module, known_names: set[str]) -> None:
    if unknown_names := sorted(source.state_dict(keep_vars=True).keys() - known_names):
        raise ValueError(f"it has {unknown_names[0]}, which jitgemm would not apply")


def _find_scale(module: nn.Module, weight_name: str) -> Tensor | None:
    scales = (getattr(module, weight_name + suffix, None) for suffix in checkpoints.SCALE_SUFFIXES)
    return next((scale for scale in scales if scale is not None), None)


def _has_fp8_weight(module: nn.Module, name: str) -> bool:
    weight = getattr(module, name, None)
    if _is_torchao_weight(weight) or _is_decompressed(module):
        return True
    is_fp8 = isinstance(weight, Tensor) and weight.dtype.itemsize == 1 and weight.dtype.is_floating_point
    return is_fp8 and _find_scale(module, name) is not None


def _is_decompressed(module: Any) -> bool:
    """In its first forward pass, compressed-tensors replaces FP8 data with real values, and keeps the scales."""
    scheme = getattr(getattr(module, "quantization_scheme", None), "weights", None)
    is_fp8_scheme = scheme is not None and (scheme.type, scheme.num_bits) == ("float", 8)
    return is_fp8_scheme and hasattr(module, "weight_scale") and module.weight.dtype in FLOAT_DTYPES


def _is_torchao_weight(weight: Any) -> bool:
    return type(weight).__name__ == "Float8Tensor" and hasattr(weight, "qdata")


def _get_block_size(module: Any) -> tuple[int, ...] | None:
    """Return the block size that Transformers, compressed-tensors or torchao declares, if its scales are per block."""
    weight = getattr(module, get_weight_names(module)[0])
    if _is_torchao_weight(weight):
        block_size = tuple(weight.block_size[-2:])
        is_undivided = all(size in (1, full) for size, full in zip(block_size, weight.shape[-2:], strict=True))
        return None if is_undivided else block_size
    scheme = getattr(getattr(module, "quantization_scheme", None), "weights", None)
    if group_size := getattr(scheme, "group_size", None):
        return (1, group_size) if group_size > 0 else None
    return tuple(getattr(module, "block_size", None) or getattr(scheme, "block_structure", None) or ()) or None
