"""Selecting the instance of each projection of a MoE layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from jitgemm import backends
from jitgemm.errors import JitGemmError
from jitgemm.planner.selection import (
    M_BUCKETS,
    NO_OVERRIDES,
    PlannerOverrides,
    describe_missing_kernels,
    round_up_to_bucket,
)
from jitgemm.problem import moe_launches
from jitgemm.problem.gemm import SCALE_BLOCK, WeightLayout, ceil_div
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.targets import GpuSpec, find_nearest_gpu_spec

type InstancePair = tuple[backends.MoeInstance, backends.MoeInstance]

TOKEN_BUCKETS = (*range(1, M_BUCKETS[0]), *M_BUCKETS)  # exact for a few tokens, where each adds active experts

_BATCH_INVARIANT_TOKENS = 512  # the instances selected for this count run every count, so a row's bits are constant


@dataclass(frozen=True)
class MoePlan:
    problem: MoeProblem
    gpu_spec: GpuSpec
    instances: InstancePair  # indexed by Projection
    tuned: bool = False

    @cached_property
    def tilings(self) -> tuple[moe_launches.Tiling, moe_launches.Tiling]:
        """They are the same for every token count of a bucket."""
        problem = self.problem._replace(tokens=_round_up_tokens(self.problem.tokens))

        def make_tiling(projection: Projection) -> moe_launches.Tiling:
            tiling = self.instances[projection].get_tiling(problem, projection)
            row_tile_count = problem.estimate_row_tiles(tiling.row_tile_height)
            return tiling._replace(reads_weights_once=row_tile_count < 1.25 * problem.estimate_active_experts())

        return make_tiling(Projection.GATE_UP), make_tiling(Projection.DOWN)

    @cached_property
    def workspace(self) -> moe_launches.MoeWorkspace:
        return moe_launches.MoeWorkspace(self.problem, self.tilings)

    @cached_property
    def launches(self) -> tuple[LaunchConfig, ...]:
        return self.build_launches(self.workspace)

    def build_launches(self, workspace: moe_launches.MoeWorkspace) -> tuple[LaunchConfig, ...]:
        """`workspace` has this plan's tilings, and any token count of its bucket."""
        target = self.gpu_spec.target
        gate_up, down = (
            self.instances[projection].build_launch(workspace, projection, self.gpu_spec) for projection in Projection
        )
        combine = moe_launches.build_combine_launch(workspace, target)
        if workspace.is_unsorted:
            return gate_up, down, combine
        route = moe_launches.build_route_launch(
            workspace, target, backends.get_moe_registry(target).ROUTE_PREFETCH_BYTES
        )
        if workspace.tilings[Projection.GATE_UP].fuses_activation:
            return route, gate_up, down, combine
        return route, gate_up, moe_launches.build_activate_launch(workspace, target), down, combine


def find_moe_unshuffle_reason(target: str, banned: frozenset[str]) -> str | None:
    """Return why a layer with preshuffled weights must run on plain copies of them, or None."""
    kernel_names = {instance.kernel.name for instance in backends.list_moe_instances(target, "preshuffled")}
    return describe_missing_kernels(target, kernel_names, banned)


def resolve_moe_layout(target: str, banned: frozenset[str], weight_layout: WeightLayout) -> WeightLayout:
    """Return the layout that the kernels read if the caller's weights have `weight_layout`."""
    return "plain" if weight_layout == "plain" or find_moe_unshuffle_reason(target, banned) else weight_layout


def list_moe_kernels(
    target: str, banned: frozenset[str] = frozenset(), weight_layout: WeightLayout = "plain"
) -> tuple[KernelSpec, ...]:
    """Return every binary that `fused_moe` can use on `target`, for any shape, scales and activation."""
    instances = backends.list_moe_instances(target, resolve_moe_layout(target, banned, weight_layout))
    gemm_kernels = (instance.kernel for instance in instances)
    return *(
        kernel for kernel in dict.fromkeys(gemm_kernels) if kernel.name not in banned
    ), *moe_launches.list_shared_kernels(target)


def get_selection_tokens(problem: MoeProblem) -> int:
    return _BATCH_INVARIANT_TOKENS if problem.batch_invariant else _round_up_tokens(problem.tokens)


def _round_up_tokens(tokens: int) -> int:
    return tokens if tokens < M_BUCKETS[0] else round_up_to_bucket(tokens)


