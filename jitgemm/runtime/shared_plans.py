"""Plans that are valid for every M of a bucket and any strides of x.

A plan's `configure` is the ordinary validation and launch arithmetic. It is traced on symbolic sizes and strides, so a
later call runs only the few operations that depend on them, and is accepted under the same conditions as a first call.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from jitgemm.planner.selection import M_BUCKETS
from jitgemm.problem.tracing import CompiledPath, trace_path
from jitgemm.runtime.guards import (
    ALIGNMENT_MASK,
    ArgumentGuards,
    ArgumentRoles,
    Arguments,
    GuardedCall,
    PointerCall,
    get_overlap_intervals,
    has_overlap,
)
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.preshuffle import AddressableWeight
from jitgemm.tensors.symbolic import SymbolicTensor

_MAX_PATHS_PER_PLAN = 32


@dataclass(frozen=True)
class SharedPlan:
    """A `BoundCall` that the plan cache can also configure for other sizes and strides of the row operands."""

    key: object  # plans with equal keys are interchangeable if their arguments differ only in the row operands
    m: int | None  # None if kernel selection does not depend on M
    roles: ArgumentRoles
    # From arguments to a configuration: nested tuples of integers and constants. It has no side effect, accepts
    # `SymbolicTensor`, and raises ValueError or TypeError unless the call is valid and this plan can run it.
    configure: Callable[[Arguments], Any]
    bind: Callable[[Any], PointerCall]  # takes a configuration
    call: PointerCall  # bound for the planned arguments
    overlap_intervals: tuple[tuple[int, int, int], ...]
    m_buckets: tuple[int, ...]  # the largest M of each, except that the last has no limit; equal within a family

    def __call__(self, *arguments: Any) -> Any:
        if self.overlap_intervals and has_overlap(arguments, self.roles.out_index, self.overlap_intervals):
            return None
        return call_with_pointers(self.call, *arguments)


def make_shared_plan(
    key: object,
    m: int | None,
    roles: ArgumentRoles,
    configure: Callable[[Arguments], Any],
    bind: Callable[[Any], PointerCall],
    planned: Arguments,
    configuration: Any,
    m_buckets: tuple[int, ...] = M_BUCKETS,
) -> SharedPlan:
    """`configuration` is `configure(planned)`, which the planner can compute without validating again."""
    intervals = get_overlap_intervals(planned, roles.out_index, roles.disjoint_indices)
    return SharedPlan(key, m, roles, configure, bind, bind(configuration), intervals, m_buckets)


def call_with_pointers(call: PointerCall, *arguments: Any) -> Any:
    return call(arguments, *[value.data_ptr() if isinstance(value, Tensor) else 0 for value in arguments])


class _TracedPlan:
    def __init__(self, plan: SharedPlan) -> None:
        self.configure, self.bind = plan.configure, plan.bind
        self.paths: tuple[CompiledPath, ...] = ()  # newest first


class PlanFamily:
    """The shared plans, by M bucket, of calls that differ only in the sizes and strides of their row operands.

    Each update is one assignment, so threads need no lock; a race can only repeat a trace.
    """

    def __init__(self, planned: Arguments, plan: SharedPlan, device_context: DeviceContext) -> None:
        self.guards = ArgumentGuards(planned, device_context, plan.roles)
        self.read_geometry = self.guards.make_geometry_reader(planned)
        self.call_keys: OrderedDict[Any, None] = OrderedDict()  # of its cached calls; the plan cache's lock guards it
        self._elements_per_row = planned[0].numel() // plan.m if plan.m else 0
        self._bucket_limits = plan.m_buckets[:-1]
        self._plans_by_key: dict[object, _TracedPlan] = {}
        self._buckets: dict[int, tuple[_TracedPlan, CompiledPath]] = {}  # each one's plan and most recently used path

    def add_plan(self, plan: SharedPlan) -> None:
        traced_plan = self._plans_by_key.setdefault(plan.key, _TracedPlan(plan))
        index = bisect_left(self._bucket_limits, plan.m or 0)
        self._buckets[index] = traced_plan, traced_plan.paths[0] if traced_plan.paths else lambda *_: None

    def make_guarded_call(self, arguments: Arguments, x_numel: int, geometry: tuple[int, ...]) -> GuardedCall | None:
        """Return None if the call needs the planner. `geometry` is `read_geometry(arguments)`."""
        index = self._elements_per_row and bisect_left(self._bucket_limits, x_numel // self._elements_per_row)
        if index not in self._buckets:
            return None
        plan, path = self._buckets[index]
        if (result := path(*geometry)) is None:
            path = self._find_or_trace_path(plan, arguments, geometry)
            self._buckets[index], result = (plan, path), path(*geometry)
        if not result:
            return None
        configuration, limits = result
        return self.guards.guard_call(plan.bind(configuration), None, self.read_geometry, geometry, *limits)

    def _find_or_trace_path(self, plan: _TracedPlan, arguments: Arguments, geometry: tuple[int, ...]) -> CompiledPath:
        for path in plan.paths:
            if path(*geometry) is not None:
                return path
        path = trace_path(lambda *symbols: self._configure_symbolically(plan, arguments, symbols), geometry)
        plan.paths = (path, *plan.paths[: _MAX_PATHS_PER_PLAN - 1])
        return path

    def _configure_symbolically(self, plan: _TracedPlan, arguments: Arguments, geometry: tuple[Any, ...]) -> Any:
        """Return the configuration and the guards' limits, or an empty tuple if the plan cannot run the call."""
        tensors, symbols = {}, iter(geometry)
        for index in self.guards.tensor_indices:
            tensor = arguments[index]
            if type(tensor) is AddressableWeight:  # its layout is constant, and its strides do not describe it
                continue
            shape, strides = tensor.shape, tensor.stride()
            if index in self.guards.row_indices:
                shape, strides = [next(symbols) for _ in shape], [next(symbols) for _ in strides]
            misalignment = tensor.data_ptr() & ALIGNMENT_MASK
            tensors[id(tensor)] = SymbolicTensor(shape, strides, tensor.dtype, tensor.device, misalignment)
        symbolic_arguments: Arguments = tuple(tensors.get(id(value), value) for value in arguments)
        if symbolic_arguments[0].dim():
            int(symbolic_arguments[0].shape[-1])  # specializes K, which simplifies the path
        try:
            return plan.configure(symbolic_arguments), self.guards.compute_limits(symbolic_arguments)
        except (ValueError, TypeError, AttributeError):  # the planner repeats the error, or makes a plan with copies
            return ()
