"""Tests the package installed outside the checkout. pip downloads the build backend."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from jitgemm import settings
from jitgemm.backends.amd import discovery

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("package_source", ["wheel", "git"])
def test_installed_package_runs_quickstart(package_source, jitgemm_cache, tmp_path):
    pip, root = (sys.executable, "-m", "pip"), tmp_path / "our venv (new)"
    if package_source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY_ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (REPOSITORY_ROOT / ".git").exists():
        package = f"git+{REPOSITORY_ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv.create(root, symlinks=True)
    python = root / "bin/python"
    run_command(*pip, "--python", python, "install", "--no-deps", package)
    # A directory listed in a .pth file is searched, but its own .pth files, such as the editable install, are not read.
    [site_packages] = root.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(
        "".join(f"{path}\n" for path in sys.path if path.endswith("-packages"))
    )

    hipcc = discovery.find_hipcc(settings.get_settings().hipcc)
    tool_variables = {
        "JITGEMM_HIPCC": str(hipcc),
        "JITGEMM_CK_DIR": str(discovery.find_ck(settings.get_settings().ck_dir, hipcc)),
    }
    run_options = {"cwd": tmp_path, "env": os.environ | tool_variables | {"PATH": os.defpath, "PYTHONPATH": ""}}
    template_directory = run_command(
        python, "-c", "from jitgemm.compiler import source; print(source.KERNEL_SRC)", **run_options
    )
    assert template_directory == f"{site_packages}/jitgemm/kernel_src\n"
    assert "The first call compiled the kernel" in run_command(
        python, REPOSITORY_ROOT / "examples/quickstart.py", **run_options
    )
    assert "no corrupt files" in run_command(root / "bin/jitgemm", "cache", "verify", **run_options)
