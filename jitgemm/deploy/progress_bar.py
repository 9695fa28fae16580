"""Displays the progress of a batch of compiles."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count

from jitgemm.jit import progress
from jitgemm.problem.kernel import KernelSpec

CompletionCallback = Callable[[KernelSpec], None]


def show_progress(kernels: Sequence[KernelSpec]) -> AbstractContextManager[CompletionCallback]:
    """Show a progress bar in a terminal, and otherwise one line per kernel. Yield a callback for completed kernels."""
    targets = " and ".join(dict.fromkeys(kernel.target for kernel in kernels))
    activity = f"compiling {len(kernels)} kernel{'s' * (len(kernels) > 1)} for {targets}"
    use_bar = sys.stderr is not None and sys.stderr.isatty() and progress.logger.isEnabledFor(logging.WARNING)
    return (_show_bar if use_bar else _show_lines)(activity, len(kernels))


@contextmanager
def _show_bar(activity: str, kernel_count: int) -> Iterator[CompletionCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (f"jitgemm: {activity}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=progress.REFRESHES_PER_SECOND, redirect_stdout=False
    ) as bar:
        task = bar.add_task(activity, total=kernel_count)
        yield lambda _: bar.advance(task)


@contextmanager
def _show_lines(activity: str, kernel_count: int) -> Iterator[CompletionCallback]:
    reporter, counter = progress.create_reporter(), count(1)

    def report_kernel(kernel: KernelSpec) -> None:
        reporter.report_stage(f"{next(counter)} of {kernel_count} ready", f"{kernel.name} for {kernel.target}")

    outcome = None
    try:
        reporter.report_stage(activity)
        yield report_kernel
        outcome = "the cache is warm"
    finally:
        reporter.close(outcome)
