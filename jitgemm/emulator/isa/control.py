"""Branches, barriers and waits."""

from collections.abc import Callable

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step, WaveStop
from jitgemm.emulator.isa.operands import U64, make_scalar_reader, make_scalar_writer
from jitgemm.emulator.waves import VCC, Waves

_CONDITIONS: dict[str, Callable[[Waves], np.ndarray]] = {
    "scc0": lambda waves: waves.scc == 0,
    "scc1": lambda waves: waves.scc != 0,
    "vccz": lambda waves: waves.s64[:, VCC // 2] == 0,
    "vccnz": lambda waves: waves.s64[:, VCC // 2] != 0,
    "execz": lambda waves: waves.exec == 0,
    "execnz": lambda waves: waves.exec != 0,
}


def _get_index(instruction: Instruction, address: int) -> int:
    if address not in instruction.index_by_address:
        raise InstructionError(f"it jumps to {address:#x}, where no instruction starts")
    return instruction.index_by_address[address]


def _get_branch_target(instruction: Instruction) -> int:
    return _get_index(instruction, instruction.line.branch_target)


def _decode_branch(instruction: Instruction) -> Step:
    target = _get_branch_target(instruction)
    return lambda waves: target


def _decode_conditional_branch(instruction: Instruction) -> Step:
    condition, target = _CONDITIONS[instruction.name.removeprefix("s_cbranch_")], _get_branch_target(instruction)
    fall_through = instruction.index_by_address[instruction.line.address] + 1

    def execute_instruction(waves: Waves) -> int | np.ndarray | None:
        taken = condition(waves)
        active_taken = taken if waves.all_active else taken[waves.active]
        count = np.count_nonzero(active_taken)
        if count == 0:
            return None
        return target if count == len(active_taken) else np.where(taken, target, fall_through)

    return execute_instruction


def _decode_get_pc(instruction: Instruction) -> Step:
    write = make_scalar_writer(instruction.operands[0], U64)
    fall_through = np.array(instruction.code.image.ctypes.data + instruction.line.address + 4, U64)
    return lambda waves: write(waves, fall_through)


def _decode_set_pc(instruction: Instruction) -> Step:
    read, base = make_scalar_reader(instruction.operands[-1], U64), instruction.code.image.ctypes.data
    link = _decode_get_pc(instruction) if instruction.name == "s_swappc_b64" else lambda waves: None

    def execute_instruction(waves: Waves) -> np.ndarray:
        targets = np.zeros(waves.count, int)
        targets[waves.active] = [_get_index(instruction, int(address) - base) for address in read(waves)[waves.active]]
        link(waves)
        return targets

    return execute_instruction


def _decode_no_op(instruction: Instruction) -> Step:
    instruction.modifiers.clear()
    return lambda waves: None


def _decode_trap(instruction: Instruction) -> Step:
    def execute_instruction(waves: Waves) -> None:
        raise InstructionError("the kernel trapped")

    return execute_instruction


DECODERS: dict[str, Decoder] = {
    "s_branch": _decode_branch,
    **{f"s_cbranch_{condition}": _decode_conditional_branch for condition in _CONDITIONS},
    "s_getpc_b64": _decode_get_pc,
    "s_setpc_b64": _decode_set_pc,
    "s_swappc_b64": _decode_set_pc,
    "s_barrier": lambda instruction: lambda waves: WaveStop.BARRIER,
    "s_endpgm": lambda instruction: lambda waves: WaveStop.END,
    "s_trap": _decode_trap,
    **dict.fromkeys(("s_nop", "s_waitcnt", "s_setprio", "s_sleep", "v_nop"), _decode_no_op),
}
