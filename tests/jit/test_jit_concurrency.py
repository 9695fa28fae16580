"""Concurrent processes and threads that share one cache and are killed, stopped, interrupted or forked."""

import signal
import threading

import pytest
from cache_harness import BLOCK_UNTIL_RELEASED, HANG, get_expected_binary, make_kernel, wait_until

from jitgemm.cache import listing
from jitgemm.cache.entries import CompileRequest
from jitgemm.compiler.waiting import Canceled
from jitgemm.errors import CompileError
from jitgemm.jit import binaries, limits
from jitgemm.jit.builder import build_kernel
from jitgemm.jit.progress import ProgressReporter
from jitgemm.settings import get_settings

GET_BINARY_SCRIPT = "assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())"
MULTIPROCESS_GET_BINARY_SCRIPT = f"def run_rank(_): {GET_BINARY_SCRIPT}\nrun_concurrently(16, run_rank)"


def read_stderr_lines(process, count):
    return [process.stderr.readline() for _ in range(count)]


def start_hanging_builder(harness, script=GET_BINARY_SCRIPT, **variables):
    harness.set_hook(HANG)
    builder = harness.start_script(script, **variables)
    wait_until(lambda: harness.read_stub_log("children"))
    harness.set_hook("")
    return builder


def test_get_or_compile_binary_compiles_once_for_16_processes(harness):
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    ranks = harness.start_script(MULTIPROCESS_GET_BINARY_SCRIPT)
    messages = read_stderr_lines(ranks, 16)  # a waiter may read the lock file before the owner writes its pid
    assert sum("waiting for process" in line or "waiting for another process" in line for line in messages) == 15
    harness.release_compilers()
    harness.wait_for_success(ranks)
    assert harness.compile_count == 1
    assert not harness.list_temporary_files()


@pytest.mark.parametrize("cache_mode", [0o755, 0o555])
def test_get_or_compile_binary_compiles_once_for_16_threads(harness, cache_mode):
    from jitgemm.jit import jobs

    harness.cache.mkdir(cache_mode)
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(binaries.get_or_compile_binary(make_kernel())))
        for _ in range(16)
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: sum(job.reference_count for job in list(jobs._jobs.values())) == 16)
    harness.release_compilers()
    for thread in threads:
        thread.join()
    assert (results, harness.compile_count) == ([get_expected_binary(make_kernel())] * 16, 1)


def test_build_kernel_releases_lock_and_kills_compiler_when_killed(harness):
    builder = start_hanging_builder(harness)
    waiter = harness.start_script(GET_BINARY_SCRIPT)
    assert f"waiting for process {builder.pid}" in waiter.stderr.readline()
    builder.kill()
    harness.wait_for_success(waiter)
    assert (binaries.get_or_compile_binary(make_kernel()), harness.compile_count) == (
        get_expected_binary(make_kernel()),
        2,
    )
    wait_until(lambda: not harness.list_running_compilers())


def test_acquire_any_lock_is_not_blocked_by_orphaned_compiler(harness):
    harness.set_hook(f"export stub_dir; setsid sh -c 'touch \"$stub_dir/detached\"; {BLOCK_UNTIL_RELEASED}'")
    builder = harness.start_script(GET_BINARY_SCRIPT)
    try:
        wait_until((harness.tools / "detached").exists)
        harness.set_hook("")
        builder.kill()
        assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    finally:
        harness.release_compilers()


def test_acquire_any_lock_names_stopped_owner_and_breaks_its_lock(harness):
    builder = start_hanging_builder(harness)
    builder.send_signal(signal.SIGSTOP)
    messages = harness.run_script(GET_BINARY_SCRIPT, JITGEMM_COMPILE_TIMEOUT=2).stderr
    assert f"waiting for process {builder.pid} on " in messages
    assert "tiny_1 for gfx942" in messages


