"""jitgemm's exception types. Invalid arguments raise ValueError or TypeError instead."""


class JitGemmError(RuntimeError):
    """Base of every error that jitgemm defines."""


class ToolchainError(JitGemmError):
    """A compiler or its required headers are missing or unusable."""


class CompileError(JitGemmError):
    """The compiler ran and produced no usable binary."""


class CacheMissError(JitGemmError):
    """A kernel is not in the cache, and compilation is disabled."""


class DeviceError(JitGemmError):
    """The GPU is missing or unsupported, or a driver call failed."""
