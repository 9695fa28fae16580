"""`load_pretrained`, and `save_pretrained` on a converted model."""

import copy
import json
import weakref

import pytest
import torch
from model_helpers import (
    FN,
    FNUZ,
    TOKEN_IDS,
    assert_same_state,
    build_language_model,
    compute_error,
    compute_logits,
    list_converted_names,
)
from safetensors.torch import load_file, save_file

import jitgemm
from jitgemm.nn import convert, load_pretrained

transformers = pytest.importorskip("transformers")

LOGITS_TOLERANCE = 0.12
UNQUANTIZED_NAME = "model.layers.0.self_attn.k_proj"
BLOCK_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [UNQUANTIZED_NAME]}


def build_compressed_tensors_config(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["re:.*k_proj$", "lm_head"]}


def build_quark_config(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "exclude": ["*k_proj", "lm_head"]}


def write_checkpoint(directory, model, config, kind, suffix="_scale", encode=None, dtype=FN, **extra_tensors):
    """Quantize the saved model without jitgemm.nn. Return the dequantized checkpoint as an fp32 model."""
    model.save_pretrained(directory)
    tensors = load_file(file := directory / "model.safetensors")
    dequantized_tensors, stored_tensors = dict(tensors), dict(tensors)
    for key, weight in tensors.items():
        if weight.dim() == 2 and "layers" in key and not any(part in key for part in ("k_proj", "gate.")):
            scale = jitgemm.quantize(weight, kind, dtype=dtype)[1].log2().ceil().exp2()
            data = jitgemm.quantize(weight, kind, scale=scale, dtype=dtype)[0]
            dequantized_tensors[key] = jitgemm.dequantize(data, scale)
            stored_tensors |= {key: data, key + suffix: encode(scale) if encode else scale}
            stored_tensors |= {
                key.removesuffix("weight") + name: tensor.clone() for name, tensor in extra_tensors.items()
            }
    save_file(dequantized_tensors, file, {"format": "pt"})
    reference = copy.deepcopy(type(model).from_pretrained(directory, dtype=torch.float32, disable_mmap=True))
    save_file(stored_tensors, file, {"format": "pt"})
    model_config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(model_config | {"quantization_config": config}))
    return reference


def assert_same_values(model, reference):
    for name, expected in reference.named_parameters():
        assert torch.equal(model.get_parameter(name).float().cpu(), expected), name


def encode_e8m0(scale):
    return scale.to(torch.float8_e8m0fnu)


FORMATS = {
    "block": (BLOCK_CONFIG, "block", {"suffix": "_scale_inv"}),
    "block_e8m0": (BLOCK_CONFIG | {"scale_fmt": "ue8m0"}, "block", {"suffix": "_scale_inv", "encode": encode_e8m0}),
    "channel": (build_compressed_tensors_config(strategy="channel"), "row", {"encode": torch.Tensor.bfloat16}),
    "static": (build_compressed_tensors_config(strategy="tensor"), "tensor", {"input_scale": torch.tensor([0.02])}),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "row", {}),
    "quark": (build_quark_config(dtype="fp8_e4m3", qscheme="per_channel"), "row", {"encode": torch.flatten}),
    "quark_fnuz": (build_quark_config(dtype="fp8_e4m3", qscheme="per_tensor"), "tensor", {"dtype": FNUZ}),
}


