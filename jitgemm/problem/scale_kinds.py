"""Parsing and formatting the `scales` option, which names the scale kinds of x and w."""

from typing import Any

from jitgemm.problem.gemm import GemmProblem, ScaleFormat, ScaleKind

_ABBREVIATIONS = {"tensor": "tensor,tensor", "row": "row,row", "block": "group,block"}


def parse_scale_kinds(scales: str | tuple[str, str]) -> tuple[ScaleKind, ScaleKind]:
    """Parse "tensor", "row", "block", or a pair of kinds such as "float,row". "float" is a per-tensor scale."""
    text = (",".join(scales) if isinstance(scales, tuple | list) else str(scales)).lower().replace(" ", "")
    kinds: Any = tuple(_ABBREVIATIONS.get(text, text).replace("float", "tensor").split(","))
    if len(kinds) != 2 or not (set(kinds) <= {"tensor", "row"} or kinds in (("group", "block"), ("block", "block"))):
        raise ValueError(
            f'scales is {scales!r}; use "tensor", "row" or "block", or the kinds of x and w: "group,block", '
            '"block,block", or any pair of float, tensor and row, such as "float,row"'
        )
    return kinds


def format_scale_kinds(problem: GemmProblem) -> str:
    """Return the value of the `scales` option that selects the same kernels as `problem`."""
    x_kind, w_kind = problem.x_scale.kind, problem.w_scale.kind
    if problem.scale_format is ScaleFormat.ROW:  # up to K = 128, this includes group and block scales
        x_kind, w_kind = ("tensor" if kind == "tensor" else "row" for kind in (x_kind, w_kind))
    if (x_kind, w_kind) in (("tensor", "tensor"), ("row", "row"), ("group", "block")):
        return w_kind
    return f"{x_kind},{w_kind}"
