"""The fused MoE layer."""

from typing import Any

import torch

from jitgemm import backends
from jitgemm.ops.gemm import check_format
from jitgemm.ops.preshuffle import add_unshuffle_fallback
from jitgemm.planner.moe import list_moe_kernels, resolve_moe_layout
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.problem import copies
from jitgemm.problem.moe import Activation, make_packed_moe_problem
from jitgemm.runtime.guards import Arguments, BoundCall, guard_out_overlap
from jitgemm.runtime.moe import ROLES, bind_moe
from jitgemm.runtime.moe_loading import load_moe_kernels, run_moe_self_test, select_and_load_moe_plan
from jitgemm.runtime.shared_plans import SharedPlan
from jitgemm.tensors.devices import DeviceContext, get_device_context
from jitgemm.tensors.moe import MoeArguments, MoeSignature, check_moe, infer_weight_granularity
from jitgemm.tensors.moe_reference import compute_moe
from jitgemm.tensors.preshuffle import AddressableWeight
from jitgemm.tensors.scales import ScaleLike


@add_unshuffle_fallback
def plan_moe(device_context: DeviceContext | None, arguments: Arguments, activation: Activation) -> BoundCall:
    moe_arguments = MoeArguments(*arguments)
    signature = check_moe(moe_arguments, activation)
    if device_context is not None:
        check_format(device_context, moe_arguments.w_gate_up.dtype)
    if device_context is None or signature.is_empty:
        call = _bind_torch_path(signature)
    else:
        call = bind_moe(
            device_context, signature, moe_arguments, lambda problem: select_and_load_moe_plan(device_context, problem)
        )
    if isinstance(call, SharedPlan):
        return call
    return guard_out_overlap(arguments, call, ROLES.out_index, ROLES.disjoint_indices)


def prepare_moe(w_gate_up: torch.Tensor, gate_up_scale: ScaleLike) -> list[str]:
    """Load every kernel that `fused_moe` can use on the weight's device, and return their names."""
    if w_gate_up.dim() != 3 or w_gate_up.shape[1] % 2:
        raise ValueError(f"w_gate_up must be [E, 2I, H], but it is {list(w_gate_up.shape)}")
    scale_kind = infer_weight_granularity("gate_up_scale", gate_up_scale, w_gate_up).kind
    device_context = get_device_context(w_gate_up.device)
    if device_context is None or not w_gate_up.numel():
        return []
    check_format(device_context, w_gate_up.dtype)
    (experts, row_count, hidden), target = w_gate_up.shape, device_context.gpu_spec.target
    banned = load_planner_overrides().banned
    layout = resolve_moe_layout(target, banned, "preshuffled" if type(w_gate_up) is AddressableWeight else "plain")
    problem = make_packed_moe_problem(1, experts, 1, hidden, row_count // 2, scale_kind, layout)
    kernels = *list_moe_kernels(target, banned, layout), copies.get_kernel(target)
    instances = backends.list_moe_instances(target, layout)
    with device_context.make_current():
        load_moe_kernels(device_context, kernels, problem)
        run_moe_self_test(device_context, (instance for instance in instances if instance.kernel in kernels))
    return [kernel.name for kernel in kernels]


def _bind_torch_path(signature: MoeSignature) -> BoundCall:
    is_zero = signature.is_empty and signature.inner > 0  # with an inner size of 0, an expert's output is its bias

    @torch.no_grad()
    def run_with_torch(*values: Any) -> torch.Tensor:
        arguments = MoeArguments(*values)
        out = arguments.x.new_empty(arguments.x.shape) if arguments.out is None else arguments.out
        return out.zero_() if is_zero else out.copy_(compute_moe(signature, arguments, torch.float32))

    return run_with_torch
