"""`jitgemm bench`: benchmark each operation against the installed libraries."""

import json
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from jitgemm.bench import plot, results, workloads
from jitgemm.bench.compile import benchmark_compile_times
from jitgemm.cli.options import GroupsOption, JsonOption, ModeOption, TopKOption, parse_shape
from jitgemm.deploy.shape_files import read_shapes
from jitgemm.errors import DeviceError
from jitgemm.problem.shapes import MoeShape
from jitgemm.targets import DEFAULT_TARGET

HeldOutOption = Annotated[bool, typer.Option("--held-out", help="Of the built-in shapes, time only the held-out set.")]

app = typer.Typer()
app.command("compile")(benchmark_compile_times)


@app.callback(invoke_without_command=True)
def benchmark_gemm(
    context: typer.Context,
    shapes: Annotated[Path | None, typer.Option(help="A CSV file of shapes, as `warm` reads.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="M,N,K or N,K. May be repeated.")] = None,
    scales: Annotated[str | None, typer.Option(help="row, tensor or block. For custom shapes, row by default.")] = None,
    mode: ModeOption = "dense",
    groups: GroupsOption = None,
    untuned: Annotated[bool, typer.Option("--untuned", help="Add model shapes outside the tuning set.")] = False,
    held_out: HeldOutOption = False,
    plot_file: Annotated[Path | None, typer.Option("--plot", help="Write speedup against M as SVG.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time GEMMs on this GPU against each installed library. Subcommands time other operations."""
    has_groups = mode != "dense" or groups is not None
    if context.invoked_subcommand:
        if shapes or shape or scales or has_groups or untuned or held_out or plot_file or as_json:
            raise typer.BadParameter(f"options go after `{context.invoked_subcommand}`, which has its own options")
        return
    if scales not in (None, *workloads.SCALES):
        raise typer.BadParameter(f"{scales!r} is not one of {', '.join(workloads.SCALES)}", param_hint="--scales")
    if plot_file and not plot_file.parent.is_dir():
        raise typer.BadParameter(f"the directory {plot_file.parent} does not exist", param_hint="--plot")
    if untuned and held_out:
        raise typer.BadParameter("--held-out excludes the shapes that --untuned adds; pass only one")
    if has_groups and not (shapes or shape):
        raise typer.BadParameter("--mode and --groups require --shape or --shapes")
    defaults: dict[str, Any] = {"scales": scales or "row", "mode": mode, "groups": groups}
    custom_shapes = [
        *(read_shapes(shapes, **defaults) if shapes else ()),
        *(parse_shape(text, defaults) for text in shape or ()),
    ]
    builtin_shapes = {
        "held-out": workloads.list_held_out_shapes() if held_out or not (shapes or shape) else [],
        "tuned": [] if shapes or shape or held_out else workloads.list_tuned_shapes(),
        "untuned": workloads.list_untuned_shapes() if untuned else [],
    }
    shape_sets = {
        name: [entry for entry in entries if scales in (None, entry.scales)] for name, entries in builtin_shapes.items()
    }
    shape_sets["custom"] = workloads.expand_m(custom_shapes)
    _require_gpu()
    from jitgemm.bench.operations import measure_gemms

    measurements = _collect_and_print(chain(*(measure_gemms(shape_sets[name], name) for name in shape_sets)), as_json)
    if plot_file:
        plot_file.write_text(
            plot.render_svg(measurements, f"Speedup over the fastest other library on {_get_gpu_name()}"),
            encoding="utf-8",
        )


@app.command("grouped")
def benchmark_grouped_gemm(as_json: JsonOption = False) -> None:
    """Time grouped GEMMs on DeepSeek-V3's and Mixtral's experts."""
    _require_gpu()
    from jitgemm.bench.operations import measure_gemms

    _collect_and_print(measure_gemms(workloads.list_grouped_shapes(), "experts"), as_json)


@app.command("batched")
def benchmark_batched_gemm(as_json: JsonOption = False) -> None:
    """Time batched GEMMs on attention heads, and on experts that all have the same number of rows."""
    _require_gpu()
    from jitgemm.bench.operations import measure_gemms

    _collect_and_print(measure_gemms(workloads.list_batched_shapes(), "batches"), as_json)


@app.command("moe")
def benchmark_moe(
    shape: Annotated[list[str] | None, typer.Option(help="[TOKENS,]INNER,HIDDEN. May be repeated.")] = None,
    groups: GroupsOption = None,
    top_k: TopKOption = None,
    scales: Annotated[str, typer.Option(help="block, row or tensor.")] = "block",
    held_out: HeldOutOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time complete MoE layers against vLLM, SGLang and Humming, if installed, and against torch in bf16."""
    if bool(shape) != (groups is not None) or bool(shape) != (top_k is not None):
        raise typer.BadParameter("--shape, --groups and --top-k must be passed together")
    defaults = {"scales": scales, "mode": "moe", "groups": groups, "top_k": top_k}
    custom_shapes = [
        replace(layer, tokens=tokens)
        for layer in (parse_shape(text, defaults) for text in shape or ())
        if isinstance(layer, MoeShape)
        for tokens in ([layer.tokens] if layer.tokens else workloads.MOE_TOKENS)
    ]
    set_names = ["held-out"] if held_out else [] if shape else list(workloads.MOE_LAYERS)
    builtin_sets = {name: workloads.list_moe_shapes(name, scales) for name in set_names}
    _require_gpu()
    import torch

    from jitgemm.bench.moe import measure_moe_layers
    from jitgemm.tensors.devices import get_device_context

    device_context = get_device_context(torch.device("cuda"))
    assert device_context is not None
    shape_sets = builtin_sets | {"custom": custom_shapes}
    _collect_and_print(
        chain(*(measure_moe_layers(device_context, shape_sets[name], name) for name in shape_sets)), as_json
    )


@app.command("moe-model")
def benchmark_moe_model(as_json: JsonOption = False) -> None:
    """Time a decode step and a prefill of Qwen3-30B-A3B-sized layers against bf16. Needs Transformers."""
    _require_gpu()
    from jitgemm.bench.moe_model import measure_moe_model

    _collect_and_print(measure_moe_model(), as_json)


@app.command("linear")
def benchmark_linear(held_out: HeldOutOption = False, as_json: JsonOption = False) -> None:
    """Time quantization and GEMM at small M, in a graph and eagerly."""
    _require_gpu()
    from jitgemm.bench.operations import measure_linear

    shape_sets = workloads.list_linear_shapes()
    set_names = ["held-out"] if held_out else shape_sets
    _collect_and_print(chain(*(measure_linear(shape_sets[name], name) for name in set_names)), as_json)


@app.command("quantize")
def benchmark_quantizers(as_json: JsonOption = False) -> None:
    """Time quantization and the other conversions of 4096×8192 values, and GEMMs whose operands need a copy."""
    _require_gpu()
    from jitgemm.bench.conversions import measure_conversions, measure_operand_copies
    from jitgemm.bench.operations import measure_quantizers

    _collect_and_print(chain(measure_quantizers(), measure_conversions(), measure_operand_copies()), as_json)


@app.command("host")
def benchmark_host_time(as_json: JsonOption = False) -> None:
    """Time the host overhead of `gemm`, the layer and the drop-ins, and measure the plan cache's memory."""
    _require_gpu()
    from jitgemm.bench import host, plan_cache

    added_mebibytes, ratios = plan_cache.measure_memory_growth(), list(host.measure_ratios())
    fields = {"ratios": [row._asdict() | {"ratio": row.ratio} for row in ratios], "plan_cache_mib": added_mebibytes}
    _collect_and_print(host.measure_against_torch(), as_json, **fields)
    if not as_json:
        print(f"\n{host.build_table(ratios)}\n\n{plan_cache.describe_memory_growth(added_mebibytes)}")


@app.command("first-call")
def benchmark_first_call(as_json: JsonOption = False) -> None:
    """Time first calls with an empty cache."""
    _require_gpu()
    from jitgemm.bench.first_call import measure_first_calls

    _collect_and_print(measure_first_calls(), as_json)


@app.command("layers")
def benchmark_layers(as_json: JsonOption = False) -> None:
    """Time a sequence of Llama-3-8B-sized layers against bf16 and each installed library."""
    _require_gpu()
    from jitgemm.bench.layers import measure_layers

    _collect_and_print(measure_layers(), as_json)


@app.command("startup")
def benchmark_startup(
    runs: Annotated[int, typer.Option(min=1, help="New processes for each size of cache.")] = 5,
    as_json: JsonOption = False,
) -> None:
    """Time a new process's first GEMM and its later kernels from a warm cache, excluding third-party imports.

    With no GPU, the target is gfx942, and kernel load and launch are no-ops.
    """
    from jitgemm.bench.startup import run_startup_benchmark

    run_startup_benchmark(runs, as_json)


@app.command("emulated-host")
def benchmark_emulated_host(
    target: Annotated[str, typer.Option(help="gfx942 or gfx950.")] = DEFAULT_TARGET, as_json: JsonOption = False
) -> None:
    """Time the host overhead of a warm call through hip-python, with no-op launches. Needs no GPU."""
    from jitgemm.bench import emulated_host

    microseconds = emulated_host.measure_host_time(target)
    print(json.dumps(microseconds, indent=2) if as_json else emulated_host.build_table(microseconds))


@app.command("plan-cache")
def benchmark_plan_cache(
    emulate: Annotated[str | None, typer.Option(help="Use the emulator of gfx942 or gfx950, not the GPU.")] = None,
    max_m: Annotated[int, typer.Option(min=16, help="Time every M up to this value.")] = 4096,
    as_json: JsonOption = False,
) -> None:
    """Time the host overhead of each operation when warm, at a new M and in a new thread."""
    from jitgemm.bench import plan_cache

    if emulate is None:
        _require_gpu()
    results = plan_cache.measure_plan_cache(emulate, max_m)
    print(json.dumps(results, indent=2) if as_json else plan_cache.build_table(results))


@app.command("batch-invariance")
def benchmark_batch_invariance(held_out: HeldOutOption = False, as_json: JsonOption = False) -> None:
    """Time the kernels of batch-invariant mode against those of the default mode."""
    _require_gpu()
    from jitgemm.bench import batch_invariance

    ratios = batch_invariance.measure_slowdowns(
        (*workloads.HELD_OUT_WEIGHTS, *(() if held_out else batch_invariance.WEIGHT_SHAPES))
    )
    print(json.dumps(ratios, indent=2) if as_json else batch_invariance.build_table(ratios))


def _require_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise DeviceError(
            "this benchmark needs a GPU, but torch detects none; `bench compile` and `bench startup` need none"
        )


def _get_gpu_name() -> str:
    import torch

    return torch.cuda.get_device_name()


def _collect_and_print(
    pending_measurements: Iterable[results.Measurement], as_json: bool, **json_fields: Any
) -> list[results.Measurement]:
    from rich.console import Console

    gpu_name, measurements = _get_gpu_name(), []
    with Console(stderr=True).status("Timing") as status, redirect_stdout(sys.stderr):  # vLLM logs to stdout
        for measurement in pending_measurements:
            measurements.append(measurement)
            status.update(f"Timed {len(measurements)}; the last was {measurement.label}")
    if as_json:
        rows = [measurement.as_dict() for measurement in measurements]
        summaries = [summary.as_dict() for summary in results.compute_summaries(measurements)]
        print(json.dumps({"gpu": gpu_name, "measurements": rows, "means": summaries, **json_fields}, indent=2))
    else:
        print(*results.build_tables(measurements, gpu_name), sep="\n\n")
    return measurements
