"""Registers each `Operation` as `torch.ops.jitgemm.<name>`, for torch.compile, torch.export and autograd.

Fake kernels compute shapes only. Validation and planning happen when the op runs, so no trace depends on M.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from jitgemm.ops import api, gradients
from jitgemm.ops.operation import Operation
from jitgemm.ops.preshuffle import define_preshuffled_op
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.moe import Activation
from jitgemm.runtime.guards import Arguments
from jitgemm.runtime.plan_cache import Options, run_cached_plan
from jitgemm.tensors import torch_internals
from jitgemm.tensors.formats import check_scale
from jitgemm.tensors.scales import ScaleLike
from jitgemm.tensors.validation import check_out_matches, check_storage_and_devices

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    torch.dtype | None: "ScalarType",  # `Operation.resolve_options` replaces None
    ScaleKind: "str",
    Activation: "str",
    str: "str",
    bool: "bool",
}
# A scale is two schema arguments, `Tensor? name` and `float? name_value`, of which at most one is not None.
_SCALE_TYPES = (ScaleLike, ScaleLike | None)

# Compiled and exported graphs call `run_or_dispatch`. The dispatcher would enter Python twice, for autograd and for the
# kernel, which takes twice the time of a warm call. The functions are generated, since loops would add a quarter to it.
_TEMPLATE = """
def unpack_inputs({parameters}):
    return argument_type({arguments}), ({options})

def run_or_dispatch({parameters}):
    if is_dynamo_compiling():
        return op({inputs})
    if type(x) is Tensor and not (get_dispatch_mode_count() or has_torch_function_variadic({inputs})):
        arguments = ({arguments})
        if {needs_value_check}:
            check_values(argument_type(*arguments))
        if (result := run_cached_plan(planner, arguments, ({options}), fallback)) is not None:
            return result
    return dispatch({inputs})
"""

_library = torch.library.Library("jitgemm", "DEF")


class _DecliningFallback:
    """Makes `run_cached_plan` return None for a call that requires the dispatcher."""

    def __init__(self, operation: Operation) -> None:
        self.requires_dispatcher = operation.requires_dispatcher

    def call_custom_op(self, arguments: Arguments, options: Options) -> None:
        return None

    def run_instrumented(self, arguments: Arguments, options: Options) -> None:
        if torch_internals.is_forward_ad_active():
            reject_tangents(arguments)


def build_schema(function: Callable[..., Any]) -> str:
    """Derive an op schema from `function`'s annotations. It omits `out`; parameters after `out` default to None."""
    signature = inspect.signature(function)
    declarations, default = [], ""
    for name, parameter in signature.parameters.items():
        if name == "out":
            default = "=None"
        elif default and parameter.default is not None:
            raise TypeError(f"{function.__name__}'s parameter {name} follows out, so its default must be None")
        elif parameter.annotation in _SCALE_TYPES:
            declarations += [f"Tensor? {name}{default}", f"float? {name}_value{default}"]
        else:
            declarations.append(f"{_SCHEMA_TYPES[parameter.annotation]} {name}{default}")
    return f"({', '.join(declarations)}) -> {_SCHEMA_TYPES[signature.return_annotation]}"


