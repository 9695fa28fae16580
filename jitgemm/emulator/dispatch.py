"""Initializes the registers, arguments and memory that the GPU provides before a kernel's first instruction."""

import struct
from dataclasses import dataclass
from math import prod

import numpy as np

from jitgemm.emulator.address_spaces import DeclaredMemory, GlobalMemory, Scratch, SharedMemory, allocate_poisoned
from jitgemm.emulator.code_object import CodeObject
from jitgemm.emulator.errors import EmulatorError
from jitgemm.emulator.waves import LANES, Waves, pack_lanes
from jitgemm.problem.gemm import ceil_div, round_up
from jitgemm.targets import get_target


@dataclass(frozen=True)
class Dispatch:
    grid: tuple[int, ...]  # in workgroups
    block: tuple[int, ...]
    shared_bytes: int  # dynamic LDS, in addition to the kernel's static allocation
    arguments: tuple[bytes, ...]

    @property
    def waves_per_workgroup(self) -> int:
        return ceil_div(prod(self.block), LANES)


class Dispatcher:
    def __init__(self, code: CodeObject, dispatch: Dispatch, declared_memory: DeclaredMemory) -> None:
        self._code, self._dispatch = code, dispatch
        self._shared_bytes = code.shared_bytes + dispatch.shared_bytes
        if not 0 < prod(dispatch.block) <= code.max_threads:
            raise EmulatorError(f"{code.name} allows {code.max_threads} threads, not {prod(dispatch.block)}")
        limit = get_target(code.target).max_shared_bytes_per_workgroup
        if self._shared_bytes > limit:
            raise EmulatorError(f"{code.name} requires {self._shared_bytes} bytes of LDS; {code.target} has {limit}")
        self._pointers = {
            "kernarg_segment_ptr": self._build_argument_segment(),
            "dispatch_ptr": self._build_dispatch_packet(),
        }
        self.memory = GlobalMemory(declared_memory, [code.image, *self._pointers.values()])

    def create_waves(self, workgroups: range) -> Waves:
        """Create the initialized waves of `workgroups`, whose indices are linear with x varying fastest."""
        code, dispatch, waves_per_workgroup = self._code, self._dispatch, self._dispatch.waves_per_workgroup
        wave_count = len(workgroups) * waves_per_workgroup
        shared = SharedMemory(self._shared_bytes, len(workgroups), waves_per_workgroup)
        waves = Waves(wave_count, code.vector_registers, self.memory, shared, Scratch(code.scratch_bytes, wave_count))
        self.memory.workgroups = np.repeat(np.array(workgroups, np.int32), waves_per_workgroup)

        register = 0
        for name, width in code.user_registers:  # unsupported user SGPRs stay poisoned
            if name in self._pointers:
                waves.s64[:, register // 2] = self._pointers[name].ctypes.data
            register += width
        workgroup_ids = np.unravel_index(self.memory.workgroups, dispatch.grid, order="F")
        for register, axis in enumerate(code.workgroup_axes, code.first_system_register):
            waves.s[:, register] = workgroup_ids[axis]

        thread = np.tile(
            np.arange(waves_per_workgroup * LANES).reshape(waves_per_workgroup, LANES), (len(workgroups), 1)
        )
        is_valid = thread < prod(dispatch.block)
        thread_ids = np.unravel_index(thread[is_valid], dispatch.block, order="F")
        waves.v[0][is_valid] = sum(thread_ids[axis] << 10 * axis for axis in range(code.thread_axes))
        waves.exec[:] = pack_lanes(is_valid)
        return waves

    def _build_argument_segment(self) -> np.ndarray:
        dispatch = self._dispatch
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dispatch.shared_bytes}
        for axis, blocks, threads in zip("xyz", dispatch.grid, dispatch.block, strict=True):
            values = {"block_count": blocks, "group_size": threads, "remainder": 0, "global_offset": 0}
            hidden |= {f"hidden_{name}_{axis}": value for name, value in values.items()}
        # The compiler may widen the last argument load past the end of the segment.
        segment = allocate_poisoned(round_up(self._code.argument_bytes + 16, 64))
        explicit_values = iter(dispatch.arguments)
        for argument in self._code.arguments:
            if argument.kind in hidden or not argument.hidden:
                value = (
                    hidden[argument.kind].to_bytes(argument.size, "little")
                    if argument.hidden
                    else next(explicit_values)
                )
                segment[argument.offset : argument.offset + argument.size] = np.frombuffer(value, np.uint8)
        return segment

    def _build_dispatch_packet(self) -> np.ndarray:
        """Return an HSA kernel dispatch packet in which only the size fields are set."""
        packet, block = allocate_poisoned(64), self._dispatch.block
        work_items = [blocks * threads for blocks, threads in zip(self._dispatch.grid, block, strict=True)]
        struct.pack_into("<3H2x5I", packet.data, 4, *block, *work_items, self._code.scratch_bytes, self._shared_bytes)
        return packet
