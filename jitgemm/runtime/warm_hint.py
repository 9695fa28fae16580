"""The `jitgemm warm` command that a cache miss error suggests."""

import os
import shlex

from jitgemm import settings
from jitgemm.problem.gemm import GemmProblem
from jitgemm.problem.moe import MoeProblem
from jitgemm.problem.scale_kinds import format_scale_kinds


def format_warm_command(problem: GemmProblem | MoeProblem | None, target: str) -> str:
    """Return the command that warms `problem`'s weight for every M, or the quantizers if `problem` is None.

    It includes the settings that affect the kernels, because the user's shell does not have them.
    """
    arguments = ["jitgemm", "warm", "--target", target]
    if problem is None:
        arguments.append("--quantizers")
    elif isinstance(problem, MoeProblem):
        arguments += ["--shape", f"{problem.inner},{problem.hidden}", "--mode", "moe", "--groups", str(problem.experts)]
    else:
        arguments += ["--shape", f"{problem.n},{problem.k}", "--scales", format_scale_kinds(problem)]
        if problem.mode != "dense":
            arguments += ["--mode", problem.mode, "--groups", str(problem.groups)]
    if isinstance(problem, MoeProblem):
        layouts = {weights.layout.weight_layout for weights in problem.weights}
    else:
        layouts = {problem.w.weight_layout if problem else "plain"}
    if layouts != {"plain"}:
        arguments += ["--weight-layout", ",".join(sorted(layouts))]
    current_settings = settings.get_settings()
    if current_settings.batch_invariant:
        arguments = ["env", "JITGEMM_BATCH_INVARIANT=1", *arguments]
    if current_settings.ban:
        arguments += ["--ban", ",".join(current_settings.ban)]
    return shlex.join([*arguments, "--cache-dir", os.pathsep.join(map(str, current_settings.cache_dir))])
