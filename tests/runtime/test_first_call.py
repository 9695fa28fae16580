"""A kernel's first use: background compilation, the fallback kernel, `prepare` and the AMD self-test."""

import re
import subprocess
import sys
from concurrent.futures import Future

import pytest
import torch
from gemm_helpers import Operand, check_gemm, make_operands

import jitgemm
from jitgemm.errors import CacheMissError, DeviceError
from jitgemm.jit import binaries
from jitgemm.runtime import loader, self_test
from jitgemm.tensors.devices import DeviceContext
from jitgemm.testing import assert_close

CPU = torch.device("cpu")
SCALE_KINDS = [("row", "row"), ("float", "tensor"), ("group", "block"), ("block", "block")]
parametrize_amd_targets = pytest.mark.parametrize("jitgemm_emulator", ["gfx942", "gfx950"], indirect=True)


@pytest.fixture
def bound_kernels(monkeypatch):
    """Records the name of the first kernel of each plan that is bound."""
    names, bind = [], loader.bind_launches

    def record_and_bind(device_context, launches, *arguments):
        names.append(launches[0].kernel.name)
        return bind(device_context, launches, *arguments)

    monkeypatch.setattr(loader, "bind_launches", record_and_bind)
    return names


@pytest.fixture
def pending_compiles(jitgemm_emulator, jitgemm_shared_cache, tmp_path, monkeypatch):
    """Background mode in which CK kernels are missing until the test completes their futures."""
    futures = {}
    monkeypatch.setattr(binaries, "get_cached_binary", lambda kernel: None)
    monkeypatch.setattr(binaries, "compile_in_background", lambda kernel: futures.setdefault(kernel, Future()))
    with jitgemm.configure(on_miss="background", cache_dir=[jitgemm_shared_cache, tmp_path]):
        yield futures


def test_gemm_warm_call_does_not_plan_load_or_compile(kernel_device):
    x, w = make_operands(kernel_device, 3, 16, 256)
    first_result, initial_stats = jitgemm.gemm(x.q, w.q, x.scale, w.scale), jitgemm.stats()
    assert torch.equal(jitgemm.gemm(x.q.clone(), w.q, x.scale, w.scale), first_result)
    assert jitgemm.stats() == initial_stats


@parametrize_amd_targets
@pytest.mark.parametrize("kinds", SCALE_KINDS, ids=str)
def test_gemm_uses_fallback_kernel_until_compile_finishes(pending_compiles, bound_kernels, kinds):
    for _ in range(2):
        check_gemm(CPU, 5, 24, 272, *kinds, bias=torch.float32)
    [(kernel, future)] = pending_compiles.items()
    assert len(bound_kernels) == 1 and bound_kernels[0].startswith("starter")

    future.set_result(binaries.compile_kernels([kernel])[kernel])
    for _ in range(2):
        check_gemm(CPU, 5, 24, 272, *kinds, bias=torch.float32)
    assert bound_kernels[1:] == [kernel.name]


def test_linear_keeps_fallback_kernel_if_compile_fails(pending_compiles, bound_kernels):
    x, w = torch.ones(3, 256), Operand((16, 256), "row", CPU, seed=2)
    first_result = jitgemm.linear(x, w.q, w.scale)
    [future] = pending_compiles.values()
    future.set_exception(jitgemm.JitGemmError("the compiler was killed"))
    assert_close(first_result, x.double() @ w.dequantized.T)
    assert torch.equal(jitgemm.linear(x, w.q, w.scale), first_result)
    assert not any(name.startswith("ck_") for name in bound_kernels)


@pytest.mark.exhaustive
def test_gemm_switches_kernel_after_real_background_compile(jitgemm_emulator, jitgemm_cache, bound_kernels):
    with jitgemm.configure(on_miss="background"):
        check_gemm(CPU, 5, 24, 272)
        kernel = jitgemm.explain(5, 24, 272).kernels[0]
        binaries.compile_in_background(kernel).result(timeout=600)
        check_gemm(CPU, 5, 24, 272)
    assert bound_kernels[0].startswith("starter") and bound_kernels[1:] == [kernel.name]


def test_gemm_cache_miss_error_includes_warm_command(jitgemm_emulator, jitgemm_cache):
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match=r"jitgemm warm .*--shape 24,272"):
        check_gemm(CPU, 5, 24, 272)


