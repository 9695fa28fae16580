"""SGLang-specific behavior."""

import functools

import pytest
import torch
from engine_checkpoints import (
    FORMATS,
    INPUT_SCALE,
    compute_clamped_swiglu,
    compute_interleaved_swiglu,
    make_input,
    write_checkpoint,
)
from engine_environment import DEVICE, MLP_TOLERANCE, USES_FNUZ, assert_runs_on_jitgemm
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod
from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error
from sglang.srt.models import qwen3_moe
from torch.nn.functional import gelu

import jitgemm
from jitgemm.errors import JitGemmError
from jitgemm.plugins import register_sglang
from jitgemm.plugins.sglang import experts as expert_hooks
from jitgemm.plugins.sglang import linear, weights
from jitgemm.settings import get_settings
from jitgemm.testing import assert_close


def test_register_sglang_exits_on_added_parameter(harness, monkeypatch):
    monkeypatch.setattr(Fp8LinearMethod, "apply", lambda self, layer, x, bias, zero_point: None)
    with pytest.raises(SystemExit, match=r"Fp8LinearMethod.apply takes .*zero_point"):
        register_sglang()


@pytest.mark.parametrize(("format_name", "per"), [("fp8-block", "group"), ("compressed-row", "row")])
def test_linear_accepts_quantized_tuple(harness, tmp_path, format_name, per):
    reference, x = write_checkpoint(tmp_path, FORMATS[format_name]), make_input(6)
    data, scale = jitgemm.quantize(x.to(DEVICE), per)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        result, _ = model.model.layers[0].mlp.gate_up_proj((data, scale.t().contiguous().t()))
    assert_close(result, reference.compute_linear(x, "mlp.gate_proj", "mlp.up_proj"))


def test_linear_accepts_input_quantized_with_its_static_scale(harness, tmp_path):
    reference, x = write_checkpoint(tmp_path, FORMATS["fp8-tensor-static"]), make_input(6)
    with harness.load_model(tmp_path) as model:
        layer = model.model.layers[0].mlp.gate_up_proj
        data, scale = jitgemm.quantize(x.to(DEVICE), "tensor", scale=layer.input_scale)
        result, _ = layer((data, scale, torch.float16))
    assert (result.dtype, scale.item()) == (torch.float16, INPUT_SCALE * (2 if USES_FNUZ else 1))
    assert_close(result, reference.compute_linear(x, "mlp.gate_proj", "mlp.up_proj"))


def test_linear_writes_into_output(harness, tmp_path):
    reference, x = write_checkpoint(tmp_path, FORMATS["compressed-block"]), make_input(6)
    output = torch.full_like(x, torch.nan, device=DEVICE)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        layer = model.model.layers[0].mlp.down_proj
        layer.scheme.apply_weights_into(layer, x.to(DEVICE), output)
    assert_close(output, reference.compute_linear(x, "mlp.down_proj"))


def test_linear_applies_single_scale_of_fused_checkpoint(harness, tmp_path):
    reference, x = write_checkpoint(tmp_path, FORMATS["fp8-tensor"]), make_input(6)
    with harness.load_model(tmp_path) as model:
        loaded = model.model.layers[0].mlp.gate_up_proj
        layer = type(loaded)(256, [256, 256], False, quant_config=loaded.quant_config, params_dtype=x.dtype).to(DEVICE)
        data, scale = jitgemm.quantize(
            reference.values["model.layers.0.self_attn.q_proj.weight"].float(), "tensor", dtype=torch.float8_e4m3fn
        )
        layer.weight.weight_loader(layer.weight, data)
        layer.weight_scale.weight_loader(layer.weight_scale, scale)
        layer.quant_method.process_weights_after_loading(layer)
        result, _ = layer(x.to(DEVICE))
    assert_close(result, x.double() @ (data.double() * scale).T)


@pytest.mark.parametrize("format_name", ["fp8-block", "fp8-tensor"])
def test_online_weight_update_is_refused_if_weights_were_converted(harness, tmp_path, format_name):
    write_checkpoint(tmp_path, FORMATS[format_name], is_moe=True)
    with harness.load_model(tmp_path) as model:
        error = _unsupported_derived_weight_cache_error(model)
    assert ("jitgemm converted" in (error or "")) == (USES_FNUZ or format_name == "fp8-tensor")


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({"moe_runner_backend": "triton"}, ["runs 2 of 3", "--moe-runner-backend is triton"]),
        ({"fp8_gemm_runner_backend": "triton"}, ["runs 1 of 3", "--fp8-gemm-backend is triton"]),
    ],
)
def test_server_options_keep_builtin_kernels(harness, tmp_path, plugin_log, options, reasons):
    write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    with harness.load_model(tmp_path, **options):
        assert all(reason in plugin_log[0].getMessage() for reason in reasons)


def test_set_batch_invariant_mode_enables_batch_invariance(harness, monkeypatch):
    monkeypatch.setattr(batch_invariant_ops, "get_dispatch_device_backend", lambda: "CUDA")
    assert not get_settings().batch_invariant
    with batch_invariant_ops.set_batch_invariant_mode():
        assert batch_invariant_ops.is_batch_invariant_mode_enabled()
        assert get_settings().batch_invariant


