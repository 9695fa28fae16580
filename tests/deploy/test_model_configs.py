import json
import re

import pytest

import jitgemm
from jitgemm.deploy.model_configs import model_shapes
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.problem.shapes import KernelFamily, MoeFamily


def make_decoder_config(model_type, hidden_size, intermediate_size, heads, kv_heads, **extra_keys):
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    return {
        "model_type": model_type,
        **sizes,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **extra_keys,
    }


LLAMA_70B = make_decoder_config("llama", 8192, 28672, 64, 8)
MIXTRAL = make_decoder_config("mixtral", 4096, 14336, 32, 8, num_local_experts=8, head_dim=None)
DEEPSEEK_V3 = make_decoder_config("deepseek_v3", 7168, 18432, 128, 128) | {
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def read_model_shapes(tmp_path):
    def write_and_read_config(config, tp=1, **options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return [shape for shape in model_shapes(tmp_path, tp, weight_layout="plain", **options) if shape != MoeFamily()]

    return write_and_read_config


@pytest.mark.parametrize(
    ("config", "tp", "dense", "grouped"),
    [
        (LLAMA_70B, 8, [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)], []),
        (LLAMA_70B, 16, [(768, 8192), (8192, 512), (3584, 8192), (8192, 1792)], []),  # replicated key-value heads
        (
            make_decoder_config("qwen2", 3584, 18944, 28, 4),
            4,
            [(1152, 3584), (3584, 896), (9472, 3584), (3584, 4736)],
            [],
        ),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama"}},
            1,
            [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)],
            [],
        ),
        (MIXTRAL, 2, [(3072, 4096), (4096, 2048)], [(8, 14336, 4096), (8, 4096, 7168)]),
        (
            make_decoder_config(
                "qwen3_moe", 2048, 6144, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768
            ),
            1,
            [(5120, 2048), (2048, 4096)],
            [(128, 1536, 2048), (128, 2048, 768)],
        ),
        (
            DEEPSEEK_V3,
            8,
            [
                (2112, 7168),
                (3072, 1536),
                (4096, 512),
                (7168, 2048),
                (4608, 7168),
                (7168, 2304),
                (512, 7168),
                (7168, 256),
            ],
            [(256, 512, 7168), (256, 7168, 256)],
        ),
    ],
)
def test_model_shapes_returns_weights_of_one_rank(read_model_shapes, config, tp, dense, grouped):
    shapes = read_model_shapes(config, tp)
    assert [(shape.n, shape.k) for shape in shapes if shape.mode == "dense"] == dense
    assert [(shape.groups, shape.n, shape.k) for shape in shapes if shape.mode == "grouped"] == grouped
    assert {shape.m for shape in shapes} == {None}


@pytest.mark.parametrize(("tp", "ep", "experts", "width"), [(8, 8, 32, 2048), (1, 256, 1, 2048), (8, 2, 128, 512)])
def test_model_shapes_shards_only_routed_experts_by_ep(read_model_shapes, tp, ep, experts, width):
    *dense, up, down = read_model_shapes(DEEPSEEK_V3, tp, ep=ep)
    assert [(up.groups, up.n, up.k), (down.groups, down.n, down.k)] == [
        (experts, 2 * width, 7168),
        (experts, 7168, width),
    ]
    assert dense == read_model_shapes(DEEPSEEK_V3, tp)[:-2]


@pytest.mark.parametrize(
    ("tp", "ep", "cause"), [(8, 3, "must divide"), (1, 3, "256 experts cannot be sharded across 3")]
)
def test_model_shapes_rejects_indivisible_ep(read_model_shapes, tp, ep, cause):
    with pytest.raises(ValueError, match=cause):
        read_model_shapes(DEEPSEEK_V3, tp, ep=ep)


FUSED_PROJECTIONS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "kv_a_proj_with_mqa": "q_a_proj"}
UNQUANTIZED_LAYERS = ("gate", "router", "shared_expert_gate", "weights_proj")


