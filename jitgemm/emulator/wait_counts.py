"""Checks that no register is read or overwritten before the `s_waitcnt` that covers the load into it.

The rules are those of "Data Dependency Resolution" in the CDNA3 and CDNA4 ISA guides, and of LLVM's SIInsertWaitcnts:

- Buffer, global and scratch instructions, stores included, count in vmcnt and complete in order.
- LDS instructions count in lgkmcnt and complete in order.
- Scalar loads count in lgkmcnt and complete in any order, so only a wait for zero covers one.
- FLAT instructions count in both counters and complete in any order, so each counter must be waited to zero.
- `s_barrier` waits for neither counter.

The result depends only on the sequence of instructions that a wave executes, not on their data. It is therefore
computed per straight-line segment and cached, and a loop in its steady state costs one lookup per segment.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from jitgemm.emulator.disassembly import Line

Segment = tuple[int, int]  # the instruction indices [start, stop), executed consecutively

VMCNT, LGKMCNT = "vmcnt", "lgkmcnt"
_MAX_COUNTS = {VMCNT: 63, LGKMCNT: 15}  # in `s_waitcnt`, a field's maximum means no wait
_CACHED_TRANSITIONS = 4096  # per kernel

_REGISTER_PATTERN = re.compile(r"\b([sva])(?:(\d+)\b|\[(\d+):(\d+)\])")
_FIRST_BITS = {"s": 0, "v": 128, "a": 384}  # of each register file, in a register mask
_NAMED_REGISTERS = {"vcc_lo": "s106", "vcc_hi": "s107", "vcc": "s[106:107]"}
_IMPLICIT_VCC_READERS = ("s_cbranch_vcc", "v_div_fmas")


class AccessType(NamedTuple):
    counters: tuple[str, ...]
    is_ordered: bool  # accesses of this type complete in the order of issue
    may_access_lds: bool


_VECTOR_MEMORY = AccessType((VMCNT,), is_ordered=True, may_access_lds=False)
_ACCESS_TYPES = {
    **dict.fromkeys(("buffer_", "global_", "scratch_"), _VECTOR_MEMORY),
    "ds_": AccessType((LGKMCNT,), is_ordered=True, may_access_lds=True),
    "s_load_": AccessType((LGKMCNT,), is_ordered=False, may_access_lds=False),
    "flat_": AccessType((VMCNT, LGKMCNT), is_ordered=False, may_access_lds=True),
}


class Dependencies(NamedTuple):
    """The registers and counters that one instruction uses. Register sets are bit masks."""

    access_type: AccessType | None
    loaded_registers: int  # written when the access completes
    other_registers: int  # read or written when the instruction issues
    wait_limits: dict[str, int]  # by counter, for `s_waitcnt`


class PendingAccess(NamedTuple):
    instruction_index: int
    counter: str
    # The later accesses that cannot complete before this one. A wait for at most this count covers it.
    later_count: int


PendingAccesses = tuple[PendingAccess, ...]


class MissingWaitError(Exception):
    """The scheduler adds the instruction at `instruction_index` and the wave, and raises EmulatorError."""

    def __init__(self, cause: str, instruction_index: int) -> None:
        super().__init__(cause)
        self.instruction_index = instruction_index


class WaitCountChecker:
    """Holds no wave state, so that all launches of a kernel share its caches."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        self.get_dependencies = cache(lambda index: _parse_dependencies(lines[index]))
        self.check_segment = lru_cache(_CACHED_TRANSITIONS)(self._check_segment)

    def list_lds_accesses(self, pending: PendingAccesses) -> list[Line]:
        """Return the instructions in `pending` whose LDS access may be incomplete."""
        return [
            self._lines[access.instruction_index]
            for access in pending
            if access.counter == LGKMCNT
            and (access_type := self.get_dependencies(access.instruction_index).access_type)
            and access_type.may_access_lds
        ]

    def _check_segment(self, pending: PendingAccesses, segment: Segment) -> PendingAccesses:
        """Return the accesses that are pending after `segment`, or raise MissingWaitError."""
        pending_registers = self._get_pending_registers(pending)
        for index in range(*segment):
            dependencies = self.get_dependencies(index)
            if pending_registers & (dependencies.loaded_registers | dependencies.other_registers):
                self._check_registers(pending, index)
            if dependencies.access_type:
                pending = self._issue_access(pending, index, dependencies.access_type)
                pending_registers |= dependencies.loaded_registers
            elif limits := dependencies.wait_limits:
                pending = tuple(
                    access
                    for access in pending
                    if access.counter not in limits or access.later_count < limits[access.counter]
                )
                pending_registers = self._get_pending_registers(pending)
        return pending

    def _get_pending_registers(self, pending: PendingAccesses) -> int:
        registers = 0
        for access in pending:
            registers |= self.get_dependencies(access.instruction_index).loaded_registers
        return registers

    def _issue_access(self, pending: PendingAccesses, index: int, access_type: AccessType) -> PendingAccesses:
        accesses = list(pending)
        if access_type.is_ordered:
            for position, (earlier_index, counter, later_count) in enumerate(pending):
                is_same_type = self.get_dependencies(earlier_index).access_type == access_type
                # Saturating the count bounds the number of states in a loop that never waits.
                if is_same_type and later_count < _MAX_COUNTS[counter]:
                    accesses[position] = PendingAccess(earlier_index, counter, later_count + 1)
        if self.get_dependencies(index).loaded_registers or access_type.may_access_lds:
            accesses += [PendingAccess(index, counter, 0) for counter in access_type.counters]
        return tuple(dict.fromkeys(accesses))

    def _check_registers(self, pending: PendingAccesses, index: int) -> None:
        access_type, loaded_registers, other_registers, _ = self.get_dependencies(index)
        for access in reversed(pending):  # the latest load requires the lowest count
            load = self.get_dependencies(access.instruction_index)
            # A load may overwrite the destination of one that must complete before it.
            is_in_order = access_type and access_type.is_ordered and access_type == load.access_type
            if conflicts := load.loaded_registers & (other_registers | (0 if is_in_order else loaded_registers)):
                required_count = min(access.later_count, _MAX_COUNTS[access.counter] - 1)
                raise MissingWaitError(
                    f"it uses {_format_first_register(conflicts)} while {self._lines[access.instruction_index]} may "
                    f"still be loading it; `s_waitcnt {access.counter}({required_count})` is missing",
                    index,
                )