def test_send_heartbeats_keeps_lock_during_slow_compile(harness, monkeypatch, caplog):
    from jitgemm.cache import locks

    harness.set_hook(BLOCK_UNTIL_RELEASED)
    builder = harness.start_script(GET_BINARY_SCRIPT)
    wait_until(lambda: harness.compile_count)
    monkeypatch.setattr(locks, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    threading.Timer(2.5, harness.release_compilers).start()
    assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    harness.wait_for_success(builder)
    assert harness.compile_count == 1


def test_build_kernel_propagates_compile_error_to_all_waiters(harness):
    harness.set_hook(f"{BLOCK_UNTIL_RELEASED}; echo 'error: the message'; exit 1")
    ranks = harness.start_script("""
        def run_rank(_):
            try:
                binaries.get_or_compile_binary(make_kernel())
            except jitgemm.JitGemmError as error:
                os.write(1, f"{'error: the message' in str(error)} ".encode())  # one atomic write
        run_concurrently(6, run_rank)
    """)
    read_stderr_lines(ranks, 6)
    harness.release_compilers()
    assert (harness.wait_for_success(ranks).stdout.split(), harness.compile_count) == (["True"] * 6, 1)


NFS_FAULTS = {
    "no-op locks": "fcntl.flock = lambda *_: None",
    "ENOLCK": "fcntl.flock = make_failing_call(errno.ENOLCK)",
    "ENOSYS": "fcntl.flock = make_failing_call(errno.ENOSYS)",
    "ESTALE": "fcntl.flock = os.listdir = Path.rename = Path.replace = make_failing_call(errno.ESTALE)",
    "delayed rename": "from jitgemm.cache import layout, entries; entries.read_files = lambda *_: {}",
}


@pytest.mark.parametrize("fault", NFS_FAULTS)
def test_get_or_compile_binary_succeeds_under_nfs_faults(harness, fault):
    harness.set_hook("sleep 0.05")
    harness.run_script(f"""
        import errno, fcntl
        import jitgemm.backends.amd.toolchain, jitgemm.jit.jobs
        def make_failing_call(code):
            def raise_error(*_):
                raise OSError(code, os.strerror(code))
            return raise_error
        def run_rank(_):
            {NFS_FAULTS[fault]}
            {GET_BINARY_SCRIPT}
        run_concurrently(4, run_rank)
    """)
    assert not listing.verify_cache().damaged
    assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())


def test_get_or_compile_binary_works_in_child_forked_during_build(harness):
    harness.run_script(f"""
        binaries.get_or_compile_binary(make_kernel(2))
        harness.set_hook(BLOCK_UNTIL_RELEASED)
        pending = binaries.compile_in_background(make_kernel())
        wait_until(lambda: harness.compile_count == 2)
        def run_child():
            assert binaries.get_or_compile_binary(make_kernel(2)) == get_expected_binary(make_kernel(2))
            harness.release_compilers()
            {GET_BINARY_SCRIPT}
            assert binaries.compile_in_background(make_kernel(3)).result() == get_expected_binary(make_kernel(3))
        assert os.waitpid(fork_child(run_child), 0)[1] == 0
        assert pending.result() == get_expected_binary(make_kernel())
    """)
    assert harness.compile_count == 3


def test_run_process_is_independent_of_forked_child(harness):
    builder = start_hanging_builder(
        harness,
        """
        binaries.compile_in_background(make_kernel())
        wait_until(lambda: harness.read_stub_log("children"))
        if not (child_pid := os.fork()):
            sys.exit()
        os.waitpid(child_pid, 0)
        fork_child(lambda: wait_until((harness.tools / "released").exists))
        resources = [harness.list_running_compilers()]
        resources += harness.cache.glob("v1/locks/*"), harness.temp.glob("*/kernel.hip")
        print(*(len(list(items)) for items in resources), flush=True)
        time.sleep(600)
        """,
    )
    try:
        assert builder.stdout.readline() == "2 1 1\n"
        builder.kill()
        wait_until(lambda: not harness.list_running_compilers())
        assert binaries.compile_in_background(make_kernel()).result(60) == get_expected_binary(make_kernel())
    finally:
        harness.release_compilers()


