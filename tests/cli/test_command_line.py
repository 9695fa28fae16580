import json
import os
import pty
import subprocess
import sys

import pytest
import typer

import jitgemm.cli
from jitgemm.backends.amd.tiles import FALLBACK_TILE
from jitgemm.cache import entries, tuning_records
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.problem import quantizers
from jitgemm.problem.shapes import Shape

WARM_COMMAND = ("warm", "--target", "sm90")
WARM_ONE_SHAPE_COMMAND = (*WARM_COMMAND, "--shape", "8,256,512")


def test_warm_compiles_missing_kernels_once(cli, make_warm_cache, caplog):
    missing_kernels = quantizers.list_kernels("sm90")[:2]
    command = (
        *WARM_ONE_SHAPE_COMMAND,
        "--cache-dir",
        make_warm_cache("sm90", [Shape(8, 256, 512)], excluded=missing_kernels),
        "--json",
    )
    missing_names = [kernel.name for kernel in missing_kernels]
    compile_count = jitgemm.stats().compiles

    dry_run_result, check_result = cli(*command, "--dry-run"), cli(*command, "--check")
    assert (dry_run_result.status, check_result.status, jitgemm.stats().compiles) == (0, 1, compile_count)
    assert missing_names == dry_run_result.list_kernels("missing") == check_result.list_kernels("missing")
    assert jitgemm.explain(8, 256, 512, target="sm90").kernel in dry_run_result.list_kernels("cached")
    assert "kernels are missing" in check_result.err

    assert cli(*command).list_kernels("compiled") == dry_run_result.list_kernels("missing")
    assert f"ready: {missing_names[0]} for sm90" in caplog.text
    assert cli(*command).list_kernels("cached") == dry_run_result.list_kernels()
    assert cli(*command, "--check").status == 0
    assert jitgemm.stats().compiles == compile_count + len(dry_run_result.list_kernels("missing"))


def test_warm_rebuilds_corrupt_entry_with_progress_bar(cli, make_warm_cache):
    cache = make_warm_cache("sm90")
    command = (*WARM_COMMAND, "--quantizers", "--cache-dir", str(cache))
    (next(entries.list_entries(cache)) / entries.BINARY).write_bytes(b"")
    assert cli(*command, "--check").status == 1

    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "JITGEMM_ON_MISS": "error"}
    subprocess.run([sys.executable, "-m", "jitgemm", *command], stderr=terminal_fd, env=environment, check=True)
    terminal_output = os.read(controller_fd, 1 << 16).decode()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "compiling 1 kernel for sm90" in terminal_output and "1/1" in terminal_output
    assert cli(*command, "--check").status == 0


def test_warm_rejects_read_only_cache_before_compiling(cli, jitgemm_cache):
    jitgemm_cache.chmod(0o555)
    compile_count = jitgemm.stats().compiles
    result = cli(*WARM_ONE_SHAPE_COMMAND)
    assert (result.status, jitgemm.stats().compiles) == (1, compile_count)
    assert "cannot be written" in result.err


def test_warm_fails_if_disk_is_full(cli, make_warm_cache, monkeypatch):
    cache = make_warm_cache("sm90", excluded=quantizers.list_kernels("sm90")[:1])

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(entries, "publish_entries", raise_disk_full)
    result = cli(*WARM_COMMAND, "--quantizers", "--cache-dir", cache)
    assert result.status == 1 and "could not be stored" in result.err


@pytest.mark.parametrize("scales", [None, "row", "block"])
def test_warm_all_option_matches_python_api(cli, jitgemm_cache, scales):
    result = cli(*WARM_COMMAND, "--all", *(("--scales", scales) if scales else ()), "--dry-run", "--json")
    assert result.json == jitgemm.warm(all_kernels=True, scales=scales, target="sm90", dry_run=True).as_dict()


