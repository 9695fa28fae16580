"""Records a running program's GEMM shapes in a file that `warm` reads."""

import fcntl
from contextlib import suppress
from pathlib import Path

from jitgemm import settings
from jitgemm.errors import JitGemmError
from jitgemm.problem.gemm import GemmProblem
from jitgemm.problem.moe import MoeProblem, Projection
from jitgemm.problem.scale_kinds import format_scale_kinds

# M is omitted, so each row applies to every M.
_HEADER = "N,K,scales,mode,groups,bias_dtype,out_dtype,weight_layout"


def record_problem(problem: GemmProblem | MoeProblem) -> None:
    """Append `problem` to the JITGEMM_RECORD file if it is absent. Multiple processes may share the file."""
    if not (path := settings.get_settings().record):
        return
    weight: tuple[object, ...]
    if isinstance(problem, MoeProblem):
        weight = (problem.inner, problem.hidden, problem.weights[0].scale.kind, "moe", problem.experts)
        dtypes = ("", problem.x_dtype)
        layouts = [problem.get_weight_layout(projection) for projection in Projection]
    else:
        weight = (problem.n, problem.k, f'"{format_scale_kinds(problem)}"', problem.mode, problem.groups)
        dtypes = (problem.bias_dtype or "", problem.out_dtype)
        layouts = [problem.w.weight_layout]
    try:
        for layout in dict.fromkeys(layouts):
            _append_row(path, ",".join(map(str, (*weight, *dtypes, layout))))
    except OSError as error:
        raise JitGemmError(f"cannot record shapes ({error}); point JITGEMM_RECORD at a writable file") from error


def _append_row(path: Path, row: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8", errors="replace") as file:
        _set_file_lock(file.fileno(), fcntl.LOCK_EX)
        try:
            file.seek(0)
            text = file.read()
            lines = text.splitlines()
            if lines and lines[0] not in (_HEADER, _HEADER.removesuffix(",weight_layout")):
                raise JitGemmError(f"{path} is not a recording of shapes; point JITGEMM_RECORD at a new file")
            if row not in lines:
                prefix = "\n" if text and not text.endswith("\n") else ""
                prefix += "" if _HEADER in lines else f"{_HEADER}\n"  # a header applies to the rows below it
                file.write(f"{prefix}{row}\n")
                file.flush()
        finally:
            _set_file_lock(file.fileno(), fcntl.LOCK_UN)  # close() would not unlock it if another thread has forked


def _set_file_lock(descriptor: int, operation: int) -> None:
    with suppress(OSError):  # without locks a row or the header may repeat, which the reader accepts
        fcntl.flock(descriptor, operation)
