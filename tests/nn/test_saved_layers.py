"""Layers that version 0.1 saved. The files are written by that version's code, taken from the git history."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from model_helpers import assert_same_state

import jitgemm
from jitgemm.testing import assert_close

RELEASE_COMMIT = "4b9e786"
WRITER_SCRIPT = """
import safetensors.torch, torch, jitgemm

class Grouped(torch.nn.Module):
    def forward(self, x, w, group_sizes):
        return jitgemm.grouped_gemm(x, w, 1.0, 0.5, group_sizes)

def build_model():
    return torch.nn.Sequential(jitgemm.nn.Linear(256, 256), jitgemm.nn.Linear(256, 24, bias=False))

torch.manual_seed(0)
x = torch.randn(4, 256)
model = build_model()
for layer, scales in zip(model, ("row", "block")):
    source = torch.nn.Linear(256, layer.out_features, bias=layer.bias is not None)
    layer.load_state_dict(jitgemm.nn.convert(source, scales).state_dict())
model[0].load_state_dict({"input_scale": torch.tensor(2.0**-8)}, strict=False)
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
grouped_inputs = (x.to(torch.float8_e4m3fn), torch.randn(2, 8, 256).to(torch.float8_e4m3fn), torch.tensor([1, 3]))
torch.export.save(torch.export.export(Grouped(), grouped_inputs), "grouped.pt2")
torch.save((x, model(x), grouped_inputs, Grouped()(*grouped_inputs)), "expected.pt")
for target in (None, "gfx942"):
    with jitgemm.configure(emulate=target):
        torch.save(model.to("cpu"), f"{target}.pt")
        torch.export.save(torch.export.export(model, (x,)), f"{target}.pt2")
"""


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    release_directory = tmp_path_factory.mktemp("release")
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", RELEASE_COMMIT, "jitgemm"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs commit {RELEASE_COMMIT} in the git history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(release_directory, filter="data")
    python_path = os.pathsep.join(filter(None, (str(release_directory), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": python_path, "JITGEMM_EMULATE": ""}
    subprocess.run([sys.executable, "-c", WRITER_SCRIPT], cwd=release_directory, env=environment, check=True)
    return release_directory


def assert_same_output(model, release_directory, device):
    x, expected, *_ = torch.load(release_directory / "expected.pt")
    # The second layer's input is quantized from the first one's output, whose last bits depend on the backend.
    assert_close(model(x.to(device)), expected, tolerance=0.01)


def test_load_state_dict_reads_released_safetensors(release_directory, device):
    model = torch.nn.Sequential(jitgemm.nn.Linear(256, 256), jitgemm.nn.Linear(256, 24, bias=False)).to(device)
    model.load_state_dict(safetensors.torch.load_file(release_directory / "model.safetensors"))
    assert_same_output(model, release_directory, device)


@pytest.mark.parametrize("source_target", [None, "gfx942"])
def test_torch_load_reads_released_pickle(release_directory, device, source_target):
    model = torch.load(release_directory / f"{source_target}.pt", weights_only=False).to(device)
    assert_same_state(model.state_dict(), safetensors.torch.load_file(release_directory / "model.safetensors"))
    assert_same_output(model, release_directory, device)


@pytest.mark.parametrize("target", [None, "gfx942"])
def test_export_load_reads_released_layers(release_directory, jitgemm_shared_cache, target):
    import jitgemm.nn  # registers the ops

    with jitgemm.configure(emulate=target):
        assert_same_output(torch.export.load(release_directory / f"{target}.pt2").module(), release_directory, "cpu")


def test_export_load_reads_released_grouped_gemm(release_directory):
    import jitgemm.nn  # noqa: F401  (registers the ops)

    *_, inputs, expected = torch.load(release_directory / "expected.pt")
    assert torch.equal(torch.export.load(release_directory / "grouped.pt2").module()(*inputs), expected)
