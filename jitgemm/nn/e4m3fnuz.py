"""Multiplying a weight's e4m3fn bytes on gfx942, which reads them as e4m3fnuz.

Each byte then has half its value, so the scale is doubled. There are two exceptions. -0 (0x80) would read as NaN, and
is rewritten in place to +0. NaN (0x7F, 0xFF) would read as ±240, so its scale becomes NaN.

The weight is scanned for both whenever it may have been written. Version counters are insufficient: writes through
`.data`, NumPy or a collective do not change them. Instead, a scan stays valid only while the storage has no alias.
"""

from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitgemm import settings
from jitgemm.tensors import torch_internals
from jitgemm.tensors.formats import FNUZ, fp8_dtype


@dataclass
class _ScanResult:
    scale_factor: Tensor  # 2 or NaN; updated in place, because a captured graph may hold its address
    is_valid: bool = False


_scan_results: WeakKeyDictionary[torch.UntypedStorage, _ScanResult] = WeakKeyDictionary()
_get_cached_fp8_dtype = cache(fp8_dtype)
settings.register_invalidation_callback(_get_cached_fp8_dtype.cache_clear)  # emulation changes the CPU's format


def requires_e4m3fnuz(data: Tensor) -> bool:
    if is_compiling():
        return not data.is_meta and fp8_dtype(data.device) == FNUZ
    return not data.is_meta and _get_cached_fp8_dtype(data.device) is FNUZ


def view_as_e4m3fnuz(data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return an e4m3fnuz view of `data`, and the scale that gives it the same real values."""
    is_traced = is_compiling() or type(data) is not Tensor
    factor = _scan_weight_op(data, scale.detach()) if is_traced else _get_scale_factor(data, scale)
    return data.view(FNUZ), scale * factor


def invalidate_scan(data: Tensor) -> None:
    """Call before an alias of `data` is returned to other code."""
    if _scan_results and type(data) is Tensor and (result := _scan_results.get(data.untyped_storage())):
        result.is_valid = False


def notify_write(data: Tensor) -> None:
    """Call after writing to `data`. A captured graph may read it before the next scan."""
    invalidate_scan(data)
    if type(data) is Tensor and data.untyped_storage() in _scan_results:
        _clear_negative_zeros(data)


def _get_scale_factor(data: Tensor, scale: Tensor) -> Tensor:
    storage = data.untyped_storage()
    result = _scan_results.get(storage)
    if result is not None and result.is_valid and result.scale_factor.shape == scale.shape:
        return result.scale_factor

    has_alias = torch_internals.has_alias(data)
    with torch.inference_mode(False):
        _clear_negative_zeros(data)
        factor = _compute_scale_factor(data, scale)
    if has_alias or (data.is_cuda and torch.cuda.is_current_stream_capturing()):
        return factor
    if result is None or result.scale_factor.shape != factor.shape:
        result = _scan_results[storage] = _ScanResult(factor)
    result.scale_factor.data.copy_(factor)
    result.is_valid = True
    return result.scale_factor


def _clear_negative_zeros(data: Tensor) -> None:
    bits = data.data.view(torch.uint8)  # no value changes, so neither does the version that autograd checks
    bits.masked_fill_(bits == 0x80, 0)


def _compute_scale_factor(data: Tensor, scale: Tensor) -> Tensor:
    is_nan = data.view(torch.uint8) & 0x7F == 0x7F
    for axis in (-1, -2):
        if scale.dim() == 0 or scale.shape[axis] != data.shape[axis]:
            is_nan = is_nan.any(axis, keepdim=True)
    factor = torch.full(scale.shape, 2.0, dtype=torch.float32, device=data.device)
    return factor.masked_fill_(is_nan if scale.dim() else is_nan.reshape(()), torch.nan)


@torch.library.custom_op("jitgemm::scan_weight", mutates_args=())
def _scan_weight_op(data: Tensor, scale: Tensor) -> Tensor:
    """Declared pure, as it changes no value. The GEMM depends on its result, and so runs after it."""
    return _get_scale_factor(data, scale).clone()


_scan_weight_op.register_fake(lambda data, scale: scale.new_empty(scale.shape, dtype=torch.float32))
