"""`jitgemm.nn.Linear`: its results, its state dict, and the checkpoints that it loads."""

import copy
import io

import pytest
import safetensors.torch
import torch
from gemm_helpers import Operand
from model_helpers import FN, FNUZ, assert_same_state

import jitgemm
from jitgemm.nn import Linear, convert
from jitgemm.testing import assert_close

N, K = 136, 256
X = torch.randn(3, K, generator=torch.Generator().manual_seed(0)).bfloat16()


def build_checkpoint(kind, dtype=torch.float32, name="weight_scale"):
    """Return a layer's e4m3fn tensors that span the FP8 range, and its dequantized weight."""
    with jitgemm.configure(emulate=None):
        w = Operand((N, K), kind, "cpu", seed=2)
    w.q[0, :4] = torch.tensor([448, -448, 2**-9, -0.0]).to(FN)
    w._scale = w.scale.to(dtype)
    return {"weight": w.q, name: w._scale, "bias": torch.linspace(-9, 9, N).bfloat16()}, w.dequantized


def load_layer(state, device="cpu"):
    layer = Linear(K, N, device=device, dtype=torch.bfloat16)
    layer.load_state_dict(state)
    return layer


def assert_correct_output(layer, weight, bias, kind, device="cpu"):
    x = jitgemm.dequantize(*jitgemm.quantize(X.to(device), "group" if kind == "block" else "row"))
    assert_close(layer(X.to(device)), x.cpu().double() @ weight.T + bias.double())


def copy_through_pickle(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("kind", "dtype", "name"),
    [
        ("tensor", torch.float16, "weight_scale"),
        ("row", torch.bfloat16, "weight_scale"),
        ("block", torch.float32, "weight_scale_inv"),
        ("block", torch.float8_e8m0fnu, "weight_scale_inv"),
    ],
)
def test_load_state_dict_adopts_scale_kind(device, kind, dtype, name):
    state, weight = build_checkpoint(kind, dtype, name)
    layer = load_layer(state, device)
    assert (layer.scales, layer.weight_scale.dtype, layer.weight.dtype) == (kind, torch.float32, torch.bfloat16)
    assert_correct_output(layer, weight, state["bias"], kind, device)
    assert list(layer.jitgemm_shapes()) == [(N, K, kind)]


def test_input_scale_clips_same_values_on_each_backend(device):
    state, weight = build_checkpoint("tensor")
    scale = 2.0**-8  # clips at 1.75, which many inputs exceed
    result = load_layer(state | {"input_scale": torch.tensor([scale]).bfloat16()}, device)(X.to(device))
    x = (X.float() / scale).clamp(-448, 448).to(FN).double() * scale
    assert_close(result, x @ weight.T + state["bias"].double())


@pytest.mark.parametrize("target", [None, "gfx942"])
@pytest.mark.parametrize(("kind", "shape"), [("tensor", ()), ("row", (N, 1)), ("block", (2, 2))])
def test_state_dict_is_independent_of_target(target, kind, shape):
    state, _ = build_checkpoint(kind)
    state |= {"weight_scale": state["weight_scale"].reshape(shape), "input_scale": torch.tensor(0.25)}
    with jitgemm.configure(emulate=target):
        data = safetensors.torch.save(load_layer(state).state_dict())
    assert_same_state(safetensors.torch.load(data), state)


@pytest.mark.gpu
def test_to_moves_layer_to_gpu_and_back():
    state, weight = build_checkpoint("block")
    layer = load_layer(state).to("cuda", torch.bfloat16)
    assert_correct_output(layer, weight, state["bias"], "block", "cuda")
    assert_same_state(layer.cpu().state_dict(), state)


@pytest.mark.parametrize("limit", [224, 240])
def test_load_state_dict_reads_e4m3fnuz(limit):
    state, _ = build_checkpoint("row")
    weight = (state["weight"].float() * limit / 448).to(FNUZ)
    layer = load_layer(state | {"weight": weight})
    assert_correct_output(layer, weight.double() * state["weight_scale"], state["bias"], "row")


