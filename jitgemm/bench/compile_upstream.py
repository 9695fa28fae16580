"""Launches upstream CK's kernel for a tile on the emulator, with the arguments that CK's invoker would pass."""

import re
import struct

import torch

from jitgemm import emulator
from jitgemm.backends.amd.tiles import Tile
from jitgemm.emulator.code_object import read_kernel_metadata
from jitgemm.errors import ToolchainError
from jitgemm.jit import binaries
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.tensors.preshuffle import PreshuffledWeight
from jitgemm.tensors.validation import Operands

_K1 = 16  # elements per vector load, as in kernel_src/amd/upstream.h
# The mangled template arguments HasMainKBlockLoop = true and InMemoryDataOperationEnum::Set.
_KERNEL_NAME_PATTERN = re.compile(r"kernel_gemm_xdl_cshuffle_v3.*Lb1ELNS_25InMemoryDataOperationEnumE0E")
_EVEN_TAIL = "TailNumberE1E"  # a preshuffled pipeline has one kernel for each parity of the K tile count
# `GridwiseGemm::Argument`: a vtable and a workspace pointer that the device never reads, the int32 fields of `Problem`,
# the tensor pointers and the element-wise operations. The pad bytes after those are empty members or alignment.
_ROW_ARGUMENT = struct.Struct("<16x 5i 2i 10i 4x 5Q 8x")
_BLOCK_ARGUMENT = struct.Struct("<16x 5i 4x 10i 2Q 8x 3Q 8x")


def run_upstream_kernel(tile: Tile, kernel: KernelSpec, operands: Operands) -> torch.Tensor:
    """Return the bf16 result. `operands` are contiguous CPU tensors whose M, N and K are multiples of `tile`'s."""
    tensors = [torch.as_tensor(value) for value in (operands.x, operands.w, operands.x_scale, operands.w_scale)]
    if isinstance(operands.w, PreshuffledWeight):  # these kernels read x's group scales in column-major order
        tensors[1:3] = operands.w.blocks, tensors[2].T.contiguous()
    (m, k), n = operands.x.shape, len(operands.w)
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16)
    x, w, x_scale, w_scale = (tensor.data_ptr() for tensor in tensors)
    sizes = (m, n, k, k, k)  # M, N, K, StrideA, StrideB
    # StrideC, KBatch, MPadded, NPadded, KRead, KPadded, AK0, BK0, MBlock, NBlock
    derived_fields = (n, 1, m, n, k, k, k // _K1, k // _K1, m // tile.m, n // tile.n)
    values: tuple[int, ...]
    if tile.family == "ck_block":
        layout, values = _BLOCK_ARGUMENT, (*sizes, *derived_fields, x, w, out.data_ptr(), x_scale, w_scale)
    else:  # zero strides broadcast each scale vector over the output
        layout, values = _ROW_ARGUMENT, (*sizes, 0, 0, *derived_fields, x, w, w_scale, x_scale, out.data_ptr())

    binary = binaries.get_or_compile_binary(kernel)
    kernel = kernel._replace(name=_find_kernel_name(binary, layout.size, _EVEN_TAIL if tile.is_preshuffled else ""))
    config = LaunchConfig(kernel, (m // tile.m * (n // tile.n), 1, 1), tile.threads, ())
    driver = emulator.runtime(kernel.target)
    launch_kernel = driver.bind(driver.load(binary, kernel), config, layout)
    with emulator.memory([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], [(out.data_ptr(), out.nbytes)]):
        launch_kernel(0, values)
    return out


def _find_kernel_name(binary: bytes, argument_bytes: int, tail: str) -> str:
    for kernel in read_kernel_metadata(binary):
        # CK also instantiates wave32 kernels, which are empty on these targets and allocate no LDS.
        is_match = _KERNEL_NAME_PATTERN.search(kernel[".name"]) and kernel[".group_segment_fixed_size"]
        if is_match and tail in kernel[".name"] and kernel[".args"][0][".size"] == argument_bytes:
            return kernel[".name"]
    raise ToolchainError(
        f"this CK's device operation has no GEMM kernel with the expected {argument_bytes}-byte argument; "
        "run `jitgemm fetch-ck` and leave JITGEMM_CK_DIR unset"
    )
