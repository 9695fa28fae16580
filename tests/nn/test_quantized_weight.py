"""`weight` reads and writes dequantized values, and the state dict aliases the tensors that `forward` reads."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from model_helpers import FN, QUANTIZATION_ERROR, assert_same_state, compute_error
from torch import nn
from torch.nn.utils import prune

import jitgemm
from jitgemm.nn import Linear, convert, e4m3fnuz
from jitgemm.tensors.preshuffle import PreshuffledWeight
from jitgemm.testing import assert_close

N, K = 24, 256


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(4, K, device=device)


def build_layer(device="cpu", scale_multiplier=1.0, scales="row"):
    """The data has -0, which gfx942 reads as NaN, and does not fill the FP8 range, so requantizing would change it."""
    layer = Linear(K, N, device=device, scales=scales)
    data = torch.randn(N, K).to(FN)
    data[:, ::7] = -0.0
    scale = scale_multiplier * (torch.rand(layer.weight_scale.shape) + 0.5)
    layer.load_state_dict({"weight": data, "weight_scale": scale, "bias": torch.randn(N)})
    return layer


def compute_reference(x, state):
    x = jitgemm.dequantize(*jitgemm.quantize(x), torch.float64)
    return F.linear(x, state["weight"].double() * state["weight_scale"], state["bias"].double())


def copy_by_name(targets, state, write):
    for name, target in targets:
        write(target, state[name])


def write_through_numpy(target, source):
    if target.is_cuda:
        pytest.skip("NumPy cannot alias GPU memory")
    target.view(torch.uint8).numpy()[...] = source.view(torch.uint8).numpy()


@pytest.mark.parametrize("reuses_state_dict", [False, True])
@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda a, b: a.data.copy_(b), write_through_numpy])
def test_state_dict_writes_apply_to_next_forward(x, reuses_state_dict, write):
    layer, state = build_layer(x.device), build_layer(x.device, scale_multiplier=3).state_dict()
    earlier_state = layer.state_dict() if reuses_state_dict else None
    layer(x)
    copy_by_name((earlier_state or layer.state_dict()).items(), state, write)
    assert_close(layer(x), compute_reference(x, state))


@pytest.mark.parametrize(
    "read_source",
    [
        nn.Module.state_dict,
        lambda layer: dict(layer.named_parameters()),
        lambda layer: {name: parameter.detach().cpu().clone() for name, parameter in layer.named_parameters()},
    ],
)
def test_parameter_writes_apply_to_next_forward(x, read_source):
    layer, source = build_layer(x.device), build_layer(x.device, scale_multiplier=3)
    layer(x)
    copy_by_name(layer.named_parameters(), read_source(source), lambda a, b: a.data.copy_(b))
    assert_close(layer(x), compute_reference(x, source.state_dict()))


def test_load_state_dict_with_assign_aliases_source(x):
    state, update = (build_layer(x.device, scale_multiplier).state_dict() for scale_multiplier in (1, 3))
    layer = Linear(K, N, device="meta")
    layer.load_state_dict(state, assign=True)
    layer(x)
    copy_by_name(state.items(), update, torch.Tensor.copy_)
    assert_close(layer(x), compute_reference(x, update))


def test_forward_reads_assigned_preshuffled_weight(x):
    layer, state = Linear(K, N, device="meta"), build_layer(x.device).state_dict()
    preshuffled_state = state | {"weight": PreshuffledWeight.from_plain(state["weight"])}
    layer.load_state_dict(preshuffled_state, assign=True)
    assert_close(layer(x), compute_reference(x, state))
    assert_close(torch.func.functional_call(layer, preshuffled_state, x), compute_reference(x, state))
    assert type(layer.state_dict()["weight"]) is torch.Tensor


def test_forward_propagates_nan_weight_to_its_column(x):
    layer = build_layer(x.device)
    layer(x)
    layer.state_dict()["weight"].view(torch.uint8)[5, 9] = 0x7F
    assert layer(x).isnan().all(0).tolist() == layer(x).isnan().any(0).tolist() == [row == 5 for row in range(N)]
    assert layer.state_dict()["weight"].float().isnan().sum() == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_forward_scans_unaliased_weight_once(jitgemm_shared_cache, jitgemm_emulator, monkeypatch, backend):
    scans, compute_scale_factor = [], e4m3fnuz._compute_scale_factor
    monkeypatch.setattr(
        e4m3fnuz, "_compute_scale_factor", lambda *tensors: scans.append(1) or compute_scale_factor(*tensors)
    )
    layer = convert(nn.Linear(K, N)).to("cpu", torch.bfloat16)
    torch.compiler.reset()
    forward = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    for _ in range(3):
        forward(torch.randn(4, K))
    assert len(scans) == 1


@pytest.mark.parametrize("scales", ["row", "tensor", "block"])
@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.double,
        lambda weight: weight.data + 0,
        lambda weight: weight.T[3:9].contiguous(),
        lambda weight: torch.cat(weight.chunk(3)[::-1]),
        lambda weight: torch.tensor(weight.detach().numpy()),
        lambda weight: torch.tensor(weight[1].tolist()),
        lambda weight: F.linear(torch.eye(K), weight),
        lambda weight: F.embedding(torch.tensor([2]), weight),
    ],
)
def test_weight_reads_as_dequantized_values(scales, read):
    layer = build_layer(scales=scales)
    state = layer.state_dict()
    values = jitgemm.dequantize(state["weight"], state["weight_scale"])
    torch.testing.assert_close(read(layer.weight), read(values))
    with torch.inference_mode():
        torch.testing.assert_close(read(layer.weight), read(values))


def assign_data(layer, values):
    layer.weight.data = values


def add_to_data(layer, values):
    layer.weight.data += values


def assign_rows(layer, values):
    layer.weight[3:5] = values[3:5]


WRITES = [
    assign_data,
    add_to_data,
    assign_rows,
    lambda layer, values: layer.weight.copy_(values),
    lambda layer, values: setattr(layer, "weight", nn.Parameter(values)),
    lambda layer, values: layer.weight.T[:100].copy_(values.T[:100]),
    lambda layer, values: layer.weight.data.chunk(2)[1].view(-1).fill_(50),
    lambda layer, values: layer.weight.addmm_(values[:, :2], values[:2]),
    lambda layer, values: torch.mul(values, 2, out=layer.weight),
    lambda layer, values: torch._foreach_add_([layer.weight], [values]),
    lambda layer, values: nn.init.constant_(layer.weight, 7),
    lambda layer, values: layer.load_state_dict({"weight": values}, strict=False),
]


def check_write(layer, write, x):
    reference, values = nn.Linear(K, N, device=x.device), 20 * torch.randn(N, K, device=x.device)
    with torch.no_grad():
        reference.load_state_dict({"weight": layer.weight + 0, "bias": layer.bias})
        layer(x)
        write(layer, values.clone())
        write(reference, values.clone())
        assert compute_error(layer(x), reference(x)) < QUANTIZATION_ERROR
    state = layer.state_dict()
    assert compute_error(jitgemm.dequantize(state["weight"], state["weight_scale"]), reference.weight) < 0.04


@pytest.mark.parametrize("scales", ["row", "tensor", "block"])
@pytest.mark.parametrize("write", WRITES)
def test_weight_quantizes_written_values(scales, write):
    torch.manual_seed(0)
    check_write(build_layer(scales=scales), write, torch.randn(32, K))


@pytest.mark.parametrize("write", WRITES[:3])
def test_weight_quantizes_written_values_on_each_backend(x, write):
    check_write(build_layer(x.device), write, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_write_preserves_other_rows_exactly(dtype):
    layer = build_layer().to(dtype)
    expected = copy.deepcopy(layer.state_dict())
    layer.weight.data = layer.weight.data.float()
    layer.to(dtype).weight.data[0] = 1000
    for name in ("weight", "weight_scale"):
        assert torch.equal(layer.state_dict()[name][1:].float(), expected[name][1:].float())


@pytest.mark.parametrize("scales", ["row", "block"])
def test_weight_increment_below_one_ulp_is_preserved_on_average(device, scales):
    torch.manual_seed(0)
    layer = convert(nn.Linear(K, 128, device=device, dtype=torch.bfloat16), scales)
    duplicate, original = copy.deepcopy(layer), layer.weight.float()
    increment = 0.01 * original.abs() * torch.randn_like(original).sign()
    for target in (layer, duplicate):
        target.weight.data += increment
    change = layer.weight.float() - original
    assert ((change * increment).sum() / increment.square().sum()).item() == pytest.approx(1, abs=0.15)
    assert compute_error(layer.weight, original + increment) < 0.035
    assert_same_state(layer.state_dict(), duplicate.state_dict())


def test_weight_increment_rescales_new_layer():
    layer, values = Linear(K, N), 1e-3 * torch.randn(N, K)
    layer.weight.data += values
    assert compute_error(layer.weight, values) < 0.05


def test_weight_copy_of_source_values_reproduces_convert():
    source = nn.Linear(K, N)
    layer = convert(copy.deepcopy(source))
    expected = copy.deepcopy(layer.state_dict())
    layer.weight.data.copy_(source.weight)
    assert_same_state(layer.state_dict(), expected)


def test_weight_assignment_ties_layers():
    first, second, x = build_layer(), build_layer(scale_multiplier=3), torch.randn(4, K)
    second.weight, second.bias = first.weight, first.bias
    nn.Sequential(first, second).bfloat16().float()
    first.weight.data.mul_(5)
    assert second.weight is first.weight and torch.equal(first(x), second(x))


def test_weight_rejects_in_place_reshape():
    with pytest.raises(RuntimeError, match="shape or storage"):
        build_layer().weight.t_()
    with pytest.raises(ValueError, match=r"cannot have shape \[0\]"):
        build_layer().weight.data = torch.empty(0)


def test_weight_round_trips_through_torch_save():
    layer = build_layer()
    torch.save(dict(layer.named_parameters()), file := io.BytesIO())
    restored = Linear(K, N)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_state(restored.state_dict(), layer.state_dict())


@pytest.mark.parametrize("read_source", [nn.Module.state_dict, lambda layer: dict(layer.named_parameters())])
def test_functional_call_uses_passed_tensors(x, read_source):
    layer, source = build_layer(x.device), build_layer(x.device, scale_multiplier=3)
    expected = layer(x)
    assert torch.equal(torch.func.functional_call(layer, read_source(source), x), source(x))
    assert torch.equal(layer(x), expected)


def test_parametrization_applies_to_dequantized_values():
    layer, x = build_layer(), torch.randn(4, K)
    expected = F.linear(x, layer.weight.tanh(), layer.bias)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    torch.testing.assert_close(layer(x), expected)


def test_pruning_applies_to_dequantized_values():
    layer, x = build_layer(), torch.randn(32, K)
    expected = prune.l1_unstructured(layer, "weight", 0.5)(x)
    assert compute_error(prune.remove(layer, "weight")(x), expected) < QUANTIZATION_ERROR
    assert (layer.state_dict()["weight"].float() == 0).sum() == N * K // 2


@pytest.mark.parametrize("destination", ["cpu", "disk"])
def test_accelerate_offload_preserves_output(x, destination, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(build_layer(x.device)).bfloat16()
    expected, state = model(x), copy.deepcopy(model.state_dict())
    if destination == "cpu":
        accelerate.cpu_offload(model.cpu(), execution_device=x.device)
    else:
        accelerate.disk_offload(model.cpu(), tmp_path, execution_device=x.device)
    assert model[0].weight.is_meta
    assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same_state(model.state_dict(), state)
    assert torch.equal(
        next(model.parameters()).float().cpu(), (state["0.weight"].float() * state["0.weight_scale"]).cpu()
    )


@pytest.mark.parametrize("make_values", [torch.randn, torch.eye], ids=["random", "exact_in_fp8"])
def test_accelerate_loads_high_precision_values_into_weight(x, make_values):
    accelerate = pytest.importorskip("accelerate")
    layer, values = build_layer(x.device), make_values(N, K, device=x.device)
    accelerate.utils.set_module_tensor_to_device(layer, "weight", x.device, values)
    assert compute_error(layer(x), F.linear(x, values, layer.bias)) < QUANTIZATION_ERROR


def test_accelerate_loads_fp8_data_with_existing_scale(x):
    accelerate = pytest.importorskip("accelerate")
    layer = build_layer(x.device)
    data, scale = torch.eye(N, K, device=x.device).to(FN), layer.weight_scale.clone()
    accelerate.utils.set_module_tensor_to_device(layer, "weight", x.device, value=data)
    assert_close(layer.weight.dequantize(), data.float() * scale)


def test_accelerate_dtype_does_not_apply_to_scales():
    accelerate = pytest.importorskip("accelerate")
    model, state = torch.nn.Sequential(build_layer()), build_layer(scale_multiplier=3).state_dict()
    for name, value in state.items():
        accelerate.utils.set_module_tensor_to_device(model, f"0.{name}", "cpu", value, dtype=torch.bfloat16)
    assert torch.equal(model[0].weight_scale, state["weight_scale"])
    assert model[0].weight_scale.dtype == torch.float32


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_accelerate_setter_is_wrapped_for_any_import_order(is_imported_first):
    pytest.importorskip("accelerate")
    statements = ["from accelerate.utils import set_module_tensor_to_device", "layer = jitgemm.nn.Linear(16, 16)"]
    script = f"""
