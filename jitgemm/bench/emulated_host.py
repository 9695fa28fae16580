"""Host overhead of a warm call on the AMD backend, through hip-python and a HIP stub with a no-op launch."""

import timeit

import torch

from jitgemm import emulator
from jitgemm.display import Table
from jitgemm.ops.api import gemm, linear, quantize
from jitgemm.settings import configure

_CALL_COUNT, _REPEAT_COUNT = 200, 300  # short runs, so that some are not preempted


def measure_host_time(target: str) -> dict[str, float]:
    """Microseconds per call: the minimum over `_REPEAT_COUNT` runs of the mean over `_CALL_COUNT` calls."""
    with configure(emulate=target), emulator.skip_launches():
        x, out = torch.zeros(16, 1024, dtype=torch.bfloat16), torch.empty(16, 4096, dtype=torch.bfloat16)
        (xq, x_scale), (wq, w_scale) = quantize(x), quantize(torch.zeros(4096, 1024, dtype=torch.bfloat16))
        calls = {
            "gemm, out=": lambda: gemm(xq, wq, x_scale, w_scale, out=out),
            "gemm": lambda: gemm(xq, wq, x_scale, w_scale),
            "quantize": lambda: quantize(x),
            "linear": lambda: linear(x, wq, w_scale),
        }
        return {
            name: min(timeit.repeat(call, number=_CALL_COUNT, repeat=_REPEAT_COUNT)) / _CALL_COUNT * 1e6
            for name, call in calls.items()
        }


def build_table(microseconds: dict[str, float]) -> Table:
    rows = [(name, f"{time:.1f}") for name, time in microseconds.items()]
    return Table("Host time through hip-python, with no-op launches", ("call", "µs"), rows)
