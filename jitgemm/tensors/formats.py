"""Dtype and storage checks, and conversion between the two e4m3 formats."""

from numbers import Real
from typing import Any

import torch

from jitgemm.targets import TARGETS
from jitgemm.tensors import torch_internals
from jitgemm.tensors.devices import get_default_device, get_device_context
from jitgemm.tensors.preshuffle import AddressableWeight
from jitgemm.tensors.symbolic import SymbolicTensor

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP8_DTYPES = (FN, FNUZ)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)  # each converts to fp32 exactly
QUANTIZE_HINT = "use jitgemm.quantize to convert it"


def get_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, dtype: Any, allowed: tuple[torch.dtype, ...], hint: str = "") -> None:
    if dtype not in allowed:
        *first, last = (f"torch.{get_dtype_name(choice)}" for choice in allowed)
        raise TypeError(f"{name} must be {', '.join(first)} or {last}, not {dtype!r}{hint and '; '}{hint}")


def check_tensor(name: str, value: Any, allowed: tuple[torch.dtype, ...], hint: str = "") -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a strided tensor, not a sparse or nested one")
    check_dtype(name, value.dtype, allowed, hint)


def check_scale(name: str, scale: Any) -> None:
    if isinstance(scale, torch.Tensor):
        check_tensor(name, scale, SCALE_DTYPES)
    elif isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"{name} must be a float or a torch.Tensor, not {type(scale).__name__}")


def get_extent_bytes(values: torch.Tensor | float | None) -> int:
    """Return the byte count from a tensor's first element to the end of its last."""
    if not isinstance(values, torch.Tensor) or not values.numel():
        return 0
    if type(values) is AddressableWeight:
        return values.blocks.numel()
    last_offset = sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return (last_offset + 1) * values.element_size()


def check_not_freed(**values: Any) -> None:
    """Offloading resizes the storage under a tensor, after which torch and the kernels would read out of bounds."""
    if torch.compiler.is_compiling():
        return
    for name, value in values.items():
        if type(value) is SymbolicTensor:  # the plan cache's guards check the storage at each call
            continue
        has_storage = isinstance(value, torch.Tensor) and torch_internals.has_storage(value)  # false under vmap
        if not has_storage or not value.numel():
            continue
        if not (storage_bytes := value.untyped_storage().nbytes()):
            raise ValueError(f"the storage of {name} has been freed")
        # Fake tensors and wrapper subclasses have placeholder storage, and nested tensors have no strides.
        if value.is_nested or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            continue
        if storage_bytes < (required_bytes := value.storage_offset() * value.element_size() + get_extent_bytes(value)):
            raise ValueError(
                f"the storage of {name} has been resized to {storage_bytes} bytes, "
                f"but its shape, strides and storage offset require {required_bytes}"
            )


def fp8_dtype(device: torch.device | str | int | None = None) -> torch.dtype:
    """Return the native FP8 dtype of `device`, which defaults to the current GPU, or to the CPU if there is none."""
    use_default = device is None or torch.device(device).type == "meta"
    device_context = get_device_context(get_default_device() if use_default else torch.device(device))  # type: ignore[arg-type]
    return getattr(torch, TARGETS[device_context.gpu_spec.target].fp8) if device_context else FN


torch_internals.mark_constant_result(fp8_dtype)


def check_convert_fp8(q: Any, scale: Any, dtype: Any) -> None:
    check_tensor("q", q, FP8_DTYPES)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_scale("scale", scale)
    check_not_freed(q=q, scale=scale)


def convert_fp8(q: torch.Tensor, scale: torch.Tensor | float, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """`jitgemm.convert_fp8` in plain torch."""
    check_convert_fp8(q, scale, dtype)
    if not isinstance(scale, torch.Tensor):
        scale = q.new_full((), float(scale), dtype=torch.float32)
    if q.dtype == dtype:
        return q, scale.float()
    if dtype == FN:
        return q.to(torch.bfloat16).to(FN), convert_fp8_scale(scale, dtype)
    bits = q.view(torch.uint8)
    # 0x80 encodes NaN in e4m3fnuz and -0 in e4m3fn.
    bits = bits.masked_fill(bits == 0x80, 0).masked_fill_(bits & 0x7F == 0x7F, 0x80)
    return bits.view(FNUZ), convert_fp8_scale(scale, dtype)


def convert_fp8_scale(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the scale of values that were converted to `dtype` from the other format."""
    return scale.float() * 2 if dtype == FNUZ else scale.float()


def convert_scale(scale: torch.Tensor | float, source_dtype: torch.dtype, dtype: torch.dtype) -> torch.Tensor | float:
    """Convert a static activation scale from `source_dtype` to `dtype`, preserving the clipping threshold."""
    check_dtype("source_dtype", source_dtype, FP8_DTYPES)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_scale("scale", scale)
    check_not_freed(scale=scale)
    factor = 1.0 if source_dtype == dtype else 2.0 if dtype == FNUZ else 0.5
    return factor * (scale.float() if isinstance(scale, torch.Tensor) else float(scale))
