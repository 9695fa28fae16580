"""Runs each build in a thread. Concurrent requests for one kernel share a reference-counted job."""

import atexit
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice

from jitgemm.cache.entries import CompileRequest
from jitgemm.compiler.waiting import Canceled
from jitgemm.errors import CompileError
from jitgemm.jit import builder
from jitgemm.jit.builder import BuildResult
from jitgemm.jit.progress import LogReporter, ProgressReporter, logger
from jitgemm.settings import Settings, register_invalidation_callback

_JOIN_TIMEOUT_SECONDS = 5  # cancellation takes milliseconds, unless a file system hangs


class _Job:
    def __init__(self, request: CompileRequest, settings: Settings) -> None:
        self.request, self.settings = request, settings
        self.key = (request.key, settings)
        self.future: Future[BuildResult] = Future()
        self.background_future: Future[bytes] | None = None
        self.reference_count = 0
        self.cancel_event = threading.Event()
        self.thread: threading.Thread | None = None

    def add_reference(self, create_reporter: Callable[[], ProgressReporter]) -> None:
        """The first reference starts the build. Requires `_jobs_lock`."""
        self.reference_count += 1
        if self.reference_count == 1:
            self.thread = threading.Thread(
                target=self._run_build, args=(create_reporter(),), name="jitgemm-build", daemon=True
            )
            self.thread.start()

    def unregister(self) -> None:
        with _jobs_lock:
            if _jobs.get(self.key) is self:
                del _jobs[self.key]

    def _run_build(self, reporter: ProgressReporter) -> None:
        name = self.request.kernel.name
        try:
            result = builder.build_kernel(self.request, self.settings, reporter, self.cancel_event)
        except BaseException as error:
            self.unregister()
            reporter.close(f"{name} was interrupted" if self.cancel_event.is_set() else f"{name} failed")
            self.future.set_exception(error)
        else:
            self.unregister()
            reporter.close(f"{name} is ready")
            self.future.set_result(result)


_jobs: dict[tuple[str, Settings], _Job] = {}
_failed_background_futures: dict[tuple[str, Settings], Future[bytes]] = {}
_jobs_lock = threading.RLock()
register_invalidation_callback(_failed_background_futures.clear)


def run_jobs(
    requests: Iterable[CompileRequest],
    settings: Settings,
    max_concurrency: int,
    create_reporter: Callable[[], ProgressReporter],
) -> Generator[tuple[CompileRequest, BuildResult], None, None]:
    """Yield builds as they complete. Closing the generator cancels the jobs that no other caller references."""
    queue = iter(requests)
    running: dict[Future[BuildResult], tuple[CompileRequest, _Job]] = {}
    try:
        while True:
            for request in islice(queue, max_concurrency - len(running)):
                with _jobs_lock:
                    job = _get_or_create_job(request, settings)
                    running[job.future] = request, job
                    job.add_reference(create_reporter)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future)[0], future.result()
    finally:
        _release_jobs([job for _, job in running.values()])


def start_background_job(request: CompileRequest, settings: Settings) -> Future[bytes]:
    with _jobs_lock:
        if failed_future := _failed_background_futures.get((request.key, settings)):
            return failed_future  # otherwise every call would repeat the failing compile
        job = _get_or_create_job(request, settings)
        if job.background_future is None:
            future = job.background_future = Future()
            future.set_running_or_notify_cancel()  # disables cancel(), because callers share the future
            job.future.add_done_callback(lambda _: _resolve_background_future(job, future))
            job.add_reference(LogReporter)
        return job.background_future


def _resolve_background_future(job: _Job, future: Future[bytes]) -> None:
    error, name = job.future.exception(), job.request.kernel.name
    if error is None:
        future.set_result(job.future.result().binary)
    elif isinstance(error, Canceled):
        future.set_exception(CompileError(f"the compile of {name} was canceled because the process is exiting"))
    else:
        _failed_background_futures[job.key] = future
        logger.error("jitgemm: the background compile of %s failed. %s", name, error)
        future.set_exception(error)


def _get_or_create_job(request: CompileRequest, settings: Settings) -> _Job:
    key = (request.key, settings)
    return _jobs.get(key) or _jobs.setdefault(key, _Job(request, settings))


def _release_jobs(jobs: list[_Job]) -> None:
    with _jobs_lock:
        for job in jobs:
            job.reference_count -= 1
        unreferenced_jobs = [job for job in jobs if job.reference_count <= 0]
        _cancel_jobs(unreferenced_jobs)
    _join_threads(unreferenced_jobs)


def _cancel_jobs(jobs: list[_Job]) -> None:
    for job in jobs:
        job.cancel_event.set()
        job.unregister()


def _join_threads(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.thread and job.thread.is_alive():
            job.thread.join(_JOIN_TIMEOUT_SECONDS)


@atexit.register
def _cancel_all_jobs() -> None:
    with _jobs_lock:
        jobs = list(_jobs.values())
        _cancel_jobs(jobs)
    _join_threads(jobs)


def _reset_after_fork() -> None:
    """The parent's job threads do not exist in the child."""
    global _jobs_lock
    _jobs_lock = threading.RLock()
    _jobs.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
