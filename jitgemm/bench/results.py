"""Measurements, and their summary as geometric means."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any

from jitgemm.display import Table
from jitgemm.problem.shapes import MoeShape, Shape

JITGEMM = "jitgemm"


@dataclass(frozen=True)
class Measurement:
    category: str  # the summary row that includes this measurement
    shape: Shape | MoeShape
    microseconds: dict[str, float]  # by library
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by library, for those that were not timed
    moved_bytes: int = 0  # the minimum memory traffic, if the operation is memory-bound
    baseline_microseconds: float = 0  # of a kernel that only reads those bytes
    errors: dict[str, float] = field(default_factory=dict)  # by library: the relative L2 error against float64
    name: str = ""  # replaces the shape in tables

    @property
    def speedups(self) -> dict[str, float]:
        """Each other library's time divided by jitgemm's."""
        return {name: time / self.microseconds[JITGEMM] for name, time in self.microseconds.items() if name != JITGEMM}

    @property
    def speedup(self) -> float | None:
        """The time of the fastest other library divided by jitgemm's."""
        return min(self.speedups.values(), default=None)

    def as_dict(self) -> dict[str, Any]:
        return {
            "work": self.category,
            "shape": asdict(self.shape),
            "microseconds": self.microseconds,
            "errors": self.errors,
            "left_out": self.skip_reasons,
            "moved_bytes": self.moved_bytes,
            "floor_microseconds": self.baseline_microseconds,
            "speedup": self.speedup,
        }

    @property
    def label(self) -> str:
        if self.name:
            return self.name
        shape = self.shape
        if isinstance(shape, MoeShape):
            return f"{shape.tokens}×{shape.inner}×{shape.hidden} {shape.scales}, top {shape.top_k} of {shape.experts}"
        sizes = "×".join(str(size) for size in (shape.m, shape.n, shape.k))
        return f"{sizes} {shape.scales}" + (f", {shape.mode} by {shape.groups}" if shape.groups > 1 else "")


@dataclass(frozen=True)
class CategorySummary:
    category: str
    shape_count: int
    speedup: float
    min_speedup: float
    min_speedup_shape: str
    library_speedups: dict[str, float]  # over the shapes that each library ran
    max_errors: dict[str, float]

    def as_dict(self) -> dict[str, Any]:
        return {
            "work": self.category,
            "shapes": self.shape_count,
            "speedup": self.speedup,
            "worst": self.min_speedup,
            "worst_shape": self.min_speedup_shape,
            "library_speedups": self.library_speedups,
            "max_errors": self.max_errors,
        }


def compute_summaries(measurements: Iterable[Measurement]) -> list[CategorySummary]:
    compared = [measurement for measurement in measurements if measurement.speedups]
    return [
        _summarize_category(category, [measurement for measurement in compared if measurement.category == category])
        for category in sorted({measurement.category for measurement in compared})
    ]


def _summarize_category(category: str, measurements: list[Measurement]) -> CategorySummary:
    pairs = [(min(measurement.speedups.values()), measurement.label) for measurement in measurements]
    return CategorySummary(
        category,
        len(pairs),
        geometric_mean(speedup for speedup, _ in pairs),
        *min(pairs),
        _reduce_by_library(geometric_mean, (measurement.speedups for measurement in measurements)),
        _reduce_by_library(max, (measurement.errors for measurement in measurements)),
    )


def _reduce_by_library(reduce: Callable[[list[float]], float], rows: Iterable[dict[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for library, value in row.items():
            columns[library].append(value)
    return {library: reduce(values) for library, values in columns.items()}


def _format_time(measurement: Measurement, library: str) -> str:
    if library not in measurement.microseconds:
        return ""
    error = f" ({measurement.errors[library]:.2%})" if library in measurement.errors else ""
    return f"{measurement.microseconds[library]:.1f}{error}"


def build_tables(measurements: list[Measurement], gpu_name: str) -> list[Table]:
    libraries = list(dict.fromkeys(name for measurement in measurements for name in measurement.microseconds))
    time_rows = [
        (
            measurement.category,
            measurement.label,
            *(_format_time(measurement, library) for library in libraries),
            f"{measurement.speedup:.2f}×" if measurement.speedup else "",
            f"{measurement.moved_bytes / measurement.microseconds[JITGEMM] / 1e6:.2f}"
            if measurement.moved_bytes
            else "",
            f"{measurement.microseconds[JITGEMM] / measurement.baseline_microseconds - 1:+.0%}"
            if measurement.baseline_microseconds
            else "",
        )
        for measurement in measurements
    ]
    skip_reasons = {
        (name, reason): measurement.label
        for measurement in measurements
        for name, reason in measurement.skip_reasons.items()
    }
    peers = [library for library in libraries if library != JITGEMM]
    summary_rows = [
        (
            row.category,
            row.shape_count,
            f"{row.speedup:.2f}×",
            f"{row.min_speedup:.2f}× at {row.min_speedup_shape}",
            *(f"{row.library_speedups[peer]:.2f}×" if peer in row.library_speedups else "" for peer in peers),
        )
        for row in compute_summaries(measurements)
    ]
    columns = ("category", "M×N×K", *libraries, "speedup", "jitgemm TB/s", "over read-only kernel")
    tables = [
        Table(f"Microseconds per call on {gpu_name}, with the relative error against float64", columns, time_rows),
        Table(
            "Skipped",
            ("library", "example shape", "reason"),
            [(name, label, reason) for (name, reason), label in skip_reasons.items()],
        ),
        Table(
            "Speedup over the fastest other library, and over each",
            ("category", "shapes", "geometric mean", "minimum", *peers),
            summary_rows,
        ),
    ]
    return [table for table in tables if table.rows]
