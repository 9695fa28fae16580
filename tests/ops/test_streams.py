"""Operations across streams, threads, devices and CUDA graphs."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gemm_helpers import make_operands

import jitgemm
from jitgemm.ops.gemm import plan_dense_gemm
from jitgemm.runtime import loader
from jitgemm.tensors.devices import get_device_context
from jitgemm.testing import assert_close

GPU = torch.device("cuda")


def test_gemm_isolates_arguments_between_threads(kernel_device):
    x, w = make_operands(kernel_device, 3, 16, 256, "float", "row")
    repeat_count = 200 if kernel_device.type == "cuda" else 3

    def run_gemms(scale):
        return torch.stack([jitgemm.gemm(x.q, w.q, scale, w.scale) for _ in range(repeat_count)])

    scales = [1.0, 2.0, 3.0, 4.0]
    with ThreadPoolExecutor(len(scales)) as executor:
        for scale, results in zip(scales, executor.map(run_gemms, scales), strict=True):
            assert_close(results, (scale * x.q.double() @ w.dequantized.T).expand(repeat_count, 3, 16))


def test_launcher_keeps_temporaries_alive_until_launch(kernel_device, monkeypatch):
    x, w = make_operands(kernel_device, 3, 16, 256)
    weak_references, alive_at_launch = [], []

    def make_temporary(tensor):
        copy = tensor.clone()
        weak_references.append(weakref.ref(copy))
        return copy

    def record_liveness(stream, values):
        alive_at_launch.extend(reference() is not None for reference in weak_references)

    monkeypatch.setattr(loader, "bind_launches", lambda *_: record_liveness)
    launch = plan_dense_gemm(get_device_context(kernel_device), (x.q, w.q, x.scale, w.scale, None, None, None), None)
    # `launch` holds the only references to its arguments, as it does for scales converted to fp32 on Python 3.12.
    launch(make_temporary(x.q), make_temporary(w.q), make_temporary(x.scale), make_temporary(w.scale), None, None, None)
    assert alive_at_launch == [True] * 4


@pytest.mark.gpu
def test_gemm_waits_for_input_on_side_stream():
    x, w = make_operands(GPU, 16, 1024, 4096)
    delayed_x, delayed_w = torch.zeros_like(x.q), torch.zeros_like(w.q)
    jitgemm.gemm(delayed_x, delayed_w, x.scale, w.scale)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        result = jitgemm.gemm(delayed_x.copy_(x.q), delayed_w.copy_(w.q), x.scale, w.scale)
    torch.cuda.synchronize()
    assert_close(result, x.dequantized @ w.dequantized.T)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 600])
def test_dependent_launch_waits_for_kernel_that_writes_weight(m):
    x, weights = torch.randn(m, 4096, device=GPU).bfloat16(), torch.randn(4, 2048, 4096, device=GPU)

    def run_dependent_ops(synchronize):
        results = []
        for weight in weights:
            w, w_scale = jitgemm.quantize(weight)
            synchronize()
            results.append(jitgemm.linear(x, w, w_scale))
            xq, x_scale = jitgemm.quantize(x)
            w, w_scale = jitgemm.quantize(results[-1].repeat(1, 2))
            synchronize()
            results.append(jitgemm.gemm(xq, w, x_scale, w_scale))
        return results

    expected, graph = run_dependent_ops(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_dependent_ops(lambda: None)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.gpu
def test_gemm_shares_no_state_between_streams_and_graphs():
    x, w = make_operands(GPU, 4, 1280, 8192, "float", "row")
    expected = {scale: jitgemm.gemm(x.q, w.q, scale, w.scale) for scale in (1.0, 2.0, 3.0)}
    graph, streams, results = torch.cuda.CUDAGraph(), [torch.cuda.Stream(), torch.cuda.Stream()], []
    with torch.cuda.graph(graph):
        graph_output = jitgemm.gemm(x.q, w.q, 3.0, w.scale)
    for _ in range(50):
        for scale, stream in zip((1.0, 2.0), streams, strict=True):
            with torch.cuda.stream(stream):
                results.append((scale, jitgemm.gemm(x.q, w.q, scale, w.scale)))
        graph.replay()
        results.append((3.0, graph_output.clone()))
    torch.cuda.synchronize()
    assert_close(expected[1.0], x.q.double() @ w.dequantized.T)
    assert all(torch.equal(result, expected[scale]) for scale, result in results)


@pytest.mark.gpu
def test_gemm_handles_cache_miss_during_graph_capture(jitgemm_cache):
    x, w = make_operands(GPU, 8, 512, 1024)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if torch.version.hip:
            with pytest.raises(jitgemm.JitGemmError, match="prepare"):
                jitgemm.gemm(x.q, w.q, x.scale, w.scale)
            return
        result = jitgemm.gemm(x.q, w.q, x.scale, w.scale)
    graph.replay()
    assert_close(result, x.dequantized @ w.dequantized.T)


@pytest.mark.gpu
@pytest.mark.skipif("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, reason="uncached frees synchronize the device")
def test_operations_do_not_synchronize_device():
    x, scale_ub = torch.randn(8, 512, device=GPU).bfloat16(), torch.ones(1, device=GPU)

    def run_all_ops():
        for per in ("tensor", "row", "block"):
            w, w_scale = jitgemm.quantize(x, per, scale_ub=scale_ub)
            jitgemm.linear(x, w, w_scale, x_scale=0.5)
            jitgemm.gemm(w, w, w_scale, w_scale)

    run_all_ops()
    torch.cuda._sleep(400_000_000)
    run_all_ops()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_gemm_runs_on_non_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in (torch.device("cuda:0"), torch.device("cuda:1")):
        x, w = make_operands(device, 8, 512, 1024)
        assert_close(jitgemm.gemm(x.q, w.q, x.scale, w.scale), x.dequantized @ w.dequantized.T)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_gemm_rejects_mixed_devices():
    x, w = make_operands(GPU, 8, 512, 1024)
    jitgemm.gemm(x.q, w.q, x.scale, w.scale)
    with pytest.raises(ValueError, match="w_scale is on cpu"):
        jitgemm.gemm(x.q, w.q, x.scale, w.scale.cpu())