def _parse_dependencies(line: Line) -> Dependencies:
    name, _, operands = line.text.partition(" ")
    if name == "s_waitcnt":
        word = line.first_word
        counts = {VMCNT: word & 15 | (word >> 14 & 3) << 4, LGKMCNT: word >> 8 & 15}
        limits = {counter: count for counter, count in counts.items() if count < _MAX_COUNTS[counter]}
        return Dependencies(None, 0, 0, limits)
    if name.startswith(_IMPLICIT_VCC_READERS):
        operands += ", vcc"
    access_type = next((value for prefix, value in _ACCESS_TYPES.items() if name.startswith(prefix)), None)
    destination = ""
    if access_type and "_store" not in name and "_write" not in name and name != "ds_add_u32":
        destination, _, operands = operands.partition(",")
    return Dependencies(access_type, _parse_register_mask(destination), _parse_register_mask(operands), {})


def _parse_register_mask(operands: str) -> int:
    for name, numbered in _NAMED_REGISTERS.items():
        operands = operands.replace(name, numbered)
    mask = 0
    for register_file, single, first, last in _REGISTER_PATTERN.findall(operands):
        mask |= (2 << int(single or last)) - (1 << int(single or first)) << _FIRST_BITS[register_file]
    return mask


def _format_first_register(mask: int) -> str:
    bit = (mask & -mask).bit_length() - 1
    register_file = next(name for name in reversed(_FIRST_BITS) if _FIRST_BITS[name] <= bit)
    numbered = f"{register_file}{bit - _FIRST_BITS[register_file]}"
    return next((name for name, text in _NAMED_REGISTERS.items() if text == numbered), numbered)