def make_moe_tuning_key(problem: MoeProblem, projection: Projection, gpu_spec: GpuSpec) -> str:
    layer = f"{projection.name.lower()}{problem.experts}of{problem.global_experts or problem.experts}top{problem.top_k}"
    scale_format = "block" if problem.has_block_scales(projection) else "row"
    scale_format += "-preshuffled" if problem.weights[projection].layout.is_preshuffled else ""
    shape = f"{get_selection_tokens(problem)}x{problem.inner}x{problem.hidden}"
    suffix = "/invariant" if problem.batch_invariant else ""
    return f"{gpu_spec.target}/{gpu_spec.compute_units}/{layer}/{scale_format}/{shape}{suffix}"


def select_moe_plan(problem: MoeProblem, gpu_spec: GpuSpec, overrides: PlannerOverrides = NO_OVERRIDES) -> MoePlan:
    problem = problem._replace(batch_invariant=overrides.batch_invariant)
    if overrides.tuned:
        tuned_instances = [
            instance
            for projection in Projection
            for instance in rank_moe_instances(problem, projection, gpu_spec, overrides.banned)
            if instance.name == overrides.tuned.get(make_moe_tuning_key(problem, projection, gpu_spec))
        ]
        match tuned_instances:
            case gate_up, down if gate_up.is_unsorted == down.is_unsorted:
                return MoePlan(problem, gpu_spec, (gate_up, down), tuned=True)
    return MoePlan(problem, gpu_spec, list_top_ranked_pairs(problem, gpu_spec, overrides.banned)[0])


def list_top_ranked_pairs(problem: MoeProblem, gpu_spec: GpuSpec, banned: frozenset[str]) -> list[InstancePair]:
    """Return the best pair of sorted instances and, if there is one, of unsorted ones, in order of estimated time."""
    problem, gpu_spec = problem._replace(tokens=get_selection_tokens(problem)), find_nearest_gpu_spec(gpu_spec)
    gate_up, down = (
        {
            instance.is_unsorted: instance
            for instance in reversed(_rank_instances(problem, projection, gpu_spec, banned))
        }
        for projection in Projection
    )
    if not (pairs := [(gate_up[is_unsorted], down[is_unsorted]) for is_unsorted in gate_up if is_unsorted in down]):
        raise JitGemmError(
            f"every {gpu_spec.target} instance that supports {problem.label} is banned; "
            f"remove the ban on one of {', '.join(sorted(banned))}"
        )
    return sorted(
        pairs,
        key=lambda pair: sum(pair[index].estimate_microseconds(problem, index, gpu_spec) for index in Projection),
    )


def rank_moe_instances(
    problem: MoeProblem, projection: Projection, gpu_spec: GpuSpec, banned: frozenset[str] = frozenset()
) -> Sequence[backends.MoeInstance]:
    """Return the instances that support the projection, in order of estimated time."""
    bucketed_problem = problem._replace(tokens=get_selection_tokens(problem))
    return _rank_instances(bucketed_problem, projection, find_nearest_gpu_spec(gpu_spec), banned)


@lru_cache(maxsize=1024)
def _rank_instances(
    problem: MoeProblem, projection: Projection, gpu_spec: GpuSpec, banned: frozenset[str]
) -> tuple[backends.MoeInstance, ...]:
    candidates = [
        instance
        for instance in backends.list_moe_instances(gpu_spec.target, problem.get_weight_layout(projection))
        if is_supported(instance, problem, projection) and not banned & {instance.name, instance.kernel.name}
    ]
    return tuple(sorted(candidates, key=lambda instance: instance.estimate_microseconds(problem, projection, gpu_spec)))


def is_supported(instance: backends.MoeInstance, problem: MoeProblem, projection: Projection) -> bool:
    tiling, (n, k) = instance.get_tiling(problem, projection), problem.get_weight_shape(projection)
    if problem.batch_invariant and instance.splits > 1:  # its partials would be too large for many tokens
        return False
    if tiling.is_unsorted and problem.pair_count > moe_launches.MAX_UNSORTED_PAIRS:
        return False
    if tiling.fuses_activation:
        # Otherwise a tile's up rows would span two scale blocks.
        is_aligned = problem.inner % SCALE_BLOCK == 0 or not problem.has_block_scales(projection)
        return projection is Projection.GATE_UP and is_aligned and problem.activation != "swigluoai_interleaved"
    if instance.splits > 1 and 4 * instance.splits * problem.pair_count * n > moe_launches.get_max_partials_bytes(
        problem
    ):
        return False
    return ceil_div(k, tiling.k_per_split) == instance.splits  # or an instance with fewer splits is equivalent