@pytest.mark.parametrize(
    "model_type",
    ["deepseek_v32", "glm4_moe_lite", "gpt_oss", "granitemoe", "llama4_text", "minimax_m2", "phimoe", "qwen2_moe"],
)
def test_model_shapes_matches_transformers_layers(tmp_path, model_type):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).layers
    dense, experts = {}, set()
    for name, weight in layers.named_parameters():
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        if weight.dim() == 3:
            experts.add((len(weight), *sorted(weight.shape[1:])))  # some models store them transposed
        elif weight.dim() == 2 and name.endswith(".weight") and leaf not in UNQUANTIZED_LAYERS:
            dense.setdefault((parent, FUSED_PROJECTIONS.get(leaf, leaf), weight.shape[1]), []).append(len(weight))
    shapes = [shape for shape in model_shapes(tmp_path) if shape != MoeFamily()]
    assert {(shape.n, shape.k) for shape in shapes if shape.mode == "dense"} == {
        (sum(row_counts), k) for (_, _, k), row_counts in dense.items()
    }
    assert {(shape.groups, *sorted((shape.n, shape.k))) for shape in shapes if shape.mode == "grouped"} == experts


PER_CHANNEL, PER_BLOCK = {"strategy": "channel"}, {"strategy": "block", "block_structure": [128, 128]}
INT4_GROUP = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_block", "block_size": [1, 32]}
QUARK_ROW, QUARK_BLOCK = {"qscheme": "per_channel"}, {"qscheme": "per_block", "block_size": [128, 128]}


@pytest.mark.parametrize(
    ("quantization", "scales"),
    [
        (None, "row"),
        ({"quant_method": "fbgemm_fp8"}, "row"),
        ({"quant_method": "fp8"}, "tensor"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "block"),
        ({"quant_method": "fp8", "weight_block_size": [128.0, 128.0]}, "block"),
        ({"config_groups": {"group_0": {"weights": PER_CHANNEL}}}, "row"),
        ({"config_groups": {"group_0": {"weights": PER_BLOCK}}}, "block"),
        ({"config_groups": {"attention": {"weights": PER_CHANNEL}, "experts": {"weights": PER_BLOCK}}}, "row block"),
        ({"global_quant_config": {"weight": {"qscheme": "per_tensor"}}}, "tensor"),
        ({"global_quant_config": {"weight": QUARK_BLOCK}}, "block"),
        (
            {"global_quant_config": {"weight": QUARK_ROW}, "layer_quant_config": {"*": {"weight": QUARK_BLOCK}}},
            "row block",
        ),
        ({"config_groups": {"attention": {"weights": PER_BLOCK}, "experts": {"weights": INT4_GROUP}}}, "block"),
        ({"global_quant_config": {"weight": QUARK_FP4}, "layer_quant_config": {"*": {"weight": QUARK_BLOCK}}}, "block"),
        ({"quant_method": "unknown"}, "row block"),
    ],
)
def test_model_shapes_uses_checkpoint_scales_unless_overridden(read_model_shapes, quantization, scales):
    config = {"text_config": LLAMA_70B, "quantization_config": quantization}
    assert {shape.scales for shape in read_model_shapes(config)} == set(scales.split())
    assert {shape.scales for shape in read_model_shapes(config, scales="block")} == {"block"}


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        ({"name": "a-package"}, 1, "no model_type"),
        (LLAMA_70B, 3, "64 attention heads cannot be sharded across 3"),
        (LLAMA_70B | {"hidden_size": 0}, 1, "hidden_size is 0"),
        (LLAMA_70B | {"intermediate_size": [1, 2]}, 1, r"intermediate_size is \[1, 2\]"),
        (LLAMA_70B | {"quantization_config": {"weight_block_size": [1, 32]}}, 1, r"blocks are \[1, 32\]"),
        ('{"model_type": "llama",\n}', 1, "not valid JSON.*line"),
        ("[]", 1, "JSON object"),
    ],
)
def test_model_shapes_reports_cause_of_invalid_config(read_model_shapes, config, tp, cause):
    with pytest.raises(ValueError, match=rf"config\.json: .*{cause}"):
        read_model_shapes(config, tp)


