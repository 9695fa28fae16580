"""Fixtures for tests of code that uses jitgemm.

pytest loads this module in every project that has jitgemm installed, so other modules are imported lazily.
"""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "jitgemm_target(name): the AMD target that jitgemm_emulator emulates")


@pytest.fixture
def jitgemm_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """An empty kernel cache that only this test uses. Yields its directory."""
    directory = tmp_path_factory.mktemp("jitgemm_cache")
    with _override_setting("cache_dir", str(directory)):
        yield directory


@pytest.fixture
def jitgemm_shared_cache(_jitgemm_shared_directories: str) -> Iterator[Path]:
    """A kernel cache for all tests, runs and xdist workers: JITGEMM_CACHE_DIR, or else one in pytest's cache."""
    from jitgemm import settings

    with _override_setting("cache_dir", _jitgemm_shared_directories):
        yield settings.get_settings().cache_dir[0]


@pytest.fixture(scope="session")
def _jitgemm_shared_directories(pytestconfig: pytest.Config) -> str:
    if directories := os.environ.get("JITGEMM_CACHE_DIR"):
        return directories
    # Under `-p no:cacheprovider`, the empty setting selects the user's own cache.
    return str(pytestconfig.cache.mkdir("jitgemm")) if hasattr(pytestconfig, "cache") else ""


@pytest.fixture
def jitgemm_no_compile() -> Iterator[None]:
    """Makes a cache miss raise. Fails the test if it compiles, or if its calls all take the plain CPU path."""
    with _override_setting("on_miss", "error"):
        yield


@pytest.fixture
def jitgemm_emulator(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the AMD kernels on CPU tensors, in the emulator. Yields the target.

    The target is gfx942, unless indirect parametrization or the `jitgemm_target` marker names another.
    """
    from jitgemm import backends
    from jitgemm.errors import ToolchainError
    from jitgemm.problem.quantizers import list_kernels

    marker = request.node.get_closest_marker("jitgemm_target")
    with _override_setting("emulate", getattr(request, "param", marker.args[0] if marker else "gfx942")) as target:
        try:
            backends.get_toolchain(target).find_compiler(list_kernels(target)[0])
        except ToolchainError as error:
            pytest.skip(f"the {target} emulator needs hipcc: {error}")
        yield target


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Checks `jitgemm_no_compile` in the call phase; a failure in fixture teardown would leave the test passed."""
    if "jitgemm_no_compile" not in getattr(item, "fixturenames", ()):
        return (yield)
    from jitgemm import settings
    from jitgemm.counters import stats

    settings.invalidate_caches()  # clears plans cached by other fixtures, so that the test's plans are counted
    stats_before = stats()
    yield
    stats_after = stats()
    if compile_count := stats_after.compiles - stats_before.compiles:
        pytest.fail(f"jitgemm_no_compile: the test compiled {compile_count} kernel(s)", pytrace=False)
    if stats_after.cpu_calls > stats_before.cpu_calls and stats_after.plans == stats_before.plans:
        pytest.fail(
            "jitgemm_no_compile checked nothing: every call took the plain CPU path, which needs no kernel. "
            "Use GPU tensors, or add the jitgemm_emulator fixture.",
            pytrace=False,
        )


@contextmanager
def _override_setting(name: str, value: str) -> Iterator[str]:
    """Override a setting in this process and in the subprocesses that the test starts."""
    from jitgemm.settings import configure

    with configure(**{name: value}), pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"JITGEMM_{name.upper()}", value)
        yield value
