"""Scores the AMD cost model against tuning results from real GPUs, and with --fit refits its rates.

A CSV row names the fastest upstream CK tile for a GEMM, in the columns M, N, K, tile_m, tile_n, tile_k, threads and
pipeline. The other columns are optional: see DEFAULT_COLUMNS. A third of each family's weight shapes are held out of
the fit, with all their rows.
"""

import csv
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import typer
from scipy.optimize import least_squares

from jitgemm.backends.amd.cost_model import RATES, TILE_FACTORS, CostModel, Rates
from jitgemm.backends.amd.tiles import CK_TILES, WAVE_SIZE, Tile
from jitgemm.display import Table
from jitgemm.problem.gemm import GemmProblem, make_packed_problem

DEFAULT_COLUMNS = {
    "target": "gfx942",
    "compute_units": "304",
    "scales": "row",
    "weight_layout": "plain",
    "dtype": "fp8",
    "log2_splits": "0",
    "microseconds": "inf",  # a row without a time constrains only the ranking
}
PEAK_MULTIPLY_ADDS = {"gfx942": 2048 * 2100, "gfx950": 4096 * 2400}  # per microsecond and compute unit

# Some families have few rows, so the fit penalizes the log distance from these data sheet estimates.
PRIORS = {
    "gfx942": Rates(2.4e6, 5e4, 1e4, 3.5e6, 0.25, 2.0, 2.0, 0.8),
    "gfx950": Rates(4.5e6, 8e4, 1e4, 5e6, 0.25, 2.0, 2.0, 0.8),
}
PRIOR_WEIGHT = 0.15
UNLISTED_TILE_WEIGHT = 0.3  # for the time of a tile that jitgemm does not have
RANKING_WEIGHT = 0.25
TILE_PRIOR_ROWS = 10  # a tile's factor is shrunk toward 1, as if this many more rows had no error
MIN_TILE_CORRECTION = 0.03


@dataclass(frozen=True)
class TuningResult:
    target: str
    compute_units: int
    problem: GemmProblem
    tile: Tile
    dtype: str
    microseconds: float

    @property
    def is_timed(self) -> bool:
        return math.isfinite(self.microseconds)

    @property
    def weight_shape(self) -> str:
        return f"{self.problem.n}x{self.problem.k}"


class Predictor:
    """The cost model of one family, for jitgemm's tiles and for upstream's."""

    def __init__(self, results: Sequence[TuningResult], rates: Rates, tile_factors: dict[str, float]) -> None:
        self.listed_tiles = [tile for tile in CK_TILES if tile.prefix == results[0].tile.prefix]
        tiles = {*self.listed_tiles, *(result.tile for result in results)}
        self._models = {
            tile: CostModel(tile, results[0].target, rates, tile_factors.get(tile.name, 1.0)) for tile in tiles
        }

    def estimate_microseconds(self, result: TuningResult, tile: Tile) -> float:
        return self._models[tile].estimate_microseconds(result.problem, result.compute_units, splits=1)

    def select_tile(self, result: TuningResult) -> tuple[float, Tile]:
        return min((self.estimate_microseconds(result, tile), tile) for tile in self.listed_tiles)


def read_tuning_results(path: Path) -> Iterator[TuningResult]:
    """Skips split-K results: upstream adds its partial sums atomically, and jitgemm launches a reduce kernel."""
    listed_tiles = {(tile.name, tile.threads, tile.pipeline): tile for tile in CK_TILES}
    for columns in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
        row = DEFAULT_COLUMNS | columns
        if int(row["log2_splits"]) or int(row.get("split_k", 1)) > 1:
            continue
        tile = Tile(
            "ck_block" if row["scales"] == "block" else "ck_row",
            *(int(row[f"tile_{axis}"]) for axis in "mnk"),
            mfma=16,
            waves_m=1,
            waves_n=int(row["threads"]) // WAVE_SIZE,
            pipeline=int(row["pipeline"].removeprefix("v")),
            is_preshuffled=row["weight_layout"] == "preshuffled",
        )
        yield TuningResult(
            row["target"],
            int(row["compute_units"]),
            make_packed_problem(*(int(row[axis]) for axis in "MNK")),
            listed_tiles.get((tile.name, tile.threads, tile.pipeline), tile),
            row["dtype"],
            float(row["microseconds"]),
        )


def drop_invalid_weights(results: Sequence[TuningResult]) -> list[TuningResult]:
    """Drop all results of a weight if one exceeds the GPU's peak rate: its GPU or its times are mislabeled."""
    invalid_shapes = {
        result.weight_shape
        for result in results
        if math.prod(result.problem[:3])
        > PEAK_MULTIPLY_ADDS[result.target] * result.compute_units * result.microseconds
    }
    return [result for result in results if result.weight_shape not in invalid_shapes]


def split_by_weight(results: Sequence[TuningResult]) -> tuple[list[TuningResult], list[TuningResult]]:
    """Return the training and held-out results. The weights of each GPU model are split separately."""
    shapes_by_gpu = defaultdict(set)
    for result in results:
        shapes_by_gpu[result.compute_units].add(result.weight_shape)
    held_out_shapes = {
        shape
        for shapes in shapes_by_gpu.values()
        for shape in sorted(shapes, key=lambda shape: zlib.crc32(shape.encode()))[::3]
    }
    training, held_out = [], []
    for result in results:
        (held_out if result.weight_shape in held_out_shapes else training).append(result)
    return training, held_out


