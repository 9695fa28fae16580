"""`jitgemm.nn.Experts`, against the Transformers modules that it replaces."""

import copy
import io

import pytest
import torch
from model_helpers import FN, assert_same_state, build_language_model, compute_error

import jitgemm
from jitgemm.nn import Experts, convert

EXPERTS_TOLERANCE = 0.1  # relative L2 error of two consecutive quantized GEMMs


def build_case(model_type, device="cpu"):
    source = build_language_model(model_type).model.layers[0].mlp.experts.float().to(device)
    source.config._experts_implementation = "eager"
    expert_ids = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]], device=device)  # expert 2 gets no token
    return source, (torch.randn(5, 256, device=device), expert_ids, torch.rand(5, 2, device=device))


@pytest.mark.parametrize(("model_type", "scales"), [("qwen3_moe", "block"), ("gpt_oss", "row")])
def test_experts_match_source_in_forward_and_backward(device, model_type, scales):
    def compute_results(module):
        x, weights = inputs[0].clone().requires_grad_(), inputs[2].clone().requires_grad_()
        biases = [parameter for name, parameter in module.named_parameters() if name.endswith("bias")]
        output = module(x, inputs[1], weights)
        return output, *torch.autograd.grad(output.square().sum(), [x, weights, *biases])

    source, inputs = build_case(model_type, device)
    experts = convert(copy.deepcopy(source), scales)
    assert isinstance(experts, Experts) and experts.state_dict()["down_proj"].dtype == FN
    for actual, expected in zip(compute_results(experts), compute_results(source), strict=True):
        assert compute_error(actual, expected) < EXPERTS_TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "scales", "activation"),
    [("qwen3_moe", "block", "silu"), ("gpt_oss", "row", "swigluoai_interleaved")],
)
@torch.no_grad()
def test_experts_run_inference_on_fused_moe(device, model_type, scales, activation, monkeypatch):
    source, (x, *routing) = build_case(model_type, device)
    experts = convert(copy.deepcopy(source), scales)
    monkeypatch.delattr("jitgemm.nn.experts.grouped_gemm")
    assert experts.fused_activation == activation
    assert compute_error(experts(x.bfloat16() * 8, *routing), source(x * 8, *routing)) < EXPERTS_TOLERANCE
    assert "moe_route" in {kernel.name for kernel in jitgemm.warm(experts, target="gfx942", dry_run=True).kernels}


@pytest.mark.parametrize(
    ("hidden_act", "activation"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu", None), ("mish", None)]
)
def test_experts_identify_only_equal_activations(hidden_act, activation):
    source = build_language_model("qwen3_moe", hidden_act=hidden_act).model.layers[0].mlp.experts
    assert convert(source).fused_activation == activation


def test_experts_do_not_fuse_other_clamp_limits():
    source, _ = build_case("gpt_oss")
    source.limit = 10.0
    assert convert(source).fused_activation is None


def test_experts_keep_gradients_for_16_bit_input_and_compile_fused_moe():
    source, (x, *routing) = build_case("qwen3_moe")
    experts, x = convert(source), x.bfloat16()
    assert experts(x.clone().requires_grad_(), *routing).grad_fn is not None
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, *routing), experts(x, *routing))


def test_experts_ignore_out_of_range_ids():
    source, (x, expert_ids, weights) = build_case("gpt_oss")
    experts, invalid_ids = convert(source), expert_ids.clone()
    invalid_ids[:3, 1] = torch.tensor([-1, 4, 99])
    expected = experts(x, expert_ids, weights * (invalid_ids == expert_ids))
    assert compute_error(experts(x, invalid_ids, weights), expected) < 0.01
    assert experts(x[:0], expert_ids[:0], weights[:0]).shape == (0, 256)


@pytest.mark.parametrize("scales", ["row", "block"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_experts_weights_read_and_write_as_dequantized_values(model_type, scales):
    source, inputs = build_case(model_type)
    experts = convert(copy.deepcopy(source), scales)
    assert compute_error(experts.gate_up_proj[1], source.gate_up_proj[1]) < 0.04
    for module in (source, experts):
        module.down_proj[1, :100] *= 30
    assert compute_error(experts(*inputs), source(*inputs)) < EXPERTS_TOLERANCE


@pytest.mark.parametrize("assign", [False, True])
def test_experts_load_state_dict_and_pickle(assign):
    source, inputs = build_case("gpt_oss")
    expected, experts = convert(copy.deepcopy(source), "row"), convert(source, "block")
    experts.load_state_dict(
        {name: tensor.contiguous() for name, tensor in expected.state_dict().items()}, assign=assign
    )
    torch.save(experts, file := io.BytesIO())
    experts = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_state(experts.state_dict(), expected.state_dict())
    assert experts.state_dict()["down_proj"].mT.is_contiguous() and torch.equal(experts(*inputs), expected(*inputs))


def test_experts_state_dict_writes_apply_to_next_forward(device):
    source, inputs = build_case("gpt_oss", device)
    experts = convert(source)
    expected, state = experts(*inputs), experts.state_dict()
    bits = state["down_proj"].view(torch.uint8)
    bits[bits == 0] = 0x80
    for name in ("down_proj_scale", "down_proj_bias"):
        state[name].mul_(2)
    assert torch.equal(experts(*inputs), 2 * expected)


def test_convert_adopts_fp8_experts():
    from transformers.integrations.finegrained_fp8 import FP8Experts

    source, inputs = build_case("qwen3_moe")
    fp8_source = FP8Experts(source.config, block_size=(128, 128))
    for name in ("gate_up_proj", "down_proj"):
        data, scale = jitgemm.quantize(getattr(source, name), "block")
        getattr(fp8_source, name).data, getattr(fp8_source, f"{name}_scale_inv").data = data, scale
    experts = convert(fp8_source)
    assert experts.state_dict()["down_proj"].data_ptr() == data.data_ptr()
    assert torch.equal(experts(*inputs), convert(source, "block")(*inputs))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_experts_compile_without_graph_breaks(device, requires_grad):
    source, (x, *routing) = build_case("gpt_oss", device)
    experts = convert(source).requires_grad_(False)
    torch.compiler.reset()
    with torch.set_grad_enabled(requires_grad):
        compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
        outputs = [module(x.requires_grad_(), *routing) for module in (compiled, experts)]
    assert torch.equal(*outputs)
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def test_experts_export_matches_eager():
    source, inputs = build_case("gpt_oss")
    experts = convert(source)
    assert torch.equal(torch.export.export(experts, inputs).module()(*inputs), experts(*inputs))


@pytest.mark.gpu
@torch.no_grad()
def test_experts_replay_graph_with_new_routing():
    source, (x, expert_ids, weights) = build_case("gpt_oss", "cuda")
    experts = convert(source)
    experts(x, expert_ids, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = experts(x, expert_ids, weights)
    expert_ids.copy_(3 - expert_ids)
    graph.replay()
    assert torch.equal(output, experts(x, expert_ids, weights))
