"""Reports the plan for a shape and why it was selected. Needs no GPU or compiler."""

import operator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from jitgemm import settings
from jitgemm.display import Table, TableDisplayMixin
from jitgemm.ops.explain_moe import MoeExplanation
from jitgemm.planner.fusion import UnquantizedInput, select_fused_plan
from jitgemm.planner.moe import resolve_moe_layout, select_moe_plan
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import Plan, rank_instances, round_up_to_bucket, select_plan
from jitgemm.problem.gemm import FLOAT_BYTES, Layout, Mode, WeightLayout, make_packed_problem
from jitgemm.problem.scale_kinds import parse_scale_kinds
from jitgemm.problem.shapes import MoeShape, check_weight_layout
from jitgemm.targets import DEFAULT_TARGET, GpuSpec, find_nearest_gpu_spec, get_target, list_gpu_specs

_ALTERNATIVE_COUNT = 3


@dataclass(frozen=True, repr=False)
class Explanation(TableDisplayMixin, Plan):
    """A plan that prints why it was selected."""

    banned: frozenset[str] = frozenset()
    fused_kernel: str | None = None  # the kernel with which `linear` quantizes x inside the GEMM

    def as_dict(self) -> dict[str, Any]:
        problem, bucketed_problem = self.problem, self.problem._replace(m=round_up_to_bucket(self.problem.m))
        ranked = rank_instances(problem, self.gpu_spec, self.banned)
        costs = {
            instance.name: instance.estimate_microseconds(bucketed_problem, find_nearest_gpu_spec(self.gpu_spec))
            for instance in ranked
        }
        return {
            **{"m": problem.m, "n": problem.n, "k": problem.k, "mode": problem.mode, "groups": problem.groups},
            **{"target": self.gpu_spec.target, "compute_units": self.gpu_spec.compute_units},
            **{"kernel": self.kernel, "instance": self.instance.name, "tile": list(self.tile), "tuned": self.tuned},
            "launches": [
                {"kernel": launch.kernel.name, "grid": list(launch.grid), "threads": launch.threads}
                for launch in self.launches
            ],
            "workspace_bytes": self.instance.get_workspace_bytes(problem),
            "weight_layout": problem.w.weight_layout,
            "copies": self.copies,
            "fused_kernel": self.fused_kernel,
            "relative_costs": {name: cost / costs[ranked[0].name] for name, cost in costs.items()},
        }

    def build_table(self) -> Table:
        report = self.as_dict()
        costs = report["relative_costs"]
        alternatives = [(name, cost) for name, cost in costs.items() if name != self.instance.name][:_ALTERNATIVE_COUNT]
        kind = "batch-invariant " if self.problem.batch_invariant else ""
        cost_reason = f"the lowest estimated time (tile waves, padding, memory traffic) of {len(costs)} {kind}instances"
        rows = [
            ("kernel", self.kernel),
            ("instance", self.instance.name),
            ("tile", _format_dimensions(self.tile)),
            ("why", "`jitgemm tune` measured it as the fastest on this GPU" if self.tuned else cost_reason),
            *(("next best", f"{name}, at {cost:.2f}× the lowest estimated time") for name, cost in alternatives),
            *(
                ("launch", f"{launch['kernel']}: {_format_dimensions(launch['grid'])} workgroups")
                for launch in report["launches"]
            ),
            *([("linear", f"{self.fused_kernel}, which also quantizes x")] if self.fused_kernel else []),
            *(("copy", f"{name}: {reason}") for name, reason in self.copies.items()),
            *([] if self.copies else [("copy", "none: every operand is used in place")]),
        ]
        title = f"{self.problem.label} on {self.gpu_spec.target} with {self.gpu_spec.compute_units} compute units"
        return Table(title, ("", "plan"), rows)


