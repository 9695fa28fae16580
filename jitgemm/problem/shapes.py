"""GEMM shapes that are specified ahead of time, for precompilation and tuning."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from jitgemm.problem.gemm import GemmProblem, Mode, ScaleFormat, WeightLayout, check_limits, make_packed_problem
from jitgemm.problem.moe import MoeProblem, check_moe_limits, make_packed_moe_problem
from jitgemm.problem.scale_kinds import parse_scale_kinds


def check_weight_layout(weight_layout: object) -> None:
    if weight_layout not in get_args(WeightLayout):
        raise ValueError(f"weight_layout is {weight_layout!r}; use {' or '.join(get_args(WeightLayout))}")


def parse_weight_layouts(text: str | None) -> list[WeightLayout]:
    layouts: Any = [] if text is None else str(text).lower().replace(" ", "").split(",")
    for layout in layouts:
        check_weight_layout(layout)
    return layouts


@dataclass(frozen=True)
class _WeightLayoutField:
    weight_layout: WeightLayout = field(default="plain", kw_only=True)

    def __post_init__(self) -> None:
        check_weight_layout(self.weight_layout)


@dataclass(frozen=True)
class KernelFamily(_WeightLayoutField):
    """Every GEMM kernel of one scale format and weight layout. It replaces shapes that are unknown."""

    scale_format: ScaleFormat

    @staticmethod
    def from_scales(scales: str) -> "KernelFamily":
        return KernelFamily(ScaleFormat.BLOCK if parse_scale_kinds(scales)[1] == "block" else ScaleFormat.ROW)


@dataclass(frozen=True)
class MoeFamily(_WeightLayoutField):
    """Every kernel of `fused_moe` for one weight layout. They are independent of the shape and the scale kind."""


@dataclass(frozen=True)
class MoeShape(MoeFamily):
    """A `fused_moe` layer. Users write it as M,N,K = tokens, inner size, hidden size, with the mode "moe"."""

    tokens: int | None  # None means every count
    inner: int
    hidden: int
    experts: int
    scales: str = "row"
    top_k: int | None = None  # not needed to compile the kernels

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tokens", "inner", "hidden", "experts", "top_k"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name} is {size}; it must be at least 1")
        check_moe_limits(self.tokens or 1, self.experts, self.top_k or 1, self.hidden, self.inner)
        parse_scale_kinds(self.scales)

    def make_problem(self, tokens: int) -> MoeProblem:
        if self.top_k is None or self.top_k > self.experts:
            raise ValueError(f"the mode moe needs a top_k (--top-k) from 1 to {self.experts}, not {self.top_k}")
        scale_kind = parse_scale_kinds(self.scales)[1]
        return make_packed_moe_problem(
            tokens, self.experts, self.top_k, self.hidden, self.inner, scale_kind, self.weight_layout
        )


@dataclass(frozen=True)
class Shape(_WeightLayoutField):
    m: int | None  # None means every M
    n: int
    k: int
    scales: str = "row"
    mode: Mode = "dense"
    groups: int = 1
    bias_dtype: str | None = None
    out_dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        m = 1 if self.m is None else self.m
        for name, size in (("M", m), ("N", self.n), ("K", self.k), ("the group count", self.groups)):
            if size < 1:
                raise ValueError(f"{name} is {size}; it must be at least 1")
        check_limits(m, self.n, self.k, self.groups)
        parse_scale_kinds(self.scales)
        if self.mode not in get_args(Mode):
            raise ValueError(f"the mode is {self.mode!r}; use one of {', '.join(get_args(Mode))}, moe")
        if self.mode == "dense" and self.groups != 1:
            raise ValueError(f"{self.groups} groups need the mode batched or grouped")

    @staticmethod
    def from_user_input(
        m: int | None, n: int, k: int, groups: int | None = None, top_k: int | None = None, **fields: Any
    ) -> "Shape | MoeShape":
        """Require an explicit `groups` for any mode but dense, because it affects kernel selection."""
        if fields.get("mode") == "moe":
            if groups is None:
                raise ValueError("the mode moe needs groups: the number of experts")
            moe_fields = {name: fields[name] for name in ("scales", "weight_layout") if name in fields}
            return MoeShape(m, n, k, groups, top_k=top_k, **moe_fields)
        shape = Shape(m, n, k, groups=1 if groups is None else groups, **fields)
        if groups is None and shape.mode != "dense":
            raise ValueError(f"the mode {shape.mode} needs groups: the number of batches or experts")
        return shape

    def make_problem(self, m: int) -> GemmProblem:
        return make_packed_problem(
            m,
            self.n,
            self.k,
            *parse_scale_kinds(self.scales),
            out_dtype=self.out_dtype,
            bias_dtype=self.bias_dtype,
            mode=self.mode,
            groups=self.groups,
            weight_layout=self.weight_layout,
        )


type WarmRequest = Shape | KernelFamily | MoeFamily


def apply_weight_layouts(requests: Sequence[WarmRequest], layouts: Sequence[WeightLayout]) -> list[WarmRequest]:
    return [replace(request, weight_layout=layout) for layout in layouts for request in requests]