import torch, jitgemm
def load_weight():
    {"; ".join(statements if is_imported_first else statements[::-1])}
    layer.weight_scale.fill_(3)
    set_module_tensor_to_device(layer, "weight", "cpu", torch.eye(16).to(torch.float8_e4m3fn))
    assert torch.equal(layer.weight.dequantize(), 3 * torch.eye(16))
load_weight()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unwrapped_accelerate_setter_rejects_ambiguous_values():
    accelerate = pytest.importorskip("accelerate")
    layer = build_layer()
    expected = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="FP8 data or real values"):
        accelerate.utils.set_module_tensor_to_device.__wrapped__(layer, "weight", "cpu", torch.eye(N, K))
    assert_same_state(layer.state_dict(), expected)


@pytest.mark.parametrize("method", ["slices", "foreach"])
def test_weight_stores_fp8_source_as_checkpoint_data(device, x, method):
    layer, source = build_layer(device), build_layer(device, scale_multiplier=3)
    state = source.state_dict()
    layer(x)
    with torch.no_grad():
        if method == "foreach":
            torch._foreach_copy_(list(layer.parameters()), list(state.values()))
        for name, parameter in layer.named_parameters() if method == "slices" else ():
            parameter.data[:8].copy_(state[name][:8])
            parameter[8:] = state[name][8:]
    assert_same_state(layer.state_dict(), state)
    assert torch.equal(layer(x), source(x))


