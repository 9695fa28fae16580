"""First-call latency with an empty cache, against DeepGEMM's. Each library runs this module in a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from jitgemm import settings
from jitgemm.bench import implementations
from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.errors import JitGemmError
from jitgemm.problem.shapes import Shape

# The values of M differ enough that DeepGEMM compiles a kernel for each.
_SHAPES = [Shape(m, 7168, 2048, "block") for m in (16, 64, 128, 512, 4096)]


def measure_first_calls() -> Iterator[Measurement]:
    skip_reasons = {} if find_spec("deep_gemm") else {"deepgemm": "not installed"}
    times = {name: _measure_in_subprocess(name) for name in (JITGEMM, "deepgemm") if name not in skip_reasons}
    for index, shape in enumerate(_SHAPES):
        yield Measurement("first call, empty cache", shape, {name: times[name][index] for name in times}, skip_reasons)


def _measure_in_subprocess(library: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"DG_JIT_CACHE_DIR": cache_directory, "JITGEMM_ON_MISS": "compile", "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", __name__, library, cache_directory]
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise JitGemmError(f"timing {library}'s first call failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def _measure_first_call(library: str, shape: Shape, cache_directory: str) -> float:
    inputs = BenchmarkInputs(shape)
    call = implementations.get_gemm_implementations(inputs)[library](inputs).bind_weight(*inputs.weights[0])
    torch.cuda.synchronize()
    # One cache per shape, since on some GPUs two shapes share a kernel.
    with settings.configure(cache_dir=[tempfile.mkdtemp(dir=cache_directory)]):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(json.dumps([_measure_first_call(sys.argv[1], shape, sys.argv[2]) for shape in _SHAPES]))
