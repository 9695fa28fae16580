"""Planning of the dense, batched and grouped FP8 GEMMs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from jitgemm import backends
from jitgemm.ops.preshuffle import add_unshuffle_fallback
from jitgemm.planner.selection import Plan, make_plan
from jitgemm.problem.gemm import Mode
from jitgemm.runtime import launcher, plan_loading
from jitgemm.runtime.guards import ArgumentRoles, Arguments, BoundCall, PointerCall, guard_out_overlap
from jitgemm.runtime.operand_copies import make_copying_binder
from jitgemm.runtime.shared_plans import SharedPlan, make_shared_plan
from jitgemm.tensors import reference, views
from jitgemm.tensors.devices import DeviceContext, get_device_context
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, QUANTIZE_HINT, check_dtype, check_tensor, fp8_dtype
from jitgemm.tensors.preshuffle import get_kernel_operand
from jitgemm.tensors.validation import INPUT_INDICES, OUT_INDEX, GemmSignature, Operands, check_gemm

_ROLES = ArgumentRoles(
    row_indices=tuple(map(Operands._fields.index, ("x", "x_scale", "out"))),
    aligned_indices=tuple(map(Operands._fields.index, ("x", "w", "out"))),
    out_index=OUT_INDEX,
    disjoint_indices=INPUT_INDICES,
)


def run_with_instance(
    instance: backends.Instance, *arguments: Any, out_dtype: torch.dtype | None = None, **keywords: Any
) -> Any:
    """Run a GEMM on `instance`, bypassing the planner's selection. The mode is inferred from the operands."""
    operands = Operands(*map(get_kernel_operand, Operands(*arguments, **keywords)))
    return bind_with_instance(instance, operands, out_dtype)(*operands)


def bind_with_instance(
    instance: backends.Instance, operands: Operands, out_dtype: torch.dtype | None = None
) -> BoundCall:
    mode: Mode = "dense" if operands.w.dim() == 2 else "batched" if operands.x.dim() == 3 else "grouped"
    device_context = get_device_context(operands.x.device)
    if device_context is None:
        raise ValueError("an instance runs only on GPU tensors, or on CPU tensors under JITGEMM_EMULATE")
    signature = check_gemm(mode, operands, out_dtype)
    check_format(device_context, operands.x.dtype)
    return launcher.bind_instance(instance, device_context, signature, operands)


@add_unshuffle_fallback
def plan_gemm(
    mode: Mode, device_context: DeviceContext | None, arguments: Arguments, out_dtype: torch.dtype | None
) -> BoundCall:
    call = _bind_gemm(mode, device_context, Operands(*arguments), out_dtype)
    return call if isinstance(call, SharedPlan) else guard_out_overlap(arguments, call, OUT_INDEX, INPUT_INDICES)


def _bind_gemm(
    mode: Mode, device_context: DeviceContext | None, operands: Operands, out_dtype: torch.dtype | None
) -> BoundCall:
    signature = check_gemm(mode, operands, out_dtype)
    if device_context is not None:
        check_format(device_context, operands.x.dtype)
    if signature.is_empty:
        return _bind_torch_call(signature, _fill_with_bias)
    if device_context is None:
        return _bind_torch_call(signature, _fill_with_reference)
    flat_operands, unflattenable = views.replace_unflattenable_operands(signature, operands)
    batched, problem = launcher.make_views_and_problem(signature, flat_operands)
    plan, is_stale = plan_loading.select_and_load_plan(device_context, problem)
    if is_stale or launcher.requires_torch_copies(plan, flat_operands, batched):
        if unflattenable:
            batched, _ = launcher.make_views_and_problem(signature, operands)
        call = launcher.make_bound_call(device_context, plan, signature, operands, batched)
        return plan_loading.add_staleness_guard(is_stale, call)

    bind_gemm: Callable[[Any], PointerCall] = launcher.make_gemm_binder(device_context, plan)
    configuration: Any
    if supports_copies := bool(plan.copies or unflattenable):
        bind_gemm = make_copying_binder(device_context, bind_gemm)
        configuration = launcher.configure_with_copies(device_context, plan, signature, batched.operands, unflattenable)
    else:
        configuration = launcher.configure_gemm(device_context, plan, signature, batched.operands)
    reconfigure = partial(_reconfigure_gemm, device_context, plan, supports_copies, out_dtype)
    key = plan.instance, plan.kernels, supports_copies
    return make_shared_plan(key, signature.m, _ROLES, reconfigure, bind_gemm, operands, configuration)


