"""The benchmarks verify results before timing and summarize them correctly. Only the timers need a GPU."""

from functools import partial
from xml.etree import ElementTree

import pytest
import torch

import jitgemm
from jitgemm.bench import (
    bandwidth_baseline,
    comparison,
    conversions,
    implementations,
    operations,
    plot,
    results,
    workloads,
)
from jitgemm.emulator import EmulatorError
from jitgemm.errors import JitGemmError
from jitgemm.problem.shapes import Shape
from jitgemm.runtime import timing
from jitgemm.tensors.devices import get_device_context


@pytest.fixture
def stub_timer(monkeypatch):
    for module in (operations, comparison):
        monkeypatch.setattr(module, "measure_kernel_time", lambda calls: float(len(calls)))
    monkeypatch.setattr(comparison, "measure_wall_time", lambda calls, **_: dict.fromkeys(calls, 1.0))
    monkeypatch.setattr(timing, "_MAX_COPY_COUNT", 2)


def reject_shape(inputs):
    raise AssertionError("N must be 128")


def prepare_incorrect_gemm(inputs, factor=1.2):
    implementation = implementations._prepare_jitgemm(inputs)
    return implementation._replace(get_output=lambda out: factor * out.float())


@pytest.mark.parametrize("scales", workloads.SCALES)
@pytest.mark.parametrize(("mode", "groups"), [("dense", 1), ("batched", 3), ("grouped", 3)])
def test_measure_gemms_verifies_every_mode_and_scale_kind(stub_timer, scales, mode, groups):
    (measurement,) = operations.measure_gemms([Shape(40, 256, 512, scales, mode, groups)], "custom")
    assert results.JITGEMM in measurement.microseconds


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("word_index", [0, 10_001, 19_999])
def test_bandwidth_baseline_reads_every_word_within_bounds(target, word_index, monkeypatch, jitgemm_shared_cache):
    weight = torch.zeros(20_000, dtype=torch.int32)
    weight[word_index] = 77
    with jitgemm.configure(emulate=target):
        device_context = get_device_context(weight.device)
        bandwidth_baseline.bind_read_kernel(device_context, weight.nbytes)(weight)
        # A thread whose checksum equals the sentinel writes to a null pointer.
        integers_type = bandwidth_baseline.ReadOnlyIntegers
        monkeypatch.setattr(
            bandwidth_baseline, "ReadOnlyIntegers", lambda **fields: integers_type(**fields | {"sentinel": 77})
        )
        with pytest.raises(EmulatorError):
            bandwidth_baseline.bind_read_kernel(device_context, weight.nbytes)(weight)


def test_measure_gemms_skips_incorrect_or_missing_library(stub_timer, monkeypatch):
    factories = {
        "jitgemm": implementations._prepare_jitgemm,
        "incorrect": prepare_incorrect_gemm,
        "missing": lambda _: __import__("no_such_library"),
        "unsupported": reject_shape,
    }
    monkeypatch.setattr(implementations, "get_gemm_implementations", lambda _: factories)
    (measurement,) = operations.measure_gemms([Shape(4, 64, 64)], "custom")
    assert list(measurement.microseconds) == ["jitgemm"] and measurement.speedup is None
    assert measurement.skip_reasons == {
        "incorrect": "incorrect result",
        "missing": "no_such_library is not installed",
        "unsupported": "AssertionError: N must be 128",
    }


def test_measure_gemms_reports_error_of_each_library(stub_timer, monkeypatch):
    factories = {"jitgemm": implementations._prepare_jitgemm, "inexact": partial(prepare_incorrect_gemm, factor=1.03)}
    monkeypatch.setattr(implementations, "get_gemm_implementations", lambda _: factories)
    (measurement,) = operations.measure_gemms([Shape(16, 128, 256)], "custom")
    bf16_rounding_error = 0.0017
    assert measurement.errors == pytest.approx({"jitgemm": bf16_rounding_error, "inexact": 0.03}, rel=0.1)


@pytest.mark.parametrize("scales", ["row", "block"])
def test_measure_linear_reports_quantization_error_of_x(stub_timer, scales):
    graph_measurement, eager_measurement = operations.measure_linear([Shape(12, 256, 512, scales)], "custom")
    assert graph_measurement.errors["jitgemm"] == eager_measurement.errors["jitgemm"] == pytest.approx(0.026, rel=0.15)


def test_measure_conversions_checks_each_result(stub_timer, monkeypatch):
    measurements = [*conversions.measure_conversions(130, 256), *conversions.measure_operand_copies(4, 32, 64)]
    assert len({measurement.category for measurement in measurements}) == 9
    monkeypatch.setattr(conversions, "dequantize", lambda *arguments: 2 * jitgemm.dequantize(*arguments))
    with pytest.raises(JitGemmError, match="result is incorrect"):
        list(conversions.measure_conversions(130, 256))


def test_measure_kernels_skips_library_that_fails_during_capture(monkeypatch):
    monkeypatch.setattr(comparison, "measure_kernel_time", lambda calls: calls[0]())
    calls = {"jitgemm": [lambda: 2.0], "other": [partial(reject_shape, None)]}
    measurement = comparison.Comparison(calls, dict.fromkeys(calls, 0.1), {}).measure_kernels("small", Shape(1, 8, 16))
    assert measurement.microseconds == {"jitgemm": 2.0} and list(measurement.skip_reasons) == ["other"]