BLOCK_FP8 = {"quantization_config": DEEPSEEK_V3["quantization_config"]}
ROW_FAMILY, BLOCK_FAMILY = KernelFamily(ScaleFormat.ROW), KernelFamily(ScaleFormat.BLOCK)


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, [ROW_FAMILY]),
        (BLOCK_FP8["quantization_config"], [BLOCK_FAMILY]),
        ({"quant_method": "fbgemm_fp8"}, [ROW_FAMILY]),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": PER_BLOCK}}}, [BLOCK_FAMILY]),
        ({"quant_method": "quark", "global_quant_config": {"weight": QUARK_ROW}}, [ROW_FAMILY]),
        ({"quant_method": "unknown"}, [BLOCK_FAMILY, ROW_FAMILY]),
    ],
)
def test_model_shapes_selects_kernel_family_for_unknown_model_type(read_model_shapes, caplog, quantization, expected):
    assert read_model_shapes({"model_type": "unreleased", "quantization_config": quantization}) == expected
    assert "'unreleased' are unknown" in caplog.text


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama4", "text_config": {"model_type": "llama4_text"}} | BLOCK_FP8,
        {"model_type": "vision", "language_config": DEEPSEEK_V3},
        {"model_type": "omni", "thinker_config": {"text_config": {"model_type": "unreleased"} | BLOCK_FP8}},
        {"architectures": ["Custom"], "compression_config": {"config_groups": {"0": {"weights": PER_BLOCK}}}},
    ],
)
def test_model_shapes_selects_kernel_family_if_config_does_not_determine_shapes(read_model_shapes, config):
    assert read_model_shapes(config) == [BLOCK_FAMILY]


@pytest.mark.parametrize(("tp", "ep", "needs_row_kernels"), [(2, 1, False), (4, 1, True), (4, 4, False)])
def test_model_shapes_adds_row_family_for_shard_of_one_block(read_model_shapes, tp, ep, needs_row_kernels):
    config = {"model_type": "unreleased", "moe_intermediate_size": 512} | BLOCK_FP8
    assert (ROW_FAMILY in read_model_shapes(config, tp, ep=ep)) == needs_row_kernels


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_model_shapes_reads_nested_text_config(read_model_shapes, key):
    assert read_model_shapes({"model_type": "vision", key: LLAMA_70B | BLOCK_FP8}, 8) == read_model_shapes(
        LLAMA_70B | BLOCK_FP8, 8
    )


@pytest.mark.parametrize(
    ("config", "tp", "ep", "expected"),
    [
        (make_decoder_config("llama", 1024, 1536, 8, 8), 8, 1, [("an MLP", "192")]),
        (make_decoder_config("llama", 1024, 1536, 8, 8), 4, 1, []),
        (make_decoder_config("llama", 1000, 1500, 10, 10), 1, 1, []),
        (make_decoder_config("llama", 2048, 8192, 32, 8), 8, 1, [("the key and value projections", "64")]),
        (make_decoder_config("llama", 2048, 8192, 32, 1), 8, 1, []),  # a single key-value head is replicated, not split
        (DEEPSEEK_V3, 16, 1, []),
        (DEEPSEEK_V3 | {"moe_intermediate_size": 1536, "n_shared_experts": 0}, 8, 1, [("a routed expert", "192")]),
        (DEEPSEEK_V3 | {"moe_intermediate_size": 1536, "n_shared_experts": 0}, 8, 2, []),
        (DEEPSEEK_V3 | {"num_attention_heads": 24}, 8, 1, [("the query projection", "576")]),
        ({"model_type": "unreleased", "moe_intermediate_size": 1536}, 8, 1, [("moe_intermediate_size", "192")]),
    ],
)
def test_model_shapes_reports_shards_that_split_scale_block(read_model_shapes, caplog, config, tp, ep, expected):
    read_model_shapes(config | BLOCK_FP8, tp, ep=ep, scales="row")
    read_model_shapes(config | BLOCK_FP8, tp, ep=ep)
    assert re.findall(r"each shard of (.*) has size (\d+)", caplog.text) == expected


@pytest.mark.parametrize(("config", "has_experts"), [(DEEPSEEK_V3, True), (LLAMA_70B, False)])
def test_warm_of_model_shapes_includes_moe_kernels(read_model_shapes, tmp_path, config, has_experts):
    read_model_shapes(config)
    report = jitgemm.warm(model_shapes(tmp_path, tp=8), target="sm90", dry_run=True)
    assert ("moe_route" in {kernel.name for kernel in report.kernels}) == has_experts


def test_model_shapes_rejects_hub_name():
    with pytest.raises(FileNotFoundError, match="local directory"):
        model_shapes("some-owner/some-model")


def test_warm_scales_argument_overrides_checkpoint(read_model_shapes, jitgemm_cache, tmp_path):
    read_model_shapes(LLAMA_70B | {"quantization_config": DEEPSEEK_V3["quantization_config"]})
    for options, family in (({}, "block"), ({"scales": "row"}, "row")):
        kernels = jitgemm.warm(tmp_path, target="gfx950", dry_run=True, **options).kernels
        assert {kernel.name.split("_")[1] for kernel in kernels if kernel.name.startswith("ck_")} == {family}
