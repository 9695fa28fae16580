"""The entry points and the compatibility checks, with no engine or with an incompatible one."""

import abc
import os
import subprocess
import sys
from importlib import metadata
from typing import override

import pytest
import torch

from jitgemm import plugins
from jitgemm.deploy import diagnostics
from jitgemm.plugins import compatibility, support
from jitgemm.plugins.compatibility import ENGINES
from jitgemm.plugins.report import describe_layers

CALL_ENTRY_POINT = """
import sys, tomllib, pkgutil
entry_points = tomllib.load(open("pyproject.toml", "rb"))["project"]["entry-points"]
try:
    pkgutil.resolve_name(entry_points[sys.argv[1]]["jitgemm"])()
except Exception as error:
    print("raised", error)
print(*sorted(name for name in sys.modules if name.startswith(("jitgemm", "torch", "vllm", "sglang"))))
"""


@pytest.fixture(params=ENGINES)
def incompatible_engine(request, tmp_path, monkeypatch):
    """The name of an installed engine that has jitgemm's entry point and none of the plugin's interfaces."""
    name = request.param
    (tmp_path / f"{name}.py").touch()
    (distribution := tmp_path / f"{name}-99.0.dist-info").mkdir()
    (distribution / "METADATA").write_text(f"Name: {name}\nVersion: 99.0\n")
    (distribution / "entry_points.txt").write_text(f"[{ENGINES[name].entry_point_group}]\njitgemm = jitgemm:plugins\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv(ENGINES[name].allowlist_variable, raising=False)
    return name


def _call_entry_point(request, engine_name):
    command = [sys.executable, "-c", CALL_ENTRY_POINT, ENGINES[engine_name].entry_point_group]
    return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)


def _get_engine_check(engine_name):
    return next(check for check in diagnostics.check_engines() if check.part == ENGINES[engine_name].title)


def test_entry_point_imports_nothing_when_disabled(request, incompatible_engine, monkeypatch):
    monkeypatch.delenv("JITGEMM_ENGINE_PLUGIN", raising=False)
    assert _call_entry_point(request, incompatible_engine).stdout == "jitgemm jitgemm.plugins\n"


def test_entry_point_stops_incompatible_engine(request, incompatible_engine, monkeypatch):
    monkeypatch.setenv("JITGEMM_ENGINE_PLUGIN", "1")
    result = _call_entry_point(request, incompatible_engine)
    # vLLM propagates an Exception. SGLang catches it as CALL_ENTRY_POINT does, so its entry point must exit.
    assert result.returncode == (incompatible_engine == "sglang")
    message = result.stderr if result.returncode else result.stdout
    assert "99.0 is incompatible with jitgemm's plugin" in message
    assert f"Install {incompatible_engine}=={ENGINES[incompatible_engine].tested_version}" in message


@pytest.mark.parametrize(("value", "expected"), [("", False), ("0", False), ("1", True), (" True ", True)])
def test_is_enabled_parses_variable(monkeypatch, value, expected):
    monkeypatch.setenv("JITGEMM_ENGINE_PLUGIN", value)
    assert plugins.is_enabled() is expected


def test_is_enabled_rejects_unknown_value(monkeypatch):
    monkeypatch.setenv("JITGEMM_ENGINE_PLUGIN", "vllm")
    with pytest.raises(ValueError, match="JITGEMM_ENGINE_PLUGIN is 'vllm'; use 1 or 0"):
        plugins.is_enabled()


def test_check_engines_reports_incompatible_engine(incompatible_engine, monkeypatch):
    monkeypatch.setenv("JITGEMM_ENGINE_PLUGIN", "1")
    check = _get_engine_check(incompatible_engine)
    assert check.status == "problem"
    assert "99.0 is incompatible with jitgemm's plugin" in check.detail


@pytest.mark.parametrize(("value", "status"), [("0", "note"), ("1", "problem")])
def test_check_engines_reports_allowlist_without_jitgemm(incompatible_engine, monkeypatch, value, status):
    monkeypatch.setenv("JITGEMM_ENGINE_PLUGIN", value)
    monkeypatch.setenv(ENGINES[incompatible_engine].allowlist_variable, "other")
    check = _get_engine_check(incompatible_engine)
    assert check.status == status
    assert "skips the plugin; add jitgemm" in check.detail


def test_check_engines_reports_missing_entry_point(incompatible_engine, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **_: ())
    assert "install jitgemm into this environment" in _get_engine_check(incompatible_engine).detail


class EngineKernel(abc.ABC):
    @abc.abstractmethod
    def select_tile(self): ...

    def apply(self, x, zero_point):
        raise NotImplementedError


def test_find_invalid_overrides_lists_each_difference():
    class AdapterKernel(EngineKernel):
        @override
        def apply(self, x): ...

        @staticmethod
        @override
        def removed_hook(): ...

        def load_kernels(self): ...

    abstract, changed, removed = compatibility.find_invalid_overrides(AdapterKernel)
    assert abstract == "EngineKernel has the new abstract method select_tile"
    assert changed.endswith("EngineKernel.apply takes (self, x, zero_point), not (self, x)")
    assert "EngineKernel.removed_hook cannot be imported" in removed


def test_find_missing_members_lists_absent_fields():
    members = {"jitgemm.deploy.diagnostics:CheckResult": "status severity"}
    assert list(compatibility.find_missing_members(members)) == [f"{next(iter(members))} has no severity"]


def test_describe_layers_groups_names_by_reason():
    def make_block():
        layers = {name: torch.nn.Linear(1, 1).to(torch.float8_e4m3fn) for name in ("fc1", "fc2")}
        return torch.nn.ModuleDict(layers | {"router": torch.nn.Linear(1, 1)})

    model = torch.nn.Sequential(make_block(), make_block())
    description = describe_layers(model, lambda layer: "it is too wide" if layer is model[1]["fc2"] else None)
    assert description == (
        "jitgemm runs 3 of 4 FP8 layers: *.fc1 (2), *.fc2 (1). The engine runs *.fc2 (1): it is too wide"
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((torch.float32, 8, 2, 256, 256, False), "the activations are torch.float32, not bf16 or fp16"),
        ((torch.bfloat16, 8, 2, 256, 192, True), "a rank's intermediate size 192 is not a multiple of 128"),
        (
            (torch.bfloat16, 2048, 2, 256, 256, False),
            "the local expert count is 2,048, above fused_moe's limit of 1,024",
        ),
        ((torch.bfloat16, 8, 2, 256, 192, False), None),
    ],
)
def test_find_experts_reason_names_limit(arguments, expected):
    assert support.find_experts_reason(*arguments) == expected


def test_find_device_reason_names_unsupported_device():
    assert "does not run on 'xpu'" in support.find_device_reason(torch.device("xpu"))
