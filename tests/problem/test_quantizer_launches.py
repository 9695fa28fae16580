"""The quantizer's launch configurations, tested without a compiler."""

import math

import pytest

from jitgemm.problem import quantizers
from jitgemm.problem.gemm import Layout
from jitgemm.targets import TARGETS


def make_problem(groups, rows, k, layout, per):
    return quantizers.QuantizeProblem(groups, rows, k, layout, "bfloat16", per, "float8_e4m3fn", 448)


def get_integers(launch, integers_type):
    return integers_type(*launch.integers[len(quantizers.CommonIntegers._fields) :])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("per", ["tensor", "row", "group", "block"])
@pytest.mark.parametrize("shape", [(175000, 12288), (1, 2**29), (2**24, 1), (129, 129)])
def test_build_launches_covers_every_element(target, per, shape):
    for launch in quantizers.build_launches(make_problem(1, *shape, Layout(shape[1]), per), target).launches:
        assert launch.kernel in quantizers.list_kernels(target)
        iteration_count = get_integers(launch, quantizers.QuantizeIntegers).iteration_count
        vector_count = iteration_count * dict(launch.kernel.constants)["VECTORS_PER_THREAD"]
        assert launch.grid[0] * launch.threads * vector_count * quantizers.VECTOR_SIZE >= math.prod(shape)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(175000, 12288), (2, 2**29), (2**24, 2), (4096, 5120)])
def test_build_launches_reduces_column_major_rows_in_one_launch_only_with_clusters(target, shape):
    launches, workspace_bytes = quantizers.build_launches(make_problem(1, *shape, Layout(1, shape[0]), "row"), target)
    integers = get_integers(launches[0], quantizers.TransposedIntegers)
    assert launches[0].kernel in quantizers.list_kernels(target)
    assert launches[0].cluster[0] <= TARGETS[target].max_cluster_size
    if target == "sm90" or integers.tiles_k == 1:
        assert (len(launches), launches[0].cluster[0], workspace_bytes) == (1, integers.tiles_k, 0)
    else:
        assert (len(launches), workspace_bytes) == (2, 4 * shape[0] * integers.tiles_k)


def test_build_launches_rejects_index_overflow():
    with pytest.raises(ValueError, match="exceeds the range of the quantizer's 32-bit indices"):
        quantizers.build_launches(make_problem(1, 1, 2**32, Layout(2**32), "row"), "gfx942")


@pytest.mark.parametrize(
    "misalignment", [{"row_stride": 257}, {"group_stride": 1025}, {"alignment": 8}, {"column_stride": 2}], ids=str
)
def test_build_launches_vectorizes_only_aligned_rows(misalignment):
    def is_vectorized(layout):
        [launch] = quantizers.build_launches(make_problem(2, 4, 256, layout, "block"), "sm90").launches
        return get_integers(launch, quantizers.QuantizeIntegers).vectorized

    aligned_layout = Layout(256, group_stride=4 * 256)
    assert is_vectorized(aligned_layout)
    assert not is_vectorized(aligned_layout._replace(**misalignment))
