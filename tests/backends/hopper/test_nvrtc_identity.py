"""With two NVRTC libraries installed, the cache records the version of the one that the process loads."""

import sys
from types import SimpleNamespace

import pytest

from jitgemm.backends.hopper import toolchain
from jitgemm.cache import identities


@pytest.fixture
def library_paths(tmp_path, monkeypatch):
    paths = {12: tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"}
    for path in paths.values():
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(toolchain, "_list_mapped_libraries", lambda: [str(path) for path in paths.values()])
    return paths


def test_query_identity_identifies_loaded_nvrtc_in_shared_cache(library_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "_run_nvrtc", lambda *arguments: (None, ""))
    for major in (12, 13, 12):
        # Each iteration has the state of a new process.
        monkeypatch.setattr(identities, "_identities", {})
        bindings = SimpleNamespace(nvrtcVersion=lambda major=major: (0, major, 8))
        monkeypatch.setattr(toolchain, "_load_nvrtc", lambda bindings=bindings: bindings)
        compiler = toolchain.Nvrtc()
        assert identities.query_identity(compiler, [tmp_path / "cache"]) == {"nvrtc": f"{major}.8"}
        assert compiler.get_locations() == {"nvrtc": str(library_paths[major])}


def test_try_query_identity_returns_none_without_cuda_bindings(library_paths, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert identities.try_query_identity(toolchain.Nvrtc(), [tmp_path / "cache"]) is None
