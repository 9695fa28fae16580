"""Lookups in the table of targets."""

import pytest

from jitgemm import backends, targets
from jitgemm.planner.selection import select_plan
from jitgemm.problem import quantizers
from jitgemm.problem.gemm import make_packed_problem

LOOKUPS = {
    "get_target": targets.get_target,
    "list_gpu_specs": targets.list_gpu_specs,
    "find_nearest_gpu_spec": lambda name: targets.find_nearest_gpu_spec(targets.GpuSpec(name, 104)),
    "get_registry": backends.get_registry,
    "get_toolchain": backends.get_toolchain,
    "get_driver": backends.get_driver,
    "list_kernels": quantizers.list_kernels,
    "select_plan": lambda name: select_plan(make_packed_problem(1, 16, 16), targets.GpuSpec(name, 104)),
}


@pytest.mark.parametrize("function_name", LOOKUPS)
def test_target_lookup_rejects_unknown_target(function_name):
    with pytest.raises(ValueError, match="unknown target 'gfx90a'; the targets are gfx942, gfx950, sm90"):
        LOOKUPS[function_name]("gfx90a")


def test_uses_ocp_fp8_excludes_only_gfx942():
    assert [name for name, target in targets.TARGETS.items() if not target.uses_ocp_fp8] == ["gfx942"]


def test_format_supported_gpus_lists_targets_and_gpu_models():
    assert targets.format_supported_gpus() == "gfx942 (MI300, MI325), gfx950 (MI350, MI355), sm90 (H100, H200, H20)"
