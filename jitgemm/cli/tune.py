"""`jitgemm tune`, `ban` and `unban`."""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jitgemm import settings
from jitgemm.cache import layout, tuning_records
from jitgemm.cli.options import GroupsOption, JsonOption, ModeOption, TopKOption, WeightLayoutOption, parse_shape
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.errors import DeviceError
from jitgemm.planner.bans import check_bans
from jitgemm.planner.moe import find_moe_unshuffle_reason
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import M_BUCKETS, find_unshuffle_reason, round_up_to_bucket
from jitgemm.problem.gemm import GemmProblem
from jitgemm.problem.moe import MoeProblem
from jitgemm.problem.shapes import MoeShape, Shape

NameArgument = Annotated[str, Argument(help="A kernel or an instance, as `jitgemm explain` names it.")]


def tune_shapes(
    shapes: Annotated[list[Path] | None, Option(help="A CSV file with the columns M,N,K or N,K.")] = None,
    shape: Annotated[list[str] | None, Option(help="M,N,K, or N,K for every M up to --max-m.")] = None,
    scales: Annotated[str, Option(help="tensor, row or block.")] = "row",
    mode: ModeOption = "dense",
    groups: GroupsOption = None,
    top_k: TopKOption = None,
    weight_layout: WeightLayoutOption = "plain",
    max_m: Annotated[int, Option(min=1, help="The largest M to tune for a shape with no M.")] = 1024,
    candidates: Annotated[int, Option(min=1, help="How many of the top-ranked instances to time.")] = 12,
    as_json: JsonOption = False,
) -> None:
    """Benchmark candidate instances on this GPU, reject incorrect ones, and store the fastest in the cache."""
    if not (shapes or shape):
        raise ValueError("no shapes to tune; pass --shapes FILE or --shape M,N,K")
    defaults: dict[str, Any] = {"scales": scales, "mode": mode, "groups": groups, "top_k": top_k}
    defaults["weight_layout"] = weight_layout.lower()
    requested_shapes = [parse_shape(text, defaults) for text in shape or ()]
    requested_shapes += [row for file in shapes or () for row in read_shapes(file, **defaults)]
    _list_problems(requested_shapes, max_m)  # validates them before the slow imports

    from jitgemm.deploy import autotune, autotune_moe
    from jitgemm.runtime.timing import measure_kernel_time
    from jitgemm.tensors.devices import get_default_device, get_device_context

    device_context = get_device_context(get_default_device())
    if device_context is None or device_context.emulated:
        raise DeviceError("tuning times kernels, so it needs a GPU; the emulator does not model time")
    layout.require_writable(settings.get_settings().cache_dir[0])
    target = device_context.gpu_spec.target
    problems, moe_problems = _list_problems([_resolve_layout(row, target) for row in requested_shapes], max_m)
    results = []
    pending_results: Iterable[autotune.TuningResult | autotune_moe.MoeTuningResult] = chain(
        autotune.tune_problems(device_context, problems, measure_kernel_time, candidates),
        autotune_moe.tune_moe_problems(device_context, moe_problems, measure_kernel_time, candidates),
    )
    for result in pending_results:
        results.append(result.as_dict())
        if not as_json:
            print(result, flush=True)
    if as_json:
        print(json.dumps(results, indent=2))


def _list_problems(shapes: list[Shape | MoeShape], max_m: int) -> tuple[list[GemmProblem], list[MoeProblem]]:
    m_buckets = [m for m in M_BUCKETS if m <= round_up_to_bucket(max_m)]
    gemm_shapes = [row for row in shapes if isinstance(row, Shape)]
    moe_shapes = [row for row in shapes if isinstance(row, MoeShape)]
    token_counts = [*range(1, min(max_m + 1, M_BUCKETS[0])), *m_buckets]
    return (
        [row.make_problem(m) for row in gemm_shapes for m in ([row.m] if row.m else m_buckets)],
        [row.make_problem(m) for row in moe_shapes for m in ([row.tokens] if row.tokens else token_counts)],
    )


def _resolve_layout(shape: Shape | MoeShape, target: str) -> Shape | MoeShape:
    """If no usable kernel reads a preshuffled weight, a call runs the plain kernels, so those are tuned."""
    banned = load_planner_overrides().banned
    if isinstance(shape, MoeShape):
        reason = find_moe_unshuffle_reason(target, banned)
    else:
        reason = find_unshuffle_reason(target, shape.make_problem(1).scale_format, banned)
    return replace(shape, weight_layout="plain") if reason else shape


def add_ban(name: NameArgument) -> None:
    """Exclude a kernel or instance from selection, in every process that uses this cache."""
    check_bans(name)
    tuning_records.ban_instance(name)
    print(f"{name} is banned. Run `jitgemm warm` again to compile its replacement, and restart running programs.")


def remove_ban(name: NameArgument) -> None:
    """Remove a ban."""
    banned_names = load_planner_overrides().banned
    if name not in banned_names:
        raise ValueError(f"{name!r} is not banned; the bans are: {', '.join(sorted(banned_names)) or 'none'}")
    tuning_records.unban_instance(name)
    print(f"{name} is no longer banned.")
