"""The checks of `jitgemm doctor`: the GPU, compilers, runtime, cache and engines, then the result of one GEMM."""

import platform
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

import torch

import jitgemm
from jitgemm import backends, plugins, settings
from jitgemm.backends.amd import discovery, hip_binding
from jitgemm.backends.amd.toolchain import TESTED_CLANG_VERSIONS
from jitgemm.cache import entries, layout
from jitgemm.deploy import precompile
from jitgemm.emulator.code_object import CodeObject
from jitgemm.emulator.errors import EmulatorError
from jitgemm.errors import DeviceError, JitGemmError
from jitgemm.ops.api import gemm
from jitgemm.ops.explain import explain
from jitgemm.planner.selection import Plan
from jitgemm.plugins.compatibility import ENGINES
from jitgemm.plugins.diagnostics import find_plugin_problem, list_installed_engines
from jitgemm.problem import quantizers
from jitgemm.problem.kernel import KernelSpec
from jitgemm.runtime import self_test
from jitgemm.targets import AMD_TARGETS, DEFAULT_TARGET, HOPPER_TARGET, GpuSpec, list_gpu_specs
from jitgemm.tensors.devices import DeviceContext, get_default_device, get_device_context
from jitgemm.testing import assert_close, reference_gemm

Status = Literal["ok", "note", "problem"]

SMALL_SHAPE = (8, 256, 512)
_MODEL_SHAPES = ((16, 4096, 4096), (128, 4096, 4096), (4096, 4096, 4096))


@dataclass(frozen=True)
class CheckResult:
    part: str
    status: Status
    detail: str  # for a missing component, includes how to install it


def run_diagnostics() -> Iterator[CheckResult]:
    """Yield each check's result. Without a GPU, check that the machine can compile for AMD and emulate the kernel."""
    yield CheckResult("versions", "ok", _format_versions())
    device_context, gpu_result = _check_gpu()
    yield gpu_result
    gpu_spec = device_context.gpu_spec if device_context else list_gpu_specs(DEFAULT_TARGET)[0]
    on_gpu = device_context is not None and not device_context.emulated
    plan = _select_test_plan(gpu_spec, on_gpu)
    is_warm = not precompile.find_missing_kernels(plan.kernels, may_compile=False)
    tool_results = list(_check_tools(plan, on_gpu, "note" if is_warm else "problem"))
    yield from tool_results
    yield from _check_cache_directories()
    yield from _check_scratch_use()
    yield from check_engines()

    if on_gpu or not any(result.status == "problem" for result in tool_results):
        # "background" would run the fallback kernel, which does not test CK.
        on_miss = "error" if settings.get_settings().on_miss == "error" else "compile"
        with settings.configure(emulate=None if on_gpu else gpu_spec.target, on_miss=on_miss):
            location = f"on {'' if on_gpu else 'the emulated '}{gpu_spec.target} with {plan.kernel}"
            yield _run_check("GEMM", "problem", lambda: _verify_gemm(plan, location))
    else:
        with settings.configure(emulate=None):
            yield _run_check("GEMM", "problem", lambda: _verify_gemm(plan, "on the CPU path, with no kernel", "cpu"))


def check_engines() -> Iterator[CheckResult]:
    """Yield a result per installed serving engine. A plugin that cannot load is a problem only if enabled."""
    for name, version in list_installed_engines().items():
        is_enabled, engine = plugins.is_enabled(), ENGINES[name]
        if problem := find_plugin_problem(name):
            yield CheckResult(engine.title, "problem" if is_enabled else "note", problem)
            continue
        state = "enabled" if is_enabled else f"disabled; set {plugins.ENABLE_VARIABLE}=1 to enable it"
        tested_suffix = (
            "" if version.partition("+")[0] == engine.tested_version else f" (tested with {engine.tested_version})"
        )
        yield CheckResult(engine.title, "ok", f"{version}{tested_suffix}; the plugin is compatible and {state}")


def _format_versions() -> str:
    return f"jitgemm {jitgemm.__version__}, torch {torch.__version__}, Python {platform.python_version()}"


def _check_gpu() -> tuple[DeviceContext | None, CheckResult]:
    try:
        device_context = get_device_context(get_default_device())
    except DeviceError as error:
        return None, CheckResult("GPU", "problem", str(error))
    if device_context is None:
        has_driver = torch.version.hip or torch.version.cuda
        hint = "check the driver and *_VISIBLE_DEVICES" if has_driver else "install a ROCm or CUDA build of torch"
        return None, CheckResult(
            "GPU", "note", f"torch detects no GPU; `warm` and the emulator do not need one. To use a GPU, {hint}"
        )
    name = (
        "emulated (JITGEMM_EMULATE)" if device_context.emulated else torch.cuda.get_device_name(device_context.device)
    )
    return device_context, CheckResult(
        "GPU", "ok", f"{name}: {device_context.gpu_spec.target}, {device_context.gpu_spec.compute_units} compute units"
    )


def _select_test_plan(gpu_spec: GpuSpec, on_gpu: bool) -> Plan:
    """Prefer a plan whose kernels are cached, because a serving image may be unable to compile."""
    plans = [
        explain(*shape, scales=scales, target=gpu_spec.target, compute_units=gpu_spec.compute_units)
        for shape in (SMALL_SHAPE, *(_MODEL_SHAPES if on_gpu else ()))
        for scales in ("row", "block")
    ]
    return next(
        (plan for plan in plans if not precompile.find_missing_kernels(plan.kernels, may_compile=False)), plans[0]
    )


