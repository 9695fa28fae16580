"""Executes a launch in batches of workgroups. In a batch, the waves with the lowest program counter run first."""

from collections import defaultdict
from functools import reduce
from math import prod

import numpy as np

from jitgemm.emulator.address_spaces import ATOMIC_OWNER, DeclaredMemory
from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.dispatch import Dispatch, Dispatcher
from jitgemm.emulator.errors import EmulatorError, InstructionError
from jitgemm.emulator.isa.instruction import WaveStop
from jitgemm.emulator.program import Program
from jitgemm.emulator.trace import LaunchTrace
from jitgemm.emulator.wait_counts import MissingWaitError, PendingAccesses, Segment
from jitgemm.emulator.waves import Waves

BATCH_WAVES = 256  # amortizes NumPy's per-call overhead; the registers take at most 32 MB
MAX_BRANCHES = 2_000_000  # taken branches per batch, above which a loop is reported as infinite


def execute_dispatch(
    program: Program, dispatch: Dispatch, declared_memory: DeclaredMemory, trace: LaunchTrace | None
) -> None:
    dispatcher = Dispatcher(program.code, dispatch, declared_memory)
    workgroups = range(prod(dispatch.grid))
    batch_size = max(1, BATCH_WAVES // dispatch.waves_per_workgroup)
    with np.errstate(all="ignore"):
        for first_workgroup in workgroups[::batch_size]:
            waves = dispatcher.create_waves(workgroups[first_workgroup : first_workgroup + batch_size])
            _Batch(program, waves, dispatch.waves_per_workgroup, trace).run_waves()
    if race := dispatcher.memory.log.check_and_clear():
        raise EmulatorError(
            f"{program.name}: workgroup {race.other.owner} {race.other.verb} address {race.address:#x} "
            f"({race.other.line}), which workgroup {race.write.owner} writes in the same launch ({race.write.line})"
        )


class _Batch:
    def __init__(self, program: Program, waves: Waves, waves_per_workgroup: int, trace: LaunchTrace | None) -> None:
        self._program, self._waves, self._waves_per_workgroup = program, waves, waves_per_workgroup
        self._program_counters = np.full(waves.count, program.index_by_address[program.code.entry])
        self._finished = np.zeros(waves.count, bool)
        self._waiting = np.zeros(waves.count, bool)
        self._branch_count = 0
        self._trace = trace
        # Each distinct state of the wait counters, with a mask of the waves that are in it.
        self._waves_by_pending: dict[PendingAccesses, np.ndarray] = {(): np.ones(waves.count, bool)}
        self._incomplete_lds_waves: dict[Line, list[int]] = {}  # by instruction, at the previous barrier

    def run_waves(self) -> None:
        # Workgroups are independent, so synchronizing the entire batch at each barrier does not change results.
        while not self._finished.all():
            self._waiting[:] = False
            while (ready := ~(self._finished | self._waiting)).any():
                program_counter = int(self._program_counters[ready].min())
                active = ready & (self._program_counters == program_counter)
                self._waves.activate_waves(active, self._finished)
                next_counter = self._program_counters.min(where=ready & ~active, initial=len(self._program.lines))
                segments = self._run_active_waves(program_counter, int(next_counter))
                self._check_wait_counts(segments)
                if self._trace:
                    first_wave = self._waves.memory.workgroups[0] * np.int64(self._waves_per_workgroup)
                    self._trace.record_segments(first_wave + np.flatnonzero(active), segments)
            self._check_shared_memory()

    def _run_active_waves(self, program_counter: int, reconvergence_point: int) -> list[Segment]:
        """Run the active waves until they stop, diverge or reach `reconvergence_point`. Return the segments."""
        program, waves, steps = self._program, self._waves, self._program.steps
        if program_counter == len(program.lines):
            raise self._make_error(
                program_counter - 1, InstructionError("it is the last instruction, and the wave has not terminated")
            )
        segments, segment_start = [], program_counter
        try:
            while program_counter < reconvergence_point:
                outcome = (steps.get(program_counter) or program.decode_at(program_counter))(waves)
                if outcome is None:
                    program_counter += 1
                elif isinstance(outcome, WaveStop):
                    (self._waiting if outcome is WaveStop.BARRIER else self._finished)[waves.active] = True
                    program_counter += 1
                    break
                else:
                    self._branch_count += 1
                    if self._branch_count > MAX_BRANCHES:
                        raise InstructionError(f"infinite loop: more than {MAX_BRANCHES:,} branches were taken")
                    segments.append((segment_start, program_counter + 1))
                    if not isinstance(outcome, int):
                        np.copyto(self._program_counters, outcome, where=waves.active)
                        return segments
                    program_counter = segment_start = outcome
        except InstructionError as error:
            raise self._make_error(program_counter, error) from None
        self._program_counters[waves.active] = program_counter
        return [*segments, (segment_start, program_counter)]

    def _check_wait_counts(self, segments: list[Segment]) -> None:
        """Advance the active waves' wait counters over `segments`, once for each distinct initial state."""
        waves, check_segment = self._waves, self._program.wait_count_checker.check_segment
        groups = []
        for pending, mask in self._waves_by_pending.items():
            if not waves.all_active:
                groups.append((pending, mask & ~waves.active))
                mask = mask & waves.active
            try:
                groups.append((reduce(check_segment, segments, pending) if mask.any() else pending, mask))
            except MissingWaitError as error:
                cause = InstructionError(str(error), int(mask.argmax()))
                raise self._make_error(error.instruction_index, cause) from None
        self._waves_by_pending = {}
        for pending, mask in groups:
            if (mask := mask & ~self._finished).any():
                self._waves_by_pending[pending] = self._waves_by_pending.get(pending, False) | mask

    def _check_shared_memory(self) -> None:
        """Check the LDS accesses since the previous barrier, and those that were still incomplete at it."""
        shared = self._waves.shared
        incomplete_waves: dict[Line, list[int]] = defaultdict(list)
        for pending, mask in self._waves_by_pending.items():
            for line in self._program.wait_count_checker.list_lds_accesses(pending):
                incomplete_waves[line] += [*np.flatnonzero(mask).tolist(), ATOMIC_OWNER]
        if race := shared.log.check_and_clear(incomplete_waves):
            cause = "with no barrier between"
            for access in (race.other, race.write):
                if access.owner in self._incomplete_lds_waves.get(access.line, ()):
                    cause = f"with no `s_waitcnt` that covers {access.line} before the barrier"
            if ATOMIC_OWNER in (race.write.owner, race.other.owner):
                raise EmulatorError(
                    f"{self._program.name}: LDS race at address {race.address % shared.stride} between an atomic and a "
                    f"non-atomic access ({race.write.line}; {race.other.line}), {cause}"
                )
            raise EmulatorError(
                f"{self._program.name}: LDS race in {self._describe_wave(race.other.owner)}, "
                f"which {race.other.verb} address {race.address % shared.stride} ({race.other.line}) while wave "
                f"{race.write.owner % self._waves_per_workgroup} writes it ({race.write.line}), {cause}"
            )
        self._incomplete_lds_waves = incomplete_waves

    def _make_error(self, program_counter: int, error: InstructionError) -> EmulatorError:
        wave = int(self._waves.active.argmax()) if error.wave is None else error.wave
        return EmulatorError(
            f"{self._program.name}: {self._program.lines[program_counter]}, in {self._describe_wave(wave)}: {error}"
        )

    def _describe_wave(self, wave: int) -> str:
        return f"workgroup {self._waves.memory.workgroups[wave]}, wave {wave % self._waves_per_workgroup}"
