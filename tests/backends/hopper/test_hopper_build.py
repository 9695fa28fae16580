"""The Hopper kernels compile without a GPU, with no register spills and no serialized wgmma."""

import re

import pytest

from jitgemm.backends.hopper import registry, toolchain
from jitgemm.compiler import source
from jitgemm.compiler.files import LOG
from jitgemm.errors import ToolchainError
from jitgemm.planner.moe import list_moe_kernels
from jitgemm.problem.gemm import ScaleFormat

SAMPLED_NAMES = {
    "gemm_row_16x64x256s_fused",
    "gemm_row_16x64x256s",
    "gemm_block_128x64x128s",
    "gemm_block_128x256x128",
    "gemm_row_192x128x128",
}
KERNELS = [
    pytest.param(kernel, id=kernel.name, marks=() if kernel.name in SAMPLED_NAMES else pytest.mark.exhaustive)
    for scale_format in ScaleFormat
    for kernel in registry.list_kernels("sm90", scale_format)
] + [pytest.param(kernel, id=kernel.name) for kernel in list_moe_kernels("sm90")]


def test_list_kernels_returns_unique_names():
    names = [parameter.id for parameter in KERNELS]
    assert len(set(names)) == len(names)
    assert set(names) >= SAMPLED_NAMES


@pytest.mark.parametrize("kernel", KERNELS)
def test_compile_reports_no_spills_or_serialized_wgmma(kernel, tmp_path):
    compiler = toolchain.find_compiler(kernel)
    try:
        compiler.get_identity()
    except ToolchainError as error:
        pytest.skip(str(error))

    # The source is made unique, because a hit in NVRTC's cache returns the binary without the ptxas report.
    binary = compiler.compile(kernel, f"{source.render_source(kernel)}\n// {tmp_path}\n", tmp_path)

    report = (tmp_path / LOG).read_text(encoding="utf-8")
    assert kernel.name.encode() in binary
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0", "0", "0"]
    assert not re.search(r"warning|\(C75\d\d\)", report)  # C75xx: wgmma serialized, or setmaxnreg ignored
