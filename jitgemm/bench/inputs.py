"""Random operands for a shape, with weight copies that exceed the GPU's caches, and the reference result."""

import time
from functools import cached_property, lru_cache
from itertools import accumulate

import torch

from jitgemm.ops.api import quantize
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.scale_kinds import parse_scale_kinds
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.self_test import make_random_group_sizes
from jitgemm.runtime.timing import get_rotation_count
from jitgemm.tensors.devices import get_default_device
from jitgemm.tensors.reference import dequantize

type QuantizedWeight = tuple[torch.Tensor, torch.Tensor]  # (w, w_scale)

_CHECKED_ROW_COUNT = 32


class BenchmarkInputs:
    def __init__(self, shape: Shape) -> None:
        assert shape.m is not None
        self.shape, self.m, self.n, self.k = shape, shape.m, shape.n, shape.k
        self.x_kind, self.w_kind = parse_scale_kinds(shape.scales)
        batch_shape = (shape.groups,) if shape.mode == "batched" else ()
        self.x_bf16 = make_random_tensor(*batch_shape, self.m, self.k, seed=0)
        self.x, self.x_scale = quantize(self.x_bf16, self.x_kind)
        self.weights = _make_weight_copies(
            () if shape.mode == "dense" else (shape.groups,), self.n, self.k, self.w_kind
        )
        self.group_sizes: list[int] = make_random_group_sizes(self.m, shape.groups).tolist()
        self.checked_rows = list_checked_rows(self.m)

    def make_device_tensor(self, values: object, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.x.device)

    @cached_property
    def expected(self) -> torch.Tensor:
        """The checked rows of the output, in float64."""
        x = dequantize(self.x, self.x_scale)[..., self.checked_rows, :].double()
        w, w_scale = self.weights[0]
        if self.shape.mode == "dense":
            return x @ dequantize(w, w_scale, torch.float64).mT
        w_scale = w_scale.expand(len(w), 1, 1) if self.w_kind == "tensor" else w_scale
        groups = list(range(len(w)))
        if self.shape.mode == "grouped":
            group_offsets = list(accumulate(self.group_sizes))
            groups = [sum(end <= row for end in group_offsets) for row in self.checked_rows]
        # One matrix at a time: all groups in float64 may not fit in memory.
        return torch.stack(
            [
                rows @ dequantize(w[group], w_scale[group], torch.float64).T
                for group, rows in zip(groups, x, strict=True)
            ]
        )


def list_checked_rows(row_count: int) -> list[int]:
    return torch.linspace(0, row_count - 1, min(row_count, _CHECKED_ROW_COUNT)).long().tolist()


def make_random_tensor(*shape: int, seed: int) -> torch.Tensor:
    device = get_default_device()
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=torch.bfloat16)


@lru_cache(maxsize=1)
def _make_weight_copies(batch_shape: tuple[int, ...], n: int, k: int, kind: ScaleKind) -> list[QuantizedWeight]:
    torch.cuda.empty_cache()  # releases the memory pools of destroyed CUDA graphs
    time.sleep(0.1)  # kernels run up to 10% slower immediately after gigabytes are freed
    w, scale = quantize(make_random_tensor(*batch_shape, n, k, seed=1), kind)
    return [(w.clone(), scale.clone()) for _ in range(get_rotation_count(w))]
