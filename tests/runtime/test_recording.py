import subprocess
import sys

import pytest

import jitgemm
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.planner.selection import select_plan
from jitgemm.problem.gemm import make_packed_problem
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.recording import record_problem
from jitgemm.targets import list_gpu_specs

SHAPES = [
    Shape(None, 256, 512, "tensor,row", bias_dtype="float32", out_dtype="float16"),
    Shape(None, 256, 512, "block", "grouped", 8),
    Shape(None, 256, 512, "block,block", "batched", 2),
]
RECORDER_SCRIPT = """
import sys
from jitgemm.runtime.recording import record_problem
from jitgemm.problem.gemm import make_packed_problem
sys.stdin.read()
for n in range(1, 101):
    record_problem(make_packed_problem(1, n, 64))
    record_problem(make_packed_problem(1, n, int(sys.argv[1])))
"""


def test_record_problem_omits_m_and_deduplicates(tmp_path):
    with jitgemm.configure(record=tmp_path / "new directory" / "calls.csv") as settings:
        for m in (1, 77):
            for shape in SHAPES:
                record_problem(shape.make_problem(m))
    assert read_shapes(settings.record) == SHAPES
    assert len(settings.record.read_text().splitlines()) == 1 + len(SHAPES)


@pytest.mark.parametrize("x_kind", ["tensor", "row", "group", "block"])
@pytest.mark.parametrize("w_kind", ["tensor", "row", "group", "block"])
def test_record_problem_covers_any_scale_pair_at_single_block_k(jitgemm_cache, tmp_path, x_kind, w_kind):
    problem = make_packed_problem(9, 256, 128, x_kind, w_kind, mode="grouped", groups=4)
    with jitgemm.configure(record=tmp_path / "calls.csv"):
        record_problem(problem)
    warmed_kernels = jitgemm.warm(tmp_path / "calls.csv", target="gfx950", dry_run=True).kernels
    assert set(select_plan(problem, list_gpu_specs("gfx950")[0]).kernels) <= set(warmed_kernels)


def test_record_problem_is_safe_across_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls.csv"))
    k_values = ["128", "256", "384", "512"]
    recorders = [subprocess.Popen([sys.executable, "-c", RECORDER_SCRIPT, k], stdin=subprocess.PIPE) for k in k_values]
    for recorder in recorders:
        recorder.stdin.close()
    assert [recorder.wait() for recorder in recorders] == [0] * 4
    assert len(read_shapes(tmp_path / "calls.csv")) == 500
    assert len((tmp_path / "calls.csv").read_text().splitlines()) == 501


def test_record_problem_never_appends_to_other_file(tmp_path):
    shapes_path = tmp_path / "tuned.csv"
    shapes_path.write_text("M,N,K\n1,2,3\n")
    with jitgemm.configure(record=shapes_path), pytest.raises(jitgemm.JitGemmError, match="not a recording"):
        record_problem(SHAPES[0].make_problem(1))
    assert shapes_path.read_text() == "M,N,K\n1,2,3\n"


def test_record_problem_names_setting_if_path_is_unwritable(tmp_path):
    with jitgemm.configure(record=tmp_path), pytest.raises(jitgemm.JitGemmError, match="JITGEMM_RECORD"):
        record_problem(SHAPES[0].make_problem(1))