@pytest.mark.filterwarnings("error:jitgemm")
@pytest.mark.parametrize("format_name", FORMATS)
def test_load_pretrained_preserves_fp8_values(tmp_path, format_name):
    config, kind, options = FORMATS[format_name]
    reference = write_checkpoint(tmp_path, build_language_model("qwen3_moe"), config, kind, **options)
    model, loading_info = load_pretrained(tmp_path, output_loading_info=True)
    layer = model.model.layers[0].self_attn.q_proj
    assert not any(loading_info.values()) and (model.dtype, layer.scales) == (torch.bfloat16, kind)
    assert [name.rpartition(".")[2] for name in list_converted_names(model)] == [
        "q_proj",
        "v_proj",
        "o_proj",
        "experts",
    ]
    assert (layer.input_scale is not None, layer.input_scale_ub == 1200) == (
        format_name == "static",
        format_name == "fbgemm",
    )
    assert_same_values(model, reference)
    assert compute_error(compute_logits(model), compute_logits(reference)) < LOGITS_TOLERANCE

    model.save_pretrained(tmp_path / "saved")
    assert_same_state(load_pretrained(tmp_path / "saved").state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_load_pretrained_runs_on_each_backend(tmp_path, device, model_type):
    reference = write_checkpoint(tmp_path, build_language_model(model_type), BLOCK_CONFIG, "block", "_scale_inv")
    model = load_pretrained(tmp_path, device_map=device)
    assert compute_error(compute_logits(model), compute_logits(reference)) < LOGITS_TOLERANCE


@pytest.mark.parametrize("format_name", ["block", "channel", "static"])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm90"])
def test_load_pretrained_needs_only_kernels_of_warmed_config(tmp_path, jitgemm_shared_cache, format_name, target):
    config, kind, options = FORMATS[format_name]
    write_checkpoint(tmp_path, build_language_model("qwen3_moe"), config, kind, **options)
    required, warmed = (
        jitgemm.warm(item, target=target, dry_run=True) for item in (load_pretrained(tmp_path), tmp_path)
    )
    assert required.kernels.keys() <= warmed.kernels.keys()


def test_load_pretrained_reads_per_expert_llama4_checkpoint(tmp_path):
    from transformers.quantizers.base import SequentialLlama4TextExperts

    source = build_language_model("llama4_text")
    source.model.layers[0].feed_forward.experts = SequentialLlama4TextExperts(source.config).bfloat16()
    convert(source, skip="lm_head").save_pretrained(tmp_path)
    assert_same_state(load_pretrained(tmp_path).state_dict(), source.state_dict())


def test_load_pretrained_dequantizes_skipped_and_unsupported_modules(tmp_path):
    """The gate and up halves of these experts would share a block."""
    source = build_language_model("qwen3_moe", moe_intermediate_size=192)
    source.model.layers[0].mlp.experts.gate_up_proj.data[:, 192:] *= 4
    reference = write_checkpoint(tmp_path, source, BLOCK_CONFIG, "block", "_scale_inv")
    with pytest.warns(UserWarning, match="unconverted, the largest in model.layers.0.mlp.experts"):
        model = load_pretrained(tmp_path, skip="q_proj")
    assert len(list_converted_names(model)) == 2
    assert_same_values(model, reference)


@pytest.mark.filterwarnings("ignore:jitgemm left")
@pytest.mark.parametrize("destination", ["cpu", "disk"])
def test_load_pretrained_supports_offloading(tmp_path, destination):
    pytest.importorskip("accelerate")
    config, kind, options = FORMATS["quark_fnuz"]
    write_checkpoint(tmp_path, build_language_model("qwen3_moe"), config, kind, **options)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected = load_pretrained(tmp_path, skip="v_proj", device_map=device)
    device_map = {"model.layers": destination} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0 if device == "cuda" else device
    )
    model = load_pretrained(tmp_path, skip="v_proj", device_map=device_map, offload_folder=tmp_path / "offload")
    assert torch.equal(compute_logits(model), compute_logits(expected))
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(load_pretrained(tmp_path / "saved").state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"quant_method": "awq"}, {}, "quant_method is 'awq'"),
        (BLOCK_CONFIG | {"weight_block_size": [1, 32]}, {}, r"blocks are \[1, 32\]"),
        (build_compressed_tensors_config(type="int", num_bits=4), {}, "weights are int4"),
        (build_compressed_tensors_config(strategy="group"), {}, "strategy is 'group'"),
        (build_quark_config(dtype="fp4"), {}, "weights are fp4"),
        (BLOCK_CONFIG, {"suffix": "_multiplier"}, "is FP8, but there is no"),
        (BLOCK_CONFIG, {"encode": lambda scale: scale[:3]}, "does not fit"),
        (BLOCK_CONFIG, {"weight_zero_point": torch.ones(1)}, "symmetric"),
    ],
)
def test_load_pretrained_rejects_unsupported_format(tmp_path, config, options, message):
    write_checkpoint(tmp_path, build_language_model("llama"), config, "row", **options)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        load_pretrained(tmp_path)


def test_load_pretrained_quantizes_one_weight_at_a_time(tmp_path, monkeypatch):
    from jitgemm.nn.pretrained import loading

    source = build_language_model("qwen3_moe", tie_word_embeddings=True)
    source.save_pretrained(tmp_path, max_shard_size="500KB")
    references, quantize_weight = [], loading.quantize_weight

    def check_and_quantize(values, *options):
        assert all(reference() is None for reference in references[:-1])
        references.append(weakref.ref(values))
        return quantize_weight(values, *options)

    monkeypatch.setattr(loading, "quantize_weight", check_and_quantize)
    model = load_pretrained(tmp_path, scales="block", attn_implementation="eager", use_cache=False)
    assert len(references) == 6 and model.config.use_cache is False
    assert_same_state(model.state_dict(), convert(source, "block").state_dict())
    assert model.generate(TOKEN_IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 8)


@pytest.mark.filterwarnings("ignore:jitgemm left")
@pytest.mark.parametrize("format_name", ["block", "channel"])
@pytest.mark.parametrize("has_run", [False, True])
def test_convert_respects_unquantized_modules_of_checkpoint(tmp_path, format_name, has_run):
    pytest.importorskip("compressed_tensors")
    config, kind, options = FORMATS[format_name]
    reference = write_checkpoint(tmp_path, build_language_model("llama"), config, kind, **options)
    model = load_without_jitgemm(tmp_path)
    if has_run:
        compute_logits(model)  # compressed-tensors then holds dequantized values
    convert(model, kind)
    assert list_converted_names(model) == list_converted_names(load_pretrained(tmp_path))
    assert compute_error(compute_logits(model), compute_logits(reference)) < LOGITS_TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(load_pretrained(tmp_path / "saved").state_dict(), model.state_dict())


