"""Random operands and a GEMM check that shares no code with the library's reference implementation."""

import math

import torch

import jitgemm
from jitgemm.testing import assert_close

GUARD_ELEMENTS = 64  # elements on each side of the output
GUARD_VALUE = 12288.0  # exact in every output dtype


class Operand:
    """A random FP8 matrix or batch `q` with distinct scales. `dequantized` is its value in float64."""

    def __init__(self, shape, scale_kind, device, seed):
        generator = torch.Generator(device).manual_seed(seed)
        *batch_shape, row_count, k = shape
        self.q = torch.randn(shape, generator=generator, device=device).to(jitgemm.fp8_dtype(device))
        region_height = {"row": 1, "group": 1, "block": 128}.get(scale_kind, max(row_count, 1))
        region_width = 128 if scale_kind in ("group", "block") else max(k, 1)
        scale_height = math.ceil(row_count / region_height) if scale_kind in ("row", "group", "block") else 1
        scale_width = math.ceil(k / region_width) if scale_kind in ("group", "block") else 1
        batch_shape = batch_shape if scale_kind != "float" else []
        scale = torch.rand(*batch_shape, scale_height, scale_width, generator=generator, device=device) + 0.25
        self._scale_indices = (
            torch.arange(row_count, device=device)[:, None] // region_height,
            torch.arange(k, device=device) // region_width,
        )
        self._scale = scale
        self.scale = scale.item() if scale_kind == "float" else scale

    @property
    def dequantized(self):
        return self.dequantize_rows(slice(None))

    def dequantize_rows(self, rows):
        scale_rows, scale_columns = self._scale_indices
        return self.q[..., rows, :].double() * self._scale.double()[..., scale_rows[rows], scale_columns]


def make_operands(device, m, n, k, x_kind="row", w_kind="row"):
    return Operand((m, k), x_kind, device, seed=1), Operand((n, k), w_kind, device, seed=2)


def compute_grouped_reference(x, w, group_sizes):
    x, w = x.dequantized, w.dequantized
    result, start = x.new_zeros(len(x), w.shape[1]), 0
    for size, weight in zip(group_sizes, w, strict=True):
        if size > 0:
            end = min(len(x), start + size)
            result[start:end], start = x[start:end] @ weight.T, end
    return result


def make_guarded_output(shape, device, dtype=torch.bfloat16):
    """Return a NaN-filled output and a function that asserts that the guard elements around it are unchanged."""
    buffer = torch.full((math.prod(shape) + 2 * GUARD_ELEMENTS,), GUARD_VALUE, dtype=dtype, device=device)
    out = buffer[GUARD_ELEMENTS:-GUARD_ELEMENTS].fill_(torch.nan).view(shape)

    def assert_guards_intact():
        assert (buffer[:GUARD_ELEMENTS] == GUARD_VALUE).all() and (buffer[-GUARD_ELEMENTS:] == GUARD_VALUE).all()

    return out, assert_guards_intact


def check_gemm(device, m, n, k, x_kind="row", w_kind="row", bias=None, dtype=torch.bfloat16, layouts=None):
    """Compare `gemm` with a float64 reference and check for out-of-bounds writes.

    `bias` is the bias dtype, or None. `layouts` maps argument names to functions that change the memory layout.
    """
    x, w = make_operands(device, m, n, k, x_kind, w_kind)
    out, assert_guards_intact = make_guarded_output((m, n), device, dtype)
    expected = x.dequantized @ w.dequantized.T
    if bias is not None:
        bias = (torch.linspace(-1, 1, n, device=device) * math.sqrt(k + 1)).to(bias)
        expected += bias.double()
    arguments = {"x": x.q, "w": w.q, "x_scale": x.scale, "w_scale": w.scale, "bias": bias, "out": out}
    arguments |= {name: apply_layout(arguments[name]) for name, apply_layout in (layouts or {}).items()}

    assert jitgemm.gemm(**arguments) is arguments["out"]
    assert_close(arguments["out"], expected)
    assert_guards_intact()
    storage = arguments["out"].untyped_storage()
    if storage.data_ptr() != out.untyped_storage().data_ptr():  # `layouts` reallocated out; any padding must stay NaN
        assert (~out.new_empty(0).set_(storage).isnan()).sum() == m * n


def embed_in_nans(before=0, after=0, offset=0, step=1):
    """Return a function that copies a tensor into a view of a NaN-filled buffer.

    `before` and `after` pad each row, `offset` shifts the storage offset and `step` is the column stride, in elements.
    """

    def embed_tensor(tensor):
        *leading_shape, column_count = tensor.shape
        shape = (*leading_shape, before + column_count * step + after)
        buffer = torch.full((offset + math.prod(shape),), torch.nan, device=tensor.device).to(tensor.dtype)
        return buffer[offset:].view(shape)[..., before : before + column_count * step : step].copy_(tensor)

    return embed_tensor


def to_column_major(tensor):
    return tensor.mT.contiguous().mT
