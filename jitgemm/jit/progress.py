"""Reports compile progress to a log, a terminal or a Jupyter notebook."""

import logging
import os
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import TaskID

# Progress is logged at WARNING, the lowest level that Python prints when logging is not configured.
logger = logging.getLogger("jitgemm")

REFRESHES_PER_SECOND = 2


class ProgressReporter:
    """The base class, which reports nothing."""

    def report_stage(self, activity: str, detail: str = "") -> None:
        """Report that a new stage has started."""

    def close(self, outcome: str | None = None) -> None:
        """Stop refreshing. If a stage was reported, a live display prints `outcome` with the elapsed time."""


class LogReporter(ProgressReporter):
    def report_stage(self, activity: str, detail: str = "") -> None:
        logger.warning("%s", _format_stage(activity, detail))


class _TerminalDisplay:
    """A Rich display with one row per build. It is shared because concurrent displays would overwrite each other."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress, TextColumn

        self.lock = threading.Lock()
        self.progress = Progress(
            TextColumn("jitgemm: {task.elapsed:.0f} s, {task.description}", markup=False),
            console=Console(stderr=True, force_jupyter=False),
            refresh_per_second=REFRESHES_PER_SECOND,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )


class _TerminalReporter(ProgressReporter):
    """Suppresses write errors, so that a closed terminal does not fail the compile."""

    def __init__(self) -> None:
        if not _terminal_displays:
            _terminal_displays.append(_TerminalDisplay())
        self._lock, self._progress = _terminal_displays[0].lock, _terminal_displays[0].progress
        self._task: TaskID | None = None
        self._start_time = time.monotonic()

    def report_stage(self, activity: str, detail: str = "") -> None:
        with self._lock, suppress(OSError, ValueError):
            self._progress.console.out(_format_stage(activity, detail), highlight=False)
            if self._task is None:
                self._task = self._progress.add_task(activity)
                self._progress.start()
                self._progress.console.show_cursor()  # Rich hides it, and a killed process could not restore it
            self._progress.update(self._task, description=activity)

    def close(self, outcome: str | None = None) -> None:
        if self._task is None:
            return
        with self._lock, suppress(OSError, ValueError):
            self._progress.remove_task(self._task)
            if not self._progress.tasks:
                self._progress.stop()
            if outcome:
                self._progress.console.out(_format_outcome(outcome, self._start_time), highlight=False)


class _NotebookReporter(ProgressReporter):
    """Updates one IPython display handle. Rich's live display would require ipywidgets."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._activity = ""
        self._start_time = time.monotonic()
        self._timer = ExitStack()
        # Created in the calling thread, so that the output is attached to the executing cell.
        self._handle: Any = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def report_stage(self, activity: str, detail: str = "") -> None:
        from jitgemm.compiler.threads import call_periodically

        self._activity = activity
        self._lines.append(_format_stage(activity, detail))
        self._update_display()
        if len(self._lines) == 1:
            timer = call_periodically(self._show_elapsed_time, 1 / REFRESHES_PER_SECOND, "jitgemm-progress")
            self._timer.enter_context(timer)

    def close(self, outcome: str | None = None) -> None:
        self._timer.close()
        if self._lines and outcome:
            self._update_display(_format_outcome(outcome, self._start_time))

    def _show_elapsed_time(self) -> None:
        self._update_display(f"jitgemm: {time.monotonic() - self._start_time:.0f} s, {self._activity}")

    def _update_display(self, status_line: str = "") -> None:
        self._handle.update({"text/plain": "\n".join([*self._lines, status_line]).rstrip()}, raw=True)


_terminal_displays: list[_TerminalDisplay] = []  # created lazily; only the first is used
os.register_at_fork(after_in_child=_terminal_displays.clear)  # the child has no refresh thread


def create_reporter() -> ProgressReporter:
    if not logger.isEnabledFor(logging.WARNING):
        return ProgressReporter()
    if "IPython.display" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookReporter()
    with suppress(AttributeError, ValueError):  # stderr is None or closed
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return _TerminalReporter()
    return LogReporter()


def _format_stage(activity: str, detail: str) -> str:
    return f"jitgemm: {activity}" + (f": {detail}" if detail else "")


def _format_outcome(outcome: str, start_time: float) -> str:
    return f"jitgemm: {outcome} after {time.monotonic() - start_time:.1f} s"
