"""Every private torch name that the package uses. tests/tensors/test_torch_internals.py checks each assumption.

Most are the C functions that Inductor's generated code calls; their public wrappers add microseconds to a call.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree

get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
increment_versions = torch._C._increment_version  # takes a sequence of tensors
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_functorch_transform_active = torch._C._are_functorch_transforms_active

# For tensor subclasses that implement `__torch_dispatch__`.
disabled_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
disable_dispatch_modes = _python_dispatch._disable_current_modes
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

to_copy_operator = torch.ops.aten._to_copy.default
foreach_copy_operator = torch.ops.aten._foreach_copy_.default
shallow_copy_check_operator = torch.ops.aten._has_compatible_shallow_copy_type.default  # run by `tensor.data = source`


class CompileCacheKeyMixin:
    """For a traceable tensor subclass. Torch's default key in AOTAutograd's disk cache omits the subclass's strides."""

    def _stable_hash_for_caching(self: Any) -> str:
        names, metadata = self.__tensor_flatten__()
        tensors = self, *(getattr(self, name) for name in names)
        layouts = [(t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in tensors]
        return repr((type(self).__name__, metadata, layouts))


def is_instrumentation_active() -> bool:
    """Whether Dynamo, forward-mode autograd or the profiler is active. Tensor guards detect none of them."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or profiler._is_profiler_enabled


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_pre_dispatch_active() -> bool:
    """Whether a pre-dispatch mode is active. `get_dispatch_mode_count` does not count those."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is autograd's all-zero tensor, which has no allocation."""
    return tensor._is_zerotensor()


def has_alias(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares the storage. `tensor` and the storage's Python object each count as one use."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def detach_without_tracing(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.detach()`, hidden from dispatch modes. The fake tensor mode would reject a real tensor."""
    with disable_dispatch_modes():
        return tensor.detach()


def list_written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the values that an ATen operator's schema marks as written, with lists flattened."""
    return _pytree.tree_leaves(
        [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(operator._schema.arguments)
            if argument.is_write
        ]
    )


def record_profiler_range(name: str) -> AbstractContextManager[object]:
    return torch._C._profiler._RecordFunctionFast(name)


def replace_op_call(op: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Python call of the `OpOverload` run `function`. Return the dispatcher's entry point, which it replaces."""
    dispatch, op._op = op._op, function
    return dispatch


def mark_constant_result(function: Callable[..., object]) -> None:
    """`torch.compiler.assume_constant_result`, without its two-second import of torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def make_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a C++ predicate: whether its arguments match `tensors` in type, dtype, device, shape, strides and
    `requires_grad`. It is false if a tensor is passed twice, and it can abort the process on a nested tensor.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def make_dynamic_tensor_guard(tensors: Sequence[torch.Tensor], is_dynamic: Sequence[bool]) -> Callable[..., bool]:
    """`make_tensor_guard`, except that a dynamic tensor may have any sizes and strides at the same rank."""
    pairs = list(zip(tensors, is_dynamic, strict=True))
    sizes = [[None if dynamic else size for size in tensor.shape] for tensor, dynamic in pairs]
    strides = [[None if dynamic else stride for stride in tensor.stride()] for tensor, dynamic in pairs]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


def get_strided_allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """Return `allocate(shape, strides, dtype)`, which creates an uninitialized tensor on the CPU or the current GPU."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cpu if device_type == "cpu" else guards._empty_strided_cuda  # type: ignore[attr-defined]


# CPU builds of torch lack the next two names, so they are not resolved at import.


def make_stream_getter(device_index: int) -> Callable[[], int]:
    """Return a function that returns the handle of the device's current stream."""
    return partial(torch._C._cuda_getCurrentRawStream, device_index)


def make_device_index_getter() -> Callable[[], int]:
    """Return a function that returns the index of the current GPU."""
    return torch._C._cuda_getDevice
