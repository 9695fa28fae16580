"""Corrupt entries, full disks and failing compilers."""

import errno
import re
import shutil
from pathlib import Path

import pytest
from cache_harness import HANG, get_expected_binary, make_kernel, wait_until

import jitgemm
from jitgemm.cache import entries, listing
from jitgemm.compiler import source
from jitgemm.errors import CacheMissError, CompileError
from jitgemm.jit import binaries


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "bit-flipped": flip_bit,
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_get_or_compile_binary_rebuilds_corrupt_entry_once(harness, corruption):
    binaries.get_or_compile_binary(make_kernel())
    [entry] = harness.list_entries()
    for rebuild_count, name in enumerate(entries.FILES, 1):
        CORRUPTIONS[corruption](entry / name)
        assert listing.verify_cache().damaged == [entry / name]
        assert (
            binaries.get_or_compile_binary(make_kernel())
            == binaries.get_or_compile_binary(make_kernel())
            == get_expected_binary(make_kernel())
        )
        assert harness.compile_count == 1 + rebuild_count
        assert not listing.verify_cache().damaged


def test_get_or_compile_binary_rebuilds_corrupt_entry_and_identity_once_across_processes(harness):
    binaries.get_or_compile_binary(make_kernel())
    for path in (harness.list_entries()[0] / "kernel.bin", *harness.cache.glob("v1/toolchains/*")):
        flip_bit(path)
    harness.run_script("""
        def run_rank(_):
            assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
        run_concurrently(4, run_rank)
    """)
    assert (harness.compile_count, len(harness.list_entries())) == (2, 1)


def test_get_or_compile_binary_requires_only_binary_and_manifest_when_compiling_is_forbidden(harness):
    binaries.get_or_compile_binary(make_kernel())
    [entry] = harness.list_entries()
    (entry / "log.txt").unlink()
    with jitgemm.configure(on_miss="error"):
        assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
        flip_bit(entry / "kernel.bin")
        with pytest.raises(CacheMissError, match="corrupt"):
            binaries.get_or_compile_binary(make_kernel())


def test_get_or_compile_binary_rejects_entry_at_another_kernels_path(harness):
    binaries.compile_kernels([make_kernel(1), make_kernel(2)])
    first, second = harness.list_entries()
    shutil.copytree(first, second, dirs_exist_ok=True)
    assert binaries.get_or_compile_binary(make_kernel(2)) == get_expected_binary(make_kernel(2))


@pytest.mark.parametrize("name", entries.FILES)
def test_get_or_compile_binary_succeeds_without_partial_entry_when_disk_is_full(harness, monkeypatch, caplog, name):
    write_bytes = Path.write_bytes

    def write_until_disk_full(path, content):
        if path.name == name and harness.cache in path.parents:
            write_bytes(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    assert "No space left" in caplog.text
    assert not harness.list_entries() + harness.list_temporary_files()
    binaries.compile_kernels([make_kernel()])
    assert len(harness.list_entries()) == 1


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (": >kernel.co; exit 0", "0 bytes are not a complete ELF file"),
        ("exit 0", "0 bytes are not a complete ELF file"),
        ("head -c 2000 /bin/sh >kernel.co; exit 0", "2000 bytes are not a complete ELF file"),
        ('cp "$stub_dir/header" kernel.co; kill -9 $$', "killed.*memory"),
        ("echo 'kernel.hip:1: error: no such thing'; exit 1", "status 1\nkernel.hip:1: error: no such thing"),
    ],
)
def test_get_or_compile_binary_publishes_no_incomplete_output_and_allows_retry(harness, hook, message):
    harness.set_hook(hook)
    with pytest.raises(CompileError, match=message):
        binaries.get_or_compile_binary(make_kernel())
    assert not harness.list_entries() + harness.list_temporary_files()
    harness.set_hook("")
    assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())


@pytest.mark.parametrize("mode", [0o755, 0o555])
def test_get_or_compile_binary_error_names_directory_with_debug_files(harness, mode):
    harness.cache.mkdir(mode)
    harness.set_hook("exit 1")
    with pytest.raises(CompileError) as raised:
        binaries.get_or_compile_binary(make_kernel())
    directory = Path(re.search("log are in (.*)", str(raised.value))[1])
    assert (directory / "source.txt").read_text() == source.render_source(make_kernel())
    assert "hipcc" in (directory / "command.txt").read_text()
    assert (directory / "log.txt").read_text() == "a line of log\n"


def test_get_or_compile_binary_kills_process_group_on_timeout(harness):
    binaries.get_or_compile_binary(make_kernel(2))
    harness.set_hook(HANG)
    with jitgemm.configure(compile_timeout=0.5), pytest.raises(CompileError, match=r"after 0\.5 s.*COMPILE_TIMEOUT"):
        binaries.get_or_compile_binary(make_kernel())
    wait_until(lambda: not harness.list_running_compilers())