def _check_tools(plan: Plan, on_gpu: bool, missing_status: Status) -> Iterator[CheckResult]:
    target = plan.gpu_spec.target
    if target in AMD_TARGETS:

        def describe_ck() -> str:
            try:
                return _describe_tool(plan.kernels[0], "ck")
            except JitGemmError:  # the cause may be a missing hipcc, which is reported separately
                return str(discovery.find_ck(settings.get_settings().ck_dir, None))

        hipcc = _run_check("hipcc", missing_status, lambda: _describe_tool(quantizers.list_kernels(target)[0], "hipcc"))
        yield hipcc
        if hipcc.status == "ok":
            yield from _check_clang_version(hipcc.detail)
        yield _run_check("CK", missing_status, describe_ck)
        yield _run_check("HIP runtime", "problem", lambda: _describe_hip_runtime(on_gpu))
    if target not in AMD_TARGETS or not on_gpu:
        status = missing_status if on_gpu else "note"
        yield _run_check("NVRTC", status, lambda: _describe_tool(quantizers.list_kernels(HOPPER_TARGET)[0], "nvrtc"))


def _check_clang_version(compiler_description: str) -> Iterator[CheckResult]:
    match = re.search(r"clang version (\d+)", compiler_description)
    min_version, max_version = min(TESTED_CLANG_VERSIONS), max(TESTED_CLANG_VERSIONS)
    if not match or not min_version <= int(match[1]) <= max_version:
        compiler = f"clang {match[1]}" if match else "a compiler that reports no clang version"
        detail = (
            f"{compiler} is outside the tested range, clang {min_version} to {max_version}. Point JITGEMM_HIPCC at "
            "a tested compiler, or run `jitgemm bench compile --every-tile` to check this one for register spills"
        )
        yield CheckResult("clang", "note", detail)


def _check_scratch_use() -> Iterator[CheckResult]:
    """Report each cached AMD binary that uses scratch memory, which indicates register spills."""
    for cache_directory in settings.get_settings().cache_dir:
        for entry in entries.list_entries(cache_directory):
            manifest = entries.read_manifest(entry)
            if not manifest or manifest["target"] not in AMD_TARGETS:
                continue
            try:
                code_object = CodeObject(entries.read_binary(entry, entries.REQUIRED_FILES) or b"", manifest["kernel"])
            except EmulatorError:  # `jitgemm cache verify` reports corrupt entries
                continue
            if code_object.scratch_bytes:
                detail = (
                    f"{manifest['kernel']} for {manifest['target']} uses {code_object.scratch_bytes} bytes of scratch "
                    f"memory per thread, so it may be slow. It was built by {manifest['toolchain'].get('hipcc')}. "
                    f"Rebuild it with another compiler, or exclude it with JITGEMM_BAN. It is in {entry}"
                )
                yield CheckResult("scratch", "note", detail)


def _describe_tool(kernel: KernelSpec, tool: str) -> str:
    compiler: Any = backends.get_toolchain(kernel.target).find_compiler(kernel)
    return ", ".join(filter(None, (compiler.get_identity()[tool], compiler.get_locations().get(tool))))


def _describe_hip_runtime(on_gpu: bool) -> str:
    try:
        bindings = f"hip-python {metadata.version('hip-python')}"
    except metadata.PackageNotFoundError:
        raise DeviceError("hip-python is not installed; run `pip install hip-python`") from None
    if not on_gpu:
        return f"{bindings}; with no GPU, the emulator replaces libamdhip64"
    _, version = hip_binding.get_binding().api.hipRuntimeGetVersion()
    return f"{bindings}, bound to {', '.join(hip_binding.list_mapped_runtimes())} (version {version})"


def _check_cache_directories() -> Iterator[CheckResult]:
    current_settings = settings.get_settings()
    for index, directory in enumerate(current_settings.cache_dir):
        summary = f"{directory}: {sum(1 for _ in entries.list_entries(directory))} entries"
        if index or current_settings.on_miss == "error":
            yield CheckResult(
                "cache", "ok", f"{summary}, lookups only" + ("" if index else " (JITGEMM_ON_MISS is error)")
            )
        elif layout.is_writable(directory):
            yield CheckResult("cache", "ok", summary)
        else:
            hint = "to keep new kernels, put a writable directory first in JITGEMM_CACHE_DIR"
            yield CheckResult("cache", "note", f"{summary}, read-only; {hint}")


def _verify_gemm(plan: Plan, location: str, device: str | None = None) -> str:
    problem, start_time = plan.problem, time.monotonic()
    device_context = DeviceContext(torch.device(device or get_default_device()), plan.gpu_spec)
    operands = self_test.make_random_operands(device_context, problem, problem.m, problem.n, groups=1)[:4]
    with settings.configure(record=None):  # the user's shape recording must not include this GEMM
        assert_close(gemm(*operands), reference_gemm(*operands))
    return f"{problem.label} is correct {location} ({time.monotonic() - start_time:.1f} s)"


def _run_check(part: str, failure_status: Status, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(part, "ok", check())
    except (RuntimeError, OSError, AssertionError) as error:  # torch's and jitgemm's errors are RuntimeErrors
        return CheckResult(part, failure_status, str(error))
