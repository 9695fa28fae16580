"""Guards: the checks that a cached plan is valid for the arguments of a later call.

They are generated as source text, because loops over the arguments would add a third to a warm call's host time.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.problem.gemm import VECTOR_BYTES
from jitgemm.tensors import torch_internals
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.formats import get_extent_bytes
from jitgemm.tensors.overlap import tensors_overlap
from jitgemm.tensors.validation import get_overlap_interval

Arguments = tuple[Any, ...]  # tensors, floats or None; the first is a tensor
BoundCall = Callable[..., Any]  # takes the arguments; if a guard fails, returns None and has no side effect
PointerCall = Callable[..., Any]  # takes the argument tuple, then each argument's address, or 0 for a non-tensor
GuardedCall = Callable[..., Any]  # takes any argument tuple; returns None unless its plan is valid for them

ALIGNMENT_MASK = VECTOR_BYTES - 1  # the only address bits that a plan can depend on

# `is_unchecked` is false if `read_geometry` has just accepted the arguments. The exact tensor guard is slow to create,
# so a call that is bound from a geometry has none until its second use.
_TEMPLATE = """
def guard_call(call, check_tensors, read_geometry, geometry, {limits}):
    def run_guarded(arguments, is_unchecked=True):
        nonlocal check_tensors
        {arguments} = arguments
        if is_unchecked:
            if check_tensors is None:
                if read_geometry(arguments) != geometry:
                    return None
                check_tensors = make_tensor_guard(({tensors}))
            elif {metadata_mismatch}:
                return None
        if {storage_overrun}:
            return None
        {pointer_assignments}
        if {misalignment} or {overlap}:
            return None
        if {is_other_device}:
            with device_context.make_current():
                return call({call_arguments})
        return call({call_arguments})
    return run_guarded

def make_geometry_reader(check_tensors):
    def read_geometry(arguments):
        {arguments} = arguments
        if {metadata_mismatch} or {direct_misalignment}:
            return None
        return ({geometry})
    return read_geometry
"""


class ArgumentRoles(NamedTuple):
    """Argument indices of a shared plan."""

    row_indices: tuple[int, ...]  # the row operands, whose sizes and strides change with M; x is the first
    aligned_indices: tuple[int, ...]  # the plan depends on their alignment
    out_index: int = 0
    disjoint_indices: tuple[int, ...] = ()  # must not overlap out


class ArgumentGuards:
    """The guards for arguments like `planned`. With `roles` they guard a `PointerCall`, and otherwise a `BoundCall`.

    `guard_call(call, None, read_geometry, geometry, *limits)` returns the `GuardedCall` for a geometry.
    """

    def __init__(self, planned: Arguments, device_context: DeviceContext, roles: ArgumentRoles | None = None) -> None:
        ids = [*map(id, planned)]
        # The tensor guard rejects duplicates, so it checks each tensor only at the first index that holds it.
        first_indices = {
            index: ids.index(id(value)) for index, value in enumerate(planned) if isinstance(value, Tensor)
        }
        self.tensor_indices = sorted(set(first_indices.values()))
        row_indices = roles.row_indices if roles else ()
        fixed_indices = {first_index for index, first_index in first_indices.items() if index not in row_indices}
        self.row_indices = [index for index in self.tensor_indices if index not in fixed_indices]
        self._stored_indices = [index for index in self.tensor_indices if planned[index].numel()]
        self._out_index = roles.out_index if roles else 0
        has_out = roles is not None and roles.out_index in first_indices
        self._disjoint_indices = [index for index in first_indices if has_out and index in roles.disjoint_indices]  # type: ignore[union-attr]

        source = self._generate_source(planned, first_indices, device_context, roles)
        self._functions = _compile_guards(source, tuple(map(type, planned)), device_context)
        self.guard_call: Callable[..., GuardedCall] = self._functions["guard_call"]

    def guard_planned_call(self, planned: Arguments, call: BoundCall) -> GuardedCall:
        check_tensors = torch_internals.make_tensor_guard([planned[index] for index in self.tensor_indices])
        return self.guard_call(call, check_tensors, None, None, *self.compute_limits(planned))

    def compute_limits(self, arguments: Arguments) -> tuple[int, ...]:
        """Return each tensor's extent in bytes, then the bounds of each input's overlap interval."""
        extents = [get_extent_bytes(arguments[index]) for index in self._stored_indices]
        out = arguments[self._out_index]
        intervals = [get_overlap_interval(out, arguments[index]) or (0, 0) for index in self._disjoint_indices]
        return (*extents, *(bound for interval in intervals for bound in interval))

    def make_geometry_reader(self, planned: Arguments) -> Callable[[Arguments], tuple[int, ...] | None]:
        """Return a function that returns the row operands' sizes and strides, or None if anything else has changed."""
        tensors = [planned[index] for index in self.tensor_indices]
        is_dynamic = [index in self.row_indices for index in self.tensor_indices]
        return self._functions["make_geometry_reader"](torch_internals.make_dynamic_tensor_guard(tensors, is_dynamic))

    def _generate_source(
        self,
        planned: Arguments,
        first_indices: dict[int, int],
        device_context: DeviceContext,
        roles: ArgumentRoles | None,
    ) -> str:
        """Argument i is `a{i}` and its address `p{i}`. Only names and integers enter the source."""
        indices, out = range(len(planned)), self._out_index
        mismatches = [
            *(f"type(a{index}) is not type{index}" for index in indices),
            *(f"a{index} is not a{first}" for index, first in first_indices.items() if index != first),
            *(f"a{index}.is_nested" for index in self.tensor_indices),  # the tensor guard would abort the process
            f"not check_tensors({_join_items('a{0}', self.tensor_indices)})",
            *(["is_grad_enabled()"] if any(planned[index].requires_grad for index in self.tensor_indices) else []),
        ]
        overruns = [  # `check_not_freed`
            f"len(a{index}.untyped_storage()) < a{index}.storage_offset() * {planned[index].element_size()} "
            f"+ extent{index}"
            for index in self._stored_indices
        ]
        expected_bits = {
            index: planned[index].data_ptr() & ALIGNMENT_MASK
            for index in first_indices
            if roles is None or index in roles.aligned_indices
        }
        overlaps = [
            f"start{index} <= p{index} - p{out} < stop{index} and tensors_overlap(a{out}, a{index})"
            for index in self._disjoint_indices
        ]
        arguments = _join_items("a{0}", indices)
        pointers = "".join(f"p{index}, " if index in first_indices else "0, " for index in indices)
        has_one_device = device_context.emulated or torch.cuda.device_count() == 1
        limits = [f"extent{index}" for index in self._stored_indices]
        limits += [f"{bound}{index}" for index in self._disjoint_indices for bound in ("start", "stop")]
        return _TEMPLATE.format(
            limits=_join_items("{0}", limits),
            tensors=_join_items("a{0}", self.tensor_indices),
            arguments=arguments,
            metadata_mismatch=_join_conditions(mismatches),
            storage_overrun=_join_conditions(overruns),
            pointer_assignments="; ".join(f"p{index} = a{index}.data_ptr()" for index in first_indices),
            misalignment=_join_conditions(
                f"p{index} & {ALIGNMENT_MASK} != {bits}" for index, bits in expected_bits.items()
            ),
            direct_misalignment=_join_conditions(
                f"a{index}.data_ptr() & {ALIGNMENT_MASK} != {bits}" for index, bits in expected_bits.items()
            ),
            overlap=_join_conditions(overlaps),
            is_other_device="False" if has_one_device else f"get_device_index() != {device_context.device.index}",
            call_arguments=f"arguments, {pointers}" if roles else arguments,
            geometry=_join_items("*a{0}.shape, *a{0}.stride()", self.row_indices),
        )


