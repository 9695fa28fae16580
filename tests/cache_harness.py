"""Minimal kernels, a scriptable hipcc stub, and subprocesses that share a cache. The subprocesses import this too."""

import os
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

from jitgemm.compiler import source
from jitgemm.problem.kernel import KernelSpec

ELF_HEADER = b"\x7fELF".ljust(64, b"\0")
TEMPLATE = 'extern "C" __attribute__((global)) void KERNEL_NAME(int* out) { *out = VALUE; }\n'

# The stub outputs an ELF header followed by the source, so that a test can compute the expected binary of any kernel.
HIPCC_STUB = """#!/bin/sh
stub_dir=$(dirname "$0")
if [ "$1" = --version ]; then
    echo queried >>"$stub_dir/version_queries"; . "$stub_dir/version_hook"; cat "$stub_dir/version"; exit
fi
echo $$ >>"$stub_dir/compiles"
echo "a line of log"
. "$stub_dir/compile_hook"
cat "$stub_dir/header" kernel.hip >kernel.co
"""
HANG = 'sleep 600 & echo $! >>"$stub_dir/children"; wait'
BLOCK_UNTIL_RELEASED = 'until [ -e "$stub_dir/released" ]; do sleep 0.02; done'

SCRIPT_PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
import jitgemm
from jitgemm.compiler import source
from jitgemm.jit import binaries
from cache_harness import *
harness = CacheHarness(os.environ["HARNESS_ROOT"])
source.KERNEL_SRC = harness.templates
"""


def make_kernel(value=1, target="gfx942", ck=False):
    name, template = ("ck_tiny", "amd/ck_tiny.h") if ck else ("tiny", "tiny.h")
    return KernelSpec(target, f"{name}_{value}", template, (("VALUE", value),))


def get_expected_binary(kernel):
    return ELF_HEADER + source.render_source(kernel).encode()


def fork_child(function):
    """Call `function` in a child process and return its pid. The child exits with 0 only if `function` returns."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def run_concurrently(process_count, function):
    """Call `function(index)` in `process_count` concurrent processes."""
    import jitgemm.jit.jobs  # noqa: F401  (imported once, before the forks)

    pids = [fork_child(lambda index=index: function(index)) for index in range(process_count)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * process_count


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


class CacheHarness:
    """An isolated cache, temporary directory, template directory, CK tree and hipcc stub under `root`."""

    def __init__(self, root):
        self.root = Path(root)
        self.cache, self.tools, self.ck, self.temp = (self.root / name for name in ("cache", "tools", "ck", "temp"))
        self.templates = self.root / "templates"
        self.hipcc = self.tools / "hipcc"
        self.processes = []

    def create_files(self):
        for directory in (self.tools, self.ck / "include/ck/utility", self.temp, self.templates / "amd"):
            directory.mkdir(parents=True)
        (self.templates / "tiny.h").write_text(TEMPLATE)
        (self.templates / "amd/ck_tiny.h").write_text("#include <ck/ck.hpp>\n" + TEMPLATE)
        (self.ck / "include/ck/ck.hpp").write_text('#include "ck/config.h"\n#include "ck/utility/nested.hpp"\n')
        (self.ck / "include/ck/utility/nested.hpp").write_text("constexpr int nested = 1;\n")
        (self.tools / "header").write_bytes(ELF_HEADER)
        self.hipcc.write_text(HIPCC_STUB)
        self.hipcc.chmod(0o755)
        self.install_hipcc("6.4.1")
        self.set_hook("")
        self.set_hook("", "version_hook")

    def install_hipcc(self, version):
        (self.tools / "version").write_text(f"HIP version: {version}\nclang version 19.0\nInstalledDir: {self.tools}\n")
        with self.hipcc.open("a") as hipcc_file:
            hipcc_file.write(f"# {version}\n")

    def set_hook(self, shell_script, name="compile_hook"):
        """Atomically replace the script that the stub runs before it writes its output."""
        (self.tools / "staged_hook").write_text(shell_script + "\n")
        (self.tools / "staged_hook").replace(self.tools / name)

    def release_compilers(self):
        """Unblock the stubs that are running BLOCK_UNTIL_RELEASED."""
        (self.tools / "released").touch()

    def read_stub_log(self, name):
        return (self.tools / name).read_text().split() if (self.tools / name).exists() else []

    @property
    def compile_count(self):
        return len(self.read_stub_log("compiles"))

    def list_running_compilers(self):
        return [pid for pid in self.read_stub_log("compiles") + self.read_stub_log("children") if is_running(pid)]

    def list_entries(self):
        return sorted(self.cache.glob("v1/kernels/*/*/*"))

    def list_temporary_files(self):
        return [*self.cache.glob("v1/locks/*"), *self.cache.glob("v1/staging/*"), *self.temp.iterdir()]

    def start_script(self, script, stderr=subprocess.PIPE, **variables):
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **variables}
        process = subprocess.Popen(
            [sys.executable, "-c", SCRIPT_PRELUDE + textwrap.dedent(script)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.processes.append(process)
        return process

    def wait_for_success(self, process):
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == 0, stderr
        return subprocess.CompletedProcess(process.args, 0, stdout, stderr)

    def run_script(self, script, **variables):
        return self.wait_for_success(self.start_script(script, **variables))
