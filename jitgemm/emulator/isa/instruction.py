"""A line of disassembly, parsed into its name, encoding, operands and modifiers."""

import re
from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from jitgemm.emulator.code_object import CodeObject
from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.waves import Waves


class WaveStop(Enum):
    BARRIER = auto()
    END = auto()


# A step returns None to fall through, the next instruction's index (one for all waves, or one each), or a WaveStop.
Step = Callable[[Waves], int | np.ndarray | WaveStop | None]
Decoder = Callable[["Instruction"], Step]

_ENCODINGS = ("e32", "e64", "sdwa", "dpp")
# LLVM 22 prints lit(x) for a literal whose value also has an inline encoding.
_LITERAL_PATTERN = re.compile(r"\blit\((\w+)\)")


class Instruction:
    """A decoder pops the modifiers that it implements. Any remaining modifier is an error."""

    def __init__(self, line: Line, code: CodeObject, index_by_address: dict[int, int]) -> None:
        self.line, self.code, self.index_by_address = line, code, index_by_address
        mnemonic, _, operand_text = _LITERAL_PATTERN.sub(r"\1", line.text).partition(" ")
        stem, _, suffix = mnemonic.rpartition("_")
        self.name: str = stem if suffix in _ENCODINGS else mnemonic
        self.encoding: str = suffix if suffix in _ENCODINGS else ""
        *leading, last = operand_text.split(", ")
        self.operands: list[str] = leading + last.split()[:1]
        self.modifiers = {key: value for key, _, value in (word.partition(":") for word in last.split()[1:])}

    def pop_flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def pop_integer(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def pop_integer_list(self, name: str, default: int = 0) -> list[int]:
        """Pop a list such as op_sel:[0,1], padded to four entries with `default`."""
        values = [int(digit) for digit in re.findall(r"\d", self.modifiers.pop(name, ""))]
        return values + [default] * (4 - len(values))
