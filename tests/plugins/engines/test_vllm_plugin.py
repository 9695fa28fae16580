"""vLLM-specific behavior."""

from types import SimpleNamespace

import pytest
import torch
from engine_checkpoints import (
    FORMATS,
    LAYER,
    compute_clamped_swiglu,
    compute_interleaved_swiglu,
    make_input,
    write_checkpoint,
)
from engine_environment import DEVICE, MLP_TOLERANCE, USES_FNUZ, assert_runs_on_jitgemm
from torch.nn.functional import gelu
from vllm import envs
from vllm.model_executor.kernels import linear as linear_registry
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
    kFp8Dynamic128Sym,
    kFp8DynamicTensorSym,
    kFp8Static128BlockSym,
    kFp8StaticTensorSym,
)
from vllm.model_executor.models import qwen3, qwen3_moe
from vllm.platforms import PlatformEnum

import jitgemm
from jitgemm.plugins.compatibility import IncompatibleEngineError, load_adapter
from jitgemm.testing import assert_close


@pytest.mark.parametrize("platform", [PlatformEnum.CUDA, PlatformEnum.ROCM])
def test_register_vllm_precedes_builtin_kernels(harness, platform):
    assert linear_registry._POSSIBLE_FP8_KERNELS[platform][0].__name__ == "JitGemmLinearKernel"
    assert linear_registry._POSSIBLE_FP8_BLOCK_KERNELS[platform][0].__name__ == "JitGemmBlockLinearKernel"


def test_register_vllm_changes_compile_cache_key(harness):
    assert envs.compile_factors()["JITGEMM_ENGINE_PLUGIN"] == jitgemm.__version__


def test_load_adapter_rejects_added_parameter(harness, monkeypatch):
    def apply_scaled_mm(self, *, A, B, out_dtype, As, Bs, bias, output_shape, zero_point): ...

    monkeypatch.setattr(Fp8LinearKernel, "apply_scaled_mm", apply_scaled_mm)
    with pytest.raises(IncompatibleEngineError, match=r"Fp8LinearKernel.apply_scaled_mm takes .*zero_point"):
        load_adapter("vllm")


@pytest.mark.parametrize(("format_name", "per"), [("fp8-block", "group"), ("compressed-row", "row")])
def test_linear_accepts_quantized_activation(harness, tmp_path, format_name, per):
    reference, x = write_checkpoint(tmp_path, FORMATS[format_name]), make_input(6).view(2, 3, -1)
    data, scale = jitgemm.quantize(x.to(DEVICE), per)
    with harness.load_model(tmp_path) as model:
        layer = model.model.layers[0].mlp.down_proj
        with assert_runs_on_jitgemm(call_count=1):
            result, _ = layer(QuantizedActivation(data, scale, x.dtype, x.shape, get_input_quant_key(layer)))
    assert_close(result, reference.compute_linear(x, "mlp.down_proj"))


@pytest.mark.parametrize("format_name", ["fp8-block", "fp8-tensor"])
def test_linear_reads_padded_rows(harness, tmp_path, monkeypatch, format_name):
    monkeypatch.setenv("JITGEMM_ENGINE_PRESHUFFLE", "0")
    rocm = SimpleNamespace(is_rocm=lambda: True, is_fp8_fnuz=lambda: USES_FNUZ)
    monkeypatch.setattr(fp8_utils, "current_platform", rocm)
    reference, x = write_checkpoint(tmp_path, FORMATS[format_name]), make_input(5, 512)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        layer = model.model.layers[0].self_attn.o_proj
        result, _ = layer(x.to(DEVICE))
    assert max(layer.weight.stride()) == 512 + 256
    assert_close(result, reference.compute_linear(x, "self_attn.o_proj"))


