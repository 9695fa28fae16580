"""Random MoE layers, and a float64 reference that shares no code with `fused_moe`."""

import math
from functools import partial

import torch

import jitgemm
from jitgemm.tensors.moe import MoeArguments

# The relative L2 error of a row. Output rounding gives 0.003. A rounding difference in the first GEMM also moves a
# few activations to the next FP8 value, which is why the median has a much lower bound than the maximum.
MAX_ROW_ERROR = 0.04
MAX_MEDIAN_ROW_ERROR = 0.012


def make_routing(kind, tokens, experts, top_k):
    if kind == "even":
        return (torch.arange(tokens * top_k) % experts).view(tokens, top_k)
    if kind == "skewed":  # every token selects the last expert, and no token selects the first
        ids = torch.rand(tokens, experts - 2).topk(top_k).indices + 1
        return ids.index_fill_(1, torch.tensor(0), experts - 1)
    if kind == "repeated":  # all slots of a token have the same expert
        return torch.randint(experts, (tokens, 1)).repeat(1, top_k)
    if kind == "empty":
        return torch.full((tokens, top_k), -1)
    return torch.rand(tokens, experts).topk(top_k).indices


def make_layer(
    device,
    tokens=5,
    experts=4,
    top_k=2,
    hidden=256,
    inner=128,
    scales="block",
    routing="random",
    has_biases=False,
    dtype=torch.bfloat16,
    seed=0,
):
    """Return `MoeArguments` in which every scale has a different value."""
    torch.manual_seed(seed)

    def make_weights(n, k):
        q = (torch.randn(experts, n, k) * 20).to(jitgemm.fp8_dtype(device)).to(device)
        if scales == "float":
            return q, k**-0.5 / 20
        shape = {"tensor": (), "row": (n, 1), "block": (math.ceil(n / 128), math.ceil(k / 128))}[scales]
        return q, ((torch.rand(experts, *shape) * 1.5 + 0.25) * k**-0.5 / 20).to(device)

    (w_gate_up, gate_up_scale), (w_down, down_scale) = make_weights(2 * inner, hidden), make_weights(hidden, inner)
    x = torch.randn(tokens, hidden) * (torch.rand(tokens, 1) + 0.5) * torch.linspace(0.5, 2, hidden)
    biases = [torch.randn(experts, n).to(device, dtype) for n in (2 * inner, hidden)] if has_biases else []
    topk_weights = torch.rand(tokens, top_k).add(0.25).to(device)
    topk_ids = make_routing(routing, tokens, experts, top_k).int().to(device)
    return MoeArguments(
        x.to(device, dtype), w_gate_up, w_down, gate_up_scale, down_scale, topk_weights, topk_ids, *biases
    )


def run_layer(arguments, function=None, **options):
    keywords = {name: getattr(arguments, name) for name in ("gate_up_bias", "down_bias", "expert_map", "out")}
    return (function or jitgemm.fused_moe)(*arguments[:7], **keywords, **options)


def round_to_fp8_groups(values, fp8):
    """Quantize per 1×128 group and dequantize."""
    fp8_max = 448 if fp8 == torch.float8_e4m3fn else 224
    groups = []
    for group in values.split(128, dim=-1):
        scale = group.float().abs().amax(-1, keepdim=True).clamp(min=1 / 512) / fp8_max
        groups.append((group.float() / scale).clamp(-fp8_max, fp8_max).to(fp8).double() * scale)
    return torch.cat(groups, dim=-1)


def compute_activation(name, gate_up):
    gate, up = gate_up.unflatten(1, (-1, 2)).unbind(2) if name.endswith("interleaved") else gate_up.chunk(2, dim=1)
    if name.startswith("swigluoai"):
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return (up + 1) * gate / (1 + torch.exp(-1.702 * gate))
    if name == "gelu":
        return up * gate * (1 + torch.erf(gate / math.sqrt(2))) / 2
    if name == "gelu_tanh":
        return up * gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
    return up * gate / (1 + torch.exp(-gate))


def compute_expected(arguments, activation="silu"):
    layer = MoeArguments(*(value.cpu() if torch.is_tensor(value) else value for value in arguments))
    round_input = partial(round_to_fp8_groups, fp8=layer.w_down.dtype)

    def apply_projection(rows, w, scale, bias, expert):
        scale = scale[expert].float() if torch.is_tensor(scale) and scale.dim() else scale
        projected = round_input(rows) @ jitgemm.dequantize(w[expert], scale, torch.float64).T
        return projected if bias is None else projected + bias[expert]

    pairs_by_expert = {}
    for token, ids in enumerate(layer.topk_ids.tolist()):
        for slot, expert in enumerate(ids):
            if layer.expert_map is not None:
                expert = layer.expert_map[expert].item() if 0 <= expert < len(layer.expert_map) else -1
            if 0 <= expert < len(layer.w_down):
                pairs_by_expert.setdefault(expert, []).append((token, slot))
    expected = torch.zeros(layer.x.shape, dtype=torch.float64)
    for expert, pairs in pairs_by_expert.items():
        tokens, slots = torch.tensor(pairs).T
        gate_up = apply_projection(layer.x[tokens], layer.w_gate_up, layer.gate_up_scale, layer.gate_up_bias, expert)
        activated = compute_activation(activation, gate_up)
        down = apply_projection(activated, layer.w_down, layer.down_scale, layer.down_bias, expert)
        expected.index_add_(0, tokens, down * layer.topk_weights[tokens, slots, None])
    return expected


def assert_rows_match(result, expected, max_median_error=MAX_MEDIAN_ROW_ERROR, max_error=MAX_ROW_ERROR):
    """A token without an expert must be exactly zero."""
    result, has_expert = result.cpu().double(), expected.any(dim=1)
    assert result.shape == expected.shape
    assert not result[~has_expert].any()
    if has_expert.any():
        errors = (result - expected)[has_expert].norm(dim=1) / expected[has_expert].norm(dim=1)
        assert errors.max() <= max_error
        assert len(errors) < 4 or errors.median() <= max_median_error


def check_layer(arguments, function=None, activation="silu", expected=None, **tolerance):
    """Run into a NaN-filled `out` between guard rows, and compare the result with float64."""
    x = arguments.x
    guarded_buffer = torch.full((len(x) + 2, x.shape[1]), torch.nan, dtype=x.dtype, device=x.device)
    arguments = arguments._replace(out=guarded_buffer[1:-1])
    result = function(*arguments) if function else run_layer(arguments, activation=activation)
    assert result is arguments.out
    assert guarded_buffer[0].isnan().all()
    assert guarded_buffer[-1].isnan().all()
    assert_rows_match(result, compute_expected(arguments, activation) if expected is None else expected, **tolerance)
    return result
