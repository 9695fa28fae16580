"""Maps a torch device to its GPU spec, current stream and allocator."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch

from jitgemm import settings
from jitgemm.errors import DeviceError
from jitgemm.targets import TARGETS, GpuSpec, format_supported_gpus, list_gpu_specs
from jitgemm.tensors import torch_internals
from jitgemm.tensors.symbolic import get_contiguous_strides

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the shape, strides and dtype of a new tensor


class DeviceContext(NamedTuple):
    """A device that runs kernels: a GPU, or the CPU under emulation."""

    device: torch.device
    gpu_spec: GpuSpec

    @property
    def emulated(self) -> bool:
        return self.device.type == "cpu"

    def is_capturing(self) -> bool:
        return not self.emulated and torch.cuda.is_current_stream_capturing()

    def make_current(self) -> AbstractContextManager[object]:
        return nullcontext() if self.emulated else torch.cuda.device(self.device)

    def make_stream_getter(self) -> Callable[[], int]:
        return int if self.emulated else torch_internals.make_stream_getter(self.device.index)

    def make_allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """Return an allocator of contiguous tensors. On a GPU, call it only while this device is current."""
        return partial(self.get_strided_allocator(), *make_allocation(shape, dtype))

    def get_strided_allocator(self) -> Callable[..., torch.Tensor]:
        """Return `allocate(*allocation)`. On a GPU, call it only while this device is current."""
        return torch_internals.get_strided_allocator(self.device.type)


def make_allocation(shape: tuple[int, ...], dtype: torch.dtype) -> Allocation:
    return tuple(shape), get_contiguous_strides(shape), dtype


def get_device_context(device: torch.device) -> DeviceContext | None:
    """Return None for a CPU without emulation, which runs the reference implementation."""
    if device.type == "cpu":
        target = settings.get_settings().emulate
        return DeviceContext(device, list_gpu_specs(target)[0]) if target else None
    if device.type != "cuda":
        raise DeviceError(f"jitgemm does not run on {device.type!r} devices; move the tensors to a GPU or the CPU")
    if not torch.cuda.is_available():
        raise DeviceError("torch detects no GPU. Use CPU tensors, with JITGEMM_EMULATE=gfx942 to run the AMD kernels")
    index = torch.cuda.current_device() if device.index is None else device.index
    return DeviceContext(torch.device("cuda", index), _query_gpu_spec(index))


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() and not settings.get_settings().emulate else "cpu")


def get_default_target() -> str | None:
    device_context = get_device_context(get_default_device())
    return device_context.gpu_spec.target if device_context else None


def _query_gpu_spec(index: int) -> GpuSpec:
    properties = torch.cuda.get_device_properties(index)
    # gfx90a reports capability 9.0 as Hopper does, so the vendor comes from the torch build.
    architecture = (
        properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{properties.major}{properties.minor}"
    )
    if architecture not in TARGETS:
        raise DeviceError(
            f"{properties.name} ({architecture}) is not supported: jitgemm has kernels for "
            f"{format_supported_gpus()}. Use one of those, or CPU tensors"
        )
    return GpuSpec(architecture, properties.multi_processor_count)
