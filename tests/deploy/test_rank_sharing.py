"""Runs ranks under torchrun over loopback, each with a separate cache."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

import jitgemm
from jitgemm.problem import quantizers

RANK_SCRIPT = """
import json, os, sys
from jitgemm.cli import main
from jitgemm.deploy import rank_sharing

def log_and_create_group(create_group=rank_sharing._create_gloo_group):
    os.write(1, b"[Gloo] Rank is connected\\n")
    return create_group()

rank_sharing._create_gloo_group = log_and_create_group
main(json.loads(sys.argv[1])[int(os.environ["RANK"])])
"""


def run_torchrun(commands):
    """Runs one `jitgemm` command on each rank."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(commands)}", *rendezvous]
    program = ["--no-python", sys.executable, "-c", RANK_SCRIPT, json.dumps(commands, default=str)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*launcher, *program], env=environment, capture_output=True, text=True, timeout=600)


def test_warm_compiles_each_kernel_on_one_rank_and_fills_all_caches(tmp_path, make_warm_cache):
    cached_kernel, *missing_kernels = quantizers.list_kernels("sm90")
    caches = [*(tmp_path / f"rank{rank}" for rank in range(3)), make_warm_cache("sm90", excluded=missing_kernels)]
    process = run_torchrun(
        [["warm", "--target=sm90", "--quantizers", "--json", "--cache-dir", cache] for cache in caches]
    )
    assert process.returncode == 0, process.stderr

    reports = [json.loads(line)["kernels"] for line in process.stdout.splitlines()]
    compiled = [[row["kernel"] for row in report if row["status"] == "compiled"] for report in reports]
    kernel_names = {row["kernel"] for row in reports[0]}
    assert Counter(name for names in compiled for name in names) == Counter(kernel_names - {cached_kernel.name})
    assert len(compiled) == 4 and all(compiled)
    for cache in caches:
        with jitgemm.configure(cache_dir=cache):
            assert not jitgemm.warm([], target="sm90", dry_run=True).missing


@pytest.mark.exhaustive
def test_warm_supports_different_kernels_per_rank(cli, make_warm_cache):
    commands = [
        ["warm", "--target=sm90", "--shape=8,256,512", "--scales", scales, "--cache-dir", make_warm_cache("sm90")]
        for scales in ("row", "block")
    ]
    process = run_torchrun(commands)
    assert process.returncode == 0, process.stderr
    assert [cli(*command, "--check").status for command in commands] == [0, 0]


@pytest.mark.exhaustive
def test_warm_propagates_error_of_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_HIPCC", str(tmp_path / "absent"))
    process = run_torchrun(
        [["warm", "--target=gfx942", "--quantizers", "--cache-dir", tmp_path / name] for name in "ab"]
    )
    assert process.returncode != 0
    assert "jitgemm: on rank 0: JITGEMM_HIPCC is" in process.stderr