def explain(
    m: int,
    n: int,
    k: int,
    *,
    scales: str | tuple[str, str] = "row",
    target: str | None = None,
    bias: bool = False,
    out_dtype: Any = None,
    mode: Mode | Literal["moe"] = "dense",
    groups: int = 1,
    top_k: int | None = None,
    compute_units: int | None = None,
    x_strides: tuple[int, ...] | None = None,
    w_strides: tuple[int, ...] | None = None,
    weight_layout: WeightLayout = "plain",
) -> Any:
    """Return the plan for aligned operands, which are contiguous unless `x_strides` or `w_strides` is passed.

    `target` defaults to the current GPU's, or to gfx942 if there is no GPU. The result is an `Explanation`.
    With mode="moe", it is the `MoeExplanation` of a `fused_moe` layer: M tokens, inner size N, hidden size K.
    With weight_layout="preshuffled", the weights are results of `preshuffle_weight`.
    """
    check_weight_layout(weight_layout)
    if w_strides and weight_layout == "preshuffled":
        raise ValueError('w_strides does not apply to weight_layout="preshuffled"')
    sizes = {"M": m, "N": n, "K": k, "groups": groups, "compute_units": 1 if compute_units is None else compute_units}
    for name, size in sizes.items():
        if operator.index(size) < 1:
            raise ValueError(f"{name} must be at least 1, not {size}; an empty GEMM needs no kernel")
    dtype = str(out_dtype or "bfloat16").removeprefix("torch.")
    if dtype not in FLOAT_BYTES:
        raise ValueError(f"out_dtype must be one of {', '.join(FLOAT_BYTES)}, not {out_dtype!r}")
    gpu_spec = list_gpu_specs(target)[0] if target else _get_local_gpu_spec()
    gpu_spec = gpu_spec._replace(compute_units=compute_units or gpu_spec.compute_units)
    overrides = load_planner_overrides()
    weight_layout = weight_layout if get_target(gpu_spec.target).has_preshuffled_layout else "plain"
    if mode == "moe":
        if x_strides or w_strides:
            raise ValueError('x_strides and w_strides do not apply to mode="moe"')
        weight_layout = resolve_moe_layout(gpu_spec.target, overrides.banned, weight_layout)
        moe_shape = MoeShape(m, n, k, groups, parse_scale_kinds(scales)[1], top_k, weight_layout=weight_layout)
        moe_problem = moe_shape.make_problem(m)
        return MoeExplanation(**vars(select_moe_plan(moe_problem, gpu_spec, overrides)), banned=overrides.banned)
    if top_k is not None:
        raise ValueError(f'top_k applies only to mode="moe", not to {mode!r}')
    if mode not in get_args(Mode) or (mode == "dense" and groups != 1):
        raise ValueError(
            f'mode must be "batched", "grouped", "moe", or "dense" with one group; not {mode!r} with {groups}'
        )
    problem = make_packed_problem(
        m,
        n,
        k,
        *parse_scale_kinds(scales),
        out_dtype=dtype,
        bias_dtype=dtype if bias else None,
        mode=mode,
        groups=groups,
        weight_layout=weight_layout,
    )
    problem = problem._replace(
        x=_parse_strides("x", x_strides) or problem.x, w=_parse_strides("w", w_strides) or problem.w
    )
    plan = select_plan(problem, gpu_spec, overrides)
    fused_plan = select_fused_plan(plan, UnquantizedInput(problem.x), overrides)
    return Explanation(**vars(plan), banned=overrides.banned, fused_kernel=fused_plan.kernel if fused_plan else None)


def _parse_strides(name: str, strides: tuple[int, ...] | None) -> Layout | None:
    if strides is None:
        return None
    if len(strides) not in (2, 3) or min(map(operator.index, strides)) < 0:
        raise ValueError(f"{name}_strides is {strides!r}; pass {name}.stride() of a 2-D or 3-D tensor")
    return Layout(strides[-2], strides[-1], strides[0] if len(strides) == 3 else 0)


def _get_local_gpu_spec() -> GpuSpec:
    if emulated_target := settings.get_settings().emulate:
        return list_gpu_specs(emulated_target)[0]
    from jitgemm.tensors.devices import get_default_device, get_device_context  # only this needs torch

    device_context = get_device_context(get_default_device())
    return device_context.gpu_spec if device_context else list_gpu_specs(DEFAULT_TARGET)[0]


def _format_dimensions(sizes: Any) -> str:
    return "×".join(map(str, sizes))