@pytest.mark.parametrize(
    "call", ["get_or_compile_binary(make_kernel())", "compile_kernels([make_kernel(n) for n in range(1, 9)])"]
)
def test_run_jobs_cleans_up_after_interrupt_and_allows_retry(harness, call):
    harness.set_hook(HANG)
    process = harness.start_script(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            binaries.{call}
        except KeyboardInterrupt:
            assert not harness.list_entries() + harness.list_temporary_files(), harness.list_temporary_files()
            wait_until(lambda: not harness.list_running_compilers())
            harness.set_hook("")
            {GET_BINARY_SCRIPT}
    """)
    wait_until(lambda: harness.read_stub_log("children"))
    process.send_signal(signal.SIGINT)
    harness.wait_for_success(process)
    assert len(harness.list_entries()) == 1


def test_compile_kernels_cancels_other_jobs_after_failure(harness, monkeypatch):
    monkeypatch.setattr(limits, "get_job_limit", lambda high_memory: 2)
    monkeypatch.setattr(limits, "_semaphores", {})
    harness.set_hook(
        f'if grep -q tiny_1 kernel.hip; then until [ -e "$stub_dir/children" ]; do :; done; exit 1; fi; {HANG}'
    )
    with pytest.raises(CompileError, match="tiny_1"):
        binaries.compile_kernels([make_kernel(1), make_kernel(2), make_kernel(3)])
    wait_until(lambda: not harness.list_running_compilers())
    assert not harness.list_temporary_files()


@pytest.mark.parametrize("builder_count", [24, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_build_kernel_leaves_valid_cache_when_killed_at_random_step(harness, builder_count):
    result = harness.run_script(f"""
        import random
        import jitgemm.jit.jobs
        binaries.get_or_compile_binary(make_kernel(0))
        def kill_at_step(steps):
            # Every file and process operation raises an audit event, so the kills cover each stage of a build.
            def count_event(event, arguments):
                steps[0] -= 1
                if steps[0] == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(count_event)
        def run_builder(kernel, steps):
            kill_at_step([steps])
            assert binaries.get_or_compile_binary(kernel) == get_expected_binary(kernel)
            os.kill(os.getpid(), signal.SIGKILL)
        def count_steps():
            events = []
            sys.addaudithook(lambda *_: events.append(1))
            binaries.get_or_compile_binary(make_kernel(1))
            (harness.root / "steps").write_text(str(len(events)))
        os.waitpid(fork_child(count_steps), 0)
        steps = int((harness.root / "steps").read_text())
        rng = random.Random(1)
        for kernel in map(make_kernel, range(2, 2 + {builder_count} // 2)):
            pair = [fork_child(lambda n=rng.randint(1, steps): run_builder(kernel, n)) for _ in range(2)]
            assert [os.waitpid(pid, 0)[1] for pid in pair] == [signal.SIGKILL] * 2
            binary = binaries.get_cached_binary(kernel)
            print(binary is not None)
            assert binary in (None, get_expected_binary(kernel))
            assert binaries.compile_in_background(kernel).result(60) == get_expected_binary(kernel)
    """)
    assert "False" in result.stdout
    assert listing.verify_cache() == listing.VerificationResult(2 + builder_count // 2, [])
    wait_until(lambda: not harness.list_running_compilers())


def test_acquire_any_lock_breaks_lock_of_owner_blocked_in_reporter(harness):
    owner = harness.start_script(f"""
        from jitgemm.jit import progress
        def block_forever(*_):
            print("blocked", flush=True)
            time.sleep(600)
        progress.LogReporter.report_stage = block_forever
        {GET_BINARY_SCRIPT}
    """)
    assert owner.stdout.readline() == "blocked\n"
    assert f"waiting for process {owner.pid}" in harness.run_script(GET_BINARY_SCRIPT, JITGEMM_COMPILE_TIMEOUT=2).stderr


@pytest.mark.parametrize("stage", ["version query", "lock wait"])
def test_build_kernel_raises_cancelled_before_compile_starts(harness, stage):
    if stage == "lock wait":
        start_hanging_builder(harness)
    else:
        harness.set_hook(HANG, "version_hook")
    compile_count, cancel_event = harness.compile_count, threading.Event()
    cancel_event.set()
    with pytest.raises(Canceled):
        build_kernel(CompileRequest(make_kernel()), get_settings(), ProgressReporter(), cancel_event)
    assert harness.compile_count == compile_count
