"""Ahead-of-time compilation, with no GPU."""

import operator
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from jitgemm import settings
from jitgemm.deploy import precompile
from jitgemm.deploy.model_configs import model_shapes
from jitgemm.deploy.required_kernels import list_required_kernels
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.display import Table, TableDisplayMixin
from jitgemm.problem.gemm import Mode, WeightLayout
from jitgemm.problem.kernel import KernelSpec
from jitgemm.problem.shapes import (
    KernelFamily,
    MoeFamily,
    Shape,
    WarmRequest,
    apply_weight_layouts,
    parse_weight_layouts,
)
from jitgemm.targets import TARGETS, get_target

Status = Literal["cached", "compiled", "received", "missing"]


@dataclass(frozen=True, repr=False)
class WarmReport(TableDisplayMixin):
    """The status of each required kernel."""

    cache: Path
    kernels: dict[KernelSpec, Status]

    @property
    def missing(self) -> list[str]:
        return [kernel.name for kernel, status in self.kernels.items() if status == "missing"]

    def as_dict(self) -> dict[str, Any]:
        rows = [{"target": k.target, "kernel": k.name, "status": status} for k, status in self.kernels.items()]
        return {"cache": str(self.cache), "complete": not self.missing, "kernels": rows}

    def build_table(self) -> Table:
        counts = ", ".join(f"{count} {status}" for status, count in sorted(Counter(self.kernels.values()).items()))
        rows = [(kernel.target, kernel.name, status) for kernel, status in self.kernels.items()]
        return Table(f"{len(rows)} kernels for {self.cache}: {counts}", ("target", "kernel", "status"), rows)


def warm(
    shapes: Any = None,
    *,
    all_kernels: bool = False,
    scales: str | None = None,
    target: str | Iterable[str] | None = None,
    mode: Mode | Literal["moe"] = "dense",
    groups: int | None = None,
    weight_layout: str | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    distributed: bool = False,
) -> WarmReport:
    """Compile into the cache, in parallel, each kernel that these shapes need, and the quantizers.

    `shapes` holds (M, N, K) or, for every M, (N, K); or it is the path of a shapes file or of a model's config.json;
    or a model converted by `jitgemm.nn.convert`. `scales` (by default a config's, or "row"), `mode` and `groups` apply
    where it does not specify them. With mode="moe", a shape is (inner size, hidden size) of a `fused_moe` layer.
    `all_kernels` adds every kernel of the target, or of the `scales` format if specified, and needs no `shapes`.
    `weight_layout` is "plain", "preshuffled" or "plain,preshuffled". By default, a shape is plain, `all_kernels`
    selects both, and a config.json also gets the preshuffled kernels that the engine plugins use.
    With `distributed`, every rank of a torch.distributed job must make the call, and they share the work.
    """
    if shapes is None and not all_kernels:
        raise TypeError("warm() requires shapes or all_kernels=True")
    layouts = parse_weight_layouts(weight_layout)
    requested_shapes = (
        [] if shapes is None else _resolve_shapes(shapes, scales, weight_layout, mode=mode, groups=groups)
    )
    if all_kernels:
        families: list[WarmRequest] = [
            *map(KernelFamily.from_scales, [scales] if scales else ["row", "block"]),
            MoeFamily(),
        ]
        requested_shapes += apply_weight_layouts(families, layouts or get_args(WeightLayout))
    kernels = [kernel for name in _resolve_targets(target) for kernel in list_required_kernels(requested_shapes, name)]
    current_settings = settings.get_settings()
    statuses: dict[KernelSpec, Status] = dict.fromkeys(kernels, "cached")
    if dry_run:
        statuses |= dict.fromkeys(
            precompile.find_missing_kernels(kernels, may_compile=current_settings.on_miss != "error"), "missing"
        )
        return WarmReport(current_settings.cache_dir[0], statuses)
    if distributed:
        from jitgemm.deploy import rank_sharing  # imports torch

        compiled, received = rank_sharing.share_compiles(kernels, jobs)
        statuses |= dict.fromkeys(received, "received")
        statuses |= dict.fromkeys(compiled, "compiled")
    # After sharing, this compiles only if a rank's toolchain differs from the sender's.
    statuses |= dict.fromkeys(precompile.compile_missing_kernels(kernels, jobs), "compiled")
    return WarmReport(current_settings.cache_dir[0], statuses)


def _resolve_shapes(shapes: Any, scales: str | None, weight_layout: str | None, **defaults: Any) -> list[WarmRequest]:
    defaults["scales"] = scales or "row"
    layouts = parse_weight_layouts(weight_layout) or ["plain"]
    if isinstance(shapes, str | os.PathLike):
        is_model = Path(shapes).is_dir() or Path(shapes).suffix.lower() == ".json"
        if is_model:
            return model_shapes(shapes, scales=scales, add_unfused=True, weight_layout=weight_layout)
        return [row for layout in layouts for row in read_shapes(shapes, **defaults, weight_layout=layout)]
    if callable(getattr(shapes, "modules", None)):
        layers = [module for module in shapes.modules() if hasattr(module, "jitgemm_shapes")]
        if not layers:
            raise ValueError("the model has no jitgemm layers; call jitgemm.nn.convert(model) first")
        layer_fields = (fields for layer in layers for fields in layer.jitgemm_shapes() if all(fields[:2]))
        return apply_weight_layouts([_make_layer_shape(*fields) for fields in layer_fields], layouts)
    return [
        shape
        if isinstance(shape, Shape | KernelFamily | MoeFamily)
        else _parse_sizes(shape, defaults | {"weight_layout": layout})
        for shape in shapes
        for layout in layouts
    ]


def _make_layer_shape(n: int, k: int, scales: str, mode: str = "dense", groups: int = 1) -> Shape | MoeFamily:
    return Shape.from_user_input(None, n, k, groups, scales=scales, mode=mode)


def _parse_sizes(sizes: Any, defaults: dict[str, Any]) -> Shape | MoeFamily:
    try:
        m = operator.index(sizes[0]) if len(sizes) == 3 and sizes[0] is not None else None
        n, k = map(operator.index, sizes[1:] if len(sizes) == 3 else sizes[:])  # a set has no order
    except (TypeError, ValueError, KeyError):
        raise TypeError(
            f"shapes must be a list of (M, N, K) or (N, K) in integers, but it contains {sizes!r}"
        ) from None
    return Shape.from_user_input(m, n, k, **defaults)


def _resolve_targets(target: str | Iterable[str] | None) -> list[str]:
    if not (target := target or settings.get_settings().emulate):
        from jitgemm.tensors.devices import get_default_target  # imports torch

        if not (target := get_default_target()):
            raise ValueError(f"no GPU was detected; specify a target: {', '.join(TARGETS)}")
    names = target if isinstance(target, str) else ",".join(target)
    return list(dict.fromkeys(get_target(name).name for name in names.split(",")))
