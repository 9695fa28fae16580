"""One-layer Qwen3 checkpoints in each FP8 format, and their layers' results in float64."""

import json
import zlib
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

HIDDEN_SIZE = INNER_SIZE = 256
EXPERT_COUNT, TOP_K = 4, 2
LAYER = "model.layers.0"
QKV_WIDTHS = {"q_proj": 512, "k_proj": 256, "v_proj": 256}  # two ranks split each at a block boundary
INPUT_SCALE = 2**-7  # of `make_input`: its values reach 448 times this
FN = torch.float8_e4m3fn


class Format(NamedTuple):
    writer: str  # the checkpoint's quant_method
    scales: str
    is_static: bool = False
    block_size: int = 128


FORMATS = {
    "fp8-block": Format("fp8", "block"),
    "fp8-tensor": Format("fp8", "tensor"),
    "fp8-tensor-static": Format("fp8", "tensor", is_static=True),
    "compressed-block": Format("compressed-tensors", "block"),
    "compressed-row": Format("compressed-tensors", "row"),
    "compressed-tensor-static": Format("compressed-tensors", "tensor", is_static=True),
    "quark-row": Format("quark", "row"),
    "quark-tensor-static": Format("quark", "tensor", is_static=True),
}


def make_config(is_moe):
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if is_moe else "Qwen3ForCausalLM"],
        "model_type": "qwen3_moe" if is_moe else "qwen3",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": INNER_SIZE,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 128,
        "max_position_embeddings": 256,
        "attention_bias": True,
        "tie_word_embeddings": False,
    }
    routing = {"num_experts": EXPERT_COUNT, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
    return config | routing | {"moe_intermediate_size": INNER_SIZE} if is_moe else config


def make_input(row_count, width=HIDDEN_SIZE, seed=0):
    """Return bf16 values that FP8 represents exactly at every scale granularity, with distinct scales per group."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(-7, 8, (row_count, width // 128, 128), generator=generator).float()
    groups[..., 0] = 7
    exponents = torch.randint(0, 3, (row_count, width // 128, 1), generator=generator)
    return (groups * 64 * INPUT_SCALE / 2**exponents).flatten(1).bfloat16()


def compute_clamped_swiglu(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def compute_interleaved_swiglu(first_half, second_half):
    return compute_clamped_swiglu(*torch.cat((first_half, second_half), -1).unflatten(-1, (-1, 2)).unbind(-1))


class Reference:
    """A checkpoint's real values, by tensor name. Nothing that it computes is quantized."""

    def __init__(self, directory, values):
        self.directory, self.values = directory, values

    def compute_linear(self, x, *names):
        outputs = []
        for name in names:
            weight, bias = self.values[f"{LAYER}.{name}.weight"], self.values.get(f"{LAYER}.{name}.bias", 0)
            outputs.append(x.cpu().double() @ weight.T + bias)
        return torch.cat(outputs, -1)

    def compute_qkv(self, x):
        return self.compute_linear(x, *(f"self_attn.{name}" for name in QKV_WIDTHS))

    def compute_mlp(self, x, prefix="mlp", activate=lambda gate, up: silu(gate) * up):
        gate, up = self.compute_linear(x, f"{prefix}.gate_proj", f"{prefix}.up_proj").chunk(2, -1)
        return self.compute_linear(activate(gate, up), f"{prefix}.down_proj")

    def compute_experts(self, x, topk_weights, topk_ids, **options):
        outputs = torch.stack([self.compute_mlp(x, f"mlp.experts.{index}", **options) for index in range(EXPERT_COUNT)])
        selected = outputs[topk_ids.cpu().long(), torch.arange(len(x))[:, None]]
        return (selected * topk_weights.cpu()[..., None]).sum(1)

    def compute_moe(self, x, **options):
        logits, topk_ids = self.compute_linear(x, "mlp.gate").topk(TOP_K)
        return self.compute_experts(x, logits.softmax(-1), topk_ids, **options)

    def add_expert_biases(self):
        """Give each expert random biases, and return them as [E, 2I] and [E, H]."""
        biases = torch.randn(EXPERT_COUNT, 3, HIDDEN_SIZE, generator=_make_generator("bias")).div(4).bfloat16()
        for index, expert_biases in enumerate(biases):
            for name, bias in zip(("gate", "up", "down"), expert_biases, strict=True):
                self.values[f"{LAYER}.mlp.experts.{index}.{name}_proj.bias"] = bias.double()
        return biases[:, :2].flatten(1), biases[:, 2]

    def make_routed_input(self, row_count, seed=0):
        """Return rows whose routing does not depend on how the router rounds its logits."""
        x = make_input(2 * row_count + 16, seed=seed)
        logits = self.compute_linear(x, "mlp.gate").topk(TOP_K + 1).values
        return x[logits.diff().amax(-1) < -0.05][:row_count]


def write_checkpoint(directory, checkpoint_format, is_moe=False, scale_dtype=torch.float32):
    """Write the checkpoint and return its Reference. Equal arguments give equal values, in every process."""
    tensors, values = {}, {}

    def add_unquantized(name, *shape, deviation=1.0):
        tensors[name] = (deviation * torch.randn(shape, generator=_make_generator(name))).bfloat16()
        values[name] = tensors[name].double()

    def add_linear(name, n, k):
        prefix = f"{LAYER}.{name}"
        data, scale, values[f"{prefix}.weight"] = _make_weight(checkpoint_format, n, k, _make_generator(name))
        is_inverse = checkpoint_format[:2] == ("fp8", "block")
        tensors.update({f"{prefix}.weight": data, f"{prefix}.weight_scale{'_inv' * is_inverse}": scale.to(scale_dtype)})
        if checkpoint_format.is_static:  # down_proj's input has a wider range
            tensors[f"{prefix}.input_scale"] = torch.tensor(INPUT_SCALE * (16 if "down" in name else 1))

    for name, width in QKV_WIDTHS.items():
        add_linear(f"self_attn.{name}", width, HIDDEN_SIZE)
        add_unquantized(f"{LAYER}.self_attn.{name}.bias", width, deviation=0.25)
    add_linear("self_attn.o_proj", HIDDEN_SIZE, QKV_WIDTHS["q_proj"])
    for prefix in [f"mlp.experts.{index}" for index in range(EXPERT_COUNT)] if is_moe else ["mlp"]:
        add_linear(f"{prefix}.gate_proj", INNER_SIZE, HIDDEN_SIZE)
        add_linear(f"{prefix}.up_proj", INNER_SIZE, HIDDEN_SIZE)
        add_linear(f"{prefix}.down_proj", HIDDEN_SIZE, INNER_SIZE)
    if is_moe:
        add_unquantized(f"{LAYER}.mlp.gate.weight", EXPERT_COUNT, HIDDEN_SIZE, deviation=0.04)
    for name in ("model.embed_tokens", "lm_head"):
        add_unquantized(f"{name}.weight", 128, HIDDEN_SIZE)
    for name in ("model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"):
        add_unquantized(f"{name}.weight", HIDDEN_SIZE)
    for name in ("q_norm", "k_norm"):
        add_unquantized(f"{LAYER}.self_attn.{name}.weight", 128)

    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    config = make_config(is_moe) | {"quantization_config": _make_quantization_config(checkpoint_format)}
    (directory / "config.json").write_text(json.dumps(config))
    return Reference(directory, values)


def _make_generator(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _make_weight(checkpoint_format, n, k, generator):
    """Return FP8 data, scales and real values. Scales are powers of two, which e8m0 and requantization preserve."""
    data = (120 * torch.randn(n, k, generator=generator)).clamp(-448, 448).to(FN)
    size = checkpoint_format.block_size
    height, width = {"tensor": (n, k), "row": (1, k), "block": (size, size)}[checkpoint_format.scales]
    scale = 2.0 ** torch.randint(-13, -10, (n // height, k // width), generator=generator)
    values = data.double() * scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
    is_flat = checkpoint_format.scales == "tensor" or checkpoint_format.writer == "quark"
    return data, scale.squeeze() if is_flat else scale, values


def _make_quantization_config(checkpoint_format):
    writer, scales, is_static, block_size = checkpoint_format
    unquantized_names = ["lm_head", f"{LAYER}.mlp.gate"]
    block_shape = [block_size, block_size] if scales == "block" else None
    if writer == "fp8":
        return {
            "quant_method": writer,
            "activation_scheme": "static" if is_static else "dynamic",
            "weight_block_size": block_shape,
            "ignored_layers": unquantized_names,
        }
    if writer == "quark":
        weight = {"dtype": "fp8_e4m3", "qscheme": "per_channel" if scales == "row" else "per_tensor"}
        return {
            "quant_method": writer,
            "global_quant_config": {
                "weight": weight | {"is_dynamic": False},
                "input_tensors": weight | {"is_dynamic": not is_static},
            },
            "layer_quant_config": {},
            "layer_type_quant_config": {},
            "exclude": unquantized_names,
            "export": {"kv_cache_group": [], "pack_method": "reorder"},
        }
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = {"strategy": "channel" if scales == "row" else scales, "block_structure": block_shape, "dynamic": False}
    inputs = {"strategy": {"row": "token", "block": "group"}.get(scales, scales), "dynamic": not is_static}
    inputs |= {"group_size": block_size} if block_shape else {}
    group = {"targets": ["Linear"], "weights": common | weights, "input_activations": common | inputs}
    return {
        "quant_method": writer,
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": unquantized_names,
    }
