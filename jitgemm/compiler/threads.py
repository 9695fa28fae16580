"""Thread helpers: a timeout for uninterruptible library calls, and a periodic timer."""

import atexit
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from jitgemm.compiler.waiting import wait_until

_CALL_THREAD_NAME = "jitgemm-compiler"
_EXIT_TIMEOUT_SECONDS = 10


def call_with_timeout[T](function: Callable[[], T], timeout: float, cancel_event: threading.Event | None = None) -> T:
    """Run `function` in a thread and return its result.

    Raise TimeoutError after `timeout` seconds, or Canceled on `cancel_event`. In both cases `function` runs to
    completion and its result is discarded.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name=_CALL_THREAD_NAME, daemon=True).start()
    if not wait_until(future.done, timeout=timeout, cancel_event=cancel_event, poll_interval=0.005):
        raise TimeoutError
    return future.result()


@contextmanager
def call_periodically(function: Callable[[], None], interval: float, thread_name: str) -> Iterator[None]:
    """Call `function` in a thread every `interval` seconds. No call starts or is running after the block exits."""
    stop_event = threading.Event()

    def run_timer() -> None:
        while not stop_event.wait(interval):
            function()

    thread = threading.Thread(target=run_timer, name=thread_name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@atexit.register
def _wait_for_pending_calls() -> None:
    """A shared library crashes the process if its destructors run while a thread is executing it."""
    wait_until(
        lambda: all(thread.name != _CALL_THREAD_NAME for thread in threading.enumerate()), timeout=_EXIT_TIMEOUT_SECONDS
    )