def test_save_pretrained_rejects_state_dict_without_fp8_data(tmp_path):
    model = build_language_model("llama")
    state = model.state_dict()
    with pytest.raises(ValueError, match=r"must hold .*q_proj\.weight as e4m3fn"):
        convert(model).save_pretrained(tmp_path, state_dict=state)
    assert not any(tmp_path.iterdir())


def load_without_jitgemm(directory):
    options = {}
    method = json.loads((directory / "config.json").read_text()).get("quantization_config", {}).get("quant_method")
    if method == "fp8":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)  # needs no Hub kernel
    elif method:
        pytest.importorskip("compressed_tensors")
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True, **options
    )
    assert not any(loading_info.values()) and not list_converted_names(model)
    return model


@pytest.mark.filterwarnings("error:jitgemm")
@pytest.mark.parametrize("scales", ["row", "tensor", "block"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
def test_save_pretrained_round_trips(tmp_path, model_type, scales):
    model = build_language_model(model_type)
    expected = compute_logits(model)
    convert(model, scales, skip="lm_head").save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["quant_method"] == ("fp8" if scales == "block" else "compressed-tensors")

    reloaded = load_pretrained(tmp_path)
    assert_same_state(reloaded.state_dict(), model.state_dict())
    for candidate in (reloaded, load_without_jitgemm(tmp_path)):
        assert compute_error(compute_logits(candidate), expected) < LOGITS_TOLERANCE


@pytest.mark.parametrize("scales", ["row", "block"])
def test_save_pretrained_round_trips_on_each_backend(tmp_path, device, scales):
    model = convert(build_language_model("llama").to(device), scales, skip="lm_head")
    expected = compute_logits(model)
    model.save_pretrained(tmp_path)
    assert_same_state(load_pretrained(tmp_path, device_map=device).state_dict(), model.state_dict())
    assert compute_error(compute_logits(load_without_jitgemm(tmp_path)), expected) < LOGITS_TOLERANCE


@pytest.mark.filterwarnings("ignore:jitgemm left")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("case", ["partial_blocks", "mixed_scales", "converted_submodule", "converted_head"])
def test_save_pretrained_handles_irregular_model(tmp_path, model_type, case):
    model = build_language_model(model_type, hidden_size=192 if case == "partial_blocks" else 256, head_dim=128)
    expected = compute_logits(model)
    if case == "mixed_scales":
        convert(model.model.layers[0].self_attn, "tensor")
    convert(model.model.layers if case == "converted_submodule" else model, "block")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert_same_state(load_pretrained(tmp_path).state_dict(), model.state_dict())
    assert compute_error(compute_logits(load_without_jitgemm(tmp_path)), expected) < LOGITS_TOLERANCE


@pytest.mark.filterwarnings("ignore:jitgemm")
def test_save_pretrained_omits_quantization_config_of_dequantized_model(tmp_path):
    write_checkpoint(tmp_path, build_language_model("llama"), BLOCK_CONFIG, "block", "_scale_inv")
    model = load_pretrained(tmp_path, skip="layers")
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved" / "config.json").read_text())
    assert_same_state(load_without_jitgemm(tmp_path / "saved").state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:jitgemm left")
@pytest.mark.parametrize("scales", ["row", "block"])
def test_save_pretrained_round_trips_unconverted_llama4_experts(tmp_path, scales):
    model = convert(build_language_model("llama4_text"), scales)
    model.save_pretrained(tmp_path)
    for candidate in (load_pretrained(tmp_path), load_without_jitgemm(tmp_path)):
        assert compute_error(compute_logits(candidate), compute_logits(model)) < LOGITS_TOLERANCE


@pytest.mark.filterwarnings("ignore:jitgemm left")
@pytest.mark.parametrize("saves_base_model", [True, False])
def test_save_pretrained_loads_with_or_without_head(tmp_path, saves_base_model):
    pytest.importorskip("compressed_tensors")
    model = convert(build_language_model("llama", tie_word_embeddings=True), skip="k_proj")
    (model.model if saves_base_model else model).save_pretrained(tmp_path)
    auto_class = transformers.AutoModelForCausalLM if saves_base_model else transformers.AutoModel
    expected = (model if saves_base_model else model.model)(TOKEN_IDS)[0]
    assert compute_error(auto_class.from_pretrained(tmp_path)(TOKEN_IDS)[0], expected) < LOGITS_TOLERANCE


def test_save_config_preserves_quantization_config_of_checkpoint(tmp_path):
    def read_config(directory):
        return json.loads((directory / "config.json").read_text())

    model = convert(build_language_model("llama"))
    model.save_pretrained(tmp_path)
    expected = read_config(tmp_path) | {"use_cache": False}
    model.config.use_cache = False
    model.config.save_pretrained(tmp_path)
    assert read_config(tmp_path) == expected and "quantization_config" in expected

    type(model)(model.config).save_pretrained(tmp_path)
    assert "quantization_config" not in read_config(tmp_path)
