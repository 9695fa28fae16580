"""Checkpoints that jitgemm's `save_pretrained` wrote, in the engine's loader."""

import pytest
import torch
from engine_checkpoints import LAYER, Reference, make_config, make_input
from engine_environment import DEVICE, assert_runs_on_jitgemm
from transformers import AutoConfig, AutoModelForCausalLM

import jitgemm
from jitgemm.testing import assert_close

# The reference uses the weights from before the conversion. Each quantization adds a relative error of about 0.027.
LINEAR_TOLERANCE, MLP_TOLERANCE = 0.05, 0.1


def _copy_values(model):
    """Return the parameters in float64 by their checkpoint names, in which each expert has its own matrices."""
    values = {name: value.double() for name, value in model.state_dict().items()}
    prefix = f"{LAYER}.mlp.experts"
    for index, gate_up in enumerate(values.get(f"{prefix}.gate_up_proj", ())):
        matrices = *gate_up.chunk(2), values[f"{prefix}.down_proj"][index]
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            values[f"{prefix}.{index}.{name}_proj.weight"] = matrix
    return values


@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
@pytest.mark.parametrize("scales", ["block", "row", "tensor"])
def test_save_pretrained_checkpoint_loads_into_engine(harness, tmp_path, scales, is_moe):
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(AutoConfig.for_model(**make_config(is_moe)))
    reference = Reference(tmp_path, _copy_values(original))
    with jitgemm.configure(emulate=None):
        jitgemm.nn.convert(original, scales).save_pretrained(tmp_path)

    x = reference.make_routed_input(9) if is_moe else make_input(9)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=2):
        qkv, _ = model.model.layers[0].self_attn.qkv_proj(x.to(DEVICE))
        result = harness.run_mlp(model, x)
    head = reference.values["lm_head.weight"]
    assert_close(model.lm_head.weight[: len(head)], head, tolerance=LINEAR_TOLERANCE)
    assert_close(qkv, reference.compute_qkv(x), tolerance=LINEAR_TOLERANCE)
    assert_close(result, reference.compute_moe(x) if is_moe else reference.compute_mlp(x), tolerance=MLP_TOLERANCE)
