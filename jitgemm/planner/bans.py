"""Validation of the kernel and instance names in bans."""

import difflib
from itertools import product
from typing import get_args

from jitgemm import backends
from jitgemm.backends.amd.tiles import REMOVED_TILE_NAMES
from jitgemm.problem.gemm import ScaleFormat, WeightLayout, make_packed_problem
from jitgemm.targets import TARGETS


def check_bans(*names: str) -> None:
    """Raise ValueError for an unknown name, because a misspelled ban would leave the faulty kernel in use."""
    known_names = set(REMOVED_TILE_NAMES)
    for target, layout in product(TARGETS, get_args(WeightLayout)):
        registry = backends.get_registry(target)
        for scale_format in ScaleFormat:
            known_names |= {instance.name for instance in backends.list_instances(target, scale_format, layout)}
            known_names |= {kernel.name for kernel in backends.list_kernels(target, scale_format, layout)}
        for instance in backends.list_moe_instances(target, layout):
            known_names |= {instance.name, instance.kernel.name}
        if fallback_instance := registry.get_fallback_instance(
            make_packed_problem(1, 16, 16, weight_layout=layout), target
        ):
            known_names.add(fallback_instance.name)
    for name in names:
        if name not in known_names:
            matches = difflib.get_close_matches(name, known_names, n=1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise ValueError(
                f"invalid ban: no kernel or instance is called {name!r}; `jitgemm explain` prints the names.{hint}"
            )
