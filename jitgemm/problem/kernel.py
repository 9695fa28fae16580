"""Descriptions of a kernel to compile and of a kernel launch."""

from typing import NamedTuple


class KernelSpec(NamedTuple):
    """One binary: a template of `kernel_src/` with its compile-time constants."""

    target: str
    name: str  # the entry point's symbol; unique within the target
    template: str  # relative to kernel_src/
    constants: tuple[tuple[str, int], ...] = ()


class TensorMap(NamedTuple):
    """The parameters of a Hopper TMA descriptor. Axes are listed innermost first."""

    operand: int  # the index of the tensor's pointer among the launch's operands
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, without the innermost axis
    box: tuple[int, ...]
    swizzle_bytes: int


class LaunchConfig(NamedTuple):
    """The launch parameters that are constant across calls.

    A kernel takes one struct: the call's pointers and floats, then `integers` as int64, then `tensor_maps`.
    """

    kernel: KernelSpec
    grid: tuple[int, int, int]  # in workgroups
    threads: int
    integers: tuple[int, ...]
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    tensor_maps: tuple[TensorMap, ...] = ()
