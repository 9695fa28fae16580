"""Tests of a user's FP8 layer that run AMD's kernels with no GPU: `pytest examples/test_fp8_layer.py`.

jitgemm's pytest plugin provides the `jitgemm_*` fixtures; they need no import or configuration.
"""

import pytest
import torch

import jitgemm
from jitgemm.testing import assert_close, reference_gemm

N, K = 256, 128


class Projection:
    """The code under test."""

    def __init__(self):
        self.weight, self.scale = jitgemm.quantize(torch.randn(N, K))
        self.bias = torch.randn(N)

    def __call__(self, x):
        return jitgemm.linear(x, self.weight, self.scale, bias=self.bias)


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("jitgemm_emulator", ["gfx942", "gfx950"], indirect=True)
def test_projection_matches_reference(jitgemm_shared_cache, jitgemm_emulator):
    layer, x = Projection(), torch.randn(5, K).bfloat16()
    xq, x_scale = jitgemm.quantize(x)
    assert_close(layer(x), reference_gemm(xq, layer.weight, x_scale, layer.scale, layer.bias))


@pytest.fixture
def warmed_cache(jitgemm_shared_cache, jitgemm_emulator):
    """Compile the same shapes as the deployment."""
    jitgemm.warm([(8, N, K)], target=jitgemm_emulator)


def test_projection_does_not_compile_with_warmed_cache(warmed_cache, jitgemm_no_compile):
    layer = Projection()
    for row_count in (1, 8):
        assert layer(torch.randn(row_count, K).bfloat16()).shape == (row_count, N)


def test_projection_reports_warm_command_on_cache_miss(jitgemm_cache, jitgemm_emulator, jitgemm_no_compile):
    with pytest.raises(jitgemm.JitGemmError, match="jitgemm warm"):
        Projection()
