"""Pins the names that users type or parse, since most of them derive from Python identifiers."""

import pytest
import torch

import jitgemm

COMMAND_OPTIONS = {
    "": "--version",
    "doctor": "--json",
    "explain": "--target --scales --bias --out-dtype --mode --groups --compute-units --json",
    "warm": "--target --shapes --shape --model --tp --ep --quantizers --scales --mode --groups --dry-run --check "
    "--jobs -j --cache-dir --ban --alone --json",
    "fetch-ck": "--wheel --to --older",
    "tune": "--shapes --shape --scales --mode --groups --max-m --candidates --json",
    "ban": "",
    "unban": "",
    "cache list": "--target --json",
    "cache verify": "--json",
    "cache prune": "--older-than --max-size --json",
    "cache clear": "--preferences --json",
    "cache export": "--target --json",
    "cache import": "--json",
    "bench": "--shapes --shape --scales --mode --groups --untuned --plot --json",
    "bench compile": "--target --every-tile --json",
    "bench layers": "",
    "bench startup": "--runs --json",
    "bench emulated-host": "--target --json",
    **{f"bench {name}": "--json" for name in ("grouped", "batched", "linear", "quantize", "host", "first-call")},
}

SCALES = "Tensor? x_scale, float? x_scale_value, Tensor? w_scale, float? w_scale_value"
UPPER_BOUND = "Tensor? scale_ub, float? scale_ub_value"
# Exported programs call these by position, so an op may only gain trailing arguments with defaults.
OP_ARGUMENTS = {
    "gemm": f"Tensor x, Tensor w, {SCALES}, Tensor? bias, ScalarType out_dtype",
    "batched_gemm": f"Tensor x, Tensor w, {SCALES}, Tensor? bias, ScalarType out_dtype",
    "grouped_gemm": f"Tensor x, Tensor w, {SCALES}, Tensor group_sizes, ScalarType out_dtype",
    "quantize": f"Tensor x, Tensor? scale, float? scale_value, {UPPER_BOUND}, str per, ScalarType dtype, "
    "bool full_range",
    "linear": "Tensor x, Tensor w, Tensor? w_scale, float? w_scale_value, Tensor? bias, Tensor? x_scale, "
    f"float? x_scale_value, {UPPER_BOUND}",
}


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_cli_keeps_command_and_option_names(cli, command):
    result = cli(*command.split(), "--help")
    assert result.status == 0
    assert set(COMMAND_OPTIONS[command].split()) <= set(result.out.replace(",", " ").split())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cache_dir", "/kernels"),
        ("on_miss", "background"),
        ("emulate", "gfx950"),
        ("hipcc", "/hipcc"),
        ("ck_dir", "/ck"),
        ("record", "/shapes.csv"),
        ("ban", "ck_row_64x64x128"),
        ("compile_timeout", "12.5"),
    ],
)
def test_configure_reads_environment_variable(monkeypatch, name, value):
    monkeypatch.setenv(f"JITGEMM_{name.upper()}", value)
    with jitgemm.configure() as settings:
        assert value in str(getattr(settings, name))


def test_stats_keeps_field_names():
    assert {"compiles", "compile_seconds", "disk_hits", "loads", "plans", "cpu_calls"} <= set(jitgemm.stats()._fields)


def test_explain_and_warm_keep_json_keys(cli):
    plan = cli("explain", 16, 256, 512, "--target", "sm90", "--json").json
    expected = "m n k mode groups target compute_units kernel instance tile tuned launches workspace_bytes copies"
    assert set(plan) == {*expected.split(), "relative_costs", "fused_kernel", "weight_layout"}
    assert set(plan["launches"][0]) == {"kernel", "grid", "threads"}
    report = cli("warm", "--target", "sm90", "--quantizers", "--dry-run", "--json").json
    assert set(report) == {"cache", "complete", "kernels"}
    assert set(report["kernels"][0]) == {"target", "kernel", "status"}


def test_cache_commands_keep_json_keys(cli, make_warm_cache, tmp_path):
    transfer_keys = {"entries", "already_present", "tuned", "banned"}
    removal_keys = {"folder", "entries", "bytes", "kept"}
    with jitgemm.configure(cache_dir=make_warm_cache("sm90")):
        entry = cli("cache", "list", "--json").json[0]
        assert set(entry) == {"target", "kernel", "path", "bytes", "toolchain", "created"}
        assert set(cli("cache", "verify", "--json").json) == {"entries", "damaged"}
        assert set(cli("cache", "export", tmp_path / "bundle", "--json").json) == transfer_keys
        assert set(cli("cache", "import", tmp_path / "bundle", "--json").json) == transfer_keys
        assert set(cli("cache", "prune", "--json").json) == removal_keys
        assert set(cli("cache", "clear", "--json").json) == removal_keys


@pytest.mark.parametrize("name", OP_ARGUMENTS)
def test_custom_op_keeps_schema(name):
    jitgemm.quantize(torch.empty(1, 16, device="meta"))  # registers the ops
    schema = getattr(torch.ops.jitgemm, name).default._schema
    assert str(schema).startswith(f"jitgemm::{name}({OP_ARGUMENTS[name]}")
    assert all(argument.has_default_value() for argument in schema.arguments[OP_ARGUMENTS[name].count(",") + 1 :])
