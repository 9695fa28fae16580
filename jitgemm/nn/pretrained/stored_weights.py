"""Finding a checkpoint's FP8 weights, and arranging their scales as Transformers arranges the weights."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, dot_natural_key, rename_source_key

from jitgemm.nn import checkpoints
from jitgemm.problem.gemm import SCALE_BLOCK, ceil_div
from jitgemm.tensors.formats import FN, FNUZ
from jitgemm.tensors.scales import get_quantized_scale_shape

_FP8_DTYPES = {"F8_E4M3": FN, "F8_E4M3FNUZ": FNUZ, "F8_E5M2": torch.float8_e5m2}


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    fp8_dtype: torch.dtype | None
    read_tensor: Callable[[], Tensor]


@dataclass
class StoredWeight:
    """An FP8 parameter. Along each axis, `scale` has one value for all elements, for each, or for each block."""

    dtype: torch.dtype
    scale: Tensor
    input_scales: dict[str, Tensor] = field(default_factory=dict)

    def dequantize(self, data: Tensor) -> Tensor:
        scale = self.scale.to(data.device)
        for axis in range(-scale.dim(), 0):
            if scale.shape[axis] not in (1, data.shape[axis]):
                scale = scale.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, data.shape[axis])
        return (data.float() * scale).to(data.dtype)


def read_headers(files: list[str], open_files: ExitStack) -> dict[str, TensorHeader]:
    headers = {}
    for file in files:
        if str(file).endswith(".safetensors"):
            reader = open_files.enter_context(safe_open(file, framework="pt"))
            for key in reader.keys():  # noqa: SIM118
                entry = reader.get_slice(key)
                shape, dtype = tuple(entry.get_shape()), _FP8_DTYPES.get(entry.get_dtype())
                headers[key] = TensorHeader(shape, dtype, lambda reader=reader, key=key: reader.get_tensor(key))  # type: ignore[misc]
        else:
            for key, tensor in torch.load(file, "cpu", weights_only=True, mmap=True).items():
                dtype = tensor.dtype if tensor.dtype in _FP8_DTYPES.values() else None
                headers[key] = TensorHeader(tuple(tensor.shape), dtype, tensor.detach)
    return headers


def find_stored_weights(
    model: Any, headers: dict[str, TensorHeader], key_mapping: dict[str, str] | None
) -> dict[str, StoredWeight]:
    """Return the FP8 weights by the name of the model's parameter."""
    transforms = get_model_conversion_mapping(model, key_mapping)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings: list[Any] = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    parameters = model.state_dict()
    sources = defaultdict(list)
    for key in sorted(headers, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if name not in parameters and key in parameters:
            name, pattern = key, None
        # Some versions of Transformers match a weight's pattern with the names of its scales too.
        if name in parameters and "_scale" not in key.rpartition(".")[2]:
            sources[name].append((key, pattern))

    weights: dict[str, StoredWeight] = {}
    for name, keys in sources.items():
        dtypes = {headers[key].fp8_dtype for key, _ in keys}
        first_key, first_pattern = keys[0]
        if dtypes == {None}:
            continue
        if dtypes not in ({FN}, {FNUZ}):
            raise ValueError(f"{name} is stored as {' and '.join(sorted(map(str, dtypes)))}; FP8 weights must be e4m3")
        if first_pattern is None:
            scales = {name: _read_scale(first_key, headers)}
        else:
            converter = next(converter for converter in converters if first_pattern in converter.source_patterns)
            scales = _convert_scales(model, name, copy.deepcopy(converter), keys, headers)
        input_scales = _read_input_scales(first_key, headers) if len(keys) == 1 else {}
        dtype = FN if dtypes == {FN} else FNUZ
        weights |= {target: StoredWeight(dtype, scale, input_scales) for target, scale in scales.items()}
    return weights


def _read_scale(key: str, headers: dict[str, TensorHeader]) -> Tensor:
    """Return the scale of the weight `key` as fp32, with as many axes as the weight."""
    prefix, shape = key.rpartition(".")[0], headers[key].shape
    candidates = [*(key + suffix for suffix in checkpoints.SCALE_SUFFIXES), f"{prefix}.scale"]
    if not (scale_key := next((candidate for candidate in candidates if candidate in headers), None)):
        raise ValueError(f"{key} is FP8, but there is no {candidates[0]} or {candidates[1]}")
    for name in checkpoints.ZERO_POINT_NAMES:
        if zero_point := headers.get(f"{prefix}.{name}"):
            checkpoints.check_zero_point(f"{prefix}.{name}", zero_point.read_tensor())
    scale = headers[scale_key].read_tensor()
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    scale = checkpoints.read_float_tensor(scale_key, scale).clone()
    scale = scale.reshape([1] * len(shape) if scale.numel() == 1 else [*scale.shape, *[1] * (len(shape) - scale.dim())])
    if scale.shape == (1, shape[0]) != get_quantized_scale_shape("block", shape):
        scale = scale.T
    if scale.dim() != len(shape) or any(
        count not in (1, size, ceil_div(size, SCALE_BLOCK)) for count, size in zip(scale.shape, shape, strict=True)
    ):
        raise ValueError(f"{scale_key} has shape {list(scale.shape)}, which does not fit {key} of shape {list(shape)}")
    return scale


def _read_input_scales(key: str, headers: dict[str, TensorHeader]) -> dict[str, Tensor]:
    prefix = key.rpartition(".")[0]
    return {
        name: checkpoints.read_input_scale(f"{prefix}.{stored_name}", header.read_tensor()).clone()
        for stored_name, name in checkpoints.INPUT_SCALE_NAMES.items()
        if (header := headers.get(f"{prefix}.{stored_name}"))
    }


def _convert_scales(
    model: Any, name: str, converter: Any, keys: list[tuple[str, Any]], headers: dict[str, TensorHeader]
) -> dict[str, Tensor]:
    """Apply a weight's converter, which may stack, concatenate, split or transpose, to its scales."""
    scales = [_read_scale(key, headers) for key, _ in keys]
    shape = headers[keys[0][0]].shape
    if [type(operation) for operation in converter.operations] == [Transpose]:
        operation = converter.operations[0]
        is_unchanged = getattr(operation, "check_dims", False) and shape == model.get_parameter(name).shape
        return {name: scales[0] if is_unchanged else scales[0].transpose(operation.dim0, operation.dim1)}

    # Block scales can be stacked and concatenated unchanged. Otherwise, each row needs its own scales.
    is_block_scaled = scales[0].shape == get_quantized_scale_shape("block", shape)
    is_stacked_only = len(converter.source_patterns) == 1 < len(keys)
    is_aligned = len(keys) > 1 and all(headers[key].shape[-2] % SCALE_BLOCK == 0 for key, _ in keys)
    keeps_blocks = is_block_scaled and (is_stacked_only or is_aligned)
    for (key, pattern), scale in zip(keys, scales, strict=True):
        row_count = headers[key].shape[-2]
        if not keeps_blocks and scale.shape[-2] != row_count:
            repeat_count = row_count if scale.shape[-2] == 1 else SCALE_BLOCK
            scale = scale.repeat_interleave(repeat_count, -2)[..., :row_count, :]
        converter.add_tensor(name, key, pattern, scale)
    results = converter.convert(name, model=model, config=model.config)
    return {
        target: _merge_block_rows(scale[0] if isinstance(scale, list) else scale, model, target)
        for target, scale in results.items()
    }


def _merge_block_rows(scale: Tensor, model: Any, name: str) -> Tensor:
    """Undo the expansion to rows, if the rows of each block have equal scales."""
    row_count = model.get_parameter(name).shape[-2]
    if scale.shape[-1] == 1 or scale.shape[-2] != row_count:
        return scale
    blocks = scale[..., ::SCALE_BLOCK, :].contiguous()
    return blocks if blocks.repeat_interleave(SCALE_BLOCK, -2)[..., :row_count, :].equal(scale) else scale
