"""Gradients over a frozen FP8 weight, and PEFT's adapters."""

import copy
import subprocess
import sys

import pytest
import torch
from model_helpers import (
    QUANTIZATION_ERROR,
    TOKEN_IDS,
    assert_same_state,
    build_language_model,
    compute_error,
    compute_logits,
    list_converted_names,
)
from torch import nn

import jitgemm
from jitgemm.nn import convert


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("x_shape", [(256,), (2, 3, 256)])
@pytest.mark.parametrize("kind", ["float", "row", "block"])
def test_linear_gradients_match_dequantized_weight(kind, x_shape):
    w, w_scale = jitgemm.quantize(torch.randn(136, 256), "tensor" if kind == "float" else kind)
    x, bias = torch.randn(x_shape, requires_grad=True), torch.randn(136, requires_grad=True)
    output = jitgemm.linear(x, w, w_scale.item() if kind == "float" else w_scale, bias=bias)
    expected, output_gradient = x @ jitgemm.dequantize(w, w_scale).T + bias, torch.randn(output.shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, bias), output_gradient) for y in (output, expected)))


def test_layer_supports_vectorized_jacobian_with_trainable_bias():
    layer, x = jitgemm.nn.convert(torch.nn.Sequential(torch.nn.Linear(32, 16)))[0], torch.randn(2, 3, 32)
    layer.bias.requires_grad_()
    vectorized, expected = (torch.autograd.functional.jacobian(layer, x, vectorize=flag) for flag in (True, False))
    torch.testing.assert_close(vectorized, expected)


def test_linear_gradient_accepts_inference_weight():
    with torch.inference_mode():
        w, w_scale = jitgemm.quantize(torch.randn(8, 16))
    jitgemm.linear(x := torch.randn(16, requires_grad=True), w, w_scale).sum().backward()
    torch.testing.assert_close(x.grad, jitgemm.dequantize(w, w_scale).sum(0))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_layer_saves_only_fp8_weight_for_backward(device, is_compiled):
    layer, x = convert(nn.Linear(256, 24, device=device)), torch.randn(4, 256, device=device, requires_grad=True)
    torch.compiler.reset()
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    forward(x)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_tensors.append(tensor) or tensor, lambda tensor: tensor
    ):
        output = forward(x)
    output.sum().backward()
    assert sum(tensor.nbytes for tensor in saved_tensors) < 1.1 * layer.weight.numel()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(4, -1))
    assert layer.bias.grad.tolist() == [4] * 24


def test_layer_backward_detects_modified_weight():
    layer = convert(nn.Linear(16, 8))
    output = layer(torch.randn(16, requires_grad=True))
    layer.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("name", ["weight", "weight_scale"])
def test_layer_backward_raises_for_fp8_weight(device, name):
    layer = convert(nn.Linear(256, 24, device=device))
    getattr(layer, name).requires_grad_()
    with pytest.raises(jitgemm.JitGemmError, match="FP8 weights"):
        layer(torch.randn(4, 256, device=device)).sum().backward()


def test_experts_backward_raises_for_fp8_weight():
    model = convert(build_language_model("qwen3_moe"))
    model.model.layers[0].mlp.experts.down_proj.requires_grad_()
    with pytest.raises(jitgemm.JitGemmError, match="FP8 weights"):
        model(TOKEN_IDS).logits.sum().backward()


def add_adapter(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False, **options))


@pytest.mark.parametrize("converts_first", [True, False])
def test_lora_gradients_and_merge_match_unquantized_model(device, converts_first):
    def compute_gradients(model):
        inputs = x.clone().requires_grad_()
        model(inputs).square().sum().backward()
        return [inputs.grad, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]

    base, x = nn.Sequential(nn.Linear(256, 24, device=device)), torch.randn(4, 256, device=device)
    reference = add_adapter(copy.deepcopy(base), target_modules=["0"])
    model = add_adapter(convert(base) if converts_first else base, target_modules=["0"])
    assert list_converted_names(convert(model)) == ["base_model.model.0.base_layer"]
    for actual, expected in zip(compute_gradients(model), compute_gradients(reference), strict=True):
        assert compute_error(actual, expected) < QUANTIZATION_ERROR
    merged = model.merge_and_unload(safe_merge=converts_first)
    assert list_converted_names(merged) == ["0"] and compute_error(merged(x), reference(x)) < QUANTIZATION_ERROR


