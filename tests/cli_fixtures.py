"""Fixtures for tests of the `jitgemm` command. Each conftest.py imports those that its directory uses."""

import json
import os
from typing import NamedTuple

import pytest

import jitgemm
from jitgemm.cli import main
from jitgemm.deploy.required_kernels import list_required_kernels
from jitgemm.jit import binaries


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def list_kernels(self, status=None):
        return [row["kernel"] for row in self.json["kernels"] if status in (None, row["status"])]


@pytest.fixture
def cli(capsys):
    """Runs the `jitgemm` command in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def make_warm_cache(jitgemm_shared_cache, tmp_path_factory):
    """Creates a cache with only the quantizers and the kernels for `shapes`, copied from the shared cache."""

    def create_cache(target, shapes=(), excluded=()):
        kernels = [kernel for kernel in list_required_kernels(shapes, target) if kernel not in excluded]
        with jitgemm.configure(cache_dir=os.environ["JITGEMM_CACHE_DIR"]):
            binaries.compile_kernels(kernels)
            bundles = [binaries.export_entry(kernel) for kernel in kernels]
        cache_directory = tmp_path_factory.mktemp("cache")
        with jitgemm.configure(cache_dir=cache_directory):
            for bundle in bundles:
                binaries.import_entry(bundle)
        return cache_directory

    return create_cache
