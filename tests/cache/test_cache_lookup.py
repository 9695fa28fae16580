"""Cache keys, hits, misses and the explanation of a miss."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from cache_harness import TEMPLATE, get_expected_binary, make_kernel, read_tree

import jitgemm
from jitgemm import settings
from jitgemm.backends.amd import toolchain
from jitgemm.cache import entries, listing
from jitgemm.compiler import source
from jitgemm.errors import CacheMissError
from jitgemm.jit import binaries

AUDITED_HIT_SCRIPT = """
def reject_side_effects(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    reads_ck = event == "open" and str(arguments[0]).endswith(".hpp")
    if writes or reads_ck or event in ("subprocess.Popen", "os.mkdir", "os.rename", "os.utime"):
        os._exit(print(event, arguments, file=sys.stderr, flush=True) or 1)
sys.dont_write_bytecode = True
sys.addaudithook(reject_side_effects)
assert binaries.get_or_compile_binary(make_kernel(ck=True)) == get_expected_binary(make_kernel(ck=True))
assert (jitgemm.stats().disk_hits, jitgemm.stats().compiles) == (1, 0)
assert not {"torch", "rich", "filelock", "subprocess", "zipfile", "concurrent.futures"} & (set(sys.modules) - before)
"""


def test_get_or_compile_binary_compiles_once_then_reads_disk(harness):
    before = jitgemm.stats()
    assert binaries.get_cached_binary(make_kernel()) is None
    assert (
        binaries.get_or_compile_binary(make_kernel())
        == binaries.get_or_compile_binary(make_kernel())
        == get_expected_binary(make_kernel())
    )
    after = jitgemm.stats()
    assert (after.compiles - before.compiles, after.disk_hits - before.disk_hits, harness.compile_count) == (1, 1, 1)
    assert after.compile_seconds > before.compile_seconds
    assert not harness.list_temporary_files()


def test_get_or_compile_binary_stores_source_command_and_log(harness):
    binaries.get_or_compile_binary(make_kernel())
    [entry] = harness.list_entries()
    assert (entry / "source.txt").read_text() == source.render_source(make_kernel())
    assert "--offload-arch=gfx942" in (entry / "command.txt").read_text()
    assert (entry / "log.txt").read_text() == "a line of log\n"


def test_cache_hit_starts_no_process_reads_no_header_and_writes_no_file(harness):
    binaries.get_or_compile_binary(make_kernel(ck=True))
    harness.run_script("del sys.modules['subprocess']; before = set(sys.modules)" + AUDITED_HIT_SCRIPT)


def test_cache_hit_works_in_read_only_container_without_compiler(harness):
    binaries.get_or_compile_binary(make_kernel(ck=True))
    with tempfile.TemporaryDirectory(dir="/tmp") as shared_root:  # other users cannot read tmp_path
        cache = shutil.copytree(harness.cache, Path(shared_root, "cache"))
        for path in (*cache.rglob("*"), cache, Path(shared_root)):
            path.chmod(path.stat().st_mode & ~0o222 if path != Path(shared_root) else 0o755)
        drop_privileges_script = """
import jitgemm.backends.amd.toolchain
source.render_source(make_kernel(ck=True))
before = set(sys.modules)
if os.getuid() == 0:
    os.setgid(54321)
    os.setuid(54321)
"""
        harness.run_script(
            drop_privileges_script + AUDITED_HIT_SCRIPT,
            JITGEMM_CACHE_DIR=cache,
            HOME=None,
            JITGEMM_HIPCC="/absent",
            PATH="",
        )


def change_template(harness, monkeypatch):
    (harness.templates / "amd/ck_tiny.h").write_text(TEMPLATE + "// changed\n")
    source._load_template.cache_clear()


def add_flag(harness, monkeypatch):
    flags = toolchain.get_compiler_flags
    monkeypatch.setattr(toolchain, "get_compiler_flags", lambda kernel: (*flags(kernel), "-ffast-math"))


def change_one_byte_of_ck(harness, monkeypatch):
    header = harness.ck / "include/ck/utility/nested.hpp"
    before = header.stat()
    header.write_text(header.read_text().replace("1", "2"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_device_libraries(harness, monkeypatch):
    (harness.root / "ocml.bc").write_bytes(b"other")
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(harness.root))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (change_template, "source"),
        (add_flag, "flags (cached: None; needed: -ffast-math)"),
        (
            lambda harness, _: harness.install_hipcc("7.0.0"),
            "hipcc (cached: HIP 6.4.1, clang version 19.0; needed: HIP 7.0.0",
        ),
        (change_one_byte_of_ck, "ck (cached: headers"),
        (lambda _, patch: patch.setattr(toolchain, "render_ck_config", lambda target: "#define OTHER"), "ck (cached:"),
        (change_device_libraries, "device libraries"),
    ],
)
def test_explain_miss_names_changed_compile_input(harness, monkeypatch, caplog, change, field):
    binaries.get_or_compile_binary(make_kernel(ck=True))
    change(harness, monkeypatch)
    settings.invalidate_caches()  # otherwise the fingerprint stays memoized until the next compile
    binaries.get_or_compile_binary(make_kernel(ck=True))
    assert harness.compile_count == 2
    assert f"differs in {field}" in caplog.messages[-1]


def test_query_identity_detects_toolchain_upgrade_before_compile(harness):
    binaries.get_or_compile_binary(make_kernel(1))
    harness.install_hipcc("7.0.0")
    binaries.get_or_compile_binary(make_kernel(2))
    assert [entry.toolchain["hipcc"][:9] for entry in listing.listing()] == ["HIP 6.4.1", "HIP 7.0.0"]


def test_get_or_compile_binary_misses_in_new_process_after_ck_header_change(harness, monkeypatch):
    binaries.get_or_compile_binary(make_kernel(ck=True))
    change_one_byte_of_ck(harness, monkeypatch)
    assert "differs in ck" in harness.run_script("binaries.get_or_compile_binary(make_kernel(ck=True))").stderr
    assert harness.compile_count == 2


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (make_kernel(1, "gfx950"), "differs in target (cached: gfx942; needed: gfx950)"),
        (make_kernel(2, "gfx950"), "differ in target (cached: gfx942; needed: gfx950)"),
        (make_kernel(2), "the nearest entry, tiny_1, differs in VALUE (cached: 1; needed: 2)"),
    ],
)
def test_explain_miss_names_field_that_differs_from_nearest_entry(harness, kernel, reason):
    binaries.compile_kernels([make_kernel(1), make_kernel(2, ck=True)])
    before = read_tree(harness.cache)
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError) as raised:
        binaries.get_or_compile_binary(kernel)
    assert reason in str(raised.value)
    assert str(harness.cache) in str(raised.value)
    assert read_tree(harness.cache) == before


def test_explain_miss_names_other_cache_format(harness):
    (harness.cache / "v2").mkdir(parents=True)
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match=r"format \(cached: v2; needed: v1"):
        binaries.get_or_compile_binary(make_kernel())


def test_get_or_compile_binary_hits_after_relocating_cache_compiler_and_ck(harness):
    binaries.get_or_compile_binary(make_kernel(ck=True))
    cache, tools, ck = (
        directory.rename(f"{directory}-moved") for directory in (harness.cache, harness.tools, harness.ck)
    )
    (tools / "version").write_text((tools / "version").read_text().replace(str(harness.tools), str(tools)))
    script = "binaries.get_or_compile_binary(make_kernel(ck=True)); assert jitgemm.stats().compiles == 0"
    harness.run_script(script, JITGEMM_CACHE_DIR=cache, JITGEMM_HIPCC=tools / "hipcc", JITGEMM_CK_DIR=ck)


@pytest.mark.parametrize(
    "condition", ["forbidden", "no hipcc", "old hipcc", "no CK", "unsupported CK", "read-only cache"]
)
def test_get_or_compile_binary_uses_other_toolchain_entry_when_rebuild_is_unavailable(harness, condition):
    cached_binary = binaries.get_or_compile_binary(make_kernel(ck=True))
    harness.install_hipcc("5.7.1" if condition == "old hipcc" else "7.0.0")
    harness.set_hook("echo 'error: \"jitgemm: unsupported CK\"'; exit 1" if condition == "unsupported CK" else "exit 1")
    if condition == "read-only cache":
        (harness.cache / "v1/kernels").chmod(0o555)
    overrides = {"forbidden": {"on_miss": "error"}, "no hipcc": {"hipcc": "/absent"}, "no CK": {"ck_dir": "/absent"}}
    with jitgemm.configure(**overrides.get(condition, {})):
        assert binaries.get_or_compile_binary(make_kernel(ck=True)) == cached_binary
    assert len(harness.list_entries()) == 1


def test_try_query_identity_queries_unusable_hipcc_once(harness):
    kernels = [make_kernel(value) for value in range(3)]
    binaries.compile_kernels(kernels)
    harness.install_hipcc("5.7.1")
    settings.invalidate_caches()
    assert all(map(binaries.get_cached_binary, kernels))
    assert len(harness.read_stub_log("version_queries")) == 2


def test_find_entry_prefers_local_toolchain(harness):
    old_binary = binaries.get_or_compile_binary(make_kernel())
    harness.install_hipcc("7.0.0")
    settings.invalidate_caches()
    harness.set_hook('cat "$stub_dir/header" "$stub_dir/version" >kernel.co; exit')
    new_binary = binaries.get_or_compile_binary(make_kernel())
    assert new_binary != old_binary
    with jitgemm.configure(hipcc="/absent"):
        assert binaries.get_or_compile_binary(make_kernel()) == new_binary
    harness.install_hipcc("6.4.1")
    settings.invalidate_caches()
    assert binaries.get_or_compile_binary(make_kernel()) == old_binary
    with jitgemm.configure(on_miss="error"):
        assert binaries.get_or_compile_binary(make_kernel()) == old_binary
    assert harness.compile_count == 2


def test_compile_kernels_reads_all_cache_directories_and_writes_first(harness):
    binaries.get_or_compile_binary(make_kernel(1))
    before = read_tree(harness.cache)
    with jitgemm.configure(cache_dir=f"{harness.root / 'first'}{os.pathsep}{harness.cache}"):
        binaries.compile_kernels([make_kernel(1), make_kernel(2)])
    assert harness.compile_count == 2
    assert read_tree(harness.cache) == before
    assert [entry.parent.name for entry in entries.list_entries(harness.root / "first")] == ["tiny_2"]


@pytest.mark.parametrize("cache_state", ["read-only", "a file"])
def test_get_or_compile_binary_succeeds_without_writable_cache(harness, caplog, cache_state):
    harness.cache.mkdir(0o555) if cache_state == "read-only" else harness.cache.write_text("foreign")
    assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    assert "could not be stored" in caplog.text
    assert not read_tree(harness.cache)


@pytest.mark.parametrize(
    "compile_kernel",
    [
        lambda kernel: binaries.compile_in_background(kernel).result(60),
        lambda kernel: binaries.compile_kernels([kernel]),
    ],
)
def test_get_cached_binary_returns_unstored_binary(harness, compile_kernel):
    harness.cache.mkdir(0o555)
    compile_kernel(make_kernel())
    assert (
        binaries.get_cached_binary(make_kernel())
        == binaries.get_or_compile_binary(make_kernel())
        == get_expected_binary(make_kernel())
    )
    assert harness.compile_count == 1


def test_compile_in_background_memoizes_fallback_after_toolchain_error(harness):
    binaries.get_or_compile_binary(make_kernel())
    harness.install_hipcc("6.5.0")
    harness.set_hook("echo 'error: invalid target ID'; exit 1")
    settings.invalidate_caches()
    assert (
        binaries.compile_in_background(make_kernel()).result(60)
        == binaries.get_cached_binary(make_kernel())
        == get_expected_binary(make_kernel())
    )


def test_get_or_compile_binary_warns_about_cache_dir_without_home_directory(harness):
    script = """
        import pwd
        pwd.getpwuid = {}.__getitem__
        assert binaries.get_or_compile_binary(make_kernel()) == get_expected_binary(make_kernel())
    """
    stderr = harness.run_script(script, JITGEMM_CACHE_DIR=None, HOME=None, XDG_CACHE_HOME=None).stderr
    assert "could not be stored" in stderr and "JITGEMM_CACHE_DIR" in stderr


@pytest.mark.parametrize(("name", "value"), [("cache_dir", 3), ("ban", [1]), ("ban", True), ("record", True)])
def test_configure_names_setting_with_invalid_type(name, value):
    with pytest.raises(TypeError, match=f"{name} is .*; use a"):
        jitgemm.configure(**{name: value})


def test_configure_rejects_unknown_home_directory():
    with pytest.raises(ValueError, match="'~no-such-user/kernels' names a home"):
        jitgemm.configure(cache_dir="~no-such-user/kernels")


def test_get_settings_keeps_relative_paths_after_chdir(harness, monkeypatch):
    monkeypatch.chdir(harness.root)
    monkeypatch.setenv("JITGEMM_RECORD", f"{harness.root.name}.csv")
    with jitgemm.configure(cache_dir="kernels"):
        monkeypatch.chdir(harness.temp)
        assert settings.get_settings().cache_dir == (harness.root / "kernels",)
        assert settings.get_settings().record == harness.root / f"{harness.root.name}.csv"


def test_explain_miss_names_only_template_when_templates_differ(harness):
    binaries.get_or_compile_binary(make_kernel())
    suffix_pattern = r"differs in template \(cached: tiny.h; needed: amd/ck_tiny.h\)\.$"
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match=suffix_pattern):
        binaries.get_or_compile_binary(make_kernel(ck=True))


def test_compile_kernels_compiles_each_missing_kernel_once_despite_on_miss_error(harness, caplog):
    binaries.get_or_compile_binary(make_kernel(2))
    caplog.clear()
    kernels, completed = [make_kernel(1), make_kernel(2), make_kernel(3), make_kernel(1)], []
    with jitgemm.configure(on_miss="error"):
        compiled_binaries = binaries.compile_kernels(
            kernels, lambda kernel, compiled: completed.append((kernel.name, compiled))
        )
    assert compiled_binaries == {kernel: get_expected_binary(kernel) for kernel in kernels}
    assert sorted(completed) == [("tiny_1", True), ("tiny_2", False), ("tiny_3", True)]
    assert (harness.compile_count, caplog.messages) == (3, [])
