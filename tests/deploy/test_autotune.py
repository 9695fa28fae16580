"""Tuning results and bans change the instance that every entry point selects."""

import pytest
import torch
from gemm_helpers import check_gemm

import jitgemm
from jitgemm import backends
from jitgemm.cache import bundles
from jitgemm.deploy import autotune
from jitgemm.errors import DeviceError
from jitgemm.problem.gemm import ScaleFormat, make_packed_problem
from jitgemm.tensors.devices import get_device_context

SHAPE = (5, 24, 272)


@pytest.fixture
def tuning_context(kernel_device, jitgemm_shared_cache, tmp_path):
    """A device context that reads the shared kernel cache and writes tuning records to a private directory."""
    device_context = get_device_context(kernel_device)
    autotune.build_candidates(device_context, [make_packed_problem(*SHAPE)], 2)
    with jitgemm.configure(cache_dir=[tmp_path / "private", jitgemm_shared_cache]):
        yield device_context


def tune_with_times(device_context, *times):
    remaining_times = iter(times)
    [result] = autotune.tune_problems(
        device_context, [make_packed_problem(*SHAPE)], lambda calls: next(remaining_times, 1.0), max_candidates=2
    )
    return result


def test_tune_problems_result_applies_to_gemm_warm_and_bundles(tuning_context, tmp_path):
    predicted_instance = jitgemm.explain(*SHAPE).instance.name
    result = tune_with_times(tuning_context, 9.0, 5.0)
    plan = jitgemm.explain(*SHAPE)
    assert (
        result.predicted_instance == predicted_instance != result.best_instance == plan.instance.name
        and "tune" in str(plan)
    )
    assert plan.kernels[0] in jitgemm.warm([SHAPE], dry_run=True).kernels
    check_gemm(tuning_context.device, *SHAPE)

    bundles.export_bundle(tmp_path / "bundle", plan.gpu_spec.target)
    with jitgemm.configure(cache_dir=tmp_path / "other_cache"):
        assert jitgemm.explain(*SHAPE).instance.name == predicted_instance
        bundles.import_bundle(tmp_path / "bundle")
        assert jitgemm.explain(*SHAPE).instance.name == result.best_instance


@pytest.mark.parametrize("mode", ["grouped", "batched"])
def test_tune_problems_keys_by_mode_and_uses_uneven_groups(tuning_context, mode):
    times, group_sizes = iter([9.0, 5.0]), []

    def measure_calls(calls):
        group_sizes.append(calls[0].args[-1])
        return next(times)

    [result] = autotune.tune_problems(
        tuning_context, [make_packed_problem(40, 24, 272, mode=mode, groups=4)], measure_calls, max_candidates=2
    )
    assert (
        jitgemm.explain(40, 24, 272, mode=mode, groups=4).instance.name
        == result.best_instance
        != result.predicted_instance
    )
    assert not jitgemm.explain(40, 24, 272).tuned and f"{mode} by 4" in str(result)
    if mode == "grouped":
        assert group_sizes[0].sum() == 40 and group_sizes[0].max() > 11


def test_tune_problems_ignores_speedup_below_threshold(tuning_context):
    result = tune_with_times(tuning_context, 5.01, 5.0)
    assert result.best_instance == result.predicted_instance


def test_tune_problems_rejects_incorrect_candidate(tuning_context, miscompile):
    top_plan = jitgemm.explain(*SHAPE)
    miscompile(lambda launch: launch == top_plan.launches[0])
    result = tune_with_times(tuning_context, 5.0, 9.0)
    assert list(result.rejected) == [top_plan.instance.name] != [result.best_instance]
    assert f"rejected {top_plan.instance.name}" in str(result)


def test_tune_problems_stores_nothing_if_all_candidates_are_incorrect(tuning_context, miscompile):
    miscompile(lambda launch: True)
    with pytest.raises(DeviceError, match="every candidate"):
        tune_with_times(tuning_context)
    assert not jitgemm.explain(*SHAPE).tuned


def test_ban_overrides_tuning_result_until_unban(cli, tuning_context):
    best_instance = tune_with_times(tuning_context, 9.0, 5.0).best_instance
    assert cli("ban", best_instance).status == 0
    assert jitgemm.explain(*SHAPE).instance.name != best_instance
    check_gemm(tuning_context.device, *SHAPE)
    assert cli("unban", best_instance).status == 0
    assert jitgemm.explain(*SHAPE).instance.name == best_instance


@pytest.mark.parametrize("target", ["gfx942", "sm90"])
def test_explain_skips_banned_kernels_and_raises_if_all_are_banned(jitgemm_cache, target):
    banned = []
    with pytest.raises(jitgemm.JitGemmError, match="is banned"):
        for _ in range(100):
            with jitgemm.configure(ban=banned):
                kernel = jitgemm.explain(4, 512, 8192, target=target).kernel
            assert kernel not in banned
            banned.append(kernel)


@pytest.mark.parametrize("target", ["gfx942", "sm90"])
def test_explain_selects_every_kernel_before_raising(jitgemm_cache, target):
    banned, unused = [], {kernel.name for kernel in backends.get_registry(target).list_kernels(target, ScaleFormat.ROW)}
    while any("_row_" in name and "fused" not in name for name in unused):
        with jitgemm.configure(ban=banned):
            banned.append(jitgemm.explain(100, 64, 2048, mode="grouped", groups=8, target=target).kernel)
        unused.remove(banned[-1])
    assert len(banned) > 5


def test_ban_rejects_unknown_name_and_suggests_nearest(cli, jitgemm_cache):
    kernel = jitgemm.explain(*SHAPE, target="gfx942").kernel
    result = cli("ban", kernel + "z")
    assert result.status == 1 and f"Did you mean {kernel}?" in result.err
    assert cli("unban", kernel).status == 1


def test_gemm_rejects_unknown_name_in_ban_setting(kernel_device):
    with jitgemm.configure(ban="128x256x127"), pytest.raises(ValueError, match="Did you mean 128x256x128"):
        check_gemm(kernel_device, *SHAPE)


def test_tune_rejects_emulator(cli, jitgemm_emulator, jitgemm_cache):
    result = cli("tune", "--shape", "16,64,256")
    assert result.status == 1 and "needs a GPU" in result.err


@pytest.mark.gpu
@pytest.mark.parametrize("scales", ["row", "block"])
def test_tune_stores_fastest_candidate_on_gpu(cli, jitgemm_shared_cache, tmp_path, scales):
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        command_result = cli("tune", "--shape", "200,1152,3584", "--scales", scales, "--candidates", "6", "--json")
        assert command_result.status == 0
        [result] = command_result.json
        times = result["microseconds"]
        assert len(times) > 1 and not result["rejected"]
        assert times[result["winner"]] <= autotune.MIN_SPEEDUP * min(times.values())
        assert jitgemm.explain(200, 1152, 3584, scales=scales).instance.name == result["winner"]
        check_gemm(torch.device("cuda"), 200, 1152, 3584, *(("row", "row") if scales == "row" else ("group", "block")))
