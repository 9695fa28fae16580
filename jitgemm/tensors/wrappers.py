"""The base class of tensor subclasses that store their values in another tensor and implement `__torch_dispatch__`."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from jitgemm.tensors import torch_internals


class WrapperTensor(Tensor):
    __torch_function__ = torch_internals.disabled_torch_function  # type: ignore[assignment]

    DATA_ASSIGNMENT_ERROR: ClassVar[str]  # the message for `plain_tensor.data = wrapper`

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _register_data_assignment_check()


def list_written_wrappers(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
    """Return the wrapper arguments that `operator` has written. `result` is its result for their plain values."""
    if operator.namespace == "c10d":  # the schemas of collectives do not mark the tensors that they write
        (result[-1] if isinstance(result, tuple) else result).wait()
        written = torch_internals.tree_leaves((args, kwargs))
    else:
        written = torch_internals.list_written_arguments(operator, args, kwargs)
    return [tensor for tensor in written if isinstance(tensor, WrapperTensor)]


@cache
def _register_data_assignment_check() -> torch.library.Library:
    """Only calls with a tensor subclass or a dispatch mode have this key. `__torch_dispatch__` never receives this
    operator. The cache keeps the library, and so the registration, alive.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl(torch_internals.shallow_copy_check_operator, _check_data_assignment, "PythonTLSSnapshot")
    return library


def _check_data_assignment(destination: Tensor, source: Tensor) -> bool:
    """Torch calls this in `destination.data = source`, which would give a plain tensor a null data pointer."""
    if isinstance(source, WrapperTensor) and not isinstance(destination, WrapperTensor):
        raise TypeError(source.DATA_ASSIGNMENT_ERROR)
    return torch_internals.shallow_copy_check_operator.decompose(destination, source)
