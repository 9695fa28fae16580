"""Runs the plugin's fixtures in a separate project that has jitgemm installed."""

import os
import re
import subprocess
import sys

import pytest

USER_TESTS = """
import os, pytest, torch, jitgemm

def run_gemm():
    q = torch.ones(8, 128).to(jitgemm.fp8_dtype())
    return jitgemm.gemm(q, q)

@pytest.mark.parametrize("repetition", [1, 2])
def test_cache_is_empty(jitgemm_cache, repetition):
    assert not list(jitgemm_cache.iterdir())
    assert os.environ["JITGEMM_CACHE_DIR"] == str(jitgemm_cache)
    (jitgemm_cache / "marker").touch()

def test_default_target(jitgemm_shared_cache, jitgemm_emulator):
    assert jitgemm_emulator == "gfx942" and jitgemm.fp8_dtype() == torch.float8_e4m3fnuz
    run_gemm()

@pytest.mark.jitgemm_target("gfx950")
def test_marked_target(jitgemm_emulator):
    assert jitgemm_emulator == os.environ["JITGEMM_EMULATE"] == "gfx950"

def test_hit(jitgemm_shared_cache, jitgemm_emulator, jitgemm_no_compile):
    run_gemm()

def test_miss_of_loaded_kernel(jitgemm_cache, jitgemm_emulator, jitgemm_no_compile):
    run_gemm()

def test_cpu_only(jitgemm_no_compile):
    run_gemm()

def test_explicit_compile(jitgemm_cache, jitgemm_no_compile):
    from jitgemm.jit.binaries import compile_kernels
    from jitgemm.problem.quantizers import list_kernels
    compile_kernels(list_kernels("sm90")[:1])

@pytest.fixture
def no_hipcc():
    with jitgemm.configure(hipcc="/absent"):
        yield

def test_no_hipcc(no_hipcc, jitgemm_emulator):
    pass

def test_settings_are_restored():
    settings = jitgemm.settings.get_settings()
    assert (settings.emulate, settings.on_miss) == (None, "compile") and "JITGEMM_EMULATE" not in os.environ
"""


def run_pytest(project_directory, source, *options, **environment):
    (project_directory / "test_user_project.py").write_text(source)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-rA",
        "--tb=line",
        "--strict-markers",
        "-pno:hypothesispytest",
        *options,
    ]
    environment = os.environ | {"COLUMNS": "400"} | environment
    return subprocess.run(command, cwd=project_directory, env=environment, capture_output=True, text=True)


def test_fixtures_pass_fail_and_skip_as_documented(tmp_path, jitgemm_shared_cache):
    output = run_pytest(tmp_path, USER_TESTS).stdout
    failures = dict(re.findall(r"^(?:FAILED|ERROR) \S+::(\w+) - (.*)", output, re.MULTILINE))
    assert failures.keys() == {"test_miss_of_loaded_kernel", "test_cpu_only", "test_explicit_compile"}, output
    assert "CacheMissError" in failures["test_miss_of_loaded_kernel"]
    assert "plain CPU path" in failures["test_cpu_only"]
    assert "compiled 1 kernel" in failures["test_explicit_compile"]
    assert re.search(r"SKIPPED .* JITGEMM_HIPCC is /absent", output)
    assert "3 failed, 6 passed, 1 skipped" in output


def test_plugin_imports_lazily(tmp_path):
    source = """
import sys
def test_imports():
    imported = {name for name in sys.modules if name.partition(".")[0] in ("jitgemm", "torch")}
    assert imported == {"jitgemm", "jitgemm.pytest_plugin"}
"""
    process = run_pytest(tmp_path, source)
    assert process.returncode == 0, process.stdout


@pytest.mark.exhaustive
def test_shared_cache_is_reused_across_xdist_workers_and_runs(tmp_path):
    source = """
import jitgemm
from jitgemm.jit.binaries import get_or_compile_binary
from jitgemm.problem.quantizers import list_kernels
def test_kernel(jitgemm_shared_cache):
    get_or_compile_binary(list_kernels("sm90")[0])
    with open("compiles", "a") as log_file:
        print(jitgemm.stats().compiles, file=log_file)
"""
    for options in [("--dist=each", "--tx=2*popen"), ()]:
        process = run_pytest(tmp_path, source, *options, JITGEMM_CACHE_DIR="")
        assert process.returncode == 0, process.stdout
    assert sorted((tmp_path / "compiles").read_text().split()) == ["0", "0", "1"]
    assert list((tmp_path / ".pytest_cache").rglob("kernel.bin"))
