"""The examples that run complete layers and models."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from model_helpers import QUANTIZATION_ERROR, list_converted_names

import jitgemm
from jitgemm.testing import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_moe_layer_example_follows_each_routing(device, capsys):
    runpy.run_path(str(EXAMPLES / "moe_layer.py"))["main"](device)
    routings, errors = zip(*re.findall(r"(\[.*\]).* ([\d.]+)% off", capsys.readouterr().out), strict=True)
    assert len(set(routings)) == 3
    assert max(map(float, errors)) < 12  # percent error of three quantized GEMMs; a misrouted token gives 100%


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "convert_model.py"))


@pytest.mark.exhaustive
def test_convert_model_example_preserves_perplexity(example):
    model, tokenizer = example["load_model"]()
    expected = example["compute_perplexity"](model, tokenizer)
    assert len(list_converted_names(jitgemm.nn.convert(model))) == 7 * model.config.num_hidden_layers
    assert example["compute_perplexity"](model, tokenizer) == pytest.approx(expected, rel=0.03)
    assert "Paris" in example["generate_answer"](model, tokenizer, "What is the capital of France?", max_new_tokens=8)


@pytest.mark.exhaustive
def test_convert_model_example_layer_runs_on_emulator(example, jitgemm_shared_cache, jitgemm_emulator):
    model, tokenizer = example["load_model"]()
    source, calls = model.model.layers[5].self_attn.k_proj, []
    source.register_forward_hook(lambda layer, inputs, output: calls.append((*inputs, output)))
    with torch.no_grad():
        model(**tokenizer("A lighthouse has one job, which is to be seen.", return_tensors="pt"))
    ((x, bf16_output),) = calls

    layer, cpu_call_count = jitgemm.nn.convert(source), jitgemm.stats().cpu_calls
    output = layer(x)
    assert jitgemm.stats().cpu_calls == cpu_call_count
    assert_close(output, jitgemm.dequantize(*jitgemm.quantize(x), torch.float64) @ layer.weight.double().T)
    assert_close(output, bf16_output, tolerance=QUANTIZATION_ERROR)


@pytest.mark.exhaustive
def test_fine_tune_lora_example_matches_bf16_losses(capsys):
    runpy.run_path(str(EXAMPLES / "fine_tune_lora.py"))["main"]()
    *losses, merged_loss = map(float, re.findall(r"\d+\.\d\d", capsys.readouterr().out))
    bf16_losses, fp8_losses = losses[::2], losses[1::2]
    assert fp8_losses == pytest.approx(bf16_losses, abs=0.25)
    assert fp8_losses[-1] < fp8_losses[0] / 5 and merged_loss < fp8_losses[-1] + 0.25