def guard_out_overlap(planned: Arguments, call: BoundCall, out_index: int, input_indices: Iterable[int]) -> BoundCall:
    """Make `call` return None where `check_out_is_disjoint` would raise, which depends on each call's addresses."""
    intervals = get_overlap_intervals(planned, out_index, input_indices)
    if not intervals:
        return call
    return lambda *arguments: None if has_overlap(arguments, out_index, intervals) else call(*arguments)


def get_overlap_intervals(
    planned: Arguments, out_index: int, input_indices: Iterable[int]
) -> tuple[tuple[int, int, int], ...]:
    """Return the argument index, start and stop of each input that has a `get_overlap_interval`."""
    intervals = ((index, get_overlap_interval(planned[out_index], planned[index])) for index in input_indices)
    return tuple((index, *interval) for index, interval in intervals if interval)


def has_overlap(arguments: Arguments, out_index: int, intervals: tuple[tuple[int, int, int], ...]) -> bool:
    out = arguments[out_index]
    out_pointer = out.data_ptr()
    for index, start, stop in intervals:
        if start <= arguments[index].data_ptr() - out_pointer < stop and tensors_overlap(out, arguments[index]):
            return True
    return False


@lru_cache(maxsize=1024)
def _compile_guards(source: str, argument_types: tuple[type, ...], device_context: DeviceContext) -> dict[str, Any]:
    namespace = {
        **{f"type{index}": argument_type for index, argument_type in enumerate(argument_types)},
        "device_context": device_context,
        "get_device_index": None if device_context.emulated else torch_internals.make_device_index_getter(),
        "is_grad_enabled": torch.is_grad_enabled,
        "make_tensor_guard": torch_internals.make_tensor_guard,
        "tensors_overlap": tensors_overlap,
    }
    exec(compile(source, "<jitgemm guards>", "exec"), namespace)
    return namespace


def _join_items(template: str, items: Iterable[object]) -> str:
    return "".join(f"{template.format(item)}, " for item in items)


def _join_conditions(conditions: Iterable[str]) -> str:
    return " or ".join(conditions) or "False"
