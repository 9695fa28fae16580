"""Autotuning of MoE layers: time the complete layer with each candidate for one projection, and then for the other."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from jitgemm.cache import tuning_records
from jitgemm.deploy.autotune import MIN_SPEEDUP, Timer
from jitgemm.errors import DeviceError
from jitgemm.planner.moe import (
    InstancePair,
    list_moe_kernels,
    list_top_ranked_pairs,
    make_moe_tuning_key,
    rank_moe_instances,
)
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.runtime import moe_loading
from jitgemm.runtime.moe import bind_moe_instances
from jitgemm.tensors.devices import DeviceContext

_ROUTING_COUNT = 8  # successive calls select different experts, so that their weights are not in the GPU's caches


@dataclass(frozen=True)
class MoeTuningResult:
    """A pair of instances is named "gate-up instance + down instance"."""

    problem: MoeProblem
    predicted_instances: str
    best_instances: str
    microseconds: dict[str, float]  # of each pair with a correct result
    rejected: dict[str, float]  # the maximum row error of each incorrect pair

    def as_dict(self) -> dict[str, Any]:
        sizes = {name: getattr(self.problem, name) for name in ("tokens", "experts", "top_k", "hidden", "inner")}
        times = {"microseconds": self.microseconds, "rejected": list(self.rejected)}
        return {"mode": "moe"} | sizes | {"modelled": self.predicted_instances, "winner": self.best_instances} | times

    def __str__(self) -> str:
        predicted = self.predicted_instances
        lines = [f"{self.problem.label}: {self.best_instances}, {self.microseconds[self.best_instances]:.1f} µs"]
        if predicted != self.best_instances and predicted in self.microseconds:
            lines[0] += f", instead of {predicted} at {self.microseconds[predicted]:.1f} µs"
        lines += [f"  rejected {name}: the maximum row error is {error:.3g}" for name, error in self.rejected.items()]
        return "\n".join(lines)


def tune_moe_problems(
    device_context: DeviceContext, problems: Iterable[MoeProblem], timer: Timer, max_candidates: int
) -> Iterator[MoeTuningResult]:
    """Store each result immediately, so that an interrupted run keeps its completed shapes."""
    overrides = load_planner_overrides()
    gpu_spec, banned = device_context.gpu_spec, overrides.banned
    for problem in (problem._replace(batch_invariant=overrides.batch_invariant) for problem in problems):
        kernels = list_moe_kernels(gpu_spec.target, banned, problem.get_weight_layout(Projection.GATE_UP))
        moe_loading.load_moe_kernels(device_context, kernels, problem)
        best_pair, result = _benchmark_candidates(device_context, problem, banned, timer, max_candidates)
        keys = (make_moe_tuning_key(problem, projection, gpu_spec) for projection in Projection)
        tuning_records.store_tuning_results({key: instance.name for key, instance in zip(keys, best_pair, strict=True)})
        yield result


def _benchmark_candidates(
    device_context: DeviceContext, problem: MoeProblem, banned: frozenset[str], timer: Timer, max_candidates: int
) -> tuple[InstancePair, MoeTuningResult]:
    arguments = moe_loading.make_random_moe_arguments(device_context, problem)
    expected = moe_loading.compute_expected_result(arguments)
    generator = torch.Generator(device_context.device).manual_seed(1)
    routings = [moe_loading.make_random_routing(problem, generator) for _ in range(_ROUTING_COUNT)]
    rotated_arguments = [arguments._replace(topk_weights=weights, topk_ids=ids) for weights, ids in routings]
    microseconds: dict[str, float] = {}
    rejected: dict[str, float] = {}

    def measure_pair(pair: InstancePair) -> float:
        if (name := _format_pair(pair)) not in microseconds and name not in rejected:
            if (error := moe_loading.measure_moe_row_error(pair, arguments, expected)) <= moe_loading.MAX_MOE_ROW_ERROR:
                call = bind_moe_instances(pair, arguments)
                microseconds[name] = timer([partial(call, *values) for values in rotated_arguments])
            else:
                rejected[name] = error
        return microseconds.get(name, float("inf"))

    def optimize_pair(pair: InstancePair) -> InstancePair:
        for projection in Projection:
            ranked = rank_moe_instances(problem, projection, device_context.gpu_spec, banned)
            candidates = [instance for instance in ranked if instance.is_unsorted == pair[0].is_unsorted]
            pairs = [(pair[0], other) if projection else (other, pair[1]) for other in candidates[:max_candidates]]
            pair = min(pairs, key=measure_pair)
        return pair

    top_ranked_pairs = list_top_ranked_pairs(problem, device_context.gpu_spec, banned)
    predicted, fastest = top_ranked_pairs[0], min(map(optimize_pair, top_ranked_pairs), key=measure_pair)
    if not microseconds:
        raise DeviceError(
            f"every candidate for {problem.label} produced an incorrect result on this GPU "
            f"({', '.join(rejected)}); run `jitgemm doctor`, and try another compiler"
        )
    best = fastest if measure_pair(predicted) > MIN_SPEEDUP * measure_pair(fastest) else predicted
    return best, MoeTuningResult(problem, _format_pair(predicted), _format_pair(best), microseconds, rejected)


def _format_pair(pair: InstancePair) -> str:
    return " + ".join(instance.name for instance in pair)
