"""Every MoE instance of every backend, and the plans that combine them."""

from itertools import cycle, islice

import pytest
import torch
from moe_helpers import check_layer, compute_expected, make_layer

from jitgemm import backends
from jitgemm.planner.moe import rank_moe_instances, select_moe_plan
from jitgemm.problem import moe_launches
from jitgemm.problem.moe import Projection, make_packed_moe_problem
from jitgemm.runtime.moe import bind_moe_instances
from jitgemm.targets import TARGETS, list_gpu_specs
from jitgemm.tensors.devices import get_device_context


def check_every_instance(device, activation="silu", max_median_error=0.012, **options):
    """Run each instance at least once for each projection that it supports."""
    layer = make_layer(device, **options)
    gpu_spec = get_device_context(layer.x.device).gpu_spec
    sizes = [options[name] for name in ("tokens", "experts", "top_k", "hidden", "inner")]
    problem = make_packed_moe_problem(*sizes, options["scales"])._replace(activation=activation)
    gate_up, down = (rank_moe_instances(problem, projection, gpu_spec) for projection in Projection)
    pairs = []
    for is_unsorted in False, True:
        gate_up_instances, down_instances = (
            [candidate for candidate in ranked if candidate.is_unsorted == is_unsorted] for ranked in (gate_up, down)
        )
        pairs += islice(
            zip(cycle(gate_up_instances), cycle(down_instances)), max(len(gate_up_instances), len(down_instances))
        )
    expected = compute_expected(layer, activation)
    for pair in pairs:
        call = bind_moe_instances(pair, layer._replace(out=torch.empty_like(layer.x)), activation)
        check_layer(layer, call, expected=expected, max_median_error=max_median_error)
    return {instance for pair in pairs for instance in pair}


@pytest.mark.parametrize("scales", ["row", "block"])
def test_moe_instances_match_float64_across_row_tiles(kernel_device, scales):
    sizes = {"tokens": 131, "experts": 4, "top_k": 2, "hidden": 272, "inner": 144}
    check_every_instance(kernel_device, **sizes, scales=scales, routing="skewed", has_biases=True)


def test_moe_instances_match_float64_with_split_k(kernel_device):
    sizes = {"tokens": 4, "experts": 2, "top_k": 2, "hidden": 656, "inner": 528}
    instances = check_every_instance(kernel_device, **sizes, scales="row", has_biases=True)
    assert any(instance.splits > 1 for instance in instances)


@pytest.mark.parametrize("inner", [128, 132])
def test_moe_instances_match_float64_with_bfloat16_gate_up(kernel_device, monkeypatch, inner):
    monkeypatch.setattr(moe_launches, "_MAX_FP32_GATE_UP_BYTES", 0)
    sizes = {"tokens": 20, "experts": 2, "top_k": 2, "hidden": 144, "inner": inner}
    check_every_instance(kernel_device, max_median_error=0.025, **sizes, scales="block")


@pytest.mark.parametrize("top_k", [2, 4, 6])
def test_combine_kernel_matches_float64_with_several_vectors_per_lane(kernel_device, monkeypatch, top_k):
    monkeypatch.setattr(moe_launches, "_MIN_COMBINE_WARPS", 0)
    check_layer(make_layer(kernel_device, tokens=3, experts=2, top_k=top_k, hidden=2064, inner=16, routing="even"))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swigluoai", "swigluoai_interleaved"])
@pytest.mark.parametrize(("scales", "inner"), [("block", 384), ("row", 336)])
def test_moe_instances_apply_activation_over_several_waves(activation, scales, inner):
    sizes = {"tokens": 1700, "experts": 5, "top_k": 3, "hidden": 1168, "inner": inner}
    check_every_instance("cuda", activation, 0.025, **sizes, scales=scales, routing="skewed", has_biases=True)


@pytest.mark.gpu
def test_moe_instances_all_run_for_large_k():
    sizes = {"tokens": 8, "experts": 4, "top_k": 4, "hidden": 4096, "inner": 1024}
    instances = check_every_instance("cuda", **sizes, scales="block")
    target = get_device_context(torch.device("cuda")).gpu_spec.target
    all_instances = backends.get_moe_registry(target).list_moe_instances(target)
    assert {instance.kernel for instance in instances} == {instance.kernel for instance in all_instances}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 14336), (512, 10, 2048, 256), (32, 4, 2880, 2880)])
@pytest.mark.parametrize("tokens", [1, 16, 128, 1024, 16384])
def test_select_moe_plan_needs_less_memory_than_composed_layer(target, sizes, tokens):
    _, top_k, hidden, inner = sizes
    plan = select_moe_plan(make_packed_moe_problem(tokens, *sizes), list_gpu_specs(target)[0])
    # Per pair, in bf16: gate, up, the activated gate and their product; or gate, up and three copies of the output.
    composed_bytes = tokens * top_k * max(8 * inner, 4 * inner + 6 * hidden)
    assert plan.workspace.byte_count <= max(composed_bytes, 5 << 19)
