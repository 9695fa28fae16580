"""`jitgemm.nn.convert`: module replacement, reuse of FP8 weights and skipped modules."""

import warnings

import pytest
import torch
from gemm_helpers import Operand
from model_helpers import QUANTIZATION_ERROR, build_language_model, compute_error, compute_logits, list_converted_names
from torch import nn

import jitgemm
from jitgemm.nn import Linear, convert
from jitgemm.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jitgemm left")


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def build_model():
    blocks = [nn.ModuleDict({"up_proj": nn.Linear(8, 8), "gate": nn.Linear(8, 8)}) for _ in range(2)]
    return nn.ModuleDict({"layers": nn.ModuleList(blocks), "head": nn.Linear(8, 8)})


def set_parameters(layer, **tensors):
    for name, tensor in tensors.items():
        setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
    return layer


@pytest.mark.parametrize("scales", ["row", "tensor", "block"])
def test_convert_preserves_output_and_dtype(scales):
    model = nn.Sequential(nn.Linear(300, 200), nn.GELU(), nn.Linear(200, 160, bias=False)).bfloat16()
    x = torch.randn(2, 5, 300).bfloat16()
    expected = model(x)
    assert convert(model, scales) is model
    assert [next(layer.jitgemm_shapes()) for layer in model[::2]] == [(200, 300, scales), (160, 200, scales)]
    assert isinstance(model[0], nn.Linear) and next(model.parameters()).dtype == torch.bfloat16
    assert_close(model(x), expected, tolerance=QUANTIZATION_ERROR)
    layers = list(model)
    assert list(convert(model)) == layers


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("layers", ["head"]),
        (["layers.0", "head", "gate"], ["layers.1.up_proj"]),
        (["*_proj", "layers.[01].gate"], ["head"]),
        (lambda name, layer: "1" not in name, ["layers.1.up_proj", "layers.1.gate"]),
    ],
)
def test_convert_skips_matching_modules(skip, expected):
    assert list_converted_names(convert(build_model(), skip=skip)) == expected


def test_convert_rejects_unmatched_skip():
    with pytest.raises(ValueError, match="'haed', which names no module"):
        convert(build_model(), skip=["haed"])


def test_convert_preserves_shared_layers_and_tied_weights():
    shared, embedding, head = nn.Linear(8, 8), nn.Embedding(20, 8), nn.Linear(8, 20)
    head.weight = embedding.weight
    with warnings.catch_warnings(action="error"):
        model = convert(nn.Sequential(embedding, shared, nn.Sequential(shared), shared, head))
    assert list_converted_names(model) == ["1", "2.0", "3"] and model[1] is model[2][0] is model[3]
    assert model[4].weight is embedding.weight


def test_convert_warns_when_no_layer_is_supported():
    class DoublingLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    weight_norm_layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="converted no layer"):
        assert (
            list_converted_names(convert(nn.Sequential(DoublingLinear(8, 8), weight_norm_layer, nn.LazyLinear(8))))
            == []
        )


def test_convert_warns_about_unsupported_experts():
    model = nn.ModuleDict({"proj": nn.Linear(8, 8), "experts": set_parameters(nn.Module(), w=torch.ones(3, 8, 8))})
    with pytest.warns(UserWarning, match="left 75% of the linear and expert weights.*in experts"):
        convert(model)


def test_convert_disables_fused_encoder_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    assert list_converted_names(convert(model)) == [f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)]
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding), expected, tolerance=QUANTIZATION_ERROR)


def test_convert_preserves_hooks_and_their_handles():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    handle = model[0].register_forward_hook(lambda layer, inputs, result: -result)
    hooked_output = convert(model)(x)
    handle.remove()
    assert torch.equal(hooked_output, -model(x))


def test_convert_preserves_accelerate_device_hook():
    hooks = pytest.importorskip("accelerate.hooks")
    model, hook = nn.Sequential(nn.Linear(8, 8)), hooks.AlignDevicesHook("cpu")
    hooks.add_hook_to_module(model[0], hook)
    assert list_converted_names(convert(model)) == ["0"] and model[0]._hf_hook is hook


def test_convert_accepts_meta_model():
    state = convert(build_model()).state_dict()
    with torch.device("meta"):
        model = convert(build_model())
    model.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(model["head"].weight + 0, state["head.weight"].float() * state["head.weight_scale"])


def test_warm_accepts_converted_model(jitgemm_shared_cache):
    def list_kernels(shapes, **options):
        return set(jitgemm.warm(shapes, target="gfx942", dry_run=True, **options).kernels)

    assert list_kernels(convert(nn.Sequential(nn.Linear(256, 24)))) == list_kernels([(24, 256)])
    experts = convert(build_language_model("gpt_oss").model.layers[0].mlp.experts)
    grouped_kernels = list_kernels([(512, 256), (256, 256)], mode="grouped", groups=4)  # for gradients
    assert list_kernels(experts) == grouped_kernels | list_kernels([(256, 256)], mode="moe", groups=4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "deepseek_v3"])
def test_warm_of_config_covers_unfused_layers(tmp_path, jitgemm_shared_cache, model_type):
    transformers = pytest.importorskip("transformers")
    options = {"llama": {"intermediate_size": 14336, "num_key_value_heads": 8}}.get(model_type, {})
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4, **options)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = convert(transformers.AutoModelForCausalLM.from_config(config), skip="lm_head")
    required, warmed = (jitgemm.warm(item, target="gfx942", dry_run=True).kernels for item in (model, tmp_path))
    assert required.keys() <= warmed.keys()