def _reconfigure_gemm(
    device_context: DeviceContext,
    plan: Plan,
    supports_copies: bool,
    out_dtype: torch.dtype | None,
    arguments: Arguments,
) -> Any:
    """A plan that `supports_copies` also runs calls without any, so that alternating layouts need no planning."""
    operands, unflattenable = Operands(*arguments), dict[str, torch.Tensor]()
    signature = check_gemm(plan.problem.mode, operands, out_dtype)
    if supports_copies:
        operands, unflattenable = views.replace_unflattenable_operands(signature, operands)
    batched, problem = launcher.make_views_and_problem(signature, operands)
    new_plan = make_plan(plan.instance, problem._replace(batch_invariant=plan.problem.batch_invariant), plan.gpu_spec)
    if new_plan.kernels != plan.kernels or not new_plan.copies.keys() <= ({"x", "w"} if supports_copies else set()):
        raise ValueError(f"the plan for {plan.problem.label} does not support these operands")
    if supports_copies:
        return launcher.configure_with_copies(device_context, new_plan, signature, batched.operands, unflattenable)
    return launcher.configure_gemm(device_context, new_plan, signature, batched.operands)


plan_dense_gemm, plan_grouped_gemm = (partial(plan_gemm, mode) for mode in ("dense", "grouped"))


def resolve_gemm_options(operands: Operands, out_dtype: torch.dtype | None) -> tuple[torch.dtype]:
    dtype = out_dtype or (operands.out.dtype if isinstance(operands.out, torch.Tensor) else torch.bfloat16)
    check_dtype("out_dtype" if out_dtype else "out", dtype, FLOAT_DTYPES)
    return (dtype,)


def make_fake_gemm_output(w_rank: int, arguments: Any, out_dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialized result for the `x` and `w` fields of `arguments`."""
    x, w = arguments.x, arguments.w
    check_tensor("w", w, FP8_DTYPES, QUANTIZE_HINT)
    if w.dim() != w_rank or x.shape[-1:] != w.shape[-1:]:
        raise ValueError(f"x is {list(x.shape)} and w is {list(w.shape)}; w must be {w_rank}-D and both must end in K")
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=out_dtype)


def check_format(device_context: DeviceContext, dtype: torch.dtype) -> None:
    if dtype != (native_dtype := fp8_dtype(device_context.device)):
        raise TypeError(
            f"{device_context.gpu_spec.target} requires {native_dtype}, not {dtype}; "
            f"convert each operand and its scale with jitgemm.convert_fp8(q, scale, {native_dtype})"
        )


def _bind_torch_call(
    signature: GemmSignature, fill_output: Callable[[GemmSignature, Operands, torch.Tensor], None]
) -> BoundCall:
    @torch.no_grad()
    def run_with_torch(*arguments: Any) -> torch.Tensor:
        operands = Operands(*arguments)
        out = (
            operands.x.new_empty(signature.out_shape, dtype=signature.out_dtype)
            if operands.out is None
            else operands.out
        )
        fill_output(signature, operands, out)
        return out

    return run_with_torch


def _fill_with_reference(signature: GemmSignature, operands: Operands, out: torch.Tensor) -> None:
    out.copy_(
        reference.compute_gemm(views.make_batched_views(signature, operands, out), torch.float32).reshape(out.shape)
    )


def _fill_with_bias(signature: GemmSignature, operands: Operands, out: torch.Tensor) -> None:
    if operands.bias is None or not out.numel():
        out.zero_()
    elif (group_sizes := operands.group_sizes) is not None:
        ends = group_sizes.clamp(0, signature.m).cumsum(0)
        groups = torch.searchsorted(ends, torch.arange(signature.m, device=out.device), right=True)
        biases = operands.bias.reshape(-1, signature.n).expand(signature.groups, -1)
        out.copy_(torch.nn.functional.pad(biases, (0, 0, 0, 1))[groups])  # rows after the last group are zero
    else:
        out.copy_(operands.bias.reshape((-1, 1, signature.n) if signature.mode == "batched" else signature.n))