def test_linear_converts_e8m0_scales_once(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(Fp8Config, "is_scale_e8m0", True, raising=False)  # as DeepSeek V4's subclass does
    reference, x = write_checkpoint(tmp_path, FORMATS["fp8-block"], scale_dtype=torch.float8_e8m0fnu), make_input(5)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        layer = model.model.layers[0].mlp.down_proj
        result, _ = layer(x.to(DEVICE))
    assert layer.quant_method.is_scale_e8m0
    assert layer.weight_scale_inv.dtype == torch.float32
    assert_close(result, reference.compute_linear(x, "mlp.down_proj"))


@pytest.mark.parametrize("format_name", ["fp8-block", "compressed-row"])
def test_weight_is_dequantizable_for_latent_attention(harness, tmp_path, format_name):
    reference = write_checkpoint(tmp_path, FORMATS[format_name])
    with harness.load_model(tmp_path) as model:
        weight = get_and_maybe_dequant_weights(model.model.layers[0].self_attn.o_proj, torch.bfloat16)
    assert_close(weight, reference.values[f"{LAYER}.self_attn.o_proj.weight"])


@pytest.mark.parametrize("format_name", ["fp8-block", "compressed-block"])
def test_batched_layer_is_processed_by_builtin_kernel(harness, tmp_path, monkeypatch, plugin_log, format_name):
    def create_batched_layer(*arguments, **options):
        layer = RowParallelLinear(*arguments, **options)
        layer.is_bmm = layer.prefix.endswith("o_proj")  # as DeepSeek V4 does for wo_a
        return layer

    def split_weight(self, layer):  # as vLLM's DeepGEMM kernel does
        layer.weight.data = layer.weight.unflatten(0, (2, -1))

    monkeypatch.setattr(qwen3, "RowParallelLinear", create_batched_layer)
    monkeypatch.setattr(harness.BuiltinLinearKernel, "process_weights_after_loading", split_weight)
    write_checkpoint(tmp_path, FORMATS[format_name])
    with harness.load_model(tmp_path) as model:
        assert model.model.layers[0].self_attn.o_proj.weight.shape == (2, 128, 512)
    message = plugin_log[0].getMessage()
    assert message.startswith("jitgemm runs 3 of 4")
    assert message.endswith("o_proj (1): the model reads the weight in its own batched GEMM")


@pytest.mark.parametrize(
    ("input_key", "weight_key", "environment", "expected_name"),
    [
        (kFp8Dynamic128Sym, kFp8Static128BlockSym, {}, "JitGemmBlockLinearKernel"),
        (kFp8DynamicTensorSym, kFp8StaticTensorSym, {}, "JitGemmLinearKernel"),
        (kFp8DynamicTensorSym, kFp8StaticTensorSym, {"VLLM_STRICT_QUANT_SCHEME": "1"}, "TritonFp8LinearKernel"),
        (
            kFp8StaticTensorSym,
            kFp8StaticTensorSym,
            {"VLLM_DISABLED_KERNELS": "JitGemmLinearKernel"},
            "TritonFp8LinearKernel",
        ),
    ],
)
def test_init_fp8_linear_kernel_in_batch_invariant_mode_on_rocm(
    harness, tmp_path, monkeypatch, input_key, weight_key, environment, expected_name
):
    write_checkpoint(tmp_path, FORMATS["fp8-block"])
    with harness.load_model(tmp_path), monkeypatch.context() as patch:
        for name, value in {"VLLM_BATCH_INVARIANT": "1", **environment}.items():
            patch.setenv(name, value)
        patch.setattr(harness.MinimalPlatform, "is_rocm", lambda _: True)
        patch.setattr(harness.MinimalPlatform, "is_cuda_alike", lambda _: True)
        dtype = torch.bfloat16
        kernel = linear_registry.init_fp8_linear_kernel(input_key, weight_key, dtype, dtype, (256, 256))
    assert type(kernel).__name__ == expected_name


def _override_expert_options(monkeypatch, **options):
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", lambda **defaults: FusedMoEFactory(**defaults | options))


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
        ({"activation": "gelu_tanh"}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
            compute_clamped_swiglu,
        ),
        ({"activation": "swigluoai"}, compute_interleaved_swiglu),
    ],
)
def test_experts_apply_activation(harness, tmp_path, monkeypatch, options, activate):
    _override_expert_options(monkeypatch, **options)
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    x = reference.make_routed_input(9)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        result = harness.run_mlp(model, x)
    assert_close(result, reference.compute_moe(x, activate=activate), tolerance=MLP_TOLERANCE)


def test_experts_apply_router_weight_on_input(harness, tmp_path, monkeypatch):
    _override_expert_options(monkeypatch, apply_router_weight_on_input=True, top_k=1, renormalize=False)
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    x = reference.make_routed_input(9)
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        result = harness.run_mlp(model, x)
    weights, ids = reference.compute_linear(x, "mlp.gate").softmax(-1).topk(1)
    assert_close(result, reference.compute_experts(x * weights, torch.ones_like(weights), ids), tolerance=0.08)


def test_experts_add_biases(harness, tmp_path, monkeypatch):
    _override_expert_options(monkeypatch, has_bias=True)
    reference = write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    x, (gate_up_bias, down_bias) = reference.make_routed_input(9), reference.add_expert_biases()
    with harness.load_model(tmp_path) as model, assert_runs_on_jitgemm(call_count=1):
        experts = model.model.layers[0].mlp.experts.routed_experts
        experts.w13_bias.copy_(gate_up_bias)
        experts.w2_bias.copy_(down_bias)
        result = harness.run_mlp(model, x)
    assert_close(result, reference.compute_moe(x), tolerance=MLP_TOLERANCE)


def test_experts_reject_unsupported_clamp(harness, tmp_path, monkeypatch, plugin_log):
    _override_expert_options(monkeypatch, swiglu_limit=10.0)
    write_checkpoint(tmp_path, FORMATS["fp8-block"], is_moe=True)
    with harness.load_model(tmp_path):
        message = plugin_log[0].getMessage()
    assert message.startswith("jitgemm runs 2 of 3")
    assert message.endswith("the silu activation has (limit, alpha, beta) = (10.0, 1.0, 0.0)")