def assert_adopted(layer, w, scale_name, stored_scale, per="row", **quantize_options):
    """`convert` must ignore its `scales` argument, because it does not requantize an FP8 weight."""
    bias, x = torch.randn(len(w.q)), torch.randn(3, w.q.shape[1])
    adopted = convert(set_parameters(layer, weight=w.q, bias=bias, **{scale_name: stored_scale}), "tensor")
    assert isinstance(adopted, Linear) and adopted.state_dict()["weight"].data_ptr() == w.q.data_ptr()
    quantized_x = jitgemm.dequantize(*jitgemm.quantize(x, per, **quantize_options))
    assert_close(adopted(x), quantized_x.double() @ w.dequantized.T + bias)


def test_convert_adopts_compressed_tensors_layer():
    w = Operand((24, 256), "row", "cpu", seed=1)
    layer = set_parameters(nn.Linear(256, 24), input_scale=torch.tensor([0.002]), weight_zero_point=torch.zeros(24, 1))
    assert_adopted(layer, w, "weight_scale", w.scale, scale=0.002)


def test_convert_adopts_transformers_layers():
    pytest.importorskip("transformers")
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
    from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear
    from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

    # At this size, [1, N] is a shape of block scales too.
    row, block, tensor = (Operand((4, 512), kind, "cpu", seed=1) for kind in ("row", "block", "tensor"))
    assert_adopted(CompressedTensorsFP8Linear(512, 4), row, "weight_scale", row.scale.T)
    assert_adopted(FP8Linear(512, 4, (128, 128)), block, "weight_scale_inv", block.scale, "group")
    static_scale_layer = set_parameters(
        FP8Linear(512, 4, activation_scheme="static"), activation_scale=torch.tensor(0.002)
    )
    assert_adopted(static_scale_layer, tensor, "weight_scale_inv", tensor.scale.reshape(()), scale=0.002)
    bounded_layer = FbgemmFp8Linear(512, 4, bias=True)
    bounded_layer.input_scale_ub.fill_(1.5)
    assert_adopted(bounded_layer, row, "weight_scale", row.scale, scale_ub=1.5)
    with pytest.warns(UserWarning, match="converted no layer"):
        convert(FP8GroupedLinear(256, 256, 2, (128, 128)))


@pytest.mark.parametrize("kind", ["row", "tensor", "block"])
def test_convert_adopts_torchao_weight(kind):
    torchao = pytest.importorskip("torchao.quantization")
    granularity = {"row": torchao.PerRow(), "tensor": torchao.PerTensor(), "block": torchao.PerBlock([128, 128])}[kind]
    source = nn.Linear(256, 256, dtype=torch.bfloat16)
    weight = torchao.Float8Tensor.from_hp(source.weight.detach(), granularity=granularity)
    layer = convert(set_parameters(source, weight=weight))
    assert (layer.scales, layer.state_dict()["weight"].data_ptr()) == (kind, weight.qdata.data_ptr())
    assert torch.equal(layer.weight + 0, weight.dequantize())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"pre_quant_scale": nn.Parameter(torch.ones(200))}, "pre_quant_scale"), ({"block_size": (100, 100)}, "128×128")],
)
def test_convert_rejects_unsupported_fp8_layer_before_any_change(attributes, message):
    w = Operand((200, 200), "block", "cpu", seed=1)
    model = nn.Sequential(nn.Linear(8, 8), set_parameters(nn.Linear(200, 200), weight=w.q, weight_scale=w.scale))
    for name, value in attributes.items():
        setattr(model[1], name, value)
    with pytest.raises(ValueError, match=f"cannot convert 1: .*{message}"):
        convert(model)
    assert list_converted_names(model) == []


def build_flux_case(diffusers):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    )
    inputs = {"hidden_states": torch.randn(1, 8, 16), "pooled_projections": torch.randn(1, 32)}
    return model, inputs | {"img_ids": torch.randn(8, 3), "txt_ids": torch.zeros(4, 3)}


def build_wan_case(diffusers):
    sizes = {"attention_head_dim": 12, "num_attention_heads": 2, "text_dim": 32, "freq_dim": 32, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=32, **sizes)
    return model, {"hidden_states": torch.randn(1, 4, 2, 4, 4)}


@pytest.mark.parametrize("build_case", [build_flux_case, build_wan_case])
@torch.no_grad()
def test_convert_supports_diffusion_transformer(build_case, tmp_path):
    model, inputs = build_case(pytest.importorskip("diffusers"))
    inputs |= {"encoder_hidden_states": torch.randn(1, 4, 32), "timestep": torch.ones(1)}
    inputs = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    expected = model.bfloat16()(**inputs).sample
    convert(model).save_pretrained(tmp_path)
    assert model.dtype == torch.bfloat16 and len(list_converted_names(model)) > 10
    for candidate in (model, type(model).from_pretrained(tmp_path).bfloat16()):
        assert compute_error(candidate(**inputs).sample, expected) < 0.15


def test_convert_prevents_reinitialization_by_transformers(tmp_path):
    source = build_language_model("qwen3_moe")
    source.save_pretrained(tmp_path)
    model = convert(type(source).from_pretrained(tmp_path))
    expected = compute_logits(model)
    model.post_init()
    model.apply(model._init_weights)
    assert torch.equal(compute_logits(model), expected)