def _override_expert_options(monkeypatch, **options):
    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", lambda _: functools.partial(FusedMoE, **options))


def test_experts_apply_activation_and_routed_scaling_factor(harness, tmp_path, monkeypatch):
    _override_expert_options(monkeypatch, activation="gelu", routed_scaling_factor=2.5, inplace=False)
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    x = reference.make_routed_input(9)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        result = harness.run_mlp(model, x)
    expected = 2.5 * reference.compute_moe(x, activate=lambda gate, up: gelu(gate) * up)
    assert_close(result, expected, tolerance=MLP_TOLERANCE)


@pytest.mark.parametrize(
    ("interleaved", "activate"), [(False, compute_clamped_swiglu), (True, compute_interleaved_swiglu)]
)
def test_experts_apply_clamped_swiglu(harness, tmp_path, monkeypatch, interleaved, activate):
    _override_expert_options(monkeypatch, gemm1_alpha=1.702, gemm1_clamp_limit=7.0, gate_up_interleaved=interleaved)
    reference = write_checkpoint(tmp_path, FORMATS["compressed-row"], is_moe=True)
    x = reference.make_routed_input(9)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        result = harness.run_mlp(model, x)
    assert_close(result, reference.compute_moe(x, activate=activate), tolerance=MLP_TOLERANCE)


def test_experts_add_biases(harness, tmp_path, monkeypatch):
    _override_expert_options(monkeypatch, with_bias=True)
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    x, (gate_up_bias, down_bias) = reference.make_routed_input(9), reference.add_expert_biases()
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        experts = model.model.layers[0].mlp.experts
        experts.w13_weight_bias.copy_(gate_up_bias)
        experts.w2_weight_bias.copy_(down_bias)
        result = harness.run_mlp(model, x)
    assert_close(result, reference.compute_moe(x), tolerance=MLP_TOLERANCE)


def test_experts_reject_unsupported_clamp(harness, tmp_path, monkeypatch, plugin_log):
    _override_expert_options(monkeypatch, swiglu_limit=10)
    write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    with harness.load_model(tmp_path):
        assert plugin_log[0].getMessage().endswith("experts (1): the activation has swiglu_limit = 10")


def test_experts_reject_clamp_set_after_construction(harness, tmp_path, monkeypatch, plugin_log):
    def create_experts(**options):
        experts = FusedMoE(**options)
        experts.moe_runner_config.gemm1_clamp_limit = 10.0  # as GigaChat 3.5 does
        return experts

    monkeypatch.setattr(qwen3_moe, "get_moe_impl_class", lambda _: create_experts)
    write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    with harness.load_model(tmp_path):
        assert plugin_log[0].getMessage().endswith("experts (1): the activation has gemm1_clamp_limit = 10.0")


def test_process_weights_raises_if_rejected_experts_are_shuffled(harness, tmp_path):
    def shuffle_weights(method, layer):
        layer.w13_weight.is_shuffled = True

    write_checkpoint(tmp_path, FORMATS["fp8-tensor"], is_moe=True)
    with harness.load_model(tmp_path) as model:
        experts = model.model.layers[0].mlp.experts
        experts.moe_runner_config.gemm1_clamp_limit = 10.0
        with pytest.raises(JitGemmError, match=r"gemm1_clamp_limit = 10\.0, and SGLang shuffled"):
            expert_hooks.process_weights(shuffle_weights, experts.quant_method, experts)


@pytest.mark.skipif(USES_FNUZ, reason="SGLang replicates only e4m3fn weights")
def test_linear_runs_replica_without_params_dtype(harness, tmp_path):
    reference, x = write_checkpoint(tmp_path, FORMATS["fp8-block"]), make_input(6)
    with harness.load_model(tmp_path) as model:
        layer, replica = model.model.layers[0].mlp.down_proj, torch.nn.Module()
        for name in ("weight", "weight_scale_inv", "orig_dtype"):  # as SGLang's _gather_block_fp8_linear does
            setattr(replica, name, getattr(layer, name))
        replica.deepgemm_mxfp8_input = True
        layer.quant_method.process_weights_after_loading(replica)
        with assert_runs_on_jitgemm(call_count=1):
            result = layer.quant_method.apply(replica, x.to(DEVICE))
    assert not replica.deepgemm_mxfp8_input
    assert_close(result, reference.compute_linear(x, "mlp.down_proj"))


def test_process_weights_keeps_layer_that_engine_quantized(harness, tmp_path):
    def quantize_weight(method, layer):
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn).t(), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(torch.ones(1), requires_grad=False)

    write_checkpoint(tmp_path, FORMATS["fp8-tensor"])
    with harness.load_model(tmp_path) as model:
        layer_class = type(model.model.layers[0].mlp.gate_up_proj)
        layer = layer_class(256, [128, 128], False, quant_config=Fp8Config(), params_dtype=torch.bfloat16)
        for _ in range(2):
            linear.process_weights(quantize_weight, layer.quant_method, layer)
            assert weights.get_recorded_reason(layer) == "the checkpoint stores the weight as torch.bfloat16"