def test_warm_selects_all_kernels_of_scale_format_for_unknown_model_type(cli, jitgemm_cache, tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "unreleased", "num_experts": 8, "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = ("warm", "--target", "gfx942", "--dry-run", "--json")
    assert (
        cli(*command, "--model", tmp_path).list_kernels() == cli(*command, "--all", "--scales", "block").list_kernels()
    )


def test_warm_combines_files_models_shapes_and_targets(cli, jitgemm_cache, tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K,scales\n16,2112,7168,block\n")
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sources = ("--shapes", tmp_path / "shapes.csv", "--model", tmp_path, "--tp", 2, "--shape", "1x64x64")
    result = cli(*WARM_COMMAND, "--target", "gfx942,gfx950", *sources, "--dry-run", "--json")

    weights = [(6144, 4096), (4096, 2048), (14336, 4096), (4096, 7168)]
    shapes = [Shape(16, 2112, 7168, "block"), (1, 64, 64), *weights]
    assert result.json == jitgemm.warm(shapes, target=["sm90", "gfx942", "gfx950"], dry_run=True).as_dict()
    assert {row["target"] for row in result.json["kernels"]} == {"sm90", "gfx942", "gfx950"}
    assert not list(jitgemm_cache.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (WARM_COMMAND, "no shapes to warm"),
        ((*WARM_COMMAND, "--shapes", "[bold]no[/such].csv"), "[bold]no[/such].csv"),
        ((*WARM_COMMAND, "--shape", "[/red]"), "'[/red]' is not M,N,K"),
        ((*WARM_COMMAND, "--all", "--scales", "column"), "scales is 'column'"),
        ((*WARM_ONE_SHAPE_COMMAND, "--tp", 8), "--tp"),
        ((*WARM_ONE_SHAPE_COMMAND, "--scales", "column"), "scales is 'column'"),
        ((*WARM_ONE_SHAPE_COMMAND, "--ban", "ck_row_64x64"), "no kernel or instance is called"),
        ((*WARM_COMMAND, "--quantizers", "--ban", "ck_row_64x64"), "no kernel or instance is called"),
        ((*WARM_ONE_SHAPE_COMMAND, "--mode", "sparse"), "the mode is 'sparse'"),
        (("warm", "--target", "mi300", "--shape", "64,64"), "the targets are gfx942"),
        (("explain", 0, 64, 64, "--target", "sm90"), "M must be at least 1"),
    ],
)
def test_main_reports_invalid_input_with_nonzero_status(cli, jitgemm_cache, arguments, message):
    result = cli(*arguments)
    assert result.status != 0 and message in result.err and not result.out


def test_ban_accepts_fallback_kernel(cli, jitgemm_cache):
    name = FALLBACK_TILE.get_kernel("gfx942").name  # the name that a failed self-test reports
    assert cli("ban", name).status == 0
    assert load_planner_overrides().banned == {name}


def test_cache_verify_does_not_suggest_prune_for_corrupt_bans(cli, jitgemm_cache):
    tuning_records.ban_instance("any")
    tuning_records.list_record_files(jitgemm_cache)[0].write_text("{")
    result = cli("cache", "verify")
    assert result.status == 1 and "restore the file" in result.out and "prune" not in result.out


def test_explain_prints_table_or_json(cli, jitgemm_cache):
    command = ("explain", 200, 2112, 7168, "--target", "gfx950", "--scales", "block", "--bias")
    plan = jitgemm.explain(200, 2112, 7168, target="gfx950", scales="block", bias=True)
    assert cli(*command).out == f"{plan}\n"
    assert cli(*command, "--json").json == plan.as_dict()


def test_main_prints_help_and_names_missing_argument(cli):
    def check_help(command, subcommand_path):
        result = cli(*subcommand_path, "--help")
        assert result.status == 0 and result.out.startswith(" ".join(["Usage: jitgemm", *subcommand_path]))
        for name, subcommand in getattr(command, "commands", {}).items():
            check_help(subcommand, [*subcommand_path, name])

    check_help(typer.main.get_command(jitgemm.cli._build_app()), [])
    result = cli("explain", 8, 256)
    assert result.status == 2 and "missing argument 'k'" in result.err.lower()


def test_explain_and_dry_run_do_not_import_torch(jitgemm_cache):
    for arguments in [("explain", "1", "64", "64", "--target", "gfx942"), (*WARM_ONE_SHAPE_COMMAND, "--dry-run")]:
        command = [sys.executable, "-X", "importtime", "-m", "jitgemm", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " typer" in imports
        assert " torch" not in imports


@pytest.mark.parametrize("command", [WARM_COMMAND, ("tune",), ("bench",)], ids=lambda command: command[0])
def test_grouped_mode_requires_groups_option(cli, jitgemm_cache, command):
    result = cli(*command, "--shape", "32,4096,7168", "--mode", "grouped")
    assert result.status == 1 and "needs groups" in result.err


def test_warm_reads_groups_from_shapes_file(cli, jitgemm_cache, tmp_path):
    (tmp_path / "with_groups.csv").write_text("N,K,groups\n256,512,8\n")
    (tmp_path / "without_groups.csv").write_text("N,K,mode\n256,512,grouped\n")
    assert cli(*WARM_COMMAND, "--dry-run", "--mode", "grouped", "--shapes", tmp_path / "with_groups.csv").status == 0
    assert (
        "line 2: the mode grouped needs groups"
        in cli(*WARM_COMMAND, "--dry-run", "--shapes", tmp_path / "without_groups.csv").err
    )
    with pytest.raises(ValueError, match="needs groups"):
        jitgemm.warm([(32, 4096, 7168)], mode="grouped", target="sm90", dry_run=True)
