"""Timers for GPU work."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise

import torch

from jitgemm.problem.gemm import ceil_div
from jitgemm.targets import DEFAULT_TARGET, TARGETS
from jitgemm.tensors.devices import get_device_context

Call = Callable[[], object]

_SAMPLE_COUNT = 5
_MIN_CALL_COUNT = 3  # per graph, so that the time includes transitions between consecutive calls
_MAX_COPY_COUNT = 256
_SEPARATOR_CALL_COUNT = 256


def measure_kernel_time(calls: Sequence[Call]) -> float:
    """Return the GPU microseconds that each call adds to a graph of another library's kernels.

    A small torch kernel, the separator, precedes each call, and its time is subtracted. Back-to-back calls would
    overlap through programmatic dependent launch, which they cannot do in a model.
    """
    device = torch.cuda.current_device()
    calls, separator = list(calls) * ceil_div(_MIN_CALL_COUNT, len(calls)), _make_separator(device)
    separated_calls = [call for timed_call in calls for call in (separator, timed_call)]
    return 2 * _measure_graph_time(separated_calls) - measure_separator_time(device)


@cache
def measure_separator_time(device: int) -> float:
    """Return the microseconds that `measure_kernel_time` subtracts. The first graph would include a cold clock."""
    return min(_measure_graph_time([_make_separator(device)] * _SEPARATOR_CALL_COUNT) for _ in range(3))


@cache
def _make_separator(device: int) -> Call:
    with torch.inference_mode(False):  # an inference tensor could not be updated outside that mode
        return torch.zeros(1024, dtype=torch.float32, device=torch.device("cuda", device)).neg_


def _measure_graph_time(calls: Sequence[Call]) -> float:
    """Return the GPU microseconds per call: the median over replays of one graph that contains all `calls`."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(torch.cuda.current_device())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLE_COUNT + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls[:2]:  # compiling and tuning must not happen during capture
            call()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        start = time.perf_counter()
        graph.replay()
        stream.synchronize()
        # Idle first, so that earlier work no longer throttles the GPU clock.
        time.sleep(1.5 * len(events) * (time.perf_counter() - start))
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    milliseconds = [first.elapsed_time(second) for first, second in pairwise(events)]
    return 1000 * statistics.median(milliseconds) / len(calls)


def measure_wall_time(
    implementations: Mapping[str, Sequence[Call]],
    sample_count: int = 7,
    calls_per_sample: int = 200,
    wait_for_gpu: bool = True,
) -> dict[str, float]:
    """Return each implementation's median wall microseconds per call; host time only unless `wait_for_gpu`.

    Samples of the implementations are interleaved, so that drift in the machine's speed affects all equally.
    """

    def measure_sample(calls: Sequence[Call]) -> float:
        calls = list(calls) * ceil_div(calls_per_sample, len(calls))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        if wait_for_gpu:
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / len(calls)

    samples = [{name: measure_sample(calls) for name, calls in implementations.items()} for _ in range(sample_count)]
    return {name: statistics.median(sample[name] for sample in samples) for name in implementations}


def get_rotation_count(weight: torch.Tensor) -> int:
    """Return how many copies of `weight` to rotate through so that each call misses the GPU's caches."""
    device_context = get_device_context(weight.device)
    target = TARGETS[device_context.gpu_spec.target if device_context else DEFAULT_TARGET]
    return max(2, min(_MAX_COPY_COUNT, ceil_div(target.cache_eviction_bytes, weight.nbytes)))


@cache
def _get_capture_stream(device: int) -> torch.cuda.Stream:
    """All graphs share one stream, because libraries allocate a workspace per stream."""
    return torch.cuda.Stream(device)
