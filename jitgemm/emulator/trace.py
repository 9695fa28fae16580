"""The instructions that each wave of a launch executed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.program import Program
from jitgemm.emulator.wait_counts import PendingAccesses, Segment


class ExecutedInstruction(NamedTuple):
    line: Line
    completed_accesses: tuple[int, ...]  # for `s_waitcnt`: the trace positions of the loads and LDS writes it covers


class LaunchTrace:
    """Waves are numbered through the launch, in workgroup order."""

    def __init__(self, program: Program, wave_count: int) -> None:
        self.kernel_name, self.wave_count = program.name, wave_count
        self._program = program
        self._segments: list[list[Segment]] = [[] for _ in range(wave_count)]

    def record_segments(self, waves: Iterable[int], segments: list[Segment]) -> None:
        for wave in waves:
            self._segments[wave] += segments

    def iterate_instructions(self, wave: int) -> Iterator[ExecutedInstruction]:
        lines, checker = self._program.lines, self._program.wait_count_checker
        pending: PendingAccesses = ()
        issue_positions: list[tuple[int, int]] = []  # (instruction index, trace position) of each pending access
        indices = (index for segment in self._segments[wave] for index in range(*segment))
        for position, index in enumerate(indices):
            pending = checker.check_segment(pending, (index, index + 1))
            dependencies, completed = checker.get_dependencies(index), []
            if dependencies.access_type and any(access.instruction_index == index for access in pending):
                issue_positions.append((index, position))
            elif dependencies.wait_limits:
                pending_indices = {access.instruction_index for access in pending}
                completed = [issued for access, issued in issue_positions if access not in pending_indices]
                issue_positions = [entry for entry in issue_positions if entry[0] in pending_indices]
            yield ExecutedInstruction(lines[index], tuple(completed))
