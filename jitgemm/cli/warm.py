"""`jitgemm warm`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jitgemm import settings
from jitgemm.cli.options import GroupsOption, JsonOption, ModeOption, parse_shape
from jitgemm.deploy.model_configs import model_shapes
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.deploy.warm import warm
from jitgemm.errors import CacheMissError
from jitgemm.problem.shapes import Shape, WarmRequest, parse_weight_layouts


def warm_cache(
    target: Annotated[list[str] | None, Option(metavar="NAME", help="gfx942, gfx950 or sm90; else this GPU.")] = None,
    shapes: Annotated[list[Path] | None, Option(metavar="FILE", help="CSV with the columns M,N,K or N,K.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="[M,]N,K", help="With no M, every M.")] = None,
    model: Annotated[list[Path] | None, Option(metavar="PATH", help="A model's config.json or its directory.")] = None,
    tp: Annotated[list[int] | None, Option(metavar="N", min=1, help="The model's tensor parallelism.")] = None,
    ep: Annotated[int, Option(metavar="N", min=1, help="The model's expert parallelism.")] = 1,
    all_kernels: Annotated[bool, Option("--all", help="Every kernel of the target, or of --scales.")] = False,
    quantizers: Annotated[bool, Option("--quantizers", help="Only the quantizer and copy kernels.")] = False,
    scales: Annotated[str | None, Option(help="tensor, row or block. By default the model's, or row.")] = None,
    mode: ModeOption = "dense",
    groups: GroupsOption = None,
    weight_layout: Annotated[
        str | None, Option(help="plain, preshuffled, or both with a comma. --all and --model choose by default.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the kernels and compile nothing.")] = False,
    check: Annotated[bool, Option("--check", help="As --dry-run, and fail unless all are cached.")] = False,
    jobs: Annotated[int | None, Option("--jobs", "-j", min=1, help="The maximum number of parallel compiles.")] = None,
    cache_dir: Annotated[str | None, Option(help="Overrides JITGEMM_CACHE_DIR.")] = None,
    ban: Annotated[str | None, Option(help="Overrides JITGEMM_BAN.")] = None,
    alone: Annotated[bool, Option("--alone", help="Under torchrun, do not share compiles with other ranks.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile the kernels that some shapes need, ahead of time and with no GPU.

    --target, --shapes, --shape, --model and --tp may be repeated. Under torchrun, the ranks share the compiles.
    """
    if not (shapes or shape or model or all_kernels or quantizers):
        raise ValueError("no shapes to warm; pass --shapes FILE, --shape N,K, --model PATH or --all")
    if (tp or ep > 1) and not model:
        raise ValueError("--tp and --ep require --model; other shapes must already be sharded")
    defaults: dict[str, Any] = {"scales": scales or "row", "mode": mode}
    Shape.from_user_input(None, 1, 1, groups or 1, **defaults)  # an error in these options must name no file row
    defaults["groups"] = groups
    requested_shapes: list[WarmRequest] = []
    for layout in parse_weight_layouts(weight_layout) or ["plain"]:
        defaults["weight_layout"] = layout
        requested_shapes += [parse_shape(text, defaults) for text in shape or ()]
        requested_shapes += [row for file in shapes or () for row in read_shapes(file, **defaults)]
    for config_path in model or ():
        for tp_size in tp or (1,):
            requested_shapes += model_shapes(
                config_path, tp_size, ep=ep, scales=scales, add_unfused=True, weight_layout=weight_layout
            )

    is_distributed_job = os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    overrides = {name: value for name, value in (("cache_dir", cache_dir), ("ban", ban)) if value is not None}
    distributed = is_distributed_job and not alone
    with settings.configure(**overrides), _redirect_stdout_to_stderr() if distributed else nullcontext():
        report = warm(
            requested_shapes,
            all_kernels=all_kernels,
            scales=scales,
            target=target,
            weight_layout=weight_layout,
            dry_run=dry_run or check,
            jobs=jobs,
            distributed=distributed,
        )
    print(f"{json.dumps(report.as_dict()) if as_json else report}\n", end="")  # one write, so ranks do not interleave
    if check and report.missing:
        raise CacheMissError(f"{len(report.missing)} of {len(report.kernels)} kernels are missing; run without --check")


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Reserve stdout for the report: gloo may log each connection to file descriptor 1, from C++."""
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
