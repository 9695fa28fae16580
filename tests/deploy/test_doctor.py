"""`jitgemm doctor`."""

import re

import pytest
import torch

import jitgemm
from jitgemm.backends.amd.toolchain import Hipcc
from jitgemm.deploy import diagnostics
from jitgemm.jit import binaries
from jitgemm.problem.kernel import KernelSpec
from jitgemm.problem.shapes import Shape


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def parse_checks(result):
    return {check["part"]: (check["status"], check["detail"]) for check in result.json["findings"]}


def test_doctor_runs_gemm_on_emulator_without_gpu(cli, no_gpu, jitgemm_shared_cache):
    result = cli("doctor", "--json")
    checks = parse_checks(result)
    assert result.status == 0 and result.json["ok"]
    assert [checks[part][0] for part in ("GPU", "hipcc", "CK", "HIP runtime", "GEMM")] == ["note", *["ok"] * 4]
    assert "correct on the emulated gfx942 with ck_" in checks["GEMM"][1]
    assert str(jitgemm_shared_cache) in checks["cache"][1]


@pytest.mark.gpu
def test_doctor_runs_gemm_on_gpu(cli, jitgemm_shared_cache):
    result = cli("doctor", "--json")
    assert result.status == 0
    assert torch.cuda.get_device_name() in parse_checks(result)["GPU"][1]
    assert "emulated" not in parse_checks(result)["GEMM"][1]


@pytest.mark.parametrize(
    ("setting", "part", "hint"), [("hipcc", "hipcc", "Point it at hipcc"), ("ck_dir", "CK", "jitgemm fetch-ck")]
)
def test_doctor_reports_missing_tool_once_with_hint(cli, no_gpu, jitgemm_cache, setting, part, hint):
    with jitgemm.configure(**{setting: jitgemm_cache / "absent"}):
        result = cli("doctor")
    [problem_line] = [line for line in result.out.splitlines() if line.startswith("problem")]
    assert result.status == 1 and problem_line.split()[1] == part and hint in problem_line
    assert "on the CPU path, with no kernel" in result.out


def test_doctor_passes_without_compiler_if_cache_is_warm(cli, no_gpu, make_warm_cache):
    cache = make_warm_cache("gfx942", [Shape(*diagnostics.SMALL_SHAPE)])
    with jitgemm.configure(cache_dir=cache, hipcc=cache / "absent", on_miss="error"):
        result = cli("doctor", "--json")
    assert result.status == 0 and parse_checks(result)["hipcc"][0] == "note"


def test_doctor_reports_incorrect_gemm_result(cli, no_gpu, jitgemm_shared_cache, monkeypatch):
    monkeypatch.setattr(diagnostics, "gemm", lambda *operands: jitgemm.gemm(*operands) * 1.02)
    result = cli("doctor", "--json")
    assert result.status == 1 and "rows exceed the tolerance" in parse_checks(result)["GEMM"][1]


def test_doctor_does_not_use_fallback_kernel(cli, no_gpu, jitgemm_cache, tmp_path):
    (tmp_path / "include/ck").mkdir(parents=True)
    (tmp_path / "include/ck/ck.hpp").touch()
    with jitgemm.configure(on_miss="background", ck_dir=tmp_path):
        result = cli("doctor", "--json")
    assert result.status == 1 and "this CK has no" in parse_checks(result)["GEMM"][1]


@pytest.mark.parametrize(("clang_version", "is_reported"), [(18, True), (19, False), (23, False), (24, True)])
def test_doctor_reports_clang_outside_tested_range(cli, no_gpu, jitgemm_cache, monkeypatch, clang_version, is_reported):
    monkeypatch.setattr(
        Hipcc, "query_version", lambda self, cancel_event: f"HIP 7.2.0, AMD clang version {clang_version}.0.0git"
    )
    with jitgemm.configure(ck_dir=jitgemm_cache / "absent"):  # so that no GEMM is compiled
        output = cli("doctor").out
    assert (f"clang {clang_version} is outside the tested range, clang 19 to 23" in output) == is_reported


def test_doctor_reports_cached_kernels_that_use_scratch(cli, no_gpu, jitgemm_cache, tmp_path):
    bodies = {"with_scratch": "volatile int array[64]; array[*out] = 1; *out = array[0];", "no_scratch": "*out = 1;"}
    for name, body in bodies.items():
        (tmp_path / name).write_text(f'extern "C" __attribute__((global)) void KERNEL_NAME(int* out) {{ {body} }}')
        binaries.get_or_compile_binary(KernelSpec("gfx942", name, str(tmp_path / name)))
    with jitgemm.configure(ck_dir=jitgemm_cache / "absent"):
        results = cli("doctor", "--json").json["findings"]
    [detail] = [result["detail"] for result in results if result["part"] == "scratch"]
    assert re.match(r"with_scratch for gfx942 uses 2\d\d bytes of scratch memory", detail)
