"""The new process that `jitgemm bench startup` times. It is run as a script, so that jitgemm is not yet imported."""

import importlib
import json
import sys
import time
import types
from itertools import pairwise
from typing import Any

import torch


def measure_call_milliseconds(
    device: str, fp8: str, shapes: list[list[int]], third_party_modules: list[str]
) -> list[float]:
    for module_name in third_party_modules:
        importlib.import_module(module_name)
    if device == "cpu":
        sys.modules["jitgemm.emulator"] = _make_emulator_stub()
    calls = [_make_operands(device, getattr(torch, fp8), *shape) for shape in shapes]

    timestamps = [time.perf_counter()]
    jitgemm = importlib.import_module("jitgemm")
    for *operands, out in calls:
        jitgemm.gemm(*operands, out=out)
        timestamps.append(time.perf_counter())
    if jitgemm.stats().disk_hits < len(shapes):
        raise SystemExit(f"expected one disk hit per shape, but got {jitgemm.stats()}")
    return [1e3 * (end - start) for start, end in pairwise(timestamps)]


def _make_operands(device: str, fp8: torch.dtype, m: int, n: int, k: int) -> list[torch.Tensor]:
    layouts = (((m, k), fp8), ((n, k), fp8), ((m, 1), torch.float32), ((n, 1), torch.float32), ((m, n), torch.bfloat16))
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]


def _make_emulator_stub() -> Any:
    """Replaces the emulator, so that the time excludes decoding and interpreting the kernel."""
    driver = types.SimpleNamespace(load=lambda *_: None, bind=lambda *_: lambda *_: None)
    return types.SimpleNamespace(runtime=lambda _: driver, is_skipping_launches=lambda: True)


if __name__ == "__main__":
    print(json.dumps(measure_call_milliseconds(*json.loads(sys.argv[1]))))
