"""`fused_moe` in explain, warm, prepare, recordings, bans, tuning and the self-test."""

import json

import pytest
import torch
from moe_helpers import check_layer, make_layer, run_layer

import jitgemm
from jitgemm import settings
from jitgemm.bench import moe as moe_benchmark
from jitgemm.cli import main
from jitgemm.deploy import autotune_moe
from jitgemm.errors import CacheMissError, DeviceError
from jitgemm.planner.moe import list_moe_kernels
from jitgemm.problem.moe import make_packed_moe_problem
from jitgemm.problem.moe_arguments import MoeGemmIntegers
from jitgemm.runtime import loader, moe_loading, self_test
from jitgemm.targets import TARGETS
from jitgemm.tensors.devices import get_device_context

QWEN3 = {"n": 768, "k": 2048, "mode": "moe", "groups": 128, "top_k": 8, "scales": "block"}


def run_command(arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(arguments)


def list_warmed_names(*shapes, target="gfx942", **options):
    return {kernel.name for kernel in jitgemm.warm(*shapes, target=target, dry_run=True, **options).kernels}


def list_moe_names(target="gfx942"):
    return {kernel.name for kernel in list_moe_kernels(target)}


@pytest.fixture
def miscompile_moe_kernel(monkeypatch):
    """Return a function that makes the named MoE GEMM kernel skip the last 16 elements of K."""

    def inject_fault(name, bind=loader.bind_launches):
        def truncate_k(launch):
            projection, n, k, *other_integers = launch.integers
            return (
                launch._replace(integers=(projection, n, k - 16, *other_integers))
                if launch.kernel.name == name
                else launch
            )

        assert MoeGemmIntegers._fields[:3] == ("projection", "n", "k")
        monkeypatch.setattr(
            loader, "bind_launches", lambda context, launches, *args: bind(context, [*map(truncate_k, launches)], *args)
        )

    return inject_fault


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, ["moe_16x256x128_unsorted", "moe_16x256x128_unsorted", "moe_combine"]),
        (4096, ["moe_route", "moe_128x256x128_gated", "moe_128x256x128", "moe_combine"]),
    ],
)
def test_explain_lists_launches_of_moe_layer(tokens, kernels):
    report = jitgemm.explain(tokens, target="sm90", **QWEN3).as_dict()
    assert [launch["kernel"] for launch in report["launches"]] == kernels


def test_explain_command_prints_moe_plan(capsys):
    run_command(
        ["explain", "16", "768", "2048", "--mode", "moe", "--groups", "128", "--top-k", "8", "--target", "gfx950"]
    )
    assert "ck_moe_16x64x256" in capsys.readouterr().out


def test_explain_requires_top_k_for_moe_layer():
    with pytest.raises(ValueError, match="needs a top_k"):
        jitgemm.explain(16, target="gfx950", **QWEN3 | {"top_k": None})


@pytest.mark.parametrize("target", TARGETS)
def test_warm_covers_moe_plans_for_every_token_count(target):
    warmed_names = list_warmed_names([(768, 2048)], mode="moe", groups=128, target=target)
    for tokens in 1, 2, 5, 16, 100, 1000, 70000:
        assert {
            launch.kernel.name for launch in jitgemm.explain(tokens, target=target, **QWEN3).launches
        } <= warmed_names
    assert warmed_names <= list_warmed_names(all_kernels=True, target=target)
    assert not list_moe_names(target) & list_warmed_names([(768, 2048)], target=target)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "unknown_moe"])
def test_warm_includes_moe_kernels_for_config_with_experts(tmp_path, model_type):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "moe_intermediate_size": 256, "num_experts": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **sizes}))
    assert list_moe_names() <= list_warmed_names(tmp_path, scales="block")


@pytest.mark.parametrize(
    ("config", "has_experts"),
    [
        ({"model_type": "ernie4_5_moe", "moe_num_experts": 64}, True),
        ({"model_type": "aria", "text_config": {"model_type": "aria_text", "moe_num_experts": 64}}, True),
        ({"model_type": "qwen3_5_moe", "text_config": {"model_type": "qwen3_5_moe_text"}}, True),
        ({"model_type": "gemma4_text", "enable_moe_block": False, "num_experts": None}, False),
    ],
)
def test_warm_detects_experts_under_other_config_keys(tmp_path, config, has_experts):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (list_moe_names() <= list_warmed_names(tmp_path)) == has_experts