@pytest.mark.parametrize(
    "change",
    [
        torch.nn.Module.half,
        torch.nn.Module.float,
        lambda layer: layer.to(torch.float16),
        lambda layer: layer.type(torch.float16),
        torch.nn.Module.share_memory,
        copy.deepcopy,
        copy_through_pickle,
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_casts_and_copies_preserve_data_and_scales(change, context):
    state = build_checkpoint("row")[0] | {"input_scale": torch.tensor(1e-9)}
    dtype = change(torch.nn.Linear(1, 1, dtype=torch.bfloat16)).bias.dtype
    with context():
        layer = load_layer(state)
    layer = change(layer)
    assert_same_state(layer.state_dict(), state | {"bias": state["bias"].to(dtype)})
    assert layer.weight.dtype == dtype and layer.weight.scale is layer.weight_scale


def test_convert_in_inference_mode_returns_layer_that_supports_autograd(device):
    with torch.inference_mode():
        layer = convert(torch.nn.Linear(K, N))
    state, weight = build_checkpoint("row")
    layer.to(device).bfloat16().load_state_dict(state)
    assert_correct_output(layer, weight, state["bias"], "row", device)
    layer(x := X.to(device, copy=True).requires_grad_()).sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("initial_device", ["cpu", "meta"])
def test_load_state_dict_accepts_shards(order, initial_device):
    state = build_checkpoint("block")[0] | {"input_scale": torch.tensor(0.25)}
    layer = Linear(K, N, device=initial_device, dtype=torch.bfloat16)
    for name in list(state)[::order]:
        layer.load_state_dict({name: state[name]}, strict=False, assign=initial_device == "meta")
    assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize("name", ["input_scale", "input_scale_ub"])
def test_load_state_dict_drops_input_scales_of_previous_checkpoint(name):
    state, _ = build_checkpoint("row")
    layer = load_layer(state | {name: torch.tensor(0.001)})
    layer.load_state_dict({"bias": state["bias"]}, strict=False)
    assert name in layer.state_dict()
    layer.load_state_dict(state)
    assert_same_state(layer.state_dict(), state)


def test_load_state_dict_preserves_addresses():
    """A captured CUDA graph stores the tensors' addresses, so `load_state_dict` must not reallocate them."""
    layer = Linear(K, N)
    addresses = [tensor.data_ptr() for tensor in layer.state_dict().values()]
    layer.load_state_dict(build_checkpoint("row")[0])
    assert [tensor.data_ptr() for tensor in layer.state_dict().values()] == addresses


def test_load_state_dict_quantizes_high_precision_weight():
    source, layer = torch.nn.Linear(K, N), Linear(K, N, scales="block")
    layer.load_state_dict(source.state_dict())
    assert_same_state(layer.state_dict(), convert(source, "block").state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale": None}, 'Missing key.*"weight_scale"'),
        ({"weight_scale": torch.ones(3)}, r"weight_scale has shape \[3\]"),
        ({"weight_scale": torch.ones(N, 2)}, "1×128 group"),
        ({"weight_scale": torch.ones(N, dtype=torch.uint8)}, "floating-point"),
        ({"weight_scale_inv": torch.ones(N)}, "same tensor"),
        ({"weight": torch.zeros(N, K, dtype=torch.float8_e5m2)}, "not torch.float8_e5m2"),
        ({"weight": torch.zeros(N, K)}, "weight with a scale"),
        ({"weight": torch.zeros(K, N, dtype=FN)}, r"weight has shape \[256, 136\]"),
        ({"input_scale": torch.ones(2)}, "one value"),
        ({"weight_zero_point": torch.ones(N, 1)}, "symmetric"),
        ({"pre_quant_scale": torch.ones(K)}, "Unexpected key"),
    ],
)
def test_load_state_dict_rejects_invalid_checkpoint(change, message):
    state = {name: tensor for name, tensor in (build_checkpoint("row")[0] | change).items() if tensor is not None}
    with pytest.raises(RuntimeError, match=message):
        load_layer(state)


def test_load_state_dict_rejects_ambiguous_scale_shape():
    state = {"weight": torch.zeros(4, 512, dtype=FN), "weight_scale": torch.ones(1, 4)}
    with pytest.raises(RuntimeError, match=r"weight_scale.*row scales or block scales"):
        Linear(512, 4, bias=False).load_state_dict(state)
    Linear(512, 4, bias=False, scales="block").load_state_dict(state)


def test_forward_uses_autocast_dtype(device):
    layer, x = load_layer(build_checkpoint("row")[0], device), X.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(x.float())
    assert result.dtype == torch.bfloat16 and torch.equal(result, layer(x))


def test_linear_rejects_invalid_arguments():
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        Linear(K, N)(X.long())
    with pytest.raises(ValueError, match="not 'group'"):
        Linear(K, N, scales="group")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiled_layer_reads_updated_weight(device, backend):
    state, weight = build_checkpoint("row")
    layer = Linear(K, N, device=device, dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    assert not compiled(X.to(device)).any()
    for name, tensor in layer.state_dict().items():
        tensor.data.copy_(state[name])
    assert_correct_output(compiled, weight, state["bias"], "row", device)


def test_compiled_code_reads_weight_as_dequantized_values():
    layer = load_layer(build_checkpoint("row")[0])

    def compute_output(x):
        return x @ layer.weight.T + layer(x.to(layer.weight.dtype))

    assert torch.equal(torch.compile(compute_output, backend="aot_eager", fullgraph=True)(X), compute_output(X))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_layer_round_trips(device, strict):
    state, weight = build_checkpoint("row")
    model = torch.nn.Sequential(load_layer(state, device))
    torch.export.save(torch.export.export(model, (X.to(device),), strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    for module in (program.module(), program.run_decompositions().module(), model):
        assert_correct_output(module, weight, state["bias"], "row", device)


@pytest.mark.gpu
def test_captured_graph_reads_updated_weight():
    state, weight = build_checkpoint("row")
    layer, x = Linear(K, N, device="cuda", dtype=torch.bfloat16), X.cuda()
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    layer.load_state_dict(state)
    graph.replay()
    assert_correct_output(lambda _: result, weight, state["bias"], "row", "cuda")
