"""A cached plan is reused only for arguments that pass its guards."""

import pytest
import torch
from gemm_helpers import make_operands

import jitgemm
from jitgemm.runtime import plan_cache
from jitgemm.testing import assert_close


@pytest.mark.parametrize("duplicated", ["scale", "operand", "both"])
def test_gemm_caches_plan_for_duplicated_tensor(kernel_device, duplicated):
    x, w = make_operands(kernel_device, 16, 16, 256)
    w_q, w_scale = w.q if duplicated == "scale" else x.q, w.scale if duplicated == "operand" else x.scale
    initial_plan_count = jitgemm.stats().plans
    for _ in range(3):
        assert_close(jitgemm.gemm(x.q, w_q, x.scale, w_scale), x.dequantized @ (w_q.double() * w_scale).T)
    assert jitgemm.stats().plans - initial_plan_count == 1


def test_gemm_does_not_reuse_duplicate_plan_for_distinct_tensors(kernel_device):
    x, w = make_operands(kernel_device, 16, 16, 256, "tensor", "row")
    jitgemm.gemm(x.q, w.q, x.scale, x.scale)
    assert_close(jitgemm.gemm(x.q, w.q, x.scale, 2.0), x.dequantized @ (w.q.double() * 2).T)
    assert_close(jitgemm.gemm(x.q, w.q, x.scale, w.scale), x.dequantized @ w.dequantized.T)


def test_linear_caches_plan_when_out_is_x(kernel_device):
    x, w = make_operands(kernel_device, 5, 256, 256)
    expected, plan_counts = jitgemm.linear(x.dequantized.bfloat16(), w.q, w.scale), set()
    for _ in range(3):
        activations = x.dequantized.bfloat16()
        assert torch.equal(jitgemm.linear(activations, w.q, w.scale, out=activations), expected)
        plan_counts.add(jitgemm.stats().plans)
    assert len(plan_counts) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("name", ["x", "w", "x_scale", "w_scale", "bias", "out"])
def test_gemm_rejects_nested_tensor_when_warm(jitgemm_emulator, name, layout):
    x, w = make_operands(torch.device("cpu"), 4, 16, 256)
    arguments = {"x": x.q, "w": w.q, "x_scale": x.scale, "w_scale": w.scale}
    arguments |= {"bias": torch.ones(1, 16), "out": torch.empty(4, 16)}
    jitgemm.gemm(**arguments)
    nested = torch.nested.nested_tensor([torch.ones(arguments[name].shape)], layout=layout)
    with pytest.raises(TypeError, match=f"{name} must be a strided tensor"):
        jitgemm.gemm(**arguments | {name: nested})


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize(
    ("name", "freed_name"),
    [
        *(("gemm", freed_name) for freed_name in ("x", "w", "x_scale", "w_scale", "bias", "out")),
        *(("linear", freed_name) for freed_name in ("x", "w", "x_scale", "w_scale", "bias", "out")),
        ("grouped_gemm", "group_sizes"),
    ],
)
def test_call_rejects_freed_storage(device, name, freed_name, is_warm):
    x, w = make_operands(device, 4, 16, 256)
    arguments = {
        "x": x.dequantized.float() if name == "linear" else x.q,
        "w": w.q,
        "x_scale": x.scale,
        "w_scale": w.scale,
    }
    arguments["out"] = torch.empty(4, 16, device=device)
    if name == "grouped_gemm":
        arguments |= {"w": w.q[None], "w_scale": 1.0, "group_sizes": torch.tensor([4], device=device)}
    else:
        arguments["bias"] = torch.ones(16, device=device)
    if is_warm:
        getattr(jitgemm, name)(**arguments)
    arguments[freed_name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"the storage of {freed_name} has been freed"):
        getattr(jitgemm, name)(**arguments)


@pytest.mark.parametrize(
    ("name", "freed_name"),
    [
        *(("quantize", freed_name) for freed_name in ("x", "scale")),
        *((name, freed_name) for name in ("dequantize", "convert_fp8") for freed_name in ("q", "scale")),
        ("convert_scale", "scale"),
    ],
)
def test_conversion_rejects_freed_storage(device, name, freed_name):
    x, _ = make_operands(device, 4, 16, 256)
    arguments = {
        "quantize": {"x": x.dequantized.float()},
        "dequantize": {"q": x.q},
        "convert_fp8": {"q": x.q, "dtype": torch.float8_e4m3fnuz},
        "convert_scale": {"source_dtype": torch.float8_e4m3fn, "dtype": torch.float8_e4m3fnuz},
    }[name] | {"scale": x.scale}
    getattr(jitgemm, name)(**arguments)
    arguments[freed_name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"the storage of {freed_name} has been freed"):
        getattr(jitgemm, name)(**arguments)


