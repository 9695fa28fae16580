"""Which weights the plugins preshuffle, and online updates of them."""

import pytest
import torch
from engine_checkpoints import FORMATS, make_input, write_checkpoint
from engine_environment import DEVICE, ENGINE_NAME, MLP_TOLERANCE, TARGET, USES_FNUZ, assert_runs_on_jitgemm
from safetensors.torch import load_file

from jitgemm.plugins import preshuffle
from jitgemm.targets import AMD_TARGETS
from jitgemm.tensors.formats import FN
from jitgemm.tensors.preshuffle import PreshuffledWeight
from jitgemm.testing import assert_close

pytestmark = pytest.mark.skipif(TARGET not in AMD_TARGETS, reason="only AMD targets have a preshuffled layout")


def get_preshuffled_weights(model):
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, PreshuffledWeight)}


@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
@pytest.mark.parametrize("format_name", ["fp8-block", "compressed-block", "compressed-row"])
def test_plugin_preshuffles_block_scale_weights(harness, tmp_path, format_name, is_moe):
    write_checkpoint(tmp_path, FORMATS[format_name], is_moe)
    with harness.load_model(tmp_path) as model:
        assert len(get_preshuffled_weights(model)) == (4 if format_name.endswith("block") else 0)


@pytest.mark.parametrize("cause", ["variable", "model type", "engine option"])
def test_plugin_keeps_plain_weights(harness, tmp_path, monkeypatch, cause):
    reference, x = write_checkpoint(tmp_path, FORMATS["fp8-block"]), make_input(3)
    if cause == "variable":
        monkeypatch.setenv("JITGEMM_ENGINE_PRESHUFFLE", "0")
    elif cause == "model type":
        monkeypatch.setattr(preshuffle, "_MODEL_TYPES", ["llama"])
    elif ENGINE_NAME == "vllm":
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    options = {"cpu_offload_gb": 1} if (cause, ENGINE_NAME) == ("engine option", "sglang") else {}
    with harness.load_model(tmp_path, **options) as model, assert_runs_on_jitgemm(call_count=1):
        assert not get_preshuffled_weights(model)
        assert_close(harness.run_mlp(model, x), reference.compute_mlp(x), tolerance=MLP_TOLERANCE)


@pytest.mark.skipif(ENGINE_NAME == "sglang" and USES_FNUZ, reason="SGLang refuses to update converted weights")
@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
def test_weight_update_writes_preshuffled_weights_in_place(harness, tmp_path, is_moe):
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe)
    x, checkpoint = (
        reference.make_routed_input(3) if is_moe else make_input(3),
        load_file(tmp_path / "model.safetensors"),
    )
    with harness.load_model(tmp_path) as model:
        weights = get_preshuffled_weights(model)
        addresses = {name: weight.blocks.data_ptr() for name, weight in weights.items()}
        expected = {name: -weight.float() for name, weight in weights.items()}
        negated = {name: (-value.float()).to(FN) if value.dtype == FN else value for name, value in checkpoint.items()}
        harness.update_weights(model, negated.items())
        assert all(torch.equal(model.get_parameter(name).float(), expected[name]) for name in weights)
        harness.update_weights(model, checkpoint.items())
        assert addresses == {name: weight.blocks.data_ptr() for name, weight in get_preshuffled_weights(model).items()}
        with assert_runs_on_jitgemm(call_count=1):
            result = harness.run_mlp(model, x.to(DEVICE))
    assert_close(result, reference.compute_moe(x) if is_moe else reference.compute_mlp(x), tolerance=MLP_TOLERANCE)


@pytest.mark.skipif(ENGINE_NAME == "sglang" and USES_FNUZ, reason="SGLang refuses to update converted weights")
@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
def test_load_weights_updates_preshuffled_weights(harness, tmp_path, is_moe):
    """This update bypasses the engine's conversion to e4m3fnuz, so it loads signs, which both formats represent."""
    write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe)
    checkpoint = load_file(tmp_path / "model.safetensors")
    signs = [(name, value.float().sign().to(FN)) for name, value in checkpoint.items() if value.dtype == FN]
    with harness.load_model(tmp_path) as model:
        expected = {name: weight.float().sign() for name, weight in get_preshuffled_weights(model).items()}
        model.load_weights(signs)
        assert expected and all(torch.equal(model.get_parameter(name).float(), expected[name]) for name in expected)