def fit_rates(results: Sequence[TuningResult]) -> Rates:
    """Minimize the log error of the tuned tile's time, and the margin by which the model prefers another tile."""
    priors = PRIORS[results[0].target]
    log_priors = np.log(priors)
    row_counts = Counter(result.tile for result in results)

    def compute_residuals(log_rates: np.ndarray) -> list[float]:
        predictor = Predictor(results, Rates(*np.exp(log_rates).tolist()), {})
        residuals = list(PRIOR_WEIGHT * (log_rates - log_priors))
        for result in results:
            weight = 10 / math.sqrt(row_counts[result.tile] + 20)  # so that the most common tile does not dominate
            weight *= 1.0 if result.tile in predictor.listed_tiles else UNLISTED_TILE_WEIGHT
            estimate = predictor.estimate_microseconds(result, result.tile)
            residuals.append(RANKING_WEIGHT * weight * max(0.0, math.log(estimate / predictor.select_tile(result)[0])))
            if result.is_timed:
                residuals.append(weight * math.log(estimate / result.microseconds))
        return residuals

    # Without bounds, a family with few times would meet the ranking by making all tiles equal.
    lower_bounds = Rates(*[1e-3] * len(priors))._replace(memory_bytes=0.75 * priors.memory_bytes)
    upper_bounds = Rates(*[math.inf] * len(priors))._replace(launch_latency=5.0, idle_fraction=1.0)
    bounds = np.log(lower_bounds), np.log(upper_bounds)
    fit = least_squares(compute_residuals, log_priors, bounds=bounds, loss="soft_l1", f_scale=0.1, ftol=1e-4)
    return Rates(*(float(f"{rate:.2g}") for rate in np.exp(fit.x)))


def fit_tile_factors(results: Sequence[TuningResult], rates: Rates) -> dict[str, float]:
    factors = {
        name: round(median(ratios) ** (-len(ratios) / (len(ratios) + TILE_PRIOR_ROWS)), 2)
        for name, ratios in compute_time_ratios(results, Predictor(results, rates, {})).items()
    }
    return {name: factor for name, factor in factors.items() if abs(factor - 1) > MIN_TILE_CORRECTION}


def compute_time_ratios(results: Sequence[TuningResult], predictor: Predictor) -> dict[str, list[float]]:
    """Return the estimates over the measured times, for each of jitgemm's tiles that has timed results."""
    ratios = defaultdict(list)
    for result in results:
        if result.is_timed and result.tile in predictor.listed_tiles:
            ratios[result.tile.name].append(predictor.estimate_microseconds(result, result.tile) / result.microseconds)
    return dict(sorted(ratios.items()))


def compute_agreement(results: Sequence[TuningResult], predictor: Predictor) -> float:
    """Return the fraction of results whose tile is within a factor of two of the selected one, in M and in N."""
    tile_pairs = [(predictor.select_tile(result)[1], result.tile) for result in results]
    return sum(0.5 <= ours.m / tuned.m <= 2 and 0.5 <= ours.n / tuned.n <= 2 for ours, tuned in tile_pairs) / len(
        results
    )


def score_or_fit_rates(
    files: list[Path],
    refit: bool = typer.Option(False, "--fit", help="Refit, and print the rates and tile factors for cost_model.py."),
) -> None:
    families = defaultdict(list)
    for result in (result for path in files for result in read_tuning_results(path)):
        families[result.target, result.tile.prefix].append(result)
    family_rows, tile_rows = [], []
    for (target, prefix), all_results in sorted(families.items()):
        results = drop_invalid_weights(all_results)
        training, held_out = split_by_weight(results)
        rates = fit_rates(training) if refit else RATES[target, prefix]
        tile_factors = fit_tile_factors(training, rates) if refit else TILE_FACTORS[target]
        if refit:
            print(f"{target, prefix}: Rates({', '.join(f'{rate:.2g}' for rate in rates)}), {tile_factors}")
        predictor = Predictor(results, rates, tile_factors)
        evidence = Counter(
            f"{result.dtype} {'times' if result.is_timed else 'tiles'} ({result.compute_units} CUs)"
            for result in results
        )
        evidence_text = ", ".join(f"{count} {label}" for label, count in evidence.items())
        family_rows.append((target, prefix, evidence_text, f"{compute_agreement(held_out, predictor):.0%}"))
        for name, ratios in compute_time_ratios(held_out, predictor).items():
            error = median(abs(ratio - 1) for ratio in ratios)
            tile_rows.append((target, name, len(ratios), f"{error:.1%}"))
    print(Table("Tile selection, held-out weights", ("Target", "Family", "Results", "Agreement"), family_rows))
    print(Table("Time estimates, held-out weights", ("Target", "Tile", "Rows", "Median error"), tile_rows))


if __name__ == "__main__":
    typer.run(score_or_fit_rates)
