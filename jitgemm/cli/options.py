"""Options shared by several commands."""

import re
from typing import Annotated, Any

import typer

from jitgemm.problem.shapes import MoeShape, Shape

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModeOption = Annotated[str, typer.Option(help="dense, batched, grouped or moe (tokens, inner size, hidden size).")]
WeightLayoutOption = Annotated[str, typer.Option(help="plain, or preshuffled for the result of preshuffle_weight.")]
TopKOption = Annotated[int | None, typer.Option(min=1, help="The experts per token, for --mode moe.")]
GroupsOption = Annotated[
    int | None, typer.Option(min=1, help="The number of batches or experts. A grouped M counts all rows.")
]


def parse_shape(text: str, defaults: dict[str, Any]) -> Shape | MoeShape:
    sizes = re.fullmatch(r"(?:(\d+)[,x×])?(\d+)[,x×](\d+)", text.replace(" ", "").lower())
    if not sizes:
        raise typer.BadParameter(f"{text!r} is not M,N,K or N,K", param_hint="--shape")
    return Shape.from_user_input(int(sizes[1]) if sizes[1] else None, int(sizes[2]), int(sizes[3]), **defaults)
