"""The models and steps that `jitgemm bench moe-model` times."""

import pytest
import torch

from jitgemm.bench import moe_model
from jitgemm.nn import Experts


@torch.inference_mode()
def test_build_models_returns_equivalent_models_for_both_steps():
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "num_attention_heads": 4}
    models = moe_model.build_models("cpu", layer_count=1, **sizes)
    assert isinstance(models["jitgemm"].layers[0].mlp.experts, Experts)
    moe_model.check_outputs(models, 16)
    result, expected = (moe_model.bind_decode_step(model, 8)().float() for model in models.values())
    assert (result - expected).norm() < 0.2 * expected.norm()