@pytest.mark.parametrize("kind", ["row", "block"])
def test_prepare_loads_kernels_for_every_m(kernel_device, kind):
    w = Operand((32, 256), kind, kernel_device, seed=2)
    names, initial_stats = jitgemm.prepare(w.q, w.scale), jitgemm.stats()
    for m in (1, 40, 300):
        jitgemm.linear(torch.ones(m, 256, device=kernel_device).half(), w.q, w.scale)
    assert jitgemm.stats().loads == initial_stats.loads
    assert {jitgemm.explain(m, 32, 256, scales=kind).kernel for m in (1, 777, 30000, 10**6)} <= set(names)


@pytest.mark.parametrize("mode", ["grouped", "batched"])
def test_prepare_loads_kernels_for_requested_mode(kernel_device, mode):
    w = Operand((3, 32, 256), "row", kernel_device, seed=2)
    names = jitgemm.prepare(w.q, w.scale, **({"mode": mode} if mode == "batched" else {}))
    assert {jitgemm.explain(m, 32, 256, mode=mode, groups=3).kernel for m in (1, 40, 777, 30000)} <= set(names)


def test_prepare_and_explain_accept_grouped_bias():
    w = Operand((3, 32, 256), "row", CPU, seed=2)
    assert jitgemm.prepare(w.q, w.scale, bias=torch.ones(3, 32)) == jitgemm.prepare(w.q, w.scale)
    options = {"mode": "grouped", "groups": 3, "target": "gfx942"}
    assert jitgemm.explain(8, 32, 256, bias=True, **options).kernel == jitgemm.explain(8, 32, 256, **options).kernel


@pytest.fixture
def self_test_enabled(jitgemm_emulator, jitgemm_shared_cache, monkeypatch):
    monkeypatch.setattr(self_test, "requires_self_test", lambda device_context: True)
    monkeypatch.setattr(self_test, "_verified_binaries", set())


@pytest.mark.parametrize("kinds", [("row", "row"), ("group", "block")], ids=str)
def test_run_self_test_runs_once_per_kernel(self_test_enabled, bound_kernels, kinds):
    rng_state = torch.get_rng_state()
    check_gemm(CPU, 5, 24, 272, *kinds)
    check_gemm(CPU, 6, 24, 272, *kinds)
    assert len(bound_kernels) == 3 and len(set(bound_kernels)) == 1
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_run_self_test_rejects_miscompiled_kernel(self_test_enabled, miscompile):
    kernel = jitgemm.explain(5, 24, 272).kernel
    miscompile(lambda launch: launch.kernel.name == kernel)
    for _ in range(2):
        with pytest.raises(DeviceError, match=f"incorrect result.*jitgemm ban {kernel}"):
            check_gemm(CPU, 5, 24, 272)


def test_run_self_test_repeats_after_cache_directory_changes(
    self_test_enabled, jitgemm_shared_cache, tmp_path, miscompile
):
    check_gemm(CPU, 5, 24, 272)
    miscompile(lambda launch: True)
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]), pytest.raises(DeviceError, match="incorrect"):
        check_gemm(CPU, 5, 24, 272)


def test_run_self_test_raises_during_graph_capture(self_test_enabled, monkeypatch, bound_kernels):
    monkeypatch.setattr(DeviceContext, "is_capturing", lambda device_context: True)
    with pytest.raises(DeviceError, match=r"during graph capture.*prepare"):
        check_gemm(CPU, 5, 24, 272)
    assert not bound_kernels


def test_gemm_keeps_fallback_kernel_until_capture_ends(self_test_enabled, pending_compiles, bound_kernels, monkeypatch):
    check_gemm(CPU, 5, 24, 272)
    [(kernel, future)] = pending_compiles.items()
    future.set_result(binaries.compile_kernels([kernel])[kernel])
    with monkeypatch.context() as capture:
        capture.setattr(DeviceContext, "is_capturing", lambda device_context: True)
        check_gemm(CPU, 5, 24, 272)
    assert kernel.name not in bound_kernels
    check_gemm(CPU, 5, 24, 272)
    assert bound_kernels[-1] == kernel.name


def test_gemm_imports_no_other_operation():
    program = "import sys, jitgemm; jitgemm.gemm; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "jitgemm.ops.gemm" in modules
    assert not [name for name in modules if re.match(r"jitgemm\..*(moe|linear|quantize)", name)]
