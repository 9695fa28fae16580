"""The self-test: runs an instance on random operands and compares its result with the reference."""

import math
from typing import Any

import torch

from jitgemm.errors import DeviceError
from jitgemm.planner.selection import Plan
from jitgemm.problem.gemm import GemmProblem, Layout, ScaleFormat, ScaleKind, get_scale_shape
from jitgemm.runtime import launcher, loader
from jitgemm.targets import TARGETS
from jitgemm.tensors import reference, views
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.preshuffle import PreshuffledWeight, get_kernel_operand
from jitgemm.tensors.validation import Operands, check_gemm

MAX_ROW_ERROR = 0.004  # relative L2 error of a row; rounding to bf16 contributes up to 2⁻⁸
_MAX_CPU_MULTIPLY_ADDS = 2**30  # up to this count, the CPU is faster than initializing the GPU's BLAS

_verified_binaries: set[tuple[Any, ...]] = set()


def make_random_operands(device_context: DeviceContext, problem: GemmProblem, m: int, n: int, groups: int) -> Operands:
    """Return contiguous operands with `problem`'s K, mode and scale format, without using the global RNG."""
    generator, k = torch.Generator(device_context.device).manual_seed(0), problem.k
    x_batch_shape = (groups,) if problem.mode == "batched" else ()
    w_batch_shape = () if problem.mode == "dense" else (groups,)

    def make_values(*shape: int) -> torch.Tensor:
        normal = torch.randn(shape, generator=generator, device=device_context.device, dtype=torch.bfloat16)
        return normal.to(getattr(torch, TARGETS[device_context.gpu_spec.target].fp8))

    def make_scales(batch_shape: tuple[int, ...], kind: ScaleKind, row_count: int) -> torch.Tensor:
        shape = (*batch_shape, *get_scale_shape(kind, row_count, k))
        return torch.rand(shape, generator=generator, device=device_context.device, dtype=torch.float32) + 0.5

    x, w = make_values(*x_batch_shape, m, k), make_values(*w_batch_shape, n, k)
    return Operands(
        x,
        apply_weight_layout(w, problem.w),
        make_scales(x_batch_shape, "group" if problem.scale_format is ScaleFormat.BLOCK else "row", m),
        make_scales(w_batch_shape, "block" if problem.scale_format is ScaleFormat.BLOCK else "row", n),
        group_sizes=make_random_group_sizes(m, groups).to(device_context.device) if problem.mode == "grouped" else None,
    )


def apply_weight_layout(w: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return the plain weight `w`, preshuffled if `layout` is, as a planner receives it."""
    return get_kernel_operand(PreshuffledWeight.from_plain(w)) if layout.is_preshuffled else w


def make_random_group_sizes(row_count: int, groups: int) -> torch.Tensor:
    """Return random group sizes on the CPU. Equal sizes would bias timings toward a tile that divides the mean."""
    group_ids = torch.randint(groups, (row_count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return group_ids.bincount(minlength=groups).int()


def measure_max_row_error(device_context: DeviceContext, plan: Plan, operands: Operands) -> float:
    """Return the largest relative row error of `plan`'s instance against float64, or NaN if the result has one."""
    is_fused = bool(plan.problem.quantization)
    signature = check_gemm(plan.problem.mode, operands, getattr(torch, plan.problem.out_dtype) if is_fused else None)
    out = torch.full(signature.out_shape, torch.nan, dtype=signature.out_dtype, device=device_context.device)
    operands = operands._replace(out=out)
    if is_fused:
        x = operands.x.to(signature.out_dtype)
        operands = _quantize_with_reference(plan, x, operands)
        from jitgemm.runtime import fused_linear  # deferred, because it would lengthen a process's first GEMM

        fused_linear.run_instance(plan.instance, device_context, signature, operands, x)
    else:
        launcher.bind_instance(plan.instance, device_context, signature, operands)(*operands)

    if out.numel() * signature.k <= _MAX_CPU_MULTIPLY_ADDS:
        out = out.cpu()
        operands = Operands(*(value.cpu() if torch.is_tensor(value) else value for value in operands))  # type: ignore[arg-type]
    batched = views.make_batched_views(signature, operands, out)
    expected = reference.compute_gemm(batched, torch.float64).reshape(out.shape)
    # Cancellation can make a short row's norm almost zero, so the divisor is at least the median norm.
    norms = expected.norm(dim=-1)
    return ((out - expected).norm(dim=-1) / norms.clamp(min=norms.median())).max().item()


def run_self_test(device_context: DeviceContext, plan: Plan) -> None:
    """Some hipcc releases have miscompiled CK, so each kernel's result is verified before its first use."""
    if not is_self_test_pending(device_context, plan):
        return
    if device_context.is_capturing():
        raise DeviceError(
            f"{plan.kernel} is first needed during graph capture, where its self-test cannot run. "
            "Call jitgemm.prepare(w, w_scale), or make the same call once, before capturing"
        )
    problem, (tile_m, tile_n, _) = plan.problem, plan.tile
    m = problem.m if problem.quantization else tile_m + 3  # a fused kernel may not support a larger M
    operands = make_random_operands(device_context, problem, m, min(problem.n, tile_n + 16), min(problem.groups, 2))
    error = measure_max_row_error(device_context, plan, operands)
    if not error <= MAX_ROW_ERROR:
        raise DeviceError(
            f"{plan.kernel} gave an incorrect result on this GPU (relative row error {error:.3g}) and was not used. "
            f"Build with another hipcc (JITGEMM_HIPCC), or run: jitgemm ban {plan.kernel}"
        )
    _verified_binaries.add(_make_binary_keys(device_context, plan))


def is_self_test_pending(device_context: DeviceContext, plan: Plan) -> bool:
    return requires_self_test(device_context) and _make_binary_keys(device_context, plan) not in _verified_binaries


def requires_self_test(device_context: DeviceContext) -> bool:
    return TARGETS[device_context.gpu_spec.target].requires_self_test and not device_context.emulated


def _quantize_with_reference(plan: Plan, x: torch.Tensor, operands: Operands) -> Operands:
    """Return `operands` with the quantized `x` and its scales."""
    from jitgemm.problem.quantizers import FP8_LIMITS  # deferred, as `fused_linear` is

    per: ScaleKind = "group" if plan.problem.scale_format is ScaleFormat.BLOCK else "row"
    limit = FP8_LIMITS[TARGETS[plan.gpu_spec.target].fp8]
    scale = reference.compute_scales(x[None], per, limit, math.inf)
    return operands._replace(
        x=reference.quantize_values(x[None], scale, per, limit, operands.w.dtype)[0], x_scale=scale[0]
    )


def _make_binary_keys(device_context: DeviceContext, plan: Plan) -> tuple[Any, ...]:
    return tuple(loader.make_kernel_key(device_context, kernel) for kernel in plan.kernels)
