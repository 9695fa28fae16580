"""The declaration of an operation, and the routing of its calls to the plan cache or to torch's dispatcher."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import Options, Planner, run_cached_plan
from jitgemm.tensors import torch_internals
from jitgemm.tensors.preshuffle import AddressableWeight


class Operation:
    """One operation. The signature of the function that `declare_signature` decorates defines its custom op.

    That function passes the plan cache the fields of `argument_type`, in order, as the arguments, and its remaining
    parameters, in order, as the options. `custom_ops.py` derives the schema, the kernel and the dispatch from this.
    Exported programs call a custom op by position, so a new parameter goes after `out` and defaults to None.

    Args:
        planner: validates a call and returns its `BoundCall`.
        argument_type: the NamedTuple of the planner's arguments. A field that is not a parameter is None.
        make_fake_output: `(arguments, *options)` to uninitialized outputs, for tracing and meta tensors.
        resolve_options: `(arguments, *options)` to options without None, so that a graph holds explicit dtypes.
        check_values: validates the values of the optional scales in the custom op; no guard checks a float.
        copy_to_out: `(arguments, result)` to `out`, if the operation does not overwrite all of `out`.
    """

    function: Callable[..., Any]

    def __init__(
        self,
        name: str,
        planner: Planner,
        argument_type: Any,
        make_fake_output: Callable[..., Any],
        resolve_options: Callable[..., Options] | None = None,
        check_values: Callable[[Any], None] | None = None,
        copy_to_out: Callable[[Any, Tensor], Tensor] | None = None,
    ) -> None:
        self.name = name
        self.qualified_name = f"jitgemm::{name}"
        self.planner = planner
        self.argument_type = argument_type
        self.make_fake_output = make_fake_output
        self.resolve_options = resolve_options
        self.check_values = check_values
        self.copy_to_out = copy_to_out

    def declare_signature[F: Callable[..., Any]](self, function: F) -> F:
        self.function = function
        return function

    @staticmethod
    def requires_dispatcher(arguments: Arguments) -> bool:
        if (
            torch_internals.get_dispatch_mode_count()
            or torch.jit.is_tracing()
            or torch_internals.is_functorch_transform_active()
            or torch_internals.is_pre_dispatch_active()
        ):
            return True
        return any(
            tensor.is_meta
            or tensor.is_neg()  # negated views and zero tensors do not hold their values in memory
            or torch_internals.is_zero_tensor(tensor)
            or (tensor.requires_grad and torch.is_grad_enabled())
            or (
                type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
                and type(tensor) is not AddressableWeight
            )
            for tensor in arguments
            if isinstance(tensor, Tensor)
        )

    def call_custom_op(self, arguments: Arguments, options: Options) -> Any:
        return _import_custom_ops().CALLERS[self.name](arguments, options)

    def run_instrumented(self, arguments: Arguments, options: Options) -> Any:
        """Run a call under Dynamo, forward-mode autograd or the profiler."""
        if is_dynamo_compiling():
            return self.call_custom_op(arguments, options)
        if torch_internals.is_forward_ad_active():
            _import_custom_ops().reject_tangents(arguments)
        if self.requires_dispatcher(arguments):
            return self.call_custom_op(arguments, options)
        with torch_internals.record_profiler_range(self.qualified_name):
            return run_cached_plan(self.planner, arguments, options)


def _import_custom_ops() -> ModuleType:
    """Deferred: registration would add 25% to a process's first call, and eager calls need no custom op."""
    import jitgemm.ops.custom_ops as custom_ops

    return custom_ops
