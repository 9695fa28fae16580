"""Progress output in a log, a terminal and a notebook."""

import os
import pty
import sys
import types

from cache_harness import BLOCK_UNTIL_RELEASED, make_kernel

from jitgemm.jit import binaries


def test_log_reporter_prints_one_line_before_compile(harness):
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    process = harness.start_script(
        "binaries.get_or_compile_binary(make_kernel()); binaries.get_or_compile_binary(make_kernel())"
    )
    assert process.stderr.readline() == "jitgemm: compiling tiny_1 for gfx942: the cache is empty\n"
    harness.release_compilers()
    result = harness.wait_for_success(process)
    assert (result.stdout, result.stderr) == ("", "")


def test_terminal_reporter_shows_elapsed_time(harness):
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    master_fd, tty_fd = pty.openpty()
    process = harness.start_script("binaries.get_or_compile_binary(make_kernel())", stderr=tty_fd, TERM="xterm")
    os.close(tty_fd)
    output = b""
    while b" s, compiling tiny_1" not in output:
        output += os.read(master_fd, 4096)
    assert b"the cache is empty" in output
    harness.release_compilers()
    while b"tiny_1 is ready after " not in output:
        output += os.read(master_fd, 4096)
    harness.wait_for_success(process)
    os.close(master_fd)


def test_notebook_reporter_updates_one_output(harness, monkeypatch, caplog):
    outputs = []

    def create_display(bundle, raw, display_id):
        outputs.append([])
        return types.SimpleNamespace(update=update_display)

    def update_display(bundle, raw):
        outputs[-1].append(bundle["text/plain"])
        if " s, compiling" in bundle["text/plain"]:
            harness.release_compilers()

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=create_display))
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    binaries.get_or_compile_binary(make_kernel())
    [states] = outputs
    assert states[0] == "jitgemm: compiling tiny_1 for gfx942: the cache is empty"
    assert "tiny_1 is ready after" in states[-1]
    assert not caplog.messages


def test_terminal_reporter_keeps_refreshing_after_another_reporter_closes(harness):
    master_fd, tty_fd = pty.openpty()
    script = """
        from jitgemm.jit.progress import create_reporter
        first, second = create_reporter(), create_reporter()
        first.report_stage("first")
        second.report_stage("second [bold]")
        first.close("first is ready")
        wait_until((harness.tools / "released").exists)
        second.close("second is ready")
    """
    process = harness.start_script(script, stderr=tty_fd, TERM="xterm")
    os.close(tty_fd)
    output = b""
    while b"jitgemm: 1 s, second [bold]" not in output.partition(b"first is ready after")[2]:
        output += os.read(master_fd, 4096)
    assert output.rindex(b"\x1b[?25h") > output.rindex(b"\x1b[?25l")  # the cursor is visible
    harness.release_compilers()
    harness.wait_for_success(process)
    os.close(master_fd)
