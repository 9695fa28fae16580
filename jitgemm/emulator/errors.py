"""The emulator's exception types."""

from jitgemm.errors import JitGemmError


class EmulatorError(JitGemmError):
    """A kernel performed an operation that is invalid on hardware, or that the emulator does not model."""


class InstructionError(Exception):
    """An instruction failed. The scheduler adds the instruction and wave, and raises EmulatorError."""

    def __init__(self, cause: str, wave: int | None = None) -> None:
        super().__init__(cause)
        self.wave = wave  # index in the batch; None means the first active wave
