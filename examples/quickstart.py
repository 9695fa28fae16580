"""Run one FP8 GEMM twice, cold and warm, on the GPU or, without one, on an emulated MI300X."""

import time

import torch

import jitgemm
from jitgemm.testing import assert_close, reference_gemm

if torch.cuda.is_available():
    device, (m, n, k) = "cuda", (16, 4096, 4096)
else:
    device, (m, n, k) = "cpu", (16, 64, 528)
    jitgemm.configure(emulate="gfx942")
    print("No GPU found: the gfx942 kernel binaries run on the emulator.\n")

print(jitgemm.explain(m, n, k), end="\n\n")

torch.manual_seed(0)
wq, w_scale = jitgemm.quantize(torch.randn(n, k, dtype=torch.bfloat16, device=device))
xq, x_scale = jitgemm.quantize(torch.randn(m, k, dtype=torch.bfloat16, device=device))

for ordinal in ("first", "second"):
    stats_before, start_time = jitgemm.stats(), time.perf_counter()
    y = jitgemm.gemm(xq, wq, x_scale, w_scale)
    elapsed_seconds, stats_after = time.perf_counter() - start_time, jitgemm.stats()
    if stats_after.compiles > stats_before.compiles:
        cache_outcome = "compiled the kernel"
    else:
        cache_outcome = (
            "hit the disk cache" if stats_after.disk_hits > stats_before.disk_hits else "hit the in-memory cache"
        )
    print(f"The {ordinal} call {cache_outcome} and took {elapsed_seconds:.3g} s.")

expected = reference_gemm(xq, wq, x_scale, w_scale)
max_row_error = ((y - expected).norm(dim=1) / expected.norm(dim=1)).max()
print(f"Maximum relative row error against float64: {max_row_error:.4f}; bf16 rounding accounts for about 0.002.")
print(jitgemm.stats())
assert_close(y, expected)
