"""The instruction set: decodes a line of disassembly into a function that executes it on a batch of waves."""

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa import control, lanes, loads_stores, matrix, packed, scalar, vector
from jitgemm.emulator.isa.instruction import Instruction, Step

_DECODERS = {
    name: decoder
    for family in (control, lanes, loads_stores, matrix, packed, scalar, vector)
    for name, decoder in family.DECODERS.items()
}


def decode_instruction(instruction: Instruction) -> Step:
    if instruction.name not in _DECODERS:
        raise InstructionError("unknown instruction")
    step = _DECODERS[instruction.name](instruction)
    if instruction.modifiers:
        raise InstructionError(f"unknown modifier {next(iter(instruction.modifiers))}")
    return step
