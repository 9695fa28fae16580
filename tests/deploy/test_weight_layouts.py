"""`warm`, recordings, `explain` and `tune` for preshuffled weights."""

import json

import pytest

import jitgemm
from jitgemm.deploy import autotune, autotune_moe
from jitgemm.deploy.model_configs import model_shapes
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.planner.moe import make_moe_tuning_key
from jitgemm.planner.selection import M_BUCKETS, make_tuning_key, select_plan
from jitgemm.problem.moe import Projection
from jitgemm.problem.shapes import MoeShape, Shape
from jitgemm.runtime.recording import record_problem
from jitgemm.targets import AMD_TARGETS, list_gpu_specs
from jitgemm.tensors.devices import get_default_device, get_device_context

pytestmark = pytest.mark.usefixtures("jitgemm_shared_cache")

LLAMA_70B_TP8 = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
PRESHUFFLED = {"weight_layout": "preshuffled"}


def list_ck_names(shapes=None, target="gfx942", **options):
    kernels = jitgemm.warm(shapes, target=target, dry_run=True, **options).kernels
    return {kernel.name for kernel in kernels if kernel.name.startswith("ck_")}


def list_prefixes(names):
    return {name.removesuffix("_fused").rpartition("_")[0] for name in names}


@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize("scales", ["row", "block"])
@pytest.mark.parametrize("weight_layout", ["plain", "preshuffled"])
def test_warm_covers_llama_70b_with_at_most_12_compiles(target, scales, weight_layout):
    names = list_ck_names(LLAMA_70B_TP8, target, scales=scales, weight_layout=weight_layout)
    shapes = [Shape(None, n, k, scales, weight_layout=weight_layout) for n, k in LLAMA_70B_TP8]
    problems = [shape.make_problem(m) for shape in shapes for m in M_BUCKETS]
    gemm_names = {select_plan(problem, spec).kernel for problem in problems for spec in list_gpu_specs(target)}
    (fused_name,) = names - gemm_names
    assert gemm_names < names and fused_name.removesuffix("_fused") in gemm_names
    assert len(names) <= 12 and all(("preshuffled" in name) == (weight_layout != "plain") for name in names)


def test_warm_all_kernels_selects_both_layouts_by_default():
    plain, preshuffled = (list_ck_names(all_kernels=True, weight_layout=layout) for layout in ("plain", "Preshuffled"))
    assert list_prefixes(preshuffled) == {"ck_row_preshuffled", "ck_block_preshuffled", "ck_moe_preshuffled"}
    assert list_ck_names(all_kernels=True) == plain | preshuffled and not plain & preshuffled


def test_warm_and_explain_select_plain_kernels_on_hopper():
    for options in ({"shapes": [(256, 512)]}, {"all_kernels": True}):
        plain, preshuffled = (
            jitgemm.warm(target="sm90", dry_run=True, weight_layout=layout, **options).kernels
            for layout in ("plain", "preshuffled")
        )
        assert plain == preshuffled
    assert not jitgemm.explain(16, 256, 512, target="sm90", **PRESHUFFLED).copies


def test_warm_selects_plain_kernels_if_all_preshuffled_ones_are_banned():
    plain = list_ck_names(LLAMA_70B_TP8)
    with jitgemm.configure(ban=sorted(list_ck_names(all_kernels=True, **PRESHUFFLED))):
        assert list_ck_names(LLAMA_70B_TP8, **PRESHUFFLED) == plain
    assert any(name.endswith("_fused") for name in plain)


