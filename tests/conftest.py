"""Fixtures that run one test on every backend."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import jitgemm
from jitgemm.settings import invalidate_caches

# Set before the plugin's fixtures read it, and inherited by the tests' subprocesses.
os.environ.setdefault("JITGEMM_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "kernels"))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest-xdist provides the parallelism

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KERNEL_BACKENDS = ["gfx942", "gfx950", pytest.param("gpu", marks=pytest.mark.gpu)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a GPU, but torch.cuda.is_available() is false")


@pytest.fixture(autouse=True)
def skip_graphs_without_the_caching_allocator(monkeypatch):
    """`make memcheck` disables the caching allocator, without which torch cannot allocate during graph capture."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        reason = "graph capture requires the caching allocator"
        monkeypatch.setattr("torch.cuda.CUDAGraph.__init__", lambda *_, **__: pytest.skip(reason))


@pytest.fixture(params=["cpu", *KERNEL_BACKENDS])
def device(request, jitgemm_shared_cache):
    """The torch device of each backend: the CPU reference path, both emulated targets and the GPU."""
    yield from _activate_backend(request.param)


@pytest.fixture(params=KERNEL_BACKENDS)
def kernel_device(request, jitgemm_shared_cache):
    """The torch device of each backend that launches kernels: both emulated targets and the GPU."""
    yield from _activate_backend(request.param)


def _activate_backend(name):
    import torch

    with jitgemm.configure(emulate=name if name.startswith("gfx") else None):
        invalidate_caches()  # on the GPU the block changes no setting, so it would keep the plans of other tests
        yield torch.device("cuda" if name == "gpu" else "cpu")


@pytest.fixture
def miscompile(monkeypatch):
    """Return `inject_fault(should_truncate)`, which reduces K by 16 in each launch that satisfies the predicate."""
    from jitgemm.backends.amd.arguments import LaunchParameters
    from jitgemm.runtime import loader

    def truncate_k(launch):
        m, n, k, *other_integers = launch.integers
        if launch.kernel.template.startswith("amd/"):  # these read K from the 32-bit fields that end the arguments
            pair_index, is_low_word = divmod(LaunchParameters._fields[::-1].index("padded_k"), 2)
            other_integers[-1 - pair_index] -= 16 if is_low_word else 16 << 32
        return launch._replace(
            integers=(m, n, k - 16, *other_integers), tensor_maps=tuple(map(truncate_tensor_map, launch.tensor_maps))
        )

    def truncate_tensor_map(tensor_map):
        shape = tensor_map.shape
        return tensor_map._replace(shape=(shape[0] - 16, *shape[1:])) if tensor_map.operand == 0 else tensor_map

    def inject_fault(should_truncate, bind=loader.bind_launches):
        def bind_truncated_launches(device_context, launches, *arguments):
            return bind(
                device_context,
                [truncate_k(launch) if should_truncate(launch) else launch for launch in launches],
                *arguments,
            )

        monkeypatch.setattr(loader, "bind_launches", bind_truncated_launches)

    return inject_fault
