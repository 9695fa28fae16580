import json
import os
from typing import NamedTuple

import pytest

import jitgemm
from jitgemm.cli import main
from jitgemm.deploy.required_kernels import list_required_kernels
from jitgemm.jit import binaries


class Outcome(NamedTuple):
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

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def stocked_cache(jitgemm_shared_cache, tmp_path_factory):
    """Makes a cache that holds just the quantisers and what some shapes need, without compiling them anew."""

    def make(target, shapes=(), leaving_out=()):
        kernels = [kernel for kernel in list_required_kernels(shapes, target) if kernel not in leaving_out]
        with jitgemm.configure(cache_dir=os.environ["JITGEMM_CACHE_DIR"]):
            binaries.compile_kernels(kernels)
            bundles = [binaries.export_entry(kernel) for kernel in kernels]
        folder = tmp_path_factory.mktemp("cache")
        with jitgemm.configure(cache_dir=folder):
            for bundle in bundles:
                binaries.import_entry(bundle)
        return folder

    return make