def make_arguments(operation, device):
    """Valid keyword arguments for `operation`, with a tensor for every parameter that accepts one."""
    x, w = make_operands(device, 4, 16, 256)
    out, bias = torch.empty(4, 16, device=device), torch.ones(16, device=device)
    dense = {"x": x.q, "w": w.q, "x_scale": x.scale, "w_scale": w.scale, "out": out}
    stacked = {name: tensor[None] for name, tensor in dense.items()}
    group_sizes = torch.tensor([4], device=device)
    return {
        "gemm": dense | {"bias": bias},
        "batched_gemm": stacked | {"bias": bias},
        "grouped_gemm": dense | {"w": stacked["w"], "w_scale": stacked["w_scale"], "group_sizes": group_sizes},
        "linear": dense | {"x": x.dequantized.float(), "bias": bias},
        "quantize": {"x": x.dequantized.float(), "scale": x.scale},
    }[operation]


def copy_into_buffer(tensor, buffer, byte_offset):
    return buffer[byte_offset : byte_offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("storage_state", ["freed", "resized"])
@pytest.mark.parametrize("operation", ["gemm", "batched_gemm", "grouped_gemm", "linear", "quantize"])
def test_call_rejects_view_past_end_of_storage_when_cold_and_warm(device, operation, storage_state):
    function, arguments = getattr(jitgemm, operation), make_arguments(operation, device)
    for name, tensor in arguments.items():
        buffer = torch.empty(64 + tensor.nbytes, dtype=torch.uint8, device=device)
        view = copy_into_buffer(tensor, buffer, 64)
        function(**arguments | {name: view})
        buffer.untyped_storage().resize_(0 if storage_state == "freed" else buffer.numel() - 1)
        for _ in ("warm", "cold"):
            try:
                function(**arguments | {name: view})
            except ValueError as error:  # pytest would crash printing the view in a traceback
                message = str(error)
            else:
                message = "accepted"
            assert f"the storage of {name} has been {storage_state}" in message
            plan_cache.clear_plan_cache()


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16], ids=["in_place", "copied"])
@pytest.mark.parametrize("operation", ["gemm", "batched_gemm", "grouped_gemm", "linear"])
def test_call_rejects_overlapping_out_when_cold_and_warm(device, operation, scale_dtype):
    function, arguments = getattr(jitgemm, operation), make_arguments(operation, device)
    arguments["w_scale"] = arguments["w_scale"].to(scale_dtype)
    expected = function(**arguments).clone()
    for name in sorted(arguments.keys() - {"out", "x" if operation == "linear" else "out"}):
        buffer = torch.zeros(8192, dtype=torch.uint8, device=device)
        out = copy_into_buffer(arguments["out"], buffer, 0)
        adjacent = copy_into_buffer(arguments[name], buffer, out.nbytes)
        assert torch.equal(function(**arguments | {name: adjacent, "out": out}), expected)

        overlapping = copy_into_buffer(arguments[name], buffer, out.nbytes - 16)
        original_buffer = buffer.clone()
        for _ in ("warm", "cold"):
            with pytest.raises(ValueError, match=f"out shares memory with {name},"):
                function(**arguments | {name: overlapping, "out": out})
            plan_cache.clear_plan_cache()
        assert torch.equal(buffer, original_buffer)


@pytest.mark.parametrize("strided_names", [("out",), ("bias",), ("out", "bias")])
def test_gemm_rejects_overlap_at_first_element_of_strided_tensor(device, strided_names):
    arguments = make_arguments("gemm", device)
    m, n = len(arguments["x"]), len(arguments["w"])
    out_step, bias_step = (2 if name in strided_names else 1 for name in ("out", "bias"))
    buffer = torch.ones(2 * m * n, device=device)
    arguments["out"] = buffer.as_strided((m, n), (n * out_step, out_step))
    jitgemm.gemm(**arguments | {"bias": buffer.clone().as_strided((n,), (bias_step,))})
    for _ in ("warm", "cold"):
        with pytest.raises(ValueError, match="out shares memory with bias,"):
            jitgemm.gemm(**arguments | {"bias": buffer.as_strided((n,), (bias_step,))})
        plan_cache.clear_plan_cache()


def test_gemm_rejects_strided_overlap_and_accepts_interleaving(device):
    arguments = make_arguments("gemm", device)
    expected = jitgemm.gemm(**arguments).clone()
    buffer = torch.ones(4, 32, device=device)
    arguments["out"] = buffer[:, :16]
    for _ in ("warm", "cold"):
        assert torch.equal(jitgemm.gemm(**arguments | {"bias": buffer[1, 16:]}), expected)
        with pytest.raises(ValueError, match="out shares memory with bias,"):
            jitgemm.gemm(**arguments | {"bias": buffer.view(-1)[49:65]})  # only its last element is in out
        plan_cache.clear_plan_cache()


def test_gemm_rejects_transposed_out_that_overlaps_x(device):
    arguments = make_arguments("gemm", device) | {"out": torch.empty(16, 4, device=device).t()}
    jitgemm.gemm(**arguments)
    with pytest.raises(ValueError, match="out shares memory with x,"):
        jitgemm.gemm(**arguments | {"out": arguments["x"].view(torch.float32)[0].view(16, 4).t()})
