"""Selects a MoE plan for this process, loads its kernels and runs their self-test."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jitgemm import backends, settings
from jitgemm.errors import DeviceError
from jitgemm.jit import binaries
from jitgemm.planner.moe import MoePlan, find_moe_unshuffle_reason, select_moe_plan
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.problem.gemm import ScaleKind, WeightLayout, get_scale_shape
from jitgemm.problem.kernel import KernelSpec
from jitgemm.problem.moe import MoeProblem, Projection, make_packed_moe_problem
from jitgemm.runtime import loader, self_test
from jitgemm.runtime.moe import bind_moe_instances
from jitgemm.targets import TARGETS
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.moe import MoeArguments, check_moe
from jitgemm.tensors.moe_reference import compute_moe
from jitgemm.tensors.preshuffle import PlainWeightRequired

# Relative L2 error of a row. A rounding difference in the first GEMM moves some activations to the next FP8 value.
MAX_MOE_ROW_ERROR = 0.08

_verified_binaries: set[tuple[Any, ...]] = set()


def select_and_load_moe_plan(device_context: DeviceContext, problem: MoeProblem) -> MoePlan:
    if settings.get_settings().record:
        from jitgemm.runtime.recording import record_problem

        record_problem(problem)
    overrides = load_planner_overrides()
    is_preshuffled = any(weights.layout.is_preshuffled for weights in problem.weights)
    if is_preshuffled and (reason := find_moe_unshuffle_reason(device_context.gpu_spec.target, overrides.banned)):
        raise PlainWeightRequired(reason)
    plan = select_moe_plan(problem, device_context.gpu_spec, overrides)
    load_moe_kernels(device_context, (launch.kernel for launch in plan.launches), problem)
    run_moe_self_test(device_context, plan.instances)
    return plan


def load_moe_kernels(device_context: DeviceContext, kernels: Iterable[KernelSpec], problem: MoeProblem) -> None:
    """Compile the missing kernels in parallel. A MoE layer has no fallback kernel, so this always blocks."""
    unloaded = [kernel for kernel in kernels if not loader.is_loaded(device_context, kernel)]
    if unloaded and settings.get_settings().on_miss != "error":
        binaries.compile_kernels(unloaded)
    for kernel in unloaded:
        loader.load_kernel(device_context, kernel, problem)


def run_moe_self_test(device_context: DeviceContext, instances: Iterable[backends.MoeInstance]) -> None:
    """Verify each CK kernel before its first use, as `self_test.run_self_test` does for a GEMM."""
    if not self_test.requires_self_test(device_context):
        return
    for instance in instances:
        if (key := loader.make_kernel_key(device_context, instance.kernel)) in _verified_binaries:
            continue
        name = instance.kernel.name
        if device_context.is_capturing():
            raise DeviceError(
                f"{name} is first needed during graph capture, where its self-test cannot run. "
                'Before capturing, call jitgemm.prepare(w_gate_up, gate_up_scale, mode="moe") or run the layer once'
            )
        is_preshuffled = instance in backends.list_moe_instances(device_context.gpu_spec.target, "preshuffled")
        layout: WeightLayout = "preshuffled" if is_preshuffled else "plain"
        problem = make_packed_moe_problem(tokens=131, experts=2, top_k=2, hidden=384, inner=256, weight_layout=layout)
        arguments = make_random_moe_arguments(device_context, problem)
        expected = compute_expected_result(MoeArguments(*(_move_to_cpu(value) for value in arguments)))
        error = measure_moe_row_error((instance, instance), arguments, expected)
        if not error <= MAX_MOE_ROW_ERROR:
            raise DeviceError(
                f"{name} gave an incorrect result on this GPU (relative row error {error:.3g}) and was not used. "
                f"Build with another hipcc (JITGEMM_HIPCC), or run: jitgemm ban {name}"
            )
        _verified_binaries.add(key)


def make_random_moe_arguments(device_context: DeviceContext, problem: MoeProblem) -> MoeArguments:
    """Return contiguous arguments with `problem`'s sizes and scale kinds, without using the global RNG."""
    device, generator = device_context.device, torch.Generator(device_context.device).manual_seed(0)
    fp8 = getattr(torch, TARGETS[device_context.gpu_spec.target].fp8)

    def make_weights(projection: Projection) -> tuple[torch.Tensor, torch.Tensor]:
        n, k = problem.get_weight_shape(projection)
        kind: ScaleKind = problem.weights[projection].scale.kind
        w = torch.empty(problem.experts, n, k, dtype=fp8, device=device)
        for matrix in w:  # one expert at a time, to bound the temporary memory
            matrix.copy_(torch.randn(n, k, generator=generator, device=device, dtype=torch.bfloat16))
        w = self_test.apply_weight_layout(w, problem.weights[projection].layout)
        scale_shape = (problem.experts, *get_scale_shape(kind, n, k))
        return w, (torch.rand(scale_shape, generator=generator, device=device, dtype=torch.float32) + 0.5) * k**-0.5

    (w_gate_up, gate_up_scale), (w_down, down_scale) = map(make_weights, Projection)
    x = torch.randn(problem.tokens, problem.hidden, generator=generator, device=device, dtype=torch.bfloat16)
    return MoeArguments(x, w_gate_up, w_down, gate_up_scale, down_scale, *make_random_routing(problem, generator))


def make_random_routing(problem: MoeProblem, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `topk_weights` and `topk_ids` for uniform routing over the global experts. The local ones are first."""
    shape = problem.tokens, problem.global_experts or problem.experts
    scores, ids = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32).topk(
        problem.top_k
    )
    return scores.softmax(-1), ids.int()


def compute_expected_result(arguments: MoeArguments) -> torch.Tensor:
    return compute_moe(check_moe(arguments, "silu"), arguments, torch.float64)


def measure_moe_row_error(
    instances: Sequence[backends.MoeInstance], arguments: MoeArguments, expected: torch.Tensor
) -> float:
    """Return the largest relative row error of these instances, or NaN if the result has one."""
    arguments = arguments._replace(out=torch.full_like(arguments.x, torch.nan))
    result = bind_moe_instances(instances, arguments)(*arguments).to(expected.device)
    norms = expected.norm(dim=-1)
    return ((result - expected).norm(dim=-1) / norms.clamp(min=norms.mean().item() or 1)).max().item()


def _move_to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