def test_measure_kernel_time_separates_calls_and_subtracts_separator(monkeypatch):
    launches = []

    def measure_graph_time(calls):
        launches[:] = [call() for call in calls]
        return sum(launches) / len(launches)

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(timing, "_make_separator", lambda _: lambda: 1.5)
    monkeypatch.setattr(timing, "measure_separator_time", lambda _: 1.5)
    monkeypatch.setattr(timing, "_measure_graph_time", measure_graph_time)
    assert timing.measure_kernel_time([lambda: 10.0, lambda: 20.0, lambda: 30.0]) == pytest.approx(20.0)
    assert launches == [1.5, 10.0, 1.5, 20.0, 1.5, 30.0]


def test_measure_gemms_raises_if_jitgemm_is_incorrect(stub_timer, monkeypatch):
    monkeypatch.setattr(implementations, "get_gemm_implementations", lambda _: {"jitgemm": prepare_incorrect_gemm})
    with pytest.raises(JitGemmError, match="result is incorrect"):
        list(operations.measure_gemms([Shape(4, 64, 64)], "custom"))


def test_summary_and_plot_use_fastest_other_library():
    measurements = [
        results.Measurement(
            "small", Shape(1, 8, 16), {"jitgemm": 1.0, "torch": 9.0, "mslk": 8.0}, errors={"jitgemm": 0.002}
        ),
        results.Measurement("small", Shape(64, 8, 16), {"jitgemm": 2.0, "torch": 1.0}, errors={"jitgemm": 0.001}),
        results.Measurement("small", Shape(2, 8, 16), {"jitgemm": 2.0}),
    ]
    speedups = pytest.approx({"torch": 4.5**0.5, "mslk": 8.0})
    assert results.compute_summaries(measurements) == [
        results.CategorySummary("small", 2, pytest.approx(2.0), 0.5, "64×8×16 row", speedups, {"jitgemm": 0.002})
    ]
    time_table, summary_table = results.build_tables(measurements, "a GPU")
    assert "1.0 (0.20%)" in str(time_table) and "2.00×" in str(summary_table) and "2.12×" in str(summary_table)
    first_marker, second_marker = ElementTree.fromstring(plot.render_svg(measurements, "<&>")).findall("{*}circle")
    assert float(first_marker.get("cx")) < float(second_marker.get("cx")) and float(first_marker.get("cy")) < float(
        second_marker.get("cy")
    )


def test_build_tables_shows_overhead_over_bandwidth_baseline():
    measurement = results.Measurement(
        "small", Shape(1, 8, 16), {"jitgemm": 2.5}, moved_bytes=128, baseline_microseconds=2
    )
    assert "+25%" in str(results.build_tables([measurement], "a GPU")[0])


def test_list_untuned_shapes_excludes_tuned_weights():
    untuned_weights = {(shape.n, shape.k) for shape in workloads.list_untuned_shapes()}
    assert untuned_weights and untuned_weights.isdisjoint(workloads.TUNED_WEIGHTS)


@pytest.mark.parametrize(
    ("options", "expected_sets"),
    [
        ([], {"held-out", "tuned"}),
        (["--held-out"], {"held-out"}),
        (["--untuned"], {"held-out", "tuned", "untuned"}),
        (["--shape", "1,64,64"], {"custom"}),
    ],
)
def test_bench_selects_shape_sets_and_prints_only_json(cli, monkeypatch, options, expected_sets):
    def measure_gemms(shapes, set_name):
        print("a library's log line")
        yield from (results.Measurement(set_name, shape, {"jitgemm": 1.0}) for shape in shapes)

    monkeypatch.setattr("jitgemm.cli.bench._require_gpu", lambda: None)
    monkeypatch.setattr("jitgemm.cli.bench._get_gpu_name", lambda: "no GPU")
    monkeypatch.setattr(operations, "measure_gemms", measure_gemms)
    assert {row["work"] for row in cli("bench", *options, "--json").json["measurements"]} == expected_sets


def test_held_out_weights_are_in_no_other_set():
    other_shapes = [*workloads.list_tuned_shapes(), *workloads.list_untuned_shapes()]
    assert {(shape.n, shape.k) for shape in other_shapes}.isdisjoint(workloads.HELD_OUT_WEIGHTS)


def test_bench_requires_gpu(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli("bench")
    assert result.status == 1 and "needs a GPU" in result.err


def test_bench_accepts_custom_grouped_shape(cli, stub_timer, monkeypatch):
    monkeypatch.setattr("jitgemm.cli.bench._require_gpu", lambda: None)
    monkeypatch.setattr("jitgemm.cli.bench._get_gpu_name", lambda: "no GPU")
    result = cli("bench", "--shape", "40,256,512", "--mode", "grouped", "--groups", "3", "--json")
    assert result.status == 0
    (measurement,) = result.json["measurements"]
    assert Shape(**measurement["shape"]) == Shape(40, 256, 512, "row", "grouped", 3)
    expected_keys = {"work", "shape", "microseconds", "left_out", "moved_bytes", "floor_microseconds", "speedup"}
    assert measurement.keys() == expected_keys | {"errors"}


@pytest.mark.gpu
def test_bench_times_shapes_file_on_gpu(cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K\n16,2048,2048\n")
    result = cli("bench", "--shapes", tmp_path / "shapes.csv", "--json", "--plot", tmp_path / "plot.svg")
    assert result.status == 0
    (measurement,) = result.json["measurements"]
    assert {"jitgemm", "torch", "torch fast"} <= measurement["microseconds"].keys() == measurement["errors"].keys()
    assert ElementTree.parse(tmp_path / "plot.svg").findall("{*}circle")
