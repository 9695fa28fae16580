"""Checkpoints of each format, loaded by the engine's own loader into its own Qwen3 models."""

import pytest
import torch
from engine_checkpoints import FORMATS, INPUT_SCALE, Format, make_input, write_checkpoint
from engine_environment import DEVICE, ENGINE_NAME, MLP_TOLERANCE, TARGET, assert_runs_on_jitgemm

from jitgemm.deploy.diagnostics import check_engines
from jitgemm.settings import get_settings
from jitgemm.testing import assert_close

BIAS_TOLERANCE = 0.003  # with block scales, vLLM adds the bias after the GEMM's result is rounded to bf16


@pytest.mark.parametrize("format_name", FORMATS)
def test_dense_model_matches_float64(harness, tmp_path, plugin_log, format_name):
    reference = write_checkpoint(tmp_path, FORMATS[format_name])
    with harness.load_model(tmp_path) as model:
        attention = model.model.layers[0].self_attn
        for row_count in (1, 37):
            x, attended = make_input(row_count), make_input(row_count, 512)
            with assert_runs_on_jitgemm(call_count=4):
                qkv, _ = attention.qkv_proj(x.to(DEVICE))
                projected, _ = attention.o_proj(attended.to(DEVICE))
                result = harness.run_mlp(model, x)
            assert_close(qkv, reference.compute_qkv(x), tolerance=BIAS_TOLERANCE)
            assert_close(projected, reference.compute_linear(attended, "self_attn.o_proj"))
            assert_close(result, reference.compute_mlp(x), tolerance=MLP_TOLERANCE)
    assert [record.getMessage() for record in plugin_log] == [
        "jitgemm runs 4 of 4 FP8 layers: model.layers.*.self_attn.qkv_proj (1), model.layers.*.self_attn.o_proj (1), "
        "model.layers.*.mlp.gate_up_proj (1), model.layers.*.mlp.down_proj (1)"
    ]


@pytest.mark.parametrize("format_name", ["fp8-tensor", "compressed-row"])
def test_transposed_weight_needs_no_copy(harness, tmp_path, format_name):
    write_checkpoint(tmp_path, FORMATS[format_name])
    with harness.load_model(tmp_path) as model:
        weight = model.model.layers[0].self_attn.o_proj.weight
    assert (weight.shape, weight.stride(0)) == ((512, 256), 1)


@pytest.mark.parametrize("format_name", FORMATS)
def test_moe_model_matches_float64(harness, tmp_path, plugin_log, format_name):
    reference = write_checkpoint(tmp_path, FORMATS[format_name], is_moe=True)
    with harness.load_model(tmp_path) as model:
        for row_count in (1, 37):
            x = reference.make_routed_input(row_count)
            with assert_runs_on_jitgemm(call_count=1):
                result = harness.run_mlp(model, x)
            assert_close(result, reference.compute_moe(x), tolerance=MLP_TOLERANCE)
        assert not get_settings().batch_invariant
    assert plugin_log[0].getMessage().startswith("jitgemm runs 3 of 3 FP8 layers")


@pytest.mark.parametrize("format_name", [name for name in FORMATS if FORMATS[name].is_static])
def test_static_input_scale_clips_at_checkpoint_range(harness, tmp_path, format_name):
    reference, x, limit = write_checkpoint(tmp_path, FORMATS[format_name]), 2 * make_input(5), 448 * INPUT_SCALE
    with harness.load_model(tmp_path) as model:
        result, _ = model.model.layers[0].self_attn.qkv_proj(x.to(DEVICE))
    assert_close(result, reference.compute_qkv(torch.clamp(x, -limit, limit)))


