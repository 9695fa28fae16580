"""A loaded kernel: its code object and one decoded function per instruction."""

from typing import NamedTuple

from jitgemm.emulator import isa
from jitgemm.emulator.code_object import CodeObject
from jitgemm.emulator.disassembly import Line, disassemble
from jitgemm.emulator.errors import EmulatorError
from jitgemm.emulator.isa.instruction import Instruction, Step
from jitgemm.emulator.wait_counts import WaitCountChecker


class _Listing(NamedTuple):
    lines: list[Line]
    index_by_address: dict[int, int]
    wait_count_checker: WaitCountChecker


class Program:
    """Disassembles at the first launch, and decodes each instruction when it is first reached."""

    def __init__(self, binary: bytes, name: str, target: str) -> None:
        self.name, self._binary = name, binary
        self.code = CodeObject(binary, name)
        if self.code.target != target:
            raise EmulatorError(f"{name} was built for {self.code.target}, and cannot run on {target}")
        self.explicit_argument_sizes = [argument.size for argument in self.code.arguments if not argument.hidden]
        self.steps: dict[int, Step] = {}  # by index into `lines`
        self._listing: _Listing | None = None

    @property
    def lines(self) -> list[Line]:
        return self._get_listing().lines

    @property
    def index_by_address(self) -> dict[int, int]:
        return self._get_listing().index_by_address

    @property
    def wait_count_checker(self) -> WaitCountChecker:
        return self._get_listing().wait_count_checker

    def _get_listing(self) -> _Listing:
        # Not `cached_property`, because a forked child could inherit its lock in the held state.
        if self._listing is None:
            lines = disassemble(self._binary, self.code.target)
            index_by_address = {line.address: index for index, line in enumerate(lines)}
            self._listing = _Listing(lines, index_by_address, WaitCountChecker(lines))
        return self._listing

    def decode_at(self, index: int) -> Step:
        step = self.steps[index] = isa.decode_instruction(
            Instruction(self.lines[index], self.code, self.index_by_address)
        )
        return step