@pytest.mark.parametrize("converts_first", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "use_dora": True},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
)
def test_lora_trains_merges_and_saves_language_model(options, converts_first, tmp_path):
    base = build_language_model("qwen3_moe")
    reference = add_adapter(copy.deepcopy(base), **options)
    model = convert(add_adapter(convert(base, "block") if converts_first else base, **options), "block")
    for candidate in (model, reference):
        candidate(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    gradients = [[p.grad.flatten() for p in m.parameters() if p.requires_grad] for m in (model, reference)]
    assert compute_error(*map(torch.cat, gradients)) < 0.2
    model.merge_and_unload().save_pretrained(tmp_path)
    assert compute_error(compute_logits(jitgemm.nn.load_pretrained(tmp_path)), compute_logits(reference)) < 0.15


def test_layer_computes_eager_gradients_without_custom_op(device, monkeypatch):
    layer = convert(nn.Linear(256, 24, device=device, dtype=torch.bfloat16))
    x = torch.randn(2, 3, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.delattr("jitgemm.ops.operation.Operation.call_custom_op")
    layer(x).mul_(2).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full_like(layer.bias, 12))
    assert compute_error(x.grad, 2 * layer.weight.float().sum(0).expand(x.shape)) < 0.01


@pytest.mark.parametrize("safe_merge", [True, False])
def test_unmerge_adapter_restores_weight_exactly(device, safe_merge):
    model = add_adapter(convert(nn.Sequential(nn.Linear(256, 24, device=device))), target_modules=["0"])
    x, expected = torch.randn(4, 256, device=device), copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.merge_adapter(safe_merge=safe_merge)
        model(x)
        model.unmerge_adapter()
    assert_same_state(model.state_dict(), expected)


def test_unmerge_adapter_restores_experts_exactly():
    names = ["experts.gate_up_proj", "experts.down_proj"]
    model = add_adapter(convert(build_language_model("qwen3_moe")), target_modules=[], target_parameters=names)
    expected = copy.deepcopy(model.state_dict())
    model.merge_adapter()
    model.unmerge_adapter()
    assert_same_state(model.state_dict(), expected)


def test_unmerge_adapter_preserves_write_to_merged_weight():
    model = add_adapter(convert(nn.Sequential(nn.Linear(256, 24))), target_modules=["0"])
    wrapper, values = model.base_model.model[0], torch.randn(24, 256)
    model.merge_adapter()
    wrapper.weight.data.copy_(values)
    model.unmerge_adapter()
    assert compute_error(wrapper.weight, values - wrapper.get_delta_weight("default")) < QUANTIZATION_ERROR


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("passes_state_dict", [True, False])
@pytest.mark.parametrize(
    "options", [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}]
)
def test_save_adapter_with_converted_head_loads_on_either_base(tmp_path, options, passes_state_dict):
    peft = pytest.importorskip("peft")
    model = add_adapter(convert(build_language_model("llama")), **options)
    model(TOKEN_IDS, labels=TOKEN_IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if passes_state_dict else None)
    for base in (build_language_model("llama"), convert(build_language_model("llama"))):
        loaded = peft.PeftModel.from_pretrained(base, tmp_path)
        assert compute_error(compute_logits(loaded), compute_logits(model)) < 0.12


def test_install_library_hooks_covers_library_imported_after_convert():
    pytest.importorskip("peft")
    program = """
import jitgemm, torch
model = jitgemm.nn.convert(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 2)))
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))
model(torch.ones(1, 16)).sum().backward()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_linear_records_gradients_after_layer_cached_its_plan(device):
    """The layer's autograd function calls `linear` with gradients disabled and the same tensors."""
    layer = convert(nn.Linear(256, 24, device=device))
    x = torch.randn(4, 256, device=device, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), (x, layer.bias))
    output = jitgemm.linear(x, *layer.get_operands("weight"), bias=layer.bias)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), (x, layer.bias)), expected)
