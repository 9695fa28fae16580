"""Each live thread has its own argument buffer."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

from jitgemm.problem.argument_buffer import ArgumentBuffer, ThreadBuffer


def test_thread_buffer_is_reused_only_after_its_thread_exits():
    thread_buffer = ThreadBuffer(deque(), ArgumentBuffer)

    def get_buffer(executor):
        return executor.submit(lambda: thread_buffer.buffer).result()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        buffers = {get_buffer(first), get_buffer(second)}
        assert len(buffers | {thread_buffer.buffer, get_buffer(first)}) == 3
    with ThreadPoolExecutor(1) as third:
        assert get_buffer(third) in buffers
