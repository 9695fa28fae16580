"""A strict interpreter of gfx942 and gfx950 machine code, for running AMD kernels on CPU tensors."""

from jitgemm.emulator.errors import EmulatorError
from jitgemm.emulator.host import is_skipping_launches, memory, record_traces, runtime, skip_launches

__all__ = ["EmulatorError", "is_skipping_launches", "memory", "record_traces", "runtime", "skip_launches"]
