"""Host time of a call at a new M and in a new thread, and of the drop-ins, relative to a warm call."""

import mmap
import random
import statistics
import threading
import time
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from jitgemm import fbgemm
from jitgemm.display import Table
from jitgemm.ops.api import batched_gemm, fused_moe, gemm, grouped_gemm, linear, quantize
from jitgemm.ops.prepare import prepare
from jitgemm.ops.scaled_mm import scaled_mm
from jitgemm.settings import configure, invalidate_caches

_N, _K, _GROUPS = 1024, 1024, 4
_MAX_M = 4096
_WARM_M = 16
_THREAD_COUNT = 100
_DISTINCT_M_COUNT, _POOL_THREAD_COUNT = 100_000, 32

CallFactory = Callable[[int], Callable[[], Any]]  # from M to a call


def measure_plan_cache(
    emulated_target: str | None, max_m: int = _MAX_M, names: Container[str] | None = None
) -> dict[str, dict[str, float]]:
    """Return each operation's times in microseconds, on the GPU or on the emulator with launches skipped."""
    device = torch.device("cpu" if emulated_target else "cuda")
    with configure(emulate=emulated_target), _skip_emulated_launches(device):
        return {
            name: _measure_new_m(make_call, max_m, device) | _measure_new_thread(make_call(_WARM_M), device)
            for name, make_call in _make_call_factories(max_m, device).items()
            if names is None or name in names
        }


def measure_memory_growth() -> float:
    """Return the MiB that `linear` at distinct values of M, from several threads, adds to the resident set."""
    x = torch.zeros(_DISTINCT_M_COUNT, 128, dtype=torch.bfloat16, device="cuda")
    w, w_scale = quantize(x[:16])
    out, barrier, turn_lock = x.new_empty(len(x), len(w)), threading.Barrier(_POOL_THREAD_COUNT), threading.Lock()

    def call_at_each_m(m_values: range) -> None:
        with turn_lock:  # each launch releases the GIL, and contention for it would take minutes
            for m in m_values:
                linear(x[:m], w, w_scale, out=out[:m])
        barrier.wait(timeout=600)  # so that every thread of the pool runs one task

    prepare(w, w_scale)
    with ThreadPoolExecutor(_POOL_THREAD_COUNT) as executor:
        # Each thread first makes one call, since its stack and CUDA state are not the plan cache's.
        list(executor.map(call_at_each_m, [range(len(x), len(x) + 1)] * _POOL_THREAD_COUNT))
        initial_bytes = _read_resident_bytes()
        m_ranges = [range(len(x) - index, 0, -_POOL_THREAD_COUNT) for index in range(_POOL_THREAD_COUNT)]
        list(executor.map(call_at_each_m, m_ranges))
        torch.cuda.synchronize()
        return (_read_resident_bytes() - initial_bytes) / 2**20


def describe_memory_growth(mebibytes: float) -> str:
    return f"{_DISTINCT_M_COUNT:,} distinct values of M over {_POOL_THREAD_COUNT} threads added {mebibytes:.1f} MiB"


def build_table(results: dict[str, dict[str, float]]) -> Table:
    columns = next(iter(results.values()))
    rows = [(name, *(f"{value:.1f}" for value in times.values())) for name, times in results.items()]
    return Table("Host time in µs", ("call", *(column.replace("_", " ") for column in columns)), rows)


def _make_call_factories(max_m: int, device: torch.device) -> dict[str, CallFactory]:
    x = torch.zeros(_GROUPS * max_m, _K, dtype=torch.bfloat16, device=device)
    (q, scale), (experts, expert_scale) = quantize(x), quantize(x.new_zeros(_GROUPS, _N, _K))
    w, w_scale = experts[0], expert_scale[0]
    group_sizes = torch.ones(_GROUPS, dtype=torch.int32, device=device)
    down, down_scale = quantize(x.new_zeros(_GROUPS, _K, _N // 2))
    topk_weights = torch.ones(max_m, 2, device=device)
    topk_ids = torch.arange(2 * max_m, dtype=torch.int32, device=device).view(max_m, 2) % _GROUPS

    def slice_batch(matrix: torch.Tensor, m: int) -> torch.Tensor:
        return matrix[: _GROUPS * m].unflatten(0, (_GROUPS, m))

    return {
        "gemm": lambda m: partial(gemm, q[:m], w, scale[:m], w_scale),
        "linear": lambda m: partial(linear, x[:m], w, w_scale),
        "quantize": lambda m: partial(quantize, x[:m]),
        "grouped_gemm": lambda m: partial(grouped_gemm, q[:m], experts, scale[:m], expert_scale, group_sizes),
        "batched_gemm": lambda m: partial(
            batched_gemm, slice_batch(q, m), experts, slice_batch(scale, m), expert_scale
        ),
        "batched_gemm, row_counts": lambda m: partial(
            batched_gemm, slice_batch(q, m), experts, slice_batch(scale, m), expert_scale, row_counts=group_sizes
        ),
        "fused_moe": lambda m: partial(
            fused_moe, x[:m], experts, down, expert_scale, down_scale, topk_weights[:m], topk_ids[:m]
        ),
        "scaled_mm": lambda m: partial(scaled_mm, q[:m], w.t(), scale[:m], w_scale.t(), None, None, torch.bfloat16),
        "f8f8bf16_rowwise": lambda m: partial(fbgemm.f8f8bf16_rowwise, q[:m], w, scale[:m], w_scale),
    }


def _measure_new_m(make_call: CallFactory, max_m: int, device: torch.device) -> dict[str, float]:
    """Call three times at each M in random order, from an empty plan cache. The third call is the warm one.

    The mean of the first calls includes planning each M bucket, which the median does not.
    """
    m_values = random.Random(0).sample(range(1, max_m + 1), max_m)
    for m in m_values:  # loads the kernels and fills the allocator's cache
        make_call(m)()
    invalidate_caches()
    samples = []
    for index, m in enumerate(m_values):
        if device.type == "cuda" and index % 32 == 0:
            torch.cuda.synchronize()  # a full queue would block a launch
        samples.append([_time_call(make_call(m)) for _ in range(3)])  # each call has new tensors, as in a model
    first_times, second_times, warm_times = zip(*samples, strict=True)
    return {
        "warm": statistics.median(warm_times),
        "new_m": statistics.median(first_times),
        "new_m_mean": statistics.mean(first_times),
        "second_call": statistics.median(second_times),
    }


def _measure_new_thread(call: Callable[[], Any], device: torch.device) -> dict[str, float]:
    """Time a thread's first call. A torch operation precedes it, as in a model, and initializes torch's own state."""
    samples, values = [], torch.zeros(_WARM_M, _N, device=device)

    def time_first_call() -> None:
        with _skip_emulated_launches(device):
            values.neg()
            samples.append(_time_call(call))

    call()
    for _ in range(_THREAD_COUNT):
        thread = threading.Thread(target=time_first_call)
        thread.start()
        thread.join()
    return {"new_thread": statistics.median(samples)}


def _skip_emulated_launches(device: torch.device) -> AbstractContextManager[object]:
    if device.type != "cpu":
        return nullcontext()
    from jitgemm import emulator

    return emulator.skip_launches()


def _read_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text(encoding="ascii").split()[1]) * mmap.PAGESIZE


def _time_call(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)
