"""A cache filled by `warm` gives correct results in a process that has no compiler."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gemm_helpers import check_gemm, embed_in_nans, make_operands, to_column_major

import jitgemm
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.problem import quantizers
from jitgemm.problem.shapes import Shape

CPU = torch.device("cpu")
N, K = 256, 128

SERVER_SCRIPT = """
import json, sys, torch, jitgemm
from jitgemm.testing import assert_close, reference_gemm
device, weights, m_values = json.loads(sys.argv[1])
torch.manual_seed(0)
for n, k, per in weights:
    wq, w_scale = jitgemm.quantize(torch.randn(n, k, device=device), per)
    for m in m_values:
        x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
        xq, x_scale = jitgemm.quantize(x, "group" if per == "block" else "row")
        y, rows = jitgemm.linear(x, wq, w_scale), slice(None, None, 1 + m // 300)
        assert_close(y[rows], reference_gemm(xq[rows], wq, x_scale[rows], w_scale))
assert jitgemm.stats().disk_hits and not (jitgemm.stats().compiles or jitgemm.stats().cpu_calls)
"""


def serve_from_read_only_cache(cache, device, weights, m_values, **environment):
    """Move the cache, make it read-only, run GEMMs from it in a new process, and check that it is unmodified."""
    cache = cache.rename(cache.with_name(f"{cache.name} moved"))
    paths = [cache, *cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    modification_times = {path: path.stat().st_mtime_ns for path in paths}
    environment |= {"JITGEMM_CACHE_DIR": str(cache), "JITGEMM_HIPCC": "/absent", "JITGEMM_CK_DIR": "/absent"}
    command = [sys.executable, "-c", SERVER_SCRIPT, json.dumps([device, weights, m_values])]
    subprocess.run(command, env=os.environ | environment, check=True)
    assert {path: path.stat().st_mtime_ns for path in [cache, *cache.rglob("*")]} == modification_times


def test_moved_read_only_cache_serves_emulator_without_compiler(make_warm_cache):
    cache = make_warm_cache("gfx942", [Shape(8, N, K)])
    serve_from_read_only_cache(cache, "cpu", [(N, K, "row")], [1, 8], JITGEMM_EMULATE="gfx942")


@pytest.mark.gpu
def test_cache_warmed_without_gpu_serves_model_shapes(tmp_path):
    from jitgemm.tensors.devices import get_default_target

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    (tmp_path / "shapes.csv").write_text("N,K,scales\n2112,7168,block\n")
    sources = ["--model", tmp_path, "--tp", "8", "--shapes", tmp_path / "shapes.csv"]
    command = [sys.executable, "-m", "jitgemm", "warm", "--target", get_default_target(), *sources]
    no_gpu_environment = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    subprocess.run([*command, "--cache-dir", tmp_path / "cache"], env=os.environ | no_gpu_environment, check=True)

    weights = [
        (1280, 8192, "row"),
        (8192, 1024, "row"),
        (7168, 8192, "row"),
        (8192, 3584, "row"),
        (2112, 7168, "block"),
    ]
    m_values = [1, 3, 16, 24, 33, 64, 128, 200, 512, 777, 2048, 7857, 65536]
    serve_from_read_only_cache(tmp_path / "cache", "cuda", weights, m_values, JITGEMM_ON_MISS="error")


@pytest.mark.parametrize(
    "call",
    [
        pytest.param({"m": 1}, id="one row, whose scale has one element"),
        pytest.param({"m": 8, "layouts": {"w": embed_in_nans(after=256)}}, id="padded weight rows"),
        pytest.param({"m": 8, "layouts": {"x": to_column_major, "w": embed_in_nans(1)}}, id="copied operands"),
        pytest.param({"m": 8, "x_kind": "float", "w_kind": "tensor"}, id="other scale kinds"),
        pytest.param({"m": 8, "bias": torch.float32, "dtype": torch.float16}, id="bias and output dtype"),
    ],
)
def test_gemm_hits_warmed_cache_for_any_call_variant(make_warm_cache, jitgemm_emulator, jitgemm_no_compile, call):
    with jitgemm.configure(cache_dir=make_warm_cache(jitgemm_emulator, [Shape(8, N, K)])):
        check_gemm(CPU, n=N, k=K, **call)


def test_conversions_hit_warmed_cache(make_warm_cache, jitgemm_emulator, jitgemm_no_compile):
    with jitgemm.configure(cache_dir=make_warm_cache(jitgemm_emulator)):
        hit_count = jitgemm.stats().disk_hits
        q, scale = jitgemm.quantize(torch.ones(K, 8).T, dtype=torch.float8_e4m3fn)
        assert jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, torch.float8_e4m3fnuz)).eq(1).all()
        assert jitgemm.stats().disk_hits == hit_count + 2  # the transposing quantizer and the copy kernel


def parse_warm_arguments(miss_info):
    program, *arguments = shlex.split(str(miss_info.value).splitlines()[-1])
    assert program == "jitgemm"
    return arguments


def test_quantizer_miss_command_is_shell_quoted(make_warm_cache, jitgemm_emulator):
    cache = make_warm_cache(jitgemm_emulator, excluded=quantizers.list_kernels(jitgemm_emulator)[:1])
    cache = cache.rename(cache.with_name(f"{cache.name}'s $HOME; [b]"))
    with jitgemm.configure(cache_dir=cache, on_miss="error"):
        with pytest.raises(jitgemm.JitGemmError) as miss_info:
            jitgemm.quantize(torch.ones(2, K))
        minimal_environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        subprocess.run(str(miss_info.value).splitlines()[-1], shell=True, env=minimal_environment, check=True)
        assert jitgemm.dequantize(*jitgemm.quantize(torch.ones(2, K))).eq(1).all()


@pytest.mark.parametrize("shape", [Shape(None, 1280, 8192), Shape(None, 512, 7168, "block,block", "grouped", 32)])
def test_miss_command_covers_every_m(cli, jitgemm_cache, shape):
    from jitgemm.runtime import loader
    from jitgemm.tensors.devices import get_device_context

    call = {"scales": shape.scales, "mode": shape.mode, "groups": shape.groups, "target": "gfx942"}
    with jitgemm.configure(ban=jitgemm.explain(8, shape.n, shape.k, **call).instance.name):
        plan = jitgemm.explain(8, shape.n, shape.k, **call)
        report = jitgemm.warm([shape], target="gfx942", dry_run=True)
        with jitgemm.configure(emulate="gfx942", on_miss="error"), pytest.raises(jitgemm.JitGemmError) as miss_info:
            loader.load_kernel(get_device_context(CPU), plan.kernels[0], plan.problem)
    assert plan.kernel in report.missing
    assert cli(*parse_warm_arguments(miss_info), "--dry-run", "--json").json == report.as_dict()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_miss_command_compiles_missing_kernel(cli, jitgemm_cache, device):
    with jitgemm.configure(emulate="gfx942" if device == "cpu" else None, on_miss="error"):
        with pytest.raises(jitgemm.JitGemmError) as miss_info:
            check_gemm(torch.device(device), 8, 16, K)
        assert cli(*parse_warm_arguments(miss_info)).status == 0
        for m in (8, 300):
            check_gemm(torch.device(device), m, 16, K)


def test_gemm_and_linear_append_to_recording(jitgemm_shared_cache, jitgemm_emulator, tmp_path):
    with jitgemm.configure(record=tmp_path / "calls.csv"):
        x, w = make_operands(CPU, 8, N, K, "float", "row")
        jitgemm.gemm(x.q, w.q, x.scale, w.scale, bias=torch.ones(N), out_dtype=torch.float16)
        for m in (2, 8):
            jitgemm.linear(torch.ones(m, K).bfloat16(), w.q, w.scale)
    assert read_shapes(tmp_path / "calls.csv") == [
        Shape(None, N, K, "tensor,row", bias_dtype="float32", out_dtype="float16"),
        Shape(None, N, K),
    ]