def register_operation(operation: Operation) -> Callable[[Arguments, Options], Any]:
    """Define the custom op. Return a function, traceable by Dynamo, that calls it with a planner's arguments."""
    parameters = inspect.signature(operation.function).parameters
    argument_names = operation.argument_type._fields
    option_names = tuple(name for name in parameters if name not in argument_names)
    value_names = (*argument_names, *option_names)
    # For each parameter in the schema: its name, its index in (*arguments, *options), and whether it is a scale.
    schema_parameters = tuple(
        (name, value_names.index(name), parameter.annotation in _SCALE_TYPES)
        for name, parameter in parameters.items()
        if name != "out"
    )
    out_index = argument_names.index("out") if "out" in parameters else None

    functions = _compile_input_functions(operation, schema_parameters, len(value_names))
    unpack_inputs = functions["unpack_inputs"]

    def run_kernel(*inputs: Any) -> Any:
        arguments, options = unpack_inputs(*inputs)
        if operation.check_values is not None:
            operation.check_values(arguments)
        return run_cached_plan(operation.planner, arguments, options)

    def run_fake_kernel(*inputs: Any) -> Any:
        arguments, options = unpack_inputs(*inputs)
        # One meta input selects this kernel even if the others are real, and the output would be uninitialized.
        check_storage_and_devices(**arguments._asdict())
        return operation.make_fake_output(arguments, *options)

    schema = build_schema(operation.function)
    op = _define_op(operation.name, schema, run_kernel, run_fake_kernel)
    dispatch = torch_internals.replace_op_call(op, functions["run_or_dispatch"])
    functions.update(op=op, dispatch=dispatch)
    define_preshuffled_op(op, schema, run_kernel, run_fake_kernel, _define_op)

    def call_op(arguments: Arguments, options: Options) -> Any:
        if operation.resolve_options is not None:
            options = operation.resolve_options(operation.argument_type(*arguments), *options)
        values = (*arguments, *options)
        inputs: list[Any] = []
        for name, index, is_scale in schema_parameters:
            inputs.extend(_split_scale(name, values[index]) if is_scale else (values[index],))
        result = op(*inputs) if is_dynamo_compiling() else dispatch(*inputs)
        if out_index is None or (out := arguments[out_index]) is None:
            return result
        check_out_matches(out, tuple(result.shape), result.dtype)
        check_storage_and_devices(x=result, out=out)
        if operation.copy_to_out is not None:
            return operation.copy_to_out(operation.argument_type(*arguments), result)
        return out.copy_(result)

    return call_op


def reject_tangents(arguments: Arguments) -> None:
    """Forward-mode autograd would interpret a result without a tangent as a zero derivative."""
    if any(isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in arguments):
        gradients.raise_gradient_error()


def _compile_input_functions(
    operation: Operation, schema_parameters: tuple[tuple[str, int, bool], ...], value_count: int
) -> dict[str, Any]:
    """Return the namespace of `_TEMPLATE`'s functions, which take the op's inputs by position or by name."""
    parameters = inspect.signature(operation.function).parameters
    names, declarations, optional_scales, values = [*parameters], [], [], ["None"] * value_count
    inputs: list[str] = []
    for name, index, is_scale in schema_parameters:
        input_names = [name, f"{name}_value"] if is_scale else [name]
        default = "=None" if "out" in names[: names.index(name)] else ""
        inputs += input_names
        declarations += [input_name + default for input_name in input_names]
        values[index] = f"{name}_value if {name} is None else {name}" if is_scale else name
        if operation.check_values is not None and parameters[name].annotation == ScaleLike | None:
            optional_scales.append(f"arguments[{index}] is not None")
    argument_count = len(operation.argument_type._fields)
    source = _TEMPLATE.format(
        parameters=", ".join(declarations),
        inputs=", ".join(inputs),
        arguments="".join(f"{value}, " for value in values[:argument_count]),
        options="".join(f"{value}, " for value in values[argument_count:]),
        needs_value_check=" or ".join(optional_scales) or "False",
    )
    namespace: dict[str, Any] = {
        "Tensor": Tensor,
        "argument_type": operation.argument_type,
        "check_values": operation.check_values,
        "fallback": _DecliningFallback(operation),
        "get_dispatch_mode_count": torch_internals.get_dispatch_mode_count,
        "has_torch_function_variadic": has_torch_function_variadic,
        "is_dynamo_compiling": is_dynamo_compiling,
        "planner": operation.planner,
        "run_cached_plan": run_cached_plan,
    }
    exec(compile(source, f"<{operation.qualified_name}>", "exec"), namespace)
    namespace["run_or_dispatch"].__qualname__ = operation.qualified_name  # for the error of a missing argument
    return namespace


def _define_op(name: str, schema: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jitgemm::{name}", fake_kernel, lib=_library)
    gradients.register_backward(name, _library)
    return getattr(torch.ops.jitgemm, name).default


def _split_scale(name: str, scale: Any) -> tuple[Tensor | None, float | None]:
    if not (scale is None or isinstance(scale, (float, Tensor, torch.SymFloat, torch.SymInt))):
        check_scale(name, scale)  # the dispatcher would convert True to 1.0, and report a str as a schema mismatch
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


CALLERS = {value.name: register_operation(value) for value in vars(api).values() if isinstance(value, Operation)}
