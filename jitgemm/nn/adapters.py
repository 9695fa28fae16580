"""Handlers for PEFT's merges and trainable copies over FP8 layers. `library_hooks` installs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jitgemm.nn.conversion import replace_module
from jitgemm.nn.linear import Linear
from jitgemm.nn.quantized_weight import QuantizedWeight


def merge_adapter(merge: Callable[..., Any], wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """Keep the unmerged FP8 weight in host memory until `wrapper` unmerges or is freed.

    Subtracting the adapter would not undo the merge's rounding, and the error would grow with each merge and unmerge.
    """
    if (weight := _get_base_weight(wrapper)) is None:
        return merge(wrapper, *arguments, **options)
    backup = _find_backup(wrapper, weight) if wrapper.merged else weight.map_tensors(lambda t: t.to("cpu", copy=True))
    result = merge(wrapper, *arguments, **options)
    if wrapper.merged:
        wrapper.jitgemm_backup = backup, _compute_checksum(weight)
    return result


def unmerge_adapter(unmerge: Callable[..., Any], wrapper: Any, *arguments: Any, **options: Any) -> Any:
    weight = _get_base_weight(wrapper)
    backup = None if weight is None else _find_backup(wrapper, weight)
    result = unmerge(wrapper, *arguments, **options)
    if weight is not None and backup is not None:
        weight.store_values(backup)
    vars(wrapper).pop("jitgemm_backup", None)
    return result


def add_trainable_copy(update: Callable[..., Any], wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """PEFT trains a deep copy of each of `modules_to_save`, so the copy's linear layers are dequantized."""
    result = update(wrapper, *arguments, **options)
    for name, layer in list(wrapper.modules_to_save.named_modules()):
        if isinstance(layer, Linear):
            replacement = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            replacement.weight = nn.Parameter(layer.weight.dequantize(), layer.weight.requires_grad)
            replacement.bias = layer.bias
            replace_module(wrapper.modules_to_save, [name], replacement)
    return result


def _get_base_weight(wrapper: Any) -> QuantizedWeight | None:
    weight = getattr(wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight"), None)
    return weight if isinstance(weight, QuantizedWeight) and not weight.is_meta else None


def _find_backup(wrapper: Any, weight: QuantizedWeight) -> QuantizedWeight | None:
    """Return the unmerged weight, unless `weight` has been written since the merge."""
    backup, checksum = getattr(wrapper, "jitgemm_backup", (None, None))
    return backup if checksum == _compute_checksum(weight) else None


def _compute_checksum(weight: QuantizedWeight) -> int:
    """Hash the scales and the byte sum of each row. -0 counts as +0, because gfx942 rewrites it."""
    bits = weight.fp8_data.view(torch.uint8)
    row_sums = bits.masked_fill(bits == 0x80, 0).sum(-1, dtype=torch.int32)
    scale_bits = weight.get_scale().detach().float().flatten().view(torch.int32)
    return hash((*row_sums.flatten().tolist(), *scale_bits.tolist()))