@pytest.mark.parametrize("format_name", ["fp8-block", "fp8-tensor", "compressed-row"])
def test_engine_switch_enables_batch_invariance(harness, tmp_path, monkeypatch, plugin_log, format_name):
    reference = write_checkpoint(tmp_path, FORMATS[format_name], is_moe=True)
    x = reference.make_routed_input(37)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    options = {"enable_deterministic_inference": True} if ENGINE_NAME == "sglang" else {}
    with harness.load_model(tmp_path, **options) as model, assert_runs_on_jitgemm(call_count=4):
        assert get_settings().batch_invariant
        qkv_proj = model.model.layers[0].self_attn.qkv_proj
        qkv, result = qkv_proj(x.to(DEVICE))[0], harness.run_mlp(model, x)
        row_qkv, row_result = qkv_proj(x[5:6].to(DEVICE))[0], harness.run_mlp(model, x[5:6])
    assert plugin_log[0].getMessage().startswith("jitgemm runs 3 of 3 FP8 layers")
    assert_close(result, reference.compute_moe(x), tolerance=MLP_TOLERANCE)
    if TARGET is not None:  # the CPU's reference implementation is not batch-invariant
        assert torch.equal(row_qkv, qkv[5:6])
        assert torch.equal(row_result, result[5:6])


def test_unsupported_layers_stay_on_engine_kernels(harness, tmp_path, plugin_log):
    write_checkpoint(tmp_path, Format("fp8", "block", block_size=64), is_moe=True)
    with harness.load_model(tmp_path):
        (message,) = (record.getMessage() for record in plugin_log)
    assert message.startswith("jitgemm runs 0 of 3 FP8 layers. The engine runs model.layers.*.self_attn.qkv_proj (1)")
    assert "model.layers.*.mlp.experts" in message
    assert all("the scale blocks are 64×64, not 128×128" in sentence for sentence in message.split(". ")[1:])


@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
@pytest.mark.parametrize("format_name", ["fp8-block", "compressed-row"])
def test_mlp_compiles_to_one_graph(harness, tmp_path, format_name, is_moe):
    reference = write_checkpoint(tmp_path, FORMATS[format_name], is_moe)
    torch.compiler.reset()
    with harness.load_model(tmp_path) as model:
        backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
        compiled = torch.compile(model.model.layers[0].mlp, backend=backend, fullgraph=True, dynamic=True)
        for row_count in (5, 37):
            x, expected = _make_mlp_case(reference, is_moe, row_count)
            with assert_runs_on_jitgemm(call_count=1):
                assert_close(compiled(x.to(DEVICE)), expected, tolerance=MLP_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("is_moe", [False, True], ids=["mlp", "moe"])
@pytest.mark.parametrize("format_name", ["fp8-block", "compressed-row", "fp8-tensor-static"])
@pytest.mark.parametrize("row_count", [1, 37, 600])
def test_mlp_replays_in_graph_captured_at_first_call(harness, tmp_path, format_name, is_moe, row_count):
    reference = write_checkpoint(tmp_path, FORMATS[format_name], is_moe)
    static_x, graph = make_input(row_count).to(DEVICE), torch.cuda.CUDAGraph()
    with harness.load_model(tmp_path) as model:
        if is_moe:
            model.model.layers[0].mlp.gate(static_x)  # cuBLAS cannot initialize during capture
        with assert_runs_on_jitgemm(call_count=1), torch.cuda.graph(graph):
            result = harness.run_mlp(model, static_x)
        for seed in (1, 2):
            x, expected = _make_mlp_case(reference, is_moe, row_count, seed)
            static_x.copy_(x)
            graph.replay()
            assert_close(result, expected, tolerance=MLP_TOLERANCE)


def _make_mlp_case(reference, is_moe, row_count, seed=0):
    x = reference.make_routed_input(row_count, seed) if is_moe else make_input(row_count, seed=seed)
    return x, reference.compute_moe(x) if is_moe else reference.compute_mlp(x)


@pytest.mark.skipif(TARGET is not None, reason="it imports the engine again, and does not depend on the backend")
def test_check_engines_accepts_installed_engine():
    (check,) = check_engines()
    assert (check.part.lower(), check.status) == (ENGINE_NAME, "ok"), check.detail
    assert check.detail.endswith("the plugin is compatible and enabled")