@pytest.mark.parametrize(
    ("block_size", "expected"), [([128, 128], {"ck_block_preshuffled", "ck_moe_preshuffled"}), (None, set())]
)
def test_warm_model_adds_layout_of_engine_plugins(tmp_path, block_size, expected):
    sizes = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 16, "num_local_experts": 8}
    quantization = {"quant_method": "fp8", "weight_block_size": block_size}
    config = {"model_type": "mixtral", "num_key_value_heads": 8, "quantization_config": quantization, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    default, plain = list_ck_names(tmp_path), list_ck_names(tmp_path, weight_layout="plain")
    assert plain <= default and list_prefixes(default - plain) == expected
    rank_names = list_ck_names(model_shapes(tmp_path, tp=2))
    assert {prefix for prefix in list_prefixes(rank_names) if "preshuffled" in prefix} == expected


def test_commands_accept_weight_layout(cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("N;K;Weight Layout;scales\n256;512;Preshuffled;block\n256;512;;row\n")
    command = "warm", "--target", "gfx950", "--dry-run", "--json"
    names = cli(*command, "--shapes", tmp_path / "shapes.csv").list_kernels()
    assert {prefix for prefix in list_prefixes(names) if prefix.startswith("ck_")} == {"ck_block_preshuffled", "ck_row"}
    names = cli(*command, "--shape", "16,256,512", "--weight-layout", "plain,preshuffled").list_kernels()
    plan = cli("explain", 16, 256, 512, "--target", "gfx950", "--weight-layout", "preshuffled", "--json").json
    assert list_prefixes(names) >= {"ck_row", "ck_row_preshuffled"}
    assert plan["kernel"] in names and plan["weight_layout"] == "preshuffled"


def test_warm_and_explain_reject_invalid_weight_layout():
    with pytest.raises(ValueError, match="weight_layout is 'shuffled'; use plain or preshuffled"):
        jitgemm.warm([(16, 16)], target="gfx942", weight_layout="shuffled")
    with pytest.raises(ValueError, match="w_strides does not apply"):
        jitgemm.explain(16, 16, 16, w_strides=(16, 1), **PRESHUFFLED)


def test_record_problem_adds_layout_column_to_existing_recording(tmp_path):
    path, shapes = tmp_path / "calls.csv", [Shape(None, 8, 16), Shape(None, 8, 16, **PRESHUFFLED)]
    shapes.append(MoeShape(None, 128, 256, 4, "block", **PRESHUFFLED))
    path.write_text('N,K,scales,mode,groups,bias_dtype,out_dtype\n8,16,"row",dense,1,,bfloat16\n')
    with jitgemm.configure(record=path):
        record_problem(shapes[1].make_problem(3))
        record_problem(MoeShape(None, 128, 256, 4, "block", 2, **PRESHUFFLED).make_problem(3))
    assert read_shapes(path) == shapes


def test_tuning_keys_name_only_preshuffled_layout():
    gpu_spec, layouts = list_gpu_specs("gfx942")[0], [{}, PRESHUFFLED]
    assert [make_tuning_key(Shape(5, 24, 272, **layout).make_problem(5), gpu_spec) for layout in layouts] == [
        "gfx942/304/dense1/row/8x24x272",
        "gfx942/304/dense1/row-preshuffled/8x24x272",
    ]
    problems = [MoeShape(2, 128, 256, 4, "block", 2, **layout).make_problem(2) for layout in layouts]
    assert [make_moe_tuning_key(problem, Projection.DOWN, gpu_spec) for problem in problems] == [
        "gfx942/304/down4of4top2/block/2x128x256",
        "gfx942/304/down4of4top2/block-preshuffled/2x128x256",
    ]


def test_tune_problems_result_applies_only_to_its_layout(jitgemm_emulator, jitgemm_shared_cache, tmp_path):
    device_context, times = get_device_context(get_default_device()), iter([9.0, 5.0])
    problem = Shape(5, 24, 272, **PRESHUFFLED).make_problem(5)
    moe_problem = MoeShape(2, 128, 256, 2, "block", 2, **PRESHUFFLED).make_problem(2)

    def measure_calls(calls):
        assert calls[-1]().isfinite().all()
        return next(times, 1.0)

    autotune.build_candidates(device_context, [problem], 2)
    jitgemm.warm([moe_problem[3:5]], mode="moe", groups=2, **PRESHUFFLED)
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        (result,) = autotune.tune_problems(device_context, [problem], measure_calls, 2)
        (moe_result,) = autotune_moe.tune_moe_problems(device_context, [moe_problem], measure_calls, 1)
        assert result.predicted_instance != result.best_instance
        assert jitgemm.explain(5, 24, 272, **PRESHUFFLED).instance.name == result.best_instance
        assert not jitgemm.explain(5, 24, 272).tuned and not moe_result.rejected
        assert jitgemm.explain(2, 128, 256, scales="block", mode="moe", groups=2, top_k=2, **PRESHUFFLED).tuned


def test_tune_problems_times_linear_with_preshuffled_weight(jitgemm_emulator, jitgemm_shared_cache, tmp_path):
    device_context, problem = get_device_context(get_default_device()), Shape(5, 24, 272, **PRESHUFFLED).make_problem(5)

    def measure_calls(calls):
        assert calls[-1]().isfinite().all()
        return 1.0

    jitgemm.warm([(5, 24, 272)], **PRESHUFFLED)
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        (result,) = autotune.tune_problems(device_context, [problem], measure_calls, 1)
    assert result.linear_microseconds[8] == {"fused": 1.0, "separate": 1.0}
