"""Kernel time of batch-invariant mode over that of the default mode."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch

from jitgemm.bench.inputs import make_random_tensor
from jitgemm.display import Table
from jitgemm.ops.api import gemm, quantize
from jitgemm.problem.scale_kinds import parse_scale_kinds
from jitgemm.runtime.timing import get_rotation_count, measure_kernel_time
from jitgemm.settings import configure

WEIGHT_SHAPES = ((1280, 8192), (6144, 4096), (4096, 14336))
_M_VALUES = (1, 4, 16, 64, 256, 1024, 4096)


def measure_slowdowns(weight_shapes: Sequence[tuple[int, int]]) -> dict[str, list[float]]:
    """Return the ratio at each of `_M_VALUES`, by weight."""
    ratios = {}
    for scales in ("row", "block"):
        x_kind, w_kind = parse_scale_kinds(scales)
        for n, k in weight_shapes:
            x, x_scale = quantize(make_random_tensor(max(_M_VALUES), k, seed=0), x_kind)
            w, w_scale = quantize(make_random_tensor(n, k, seed=1), w_kind)
            weights = [w.clone() for _ in range(get_rotation_count(w))]
            ratios[f"{n}×{k}, {scales}"] = [_measure_ratio(x[:m], weights, x_scale[:m], w_scale) for m in _M_VALUES]
    return ratios


def build_table(ratios: dict[str, list[float]]) -> Table:
    rows = [
        (name, *(f"{ratio:.2f}" for ratio in (*values, statistics.geometric_mean(values))))
        for name, values in ratios.items()
    ]
    header = ("weight", *(f"M = {m}" for m in _M_VALUES), "geometric mean")
    return Table("Kernel time, batch-invariant over default", header, rows)


def _measure_ratio(x: torch.Tensor, weights: list[torch.Tensor], x_scale: torch.Tensor, w_scale: torch.Tensor) -> float:
    microseconds = {}
    for batch_invariant in (False, True):
        with configure(batch_invariant=batch_invariant):
            microseconds[batch_invariant] = measure_kernel_time(
                [partial(gemm, x, w, x_scale, w_scale) for w in weights]
            )
    return microseconds[True] / microseconds[False]
