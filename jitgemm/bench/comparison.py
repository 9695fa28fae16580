"""Checks each library's result against float64, and then times the libraries whose result is correct."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.errors import JitGemmError
from jitgemm.problem.shapes import MoeShape, Shape
from jitgemm.runtime.timing import Call, measure_kernel_time, measure_wall_time
from jitgemm.testing import assert_close


class IncorrectResultError(Exception):
    """Distinct from AssertionError, which several libraries raise for an unsupported shape."""


class Comparison(NamedTuple):
    """Each dictionary is by library."""

    calls: dict[str, Sequence[Call]]
    errors: dict[str, float]
    skip_reasons: dict[str, str]

    def measure_kernels(self, category: str, shape: Shape | MoeShape, **fields: Any) -> Measurement:
        """A library whose calls cannot be captured in a graph is skipped."""
        microseconds, skip_reasons = prepare_supported(self.calls, lambda name: measure_kernel_time(self.calls[name]))
        errors = {name: self.errors[name] for name in microseconds}
        return Measurement(category, shape, microseconds, self.skip_reasons | skip_reasons, errors=errors, **fields)

    def measure_eagerly(self, category: str, shape: Shape | MoeShape, call_count: int, **fields: Any) -> Measurement:
        microseconds = measure_wall_time(self.calls, calls_per_sample=call_count)
        return Measurement(category, shape, microseconds, self.skip_reasons, errors=self.errors, **fields)


def prepare_comparison(names: Iterable[str], prepare: Callable[[str], tuple[Sequence[Call], float]]) -> Comparison:
    """`prepare` returns a library's calls, and the error that `check_result` returned for it."""
    prepared, skip_reasons = prepare_supported(names, prepare)
    return Comparison(
        {name: calls for name, (calls, _) in prepared.items()},
        {name: error for name, (_, error) in prepared.items()},
        skip_reasons,
    )


def check_result(result: Tensor, expected: Tensor, tolerance: float | None) -> float:
    """Return the relative L2 error, which includes the rounding of `result`. `tolerance` is as for `assert_close`."""
    try:
        assert_close(result, expected, tolerance=tolerance)
    except AssertionError as error:
        raise IncorrectResultError(str(error)) from None
    return ((result.double() - expected).norm() / expected.double().norm()).item()


def prepare_supported(names: Iterable[str], prepare: Callable[[str], Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `prepare`'s result for each library, and the reason for each one that fails. jitgemm must not fail."""
    prepared, skip_reasons = {}, {}
    for name in names:
        try:
            prepared[name] = prepare(name)
        except IncorrectResultError as error:
            if name == JITGEMM:
                raise JitGemmError(f"jitgemm's result is incorrect, so nothing was timed: {error}") from None
            skip_reasons[name] = "incorrect result"
        except Exception as error:  # each library raises different exception types
            if name == JITGEMM:
                raise
            skip_reasons[name] = _format_skip_reason(error)
    return prepared, skip_reasons


def _format_skip_reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name} is not installed"
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]
