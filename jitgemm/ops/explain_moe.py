"""Reports the plan for a MoE layer and why it was selected. Needs no GPU or compiler."""

from dataclasses import dataclass
from typing import Any

from jitgemm.display import Table, TableDisplayMixin
from jitgemm.planner.moe import MoePlan, get_selection_tokens, rank_moe_instances
from jitgemm.problem.moe import Projection
from jitgemm.targets import find_nearest_gpu_spec

_ALTERNATIVE_COUNT = 2


@dataclass(frozen=True, repr=False)
class MoeExplanation(TableDisplayMixin, MoePlan):
    """A MoE plan that prints why it was selected."""

    banned: frozenset[str] = frozenset()

    def as_dict(self) -> dict[str, Any]:
        problem = self.problem
        return {
            **{"mode": "moe", "tokens": problem.tokens, "experts": problem.experts, "top_k": problem.top_k},
            **{"hidden": problem.hidden, "inner": problem.inner},
            **{"target": self.gpu_spec.target, "compute_units": self.gpu_spec.compute_units, "tuned": self.tuned},
            **{projection.name.lower(): self._describe_projection(projection) for projection in Projection},
            "launches": [
                {"kernel": launch.kernel.name, "grid": list(launch.grid), "threads": launch.threads}
                for launch in self.launches
            ],
            "workspace_bytes": self.workspace.byte_count,
        }

    def build_table(self) -> Table:
        report, rows = self.as_dict(), []
        for name in (projection.name.lower() for projection in Projection):
            selected = report[name]["instance"]
            alternatives = [item for item in report[name]["relative_costs"].items() if item[0] != selected]
            rows.append((name, selected))
            rows += [
                ("next best", f"{instance}, at {cost:.2f}× the lowest estimated time")
                for instance, cost in alternatives[:_ALTERNATIVE_COUNT]
            ]
        reason = "`jitgemm tune` measured them as the fastest" if self.tuned else "the lowest estimated times"
        rows.append(("why", f"{reason}, for uniform routing"))
        rows += [("launch", f"{launch['kernel']}: {launch['grid'][0]} workgroups") for launch in report["launches"]]
        rows.append(("workspace", f"{report['workspace_bytes']:,} bytes"))
        title = f"{self.problem.label} on {self.gpu_spec.target} with {self.gpu_spec.compute_units} compute units"
        return Table(title, ("", "plan"), rows)

    def _describe_projection(self, projection: Projection) -> dict[str, Any]:
        instance, gpu_spec = self.instances[projection], find_nearest_gpu_spec(self.gpu_spec)
        problem = self.problem._replace(tokens=get_selection_tokens(self.problem))
        costs = {
            candidate.name: candidate.estimate_microseconds(problem, projection, gpu_spec)
            for candidate in rank_moe_instances(problem, projection, gpu_spec, self.banned)
            if candidate.is_unsorted == instance.is_unsorted
        }
        relative_costs = {name: cost / min(costs.values()) for name, cost in costs.items()}
        return {"kernel": instance.kernel.name, "instance": instance.name, "relative_costs": relative_costs}
