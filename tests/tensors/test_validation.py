"""Invalid arguments raise an error that names the cause, before anything is compiled or written."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import jitgemm
from jitgemm import settings
from jitgemm.tensors.devices import get_device_context

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.fixture(autouse=True, params=[None, "gfx950"])
def forbid_compilation(request, jitgemm_cache):
    with jitgemm.configure(emulate=request.param, on_miss="error"):
        yield


def make_fp8(*shape, dtype=FN):
    return torch.ones(shape).to(dtype)


INVALID_GEMM_ARGUMENTS = {
    "x not fp8": ({"x": torch.ones(4, 4096)}, TypeError, "x must be .*jitgemm.quantize"),
    "x a list": ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor, not list"),
    "w missing": ({"w": None}, TypeError, "w must be a torch.Tensor"),
    "e5m2": ({"w": make_fp8(32, 4096, dtype=torch.float8_e5m2)}, TypeError, "not torch.float8_e5m2"),
    "mixed formats": ({"w": make_fp8(32, 4096, dtype=FNUZ)}, TypeError, "convert_fp8"),
    "mismatched k": ({"w": make_fp8(4096, 32)}, ValueError, r"same K.*\[4, 4096\].*\[4096, 32\]"),
    "3-D w": ({"w": make_fp8(2, 32, 4096)}, ValueError, r"w \[N, K\]"),
    "short x_scale": ({"x_scale": torch.ones(3)}, ValueError, r"x_scale has shape \[3\].*\[4, 1\] \(per row\)"),
    "w_scale as a row": ({"w_scale": torch.ones(1, 32)}, ValueError, "x_scale is per tensor and w_scale per block"),
    "group with row": ({"x_scale": torch.ones(4, 32), "w_scale": torch.ones(32)}, ValueError, "x_scale is per group"),
    "w per group": ({"w_scale": torch.ones(32, 32)}, ValueError, 'w_scale is per 1×128 group.*per="block"'),
    "integer scale": ({"w_scale": torch.ones(32, dtype=torch.int32)}, TypeError, "w_scale must be"),
    "str scale": ({"x_scale": "1.0"}, TypeError, "x_scale must be a float"),
    "no scale": ({"x_scale": None}, TypeError, "x_scale must be a float"),
    "short bias": ({"bias": torch.ones(31)}, ValueError, r"bias has shape \[31\]"),
    "out_dtype": ({"out_dtype": torch.int8, "out": None}, TypeError, "out_dtype must be"),
    "out_dtype differs from out": ({"out_dtype": torch.float16}, TypeError, "out is torch.float32"),
    "small out": ({"out": torch.ones(4, 31)}, ValueError, r"out has shape \[4, 31\]"),
    "broadcast out": ({"out": torch.ones(32).expand(4, 32)}, ValueError, "overlap"),
    "k over limit": (
        {"x": make_fp8(4, 1).expand(4, 2**21), "w": make_fp8(32, 1).expand(32, 2**21)},
        ValueError,
        "K is .* limit",
    ),
}


@pytest.mark.parametrize(("overrides", "error", "message"), INVALID_GEMM_ARGUMENTS.values(), ids=INVALID_GEMM_ARGUMENTS)
def test_gemm_rejects_invalid_argument(overrides, error, message):
    out = torch.full((4, 32), 7.0)
    with pytest.raises(error, match=message):
        jitgemm.gemm(**{"x": make_fp8(4, 4096), "w": make_fp8(32, 4096), "out": out} | overrides)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"out_dtype": "float16"}, "out_dtype must be"),
        ({"x_scale": "1"}, "x_scale must be a float"),
        ({"w_scale": True}, "w_scale must be a float"),
    ],
)
def test_gemm_rejects_invalid_argument_under_autograd(overrides, message):
    with pytest.raises(TypeError, match=message):
        jitgemm.gemm(make_fp8(4, 256), make_fp8(32, 256), bias=torch.nn.Parameter(torch.ones(32)), **overrides)


@pytest.mark.parametrize("name", ["x", "x_scale", "bias"])
def test_gemm_rejects_out_that_overlaps_input(name):
    out = torch.full((4, 32), 7.0)
    overlapping = {"x": out.view(FN), "x_scale": out[3, -4:], "bias": out[0]}
    with pytest.raises(ValueError, match=f"out shares memory with {name},"):
        jitgemm.gemm(**{"x": make_fp8(4, 128), "w": make_fp8(32, 128), name: overlapping[name]}, out=out)
    assert (out == 7).all()


def test_linear_rejects_m_over_limit_before_allocating():
    with pytest.raises(ValueError, match=r"M is .* limit"):
        jitgemm.linear(torch.ones(1, 4096).expand(2**31, 4096), make_fp8(8, 4096), 1.0)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"x": torch.ones(4, 256, dtype=torch.float64)}, TypeError, "x must be"),
        ({"x": torch.tensor(1.0)}, ValueError, "at least one dimension"),
        ({"per": "column"}, ValueError, "per must be .*'column'"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
        ({"scale": 0.0}, ValueError, "scale must be positive"),
        ({"scale": np.float32(0)}, ValueError, "scale must be positive"),
        ({"scale": 1e-50}, ValueError, "scale must be positive and finite in fp32"),
        ({"scale": 1e50}, ValueError, "scale must be positive and finite in fp32"),
        ({"scale": "1"}, TypeError, "scale must be a float"),
        ({"scale_ub": np.float32(0)}, ValueError, "scale_ub must be positive"),
        ({"scale": torch.ones(4, 2)}, ValueError, r"per row need one value or \[4, 1\]"),
        ({"scale_ub": float("nan")}, ValueError, "scale_ub must be positive"),
        ({"scale_ub": torch.ones(4)}, ValueError, "scale_ub must be one value"),
        ({"scale": 1.0, "scale_ub": 1.0}, ValueError, "cannot be combined"),
    ],
)
def test_quantize_rejects_invalid_argument(overrides, error, message):
    with pytest.raises(error, match=message):
        jitgemm.quantize(**{"x": torch.ones(4, 256)} | overrides)


def test_linear_batched_and_grouped_gemm_reject_invalid_arguments():
    x, w, sizes = make_fp8(4, 256), make_fp8(2, 16, 256), torch.tensor([2, 2])
    with pytest.raises(TypeError, match="already quantized"):
        jitgemm.linear(x, w[0], 1.0)
    with pytest.raises(ValueError, match="same K"):
        jitgemm.linear(torch.ones(4, 128), w[0], 1.0)
    with pytest.raises(ValueError, match=r"x_scale has shape \[4, 1\].*\[4, 2\]"):
        jitgemm.linear(torch.ones(4, 256), w[0], torch.ones(1, 2), x_scale=torch.ones(4, 1))
    with pytest.raises(ValueError, match="same batch size"):
        jitgemm.batched_gemm(x[None], w, 1.0, 1.0)
    with pytest.raises(ValueError, match="w holds 2 groups"):
        jitgemm.grouped_gemm(x, w, 1.0, 1.0, sizes[:1])
    with pytest.raises(TypeError, match="group_sizes must be"):
        jitgemm.grouped_gemm(x, w, 1.0, 1.0, [2, 2])
    with pytest.raises(ValueError, match=r"w_scale has shape \[16\]"):
        jitgemm.grouped_gemm(x, w, 1.0, torch.ones(16), sizes)


@pytest.mark.parametrize(("target", "non_native_dtype"), [("gfx942", FN), ("gfx950", FNUZ)])
def test_check_format_error_names_convert_fp8(target, non_native_dtype):
    w = make_fp8(16, 256, dtype=non_native_dtype)
    with jitgemm.configure(emulate=target):
        for call in (lambda: jitgemm.gemm(w, w), lambda: jitgemm.linear(w.float(), w, 1.0), lambda: jitgemm.prepare(w)):
            with pytest.raises(TypeError, match=f"{target} requires .*convert_fp8"):
                call()


def mock_gpu(monkeypatch, hip, **properties):
    gpu = SimpleNamespace(name="Some GPU", multi_processor_count=228, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)


def test_get_device_context_identifies_amd_gpu_by_architecture(monkeypatch):
    mock_gpu(monkeypatch, "7.0", gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=4)
    assert (
        jitgemm.fp8_dtype("cuda:0") == FNUZ and get_device_context(torch.device("cuda:0")).gpu_spec.compute_units == 228
    )
    mock_gpu(monkeypatch, "7.0", gcnArchName="gfx90a:sramecc+:xnack-", major=9, minor=0)
    with pytest.raises(jitgemm.JitGemmError, match=r"\(gfx90a\) is not supported"):
        jitgemm.fp8_dtype("cuda:0")


def test_get_device_context_distinguishes_unsupported_from_missing_gpu(monkeypatch):
    mock_gpu(monkeypatch, None, major=8, minor=0)
    with pytest.raises(jitgemm.JitGemmError, match=r"\(sm80\) is not supported"):
        jitgemm.fp8_dtype("cuda:0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(jitgemm.JitGemmError, match=r"detects no GPU.*JITGEMM_EMULATE"):
        jitgemm.fp8_dtype("cuda:0")


def test_configure_restores_settings_after_error_and_block():
    initial_settings = settings.get_settings()
    with pytest.raises(ValueError, match="JITGEMM_ON_MISS is 'later'"):
        jitgemm.configure(emulate="gfx942", on_miss="later")
    with pytest.raises(TypeError, match="unknown setting 'cache'"):
        jitgemm.configure(cache="somewhere")
    with jitgemm.configure(emulate="GFX942") as active_settings:
        assert active_settings.emulate == "gfx942"
    assert settings.get_settings() == initial_settings


def test_import_loads_no_third_party_module():
    program = "import sys; before = set(sys.modules); import jitgemm; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in imported.split()} - sys.stdlib_module_names == {"jitgemm"}
