"""`jitgemm explain`."""

import json
from typing import Annotated, Any

import typer

from jitgemm.cli.options import JsonOption, ModeOption, TopKOption, WeightLayoutOption
from jitgemm.ops.explain import explain as explain_shape


def print_plan(
    m: Annotated[int, typer.Argument(metavar="M")],
    n: Annotated[int, typer.Argument(metavar="N")],
    k: Annotated[int, typer.Argument(metavar="K")],
    target: Annotated[str | None, typer.Option(help="gfx942, gfx950 or sm90. By default, this machine's.")] = None,
    scales: Annotated[str, typer.Option(help="tensor, row or block; or x's and w's, as in float,row.")] = "row",
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    out_dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    mode: ModeOption = "dense",
    groups: Annotated[int, typer.Option(help="The number of batches or experts.")] = 1,
    top_k: TopKOption = None,
    weight_layout: WeightLayoutOption = "plain",
    compute_units: Annotated[int | None, typer.Option(help="By default, the target's most common count.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show which kernel is selected for a shape, and why. Needs no GPU or compiler."""
    options: dict[str, Any] = {"scales": scales, "bias": bias, "out_dtype": out_dtype, "mode": mode, "groups": groups}
    options["weight_layout"] = weight_layout.lower()
    plan = explain_shape(m, n, k, target=target, compute_units=compute_units, top_k=top_k, **options)
    print(json.dumps(plan.as_dict(), indent=2) if as_json else plan)