def test_warm_reads_recorded_moe_layer(jitgemm_shared_cache, jitgemm_emulator, tmp_path):
    with jitgemm.configure(record=tmp_path / "shapes.csv"):
        run_layer(make_layer("cpu"))
    assert list_moe_names() <= list_warmed_names(tmp_path / "shapes.csv")


def test_fused_moe_cache_miss_names_warm_command(jitgemm_cache, jitgemm_emulator):
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match="128,256 --mode moe --groups 4"):
        run_layer(make_layer("cpu"))


def test_prepare_loads_every_moe_kernel(kernel_device):
    layer = make_layer(kernel_device, tokens=70)
    names = jitgemm.prepare(layer.w_gate_up, layer.gate_up_scale, mode="moe")
    assert set(names) == {"copy_matrices", *list_moe_names(get_device_context(layer.x.device).gpu_spec.target)}
    load_count = jitgemm.stats().loads
    check_layer(layer)
    check_layer(make_layer(kernel_device, hidden=100, inner=24))  # needs copies
    assert jitgemm.stats().loads == load_count


def test_ban_excludes_moe_kernel():
    with jitgemm.configure(ban="moe_16x256x128_unsorted"):
        assert jitgemm.explain(1, target="sm90", **QWEN3).launches[0].kernel.name == "moe_route"
    all_tiles = "ck_moe_16x64x256,ck_moe_64x128x128,ck_moe_128x128x128"
    with jitgemm.configure(ban=all_tiles), pytest.raises(jitgemm.JitGemmError, match="is banned"):
        jitgemm.explain(1, target="gfx942", **QWEN3)


def test_run_moe_self_test_rejects_incorrect_kernel(
    jitgemm_shared_cache, jitgemm_emulator, monkeypatch, miscompile_moe_kernel
):
    monkeypatch.setattr(self_test, "requires_self_test", lambda _: True)
    monkeypatch.setattr(moe_loading, "_verified_binaries", set())
    layer = make_layer("cpu")
    check_layer(layer)
    moe_loading._verified_binaries.clear()
    settings.invalidate_caches()
    miscompile_moe_kernel("ck_moe_16x64x256")
    with pytest.raises(DeviceError, match="jitgemm ban ck_moe_16x64x256"):
        run_layer(layer)


def test_tune_moe_problems_stores_fastest_correct_pair(
    jitgemm_shared_cache, jitgemm_emulator, tmp_path, miscompile_moe_kernel
):
    miscompile_moe_kernel("ck_moe_128x128x128")
    times = iter([30.0, 20.0, 10.0])  # the top-ranked pair, then the other correct tile for each projection
    problem = make_packed_moe_problem(tokens=3, experts=2, top_k=2, hidden=128, inner=64, scale_kind="row")
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        device_context = get_device_context(torch.device("cpu"))
        (result,) = autotune_moe.tune_moe_problems(device_context, [problem], lambda _: next(times), 12)
        plan = jitgemm.explain(3, 64, 128, mode="moe", groups=2, top_k=2)
    assert result.best_instances == "ck_moe_64x128x128 + ck_moe_64x128x128" != result.predicted_instances
    assert len(result.rejected) == 2
    assert plan.tuned
    assert [instance.name for instance in plan.instances] == ["ck_moe_64x128x128"] * 2


@pytest.mark.gpu
def test_tune_and_bench_commands_time_moe_layer(jitgemm_shared_cache, tmp_path, capsys):
    options = ["--shape", "2,256,1024", "--groups", "8", "--top-k", "2", "--scales", "block", "--json"]
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        run_command(["tune", "--mode", "moe", *options])
        (result,) = json.loads(capsys.readouterr().out)
        assert len(result["microseconds"]) > 1
        assert not result["rejected"]
        run_command(["bench", "moe", *options])
        (measurement,) = json.loads(capsys.readouterr().out)["measurements"]
        assert {"jitgemm", "torch bf16"} <= measurement["microseconds"].keys()


def test_prepare_moe_comparison_checks_against_unquantized_activations(jitgemm_shared_cache, jitgemm_emulator):
    problem = make_packed_moe_problem(tokens=3, experts=4, top_k=2, hidden=256, inner=128)
    arguments = moe_loading.make_random_moe_arguments(get_device_context(torch.device("cpu")), problem)
    calls, errors, skip_reasons = moe_benchmark.prepare_moe_comparison(problem, arguments, [arguments[5:7]])
    assert errors["torch bf16"] < 0.01 < errors["jitgemm"] < 0.07
    assert calls.keys() | skip_reasons.keys() == {"jitgemm", "vllm", "sglang", "vllm humming", "humming", "torch bf16"}