def test_weight_data_is_restored_after_temporary_assignment(device, x):
    layer = build_layer(device)
    expected, original_data = layer(x), layer.weight.data
    layer.weight.data = torch.randn(N, K, device=device)
    assert not torch.equal(layer(x), expected)
    layer.weight.data = original_data
    assert torch.equal(layer(x), expected)


def test_weight_numpy_rejects_writes():
    with pytest.raises(ValueError, match="read-only"):
        build_layer().weight.numpy()[0] = 0


def test_weight_is_rejected_as_data_of_base_tensor():
    """Without the TypeError, the next use of the `torch.Tensor` would cause a segmentation fault."""
    float_layer, weight = nn.Linear(K, N), build_layer().weight
    for source in (weight.data, weight.data.clone(), weight[:]):
        with pytest.raises(TypeError, match=r"weight\.dequantize\(\)"):
            float_layer.weight.data = source
    float_layer.weight.data = weight.dequantize()
    assert torch.equal(float_layer.weight, weight)


def test_weight_stores_result_of_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, values = build_layer(), torch.randn(N, K)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.distributed.scatter(layer.weight.data, [values])
        state = copy.deepcopy(layer.state_dict())
        torch.distributed.broadcast(layer.weight.data, src=0)
    finally:
        torch.distributed.destroy_process_group()
    assert compute_error(layer.weight, values) < QUANTIZATION_ERROR
    assert_same_state(layer.state_dict(), state)
