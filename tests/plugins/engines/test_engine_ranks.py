"""Two gloo ranks with tensor and expert parallelism, which may load only the kernels of `warm --model`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_checkpoints import FORMATS, QKV_WIDTHS, make_input, write_checkpoint
from engine_environment import DEVICE, MLP_TOLERANCE, TARGET, assert_runs_on_jitgemm, import_harness

import jitgemm
from jitgemm.cache.listing import listing
from jitgemm.testing import assert_close

RANK_COUNT = 2
# The format, whether the model has experts, and whether the ranks divide the experts instead of slicing each.
CASES = [
    (format_name, is_moe, expert_parallel)
    for format_name in ("fp8-block", "compressed-row", "fp8-tensor-static")
    for is_moe, expert_parallel in ((False, False), (True, False), (True, True))
]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the ranks would need one GPU each")
def test_two_ranks_match_float64_from_warmed_cache(tmp_path):
    environment = os.environ | {"JITGEMM_ON_MISS": "error", "JITGEMM_CACHE_DIR": str(tmp_path / "kernels")}
    if TARGET:
        _copy_warmed_kernels(tmp_path)
    log_paths = [tmp_path / f"rank{rank}.log" for rank in range(RANK_COUNT)]
    processes = []
    try:
        for rank, log_path in enumerate(log_paths):
            with log_path.open("w") as log:
                command = [sys.executable, __file__, str(tmp_path), str(rank)]
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        exit_codes = [process.wait(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [path.read_text() for path in log_paths]
    assert exit_codes == [0] * RANK_COUNT, "\n".join(log[-3000:] for log in logs)
    assert [log.count("case passed") for log in logs] == [len(CASES)] * RANK_COUNT


def _copy_warmed_kernels(directory):
    """Fill a cache with only the kernels that `warm --model` lists. They come from the shared cache, to save time."""
    names = set()
    for index, (format_name, is_moe, expert_parallel) in enumerate(CASES):
        model = write_checkpoint(directory / f"warm{index}", FORMATS[format_name], is_moe).directory
        options = f"--json --target {TARGET} --tp {RANK_COUNT} --ep {RANK_COUNT if expert_parallel else 1}".split()
        report = subprocess.check_output([sys.executable, "-m", "jitgemm", "warm", "--model", model, *options])
        names |= {row["kernel"] for row in json.loads(report)["kernels"]}
    for entry in listing(TARGET):
        if entry.kernel in names:
            shutil.copytree(entry.path, directory.joinpath("kernels", *entry.path.parts[-5:]), dirs_exist_ok=True)


def _run_rank(directory, rank):
    harness = import_harness()
    harness.start_engine(directory / "store", rank, RANK_COUNT)
    for index, (format_name, is_moe, expert_parallel) in enumerate(CASES):
        reference = write_checkpoint(directory / f"rank{rank}-{index}", FORMATS[format_name], is_moe)
        x = reference.make_routed_input(9) if is_moe else make_input(9)
        with harness.load_model(reference.directory, expert_parallel) as model:
            with assert_runs_on_jitgemm(call_count=2):
                qkv, _ = model.model.layers[0].self_attn.qkv_proj(x)
                result = harness.run_mlp(model, x)
            parameters = dict(model.named_parameters())
        if is_moe:
            (w_down,) = (value for name, value in parameters.items() if name.endswith("w2_weight"))
            assert w_down.shape == ((2, 256, 256) if expert_parallel else (4, 256, 128))
        projections = reference.compute_qkv(x).split(list(QKV_WIDTHS.values()), -1)
        assert_close(qkv, torch.cat([part.chunk(RANK_COUNT, -1)[rank] for part in projections], -1), tolerance=0.003)
        assert_close(result, reference.compute_moe(x) if is_moe else reference.compute_mlp(x), tolerance=MLP_TOLERANCE)
        print("case passed", flush=True)
    assert jitgemm.stats().compiles == 0
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]))
