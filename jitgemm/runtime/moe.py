"""Runs a MoE plan on tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from jitgemm import backends
from jitgemm.jit.progress import logger
from jitgemm.planner.moe import TOKEN_BUCKETS, MoePlan
from jitgemm.problem.kernel import LaunchConfig
from jitgemm.problem.moe import Activation, MoeProblem
from jitgemm.problem.moe_arguments import MOE_OPERANDS
from jitgemm.problem.moe_launches import MoeWorkspace
from jitgemm.runtime import loader
from jitgemm.runtime.guards import ArgumentRoles, Arguments, BoundCall, PointerCall
from jitgemm.runtime.operand_copies import CopyingConfiguration, configure_copies, make_copying_binder
from jitgemm.runtime.shared_plans import call_with_pointers, make_shared_plan
from jitgemm.tensors import views
from jitgemm.tensors.devices import Allocation, DeviceContext, get_device_context, make_allocation
from jitgemm.tensors.formats import get_extent_bytes
from jitgemm.tensors.moe import (
    MATRIX_NAMES,
    MoeArguments,
    MoeSignature,
    check_moe,
    find_unaligned_matrices,
    list_noncontiguous_names,
    make_moe_problem,
)
from jitgemm.tensors.torch_internals import increment_versions

PlanSelector = Callable[[MoeProblem], MoePlan]

_NAMES = MoeArguments._fields
_OUT_INDEX = _NAMES.index("out")
ROLES = ArgumentRoles(
    row_indices=tuple(map(_NAMES.index, ("x", "topk_weights", "topk_ids", "out"))),
    aligned_indices=tuple(map(_NAMES.index, MATRIX_NAMES)),
    out_index=_OUT_INDEX,
    # x may overlap out, because it is quantized before any result is written.
    disjoint_indices=tuple(index for index, name in enumerate(_NAMES) if name not in ("x", "out")),
)


class _MoeConfiguration(NamedTuple):
    """The parts of a call that depend on the token count or on strides."""

    launches: tuple[LaunchConfig, ...]
    accesses: loader.MemoryAccesses
    out: Allocation
    workspace_shape: tuple[int]


def bind_moe(
    device_context: DeviceContext, signature: MoeSignature, arguments: MoeArguments, select_plan: PlanSelector
) -> BoundCall:
    """Return a `SharedPlan`, unless an argument needs a copy by torch."""
    noncontiguous_names = list_noncontiguous_names(arguments)

    def make_contiguous(original: MoeArguments) -> MoeArguments:
        return original._replace(**{name: getattr(original, name).contiguous() for name in noncontiguous_names})

    padded, unaligned = _describe_kernel_arguments(make_contiguous(arguments))
    for name in unaligned.keys() & {"w_gate_up", "w_down"}:
        _warn_weight_copy(name, tuple(unaligned[name].shape))
    plan = select_plan(make_moe_problem(signature, padded))
    bind: Callable[[Any], PointerCall] = _make_binder(device_context, plan)
    configuration: Any = _configure_moe(device_context, plan, plan.problem, padded)
    if supports_copies := bool(unaligned):
        bind = make_copying_binder(device_context, bind)
        configuration = _add_copies(device_context, configuration, unaligned)
    if not noncontiguous_names:
        key = plan.instances, plan.tilings, signature.top_k, supports_copies
        reconfigure = partial(_reconfigure_moe, device_context, plan, supports_copies)
        return make_shared_plan(
            key, signature.tokens, ROLES, reconfigure, bind, arguments, configuration, TOKEN_BUCKETS
        )
    launch_moe = partial(call_with_pointers, bind(configuration))

    # Temporaries come from the current stream's allocator, which reuses them only after the kernels have run.
    @torch.no_grad()
    def launch_on_copies(*values: Any) -> torch.Tensor:
        original = MoeArguments(*values)
        result = launch_moe(*make_contiguous(original))
        return result if original.out is None or result is original.out else original.out.copy_(result)

    return launch_on_copies


def bind_moe_instances(
    instances: Sequence[backends.MoeInstance], arguments: MoeArguments, activation: Activation = "silu"
) -> BoundCall:
    """Bind the layer with these gate-up and down instances, instead of those that the planner selects."""
    device_context = get_device_context(arguments.x.device)
    if device_context is None:
        raise ValueError("an instance runs only on GPU tensors, or on CPU tensors under JITGEMM_EMULATE")
    gate_up, down = instances
    return bind_moe(
        device_context,
        check_moe(arguments, activation),
        arguments,
        lambda problem: MoePlan(problem, device_context.gpu_spec, (gate_up, down)),
    )


def _describe_kernel_arguments(arguments: MoeArguments) -> tuple[MoeArguments, dict[str, torch.Tensor]]:
    """Return the arguments with an `out` and with the metadata of each copy, then `find_unaligned_matrices`."""
    if arguments.out is None:
        arguments = arguments._replace(
            out=views.get_metadata(arguments.x).new_empty(arguments.x.shape, arguments.x.dtype)
        )
    unaligned = find_unaligned_matrices(arguments)
    padded = {name: views.describe_padded_copy(getattr(arguments, name)) for name in unaligned}
    return arguments._replace(**padded), unaligned


def _reconfigure_moe(device_context: DeviceContext, plan: MoePlan, supports_copies: bool, values: Arguments) -> Any:
    """A plan that `supports_copies` also runs calls without any, so that alternating layouts need no planning."""
    arguments = MoeArguments(*values)
    signature = check_moe(arguments, plan.problem.activation)
    if signature.is_empty or signature.top_k != plan.problem.top_k or list_noncontiguous_names(arguments):
        raise ValueError(f"the plan for {plan.problem.label} does not support these arguments")
    padded, unaligned = _describe_kernel_arguments(arguments)
    if unaligned and not supports_copies:
        raise ValueError(f"the plan for {plan.problem.label} has not loaded the copy kernel")
    problem = make_moe_problem(signature, padded)._replace(batch_invariant=plan.problem.batch_invariant)
    configuration = _configure_moe(device_context, plan, problem, padded)
    return _add_copies(device_context, configuration, unaligned) if supports_copies else configuration


def _add_copies(
    device_context: DeviceContext, configuration: _MoeConfiguration, unaligned: dict[str, torch.Tensor]
) -> CopyingConfiguration:
    matrices_by_index = {_NAMES.index(name): matrices for name, matrices in unaligned.items()}
    return configure_copies(device_context, configuration, matrices_by_index, _OUT_INDEX, pads_out=True)


def _configure_moe(
    device_context: DeviceContext, plan: MoePlan, problem: MoeProblem, arguments: MoeArguments
) -> _MoeConfiguration:
    """`arguments` need no copy, and include `out`."""
    workspace = MoeWorkspace(problem, plan.tilings)
    accesses: loader.MemoryAccesses = ()
    if device_context.emulated:
        extents = (*map(get_extent_bytes, arguments), workspace.byte_count)
        accesses = tuple((extent, index >= _OUT_INDEX) for index, extent in enumerate(extents))
    out = make_allocation((problem.tokens, problem.hidden), arguments.x.dtype)
    return _MoeConfiguration(plan.build_launches(workspace), accesses, out, (workspace.byte_count,))


def _make_binder(device_context: DeviceContext, plan: MoePlan) -> Callable[[_MoeConfiguration], PointerCall]:
    kernels = loader.load_kernels(device_context, [launch.kernel for launch in plan.launches], plan.problem)
    get_stream, allocate = device_context.make_stream_getter(), device_context.get_strided_allocator()

    def bind_layer(configuration: _MoeConfiguration) -> PointerCall:
        launches, accesses, out_allocation, workspace_shape = configuration
        launch_kernels = loader.bind_launches(device_context, launches, MOE_OPERANDS, accesses, None, kernels)

        def launch_moe(arguments: Arguments, *pointers: int) -> torch.Tensor:
            if out_pointer := pointers[_OUT_INDEX]:
                out = arguments[_OUT_INDEX]
                increment_versions((out,))
            else:
                out = allocate(*out_allocation)
                out_pointer = out.data_ptr()
            workspace = allocate(workspace_shape, (1,), torch.uint8)  # streams and graphs must share no state
            values = (
                *pointers[:_OUT_INDEX],
                out_pointer,
                workspace.data_ptr(),
                0.0 if pointers[3] else arguments[3],  # gate_up_scale
                0.0 if pointers[4] else arguments[4],  # down_scale
            )
            launch_kernels(get_stream(), values)
            return out

        return launch_moe

    return bind_layer


@cache
def _warn_weight_copy(name: str, shape: tuple[int, ...]) -> None:
    logger.warning(
        "jitgemm: fused_moe copies %s of shape %s at every call. To avoid that, make it contiguous and zero-pad the "
        "hidden and inner sizes to multiples of 16",
        *(name, list(shape)),
    )
