"""Polling with a timeout and a cancellation event."""

import time
from collections.abc import Callable
from threading import Event


class Canceled(BaseException):
    """A `cancel_event` was set. Not an Exception, so that no handler treats it as a failed compile."""


def wait_until(
    condition: Callable[[], object],
    *,
    timeout: float = float("inf"),
    cancel_event: Event | None = None,
    poll_interval: float = 0.02,
) -> bool:
    """Poll `condition` until it is true. Return False after `timeout` seconds; raise Canceled on `cancel_event`."""
    deadline = time.monotonic() + timeout
    cancel_event = cancel_event or Event()
    while not condition():
        if time.monotonic() > deadline:
            return False
        if cancel_event.wait(poll_interval):
            raise Canceled
    return True
