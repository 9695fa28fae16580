"""Executes the notebook, the deployment script and the example test file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jitgemm.problem.shapes import Shape

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_python(*arguments, **environment):
    process = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_notebook_renders_tables(jitgemm_shared_cache, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbclient.execute(nbformat.read(EXAMPLES / "notebook.ipynb", 4), cwd=str(tmp_path), timeout=600)
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("<table" in data.get("text/html", "") for data in outputs) == 3
    assert any("cpu_calls=0" in data.get("text/plain", "") for data in outputs)


def test_deploy_example_builds_and_serves_bundle(make_warm_cache, tmp_path):
    script, bundle = EXAMPLES / "deploy.py", tmp_path / "kernels.bundle"
    run_python(script, "build", bundle, JITGEMM_CACHE_DIR=str(make_warm_cache("gfx942", [Shape(8, 256, 128)])))
    no_toolchain_environment = {"JITGEMM_HIPCC": "/absent", "JITGEMM_CK_DIR": "/absent", "CUDA_VISIBLE_DEVICES": ""}
    output = run_python(script, "serve", bundle, JITGEMM_EMULATE="gfx942", **no_toolchain_environment)
    assert re.search(r"[1-9] kernels from the bundle, 0 compiled", output)
    errors = [float(percent) for percent in re.findall(r"([\d.]+)% from bf16", output)]
    assert len(errors) == 2 and max(errors) < 8


def test_example_test_file_passes(jitgemm_shared_cache):
    assert "4 passed" in run_python("-m", "pytest", "-pno:cacheprovider", EXAMPLES / "test_fp8_layer.py")
