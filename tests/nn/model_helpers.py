"""Tiny models, and measures of their accuracy."""

import pytest
import torch

import jitgemm

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
QUANTIZATION_ERROR = 0.08  # relative L2 error of a layer, with both operands in e4m3
TOKEN_IDS = torch.tensor([[1, 5, 9, 3, 17, 22]])

_COMMON_SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
_HEAD_COUNTS = {"num_attention_heads": 2, "num_key_value_heads": 2}
_MODEL_OPTIONS = {
    "llama": {},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4},
    "llama4_text": {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64},
    "deepseek_v3": {
        **{"moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 4, "first_k_dense_replace": 0},
        **{"n_group": 1, "topk_group": 1, "q_lora_rank": 128, "kv_lora_rank": 128},
    },
}


def build_language_model(model_type, **options):
    """Every expert is selected, so that rounding cannot change the routing."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        model_type, **_COMMON_SIZES | _HEAD_COUNTS | _MODEL_OPTIONS[model_type] | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()  # as from_pretrained would
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    return model


@torch.no_grad()
def compute_logits(model):
    return model(TOKEN_IDS.to(model.device)).logits.cpu()


def compute_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def list_converted_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, jitgemm.nn.Linear | jitgemm.nn.Experts)]


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].double().cpu(), tensor.double().cpu()), name
