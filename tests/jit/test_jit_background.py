"""Background compiles."""

import pytest
from cache_harness import BLOCK_UNTIL_RELEASED, HANG, get_expected_binary, make_kernel, wait_until

import jitgemm
from jitgemm.errors import CacheMissError, CompileError
from jitgemm.jit import binaries, limits


def test_compile_in_background_shares_one_future_and_caches_result(harness):
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    future = binaries.compile_in_background(make_kernel())
    assert binaries.compile_in_background(make_kernel()) is future
    assert not future.done() and not future.cancel()
    harness.release_compilers()
    assert binaries.get_or_compile_binary(make_kernel()) == future.result(60) == get_expected_binary(make_kernel())
    assert binaries.compile_in_background(make_kernel()).done()
    assert harness.compile_count == 1


def test_acquire_compile_slot_separates_low_and_high_memory_jobs(harness, monkeypatch):
    monkeypatch.setattr(limits, "get_job_limit", lambda high_memory: 1)
    monkeypatch.setattr(limits, "_semaphores", {})
    harness.set_hook(f"if grep -q ck_tiny kernel.hip; then {BLOCK_UNTIL_RELEASED}; fi")
    ck_future = binaries.compile_in_background(make_kernel(ck=True))
    wait_until(lambda: harness.compile_count)
    assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    assert not ck_future.done()
    harness.release_compilers()
    ck_future.result(60)


def test_compile_in_background_logs_failure_once_and_does_not_retry(harness, caplog):
    harness.set_hook("echo 'error: the message'; exit 1")
    for _ in range(3):
        with pytest.raises(CompileError, match="the message"):
            binaries.compile_in_background(make_kernel()).result(60)
    assert sum("the message" in line for line in caplog.messages) == harness.compile_count == 1


def test_compile_in_background_does_not_compile_when_forbidden(harness):
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError):
        binaries.compile_in_background(make_kernel()).result()
    assert harness.compile_count == 0


@pytest.mark.parametrize("last_statement", ["pass", "raise KeyboardInterrupt"])
def test_cancel_all_jobs_stops_background_compiles_at_exit(harness, last_statement):
    harness.set_hook(HANG)
    process = harness.start_script(f"""
        futures = [binaries.compile_in_background(make_kernel(n)) for n in range(6)]
        wait_until(lambda: harness.read_stub_log("children"))
        {last_statement}
    """)
    assert "failed" not in process.communicate(timeout=120)[1]
    wait_until(lambda: not harness.list_running_compilers())
    assert not harness.list_entries() + harness.list_temporary_files()
