"""The `jitgemm cache` commands and the functions that implement them."""

import json
import os
import time
import zipfile

import pytest
from cache_harness import BLOCK_UNTIL_RELEASED, get_expected_binary, make_kernel, read_tree, wait_until

import jitgemm
from jitgemm.cache import bundles, cleanup, listing, tuning_records
from jitgemm.errors import CacheMissError, CompileError, JitGemmError
from jitgemm.jit import binaries
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import PlannerOverrides

KERNELS = [make_kernel(1), make_kernel(2), make_kernel(3, "gfx950")]


@pytest.fixture
def warm_harness(harness):
    for kernel in KERNELS:
        binaries.get_or_compile_binary(kernel)
    return harness


def list_kernel_names():
    return [entry.kernel for entry in listing.listing()]


def test_listing_renders_as_text_html_and_json(warm_harness, run_cli):
    status, text = run_cli("cache", "list")
    assert status == 0 and "3 entries" in text and "tiny_3" in text and "HIP 6.4.1" in text
    assert "tiny_2</td>" in listing.listing()._repr_html_()
    [entry] = json.loads(run_cli("cache", "list", "--target", "GFX950", "--json")[1])
    assert (entry["kernel"], entry["path"]) == ("tiny_3", str(warm_harness.list_entries()[2]))


@pytest.mark.parametrize("name", ["list", "verify", "prune", "clear"])
def test_cache_commands_do_not_create_missing_cache(harness, run_cli, name):
    status, text = run_cli("cache", name)
    assert status == 0 and "0 entries" in text
    assert not harness.cache.exists()


def test_prune_removes_only_entries_that_verify_reports_corrupt(warm_harness, run_cli):
    assert run_cli("cache", "verify")[0] == 0
    manifest_path = warm_harness.list_entries()[1] / "entry.json"
    manifest_path.write_text("{")
    status, text = run_cli("cache", "verify", "--json")
    assert (status, json.loads(text)) == (1, {"entries": 3, "damaged": [str(manifest_path)]})
    assert "(corrupt)" in run_cli("cache", "list")[1]
    assert "entry.json is corrupt" in run_cli("cache", "export", warm_harness.root / "bundle")[1]
    assert json.loads(run_cli("cache", "prune", "--json")[1])["entries"] == 1
    assert (list_kernel_names(), run_cli("cache", "verify")[0]) == (["tiny_1", "tiny_3"], 0)


def test_prune_evicts_oldest_entries_by_age_or_size(warm_harness, run_cli, monkeypatch):
    run_cli("cache", "prune", "--older-than", 1, "--max-size", "1 gb")
    assert len(list_kernel_names()) == 3
    run_cli("cache", "prune", "--max-size", f"{sum(entry.bytes for entry in listing.listing()) - 1}B")
    assert list_kernel_names() == ["tiny_2", "tiny_3"]
    future_time = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: future_time)
    run_cli("cache", "prune", "--older-than", 1)
    assert list_kernel_names() == []


@pytest.mark.parametrize("limit", ["--max-size=500", "--max-size=-1G", "--older-than=-1", "--older-than=nan"])
def test_prune_rejects_ambiguous_or_invalid_limit(warm_harness, run_cli, limit):
    assert run_cli("cache", "prune", limit)[0] == 1
    assert len(list_kernel_names()) == 3


def test_prune_removes_files_of_failed_and_killed_builds(harness):
    harness.set_hook("exit 1")
    with pytest.raises(CompileError):
        binaries.get_or_compile_binary(make_kernel())
    stale_directory, active_directory = (harness.cache / "v1/staging" / (digit * 32) for digit in "01")
    for directory in (stale_directory, active_directory):
        directory.mkdir()
        (directory / "kernel.bin").touch()
    os.utime(stale_directory, (0, 0))
    (harness.cache / f"v1/locks/{'0' * 32}-{'0' * 32}.lock").touch()
    cleanup.prune_cache()
    assert harness.list_temporary_files() == [active_directory]
    assert not read_tree(harness.cache / "v1/failures")


@pytest.mark.parametrize("arguments", [["clear", "--preferences"], ["prune", "--older-than=0"]])
def test_clear_and_prune_preserve_unrelated_files_and_symlink_targets(warm_harness, run_cli, arguments):
    first, second, third = warm_harness.list_entries()
    link_target = warm_harness.root / "link_target"
    second.rename(link_target)
    second.symlink_to(link_target)
    subdirectories = [
        "",
        "v1",
        "v2",
        *(f"v1/{name}" for name in ("kernels", "staging", "locks", "preferences", "toolchains")),
    ]
    unrelated_paths = [
        directory / "notes.json"
        for directory in (*(warm_harness.cache / name for name in subdirectories), first, first.parent)
    ]
    for path in unrelated_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("foreign")
        os.utime(path, (0, 0))
    target_contents = read_tree(link_target)
    assert run_cli("cache", *arguments)[0] == 0
    assert all(path.read_text() == "foreign" for path in unrelated_paths)
    assert read_tree(link_target) == target_contents
    assert not third.exists() and not (first / "kernel.bin").exists()
    assert run_cli("cache", "verify")[0] == 0
    assert binaries.get_or_compile_binary(KERNELS[0]) == get_expected_binary(KERNELS[0])


def test_clear_modifies_only_first_directory_and_rejects_read_only_cache(warm_harness, run_cli):
    with jitgemm.configure(cache_dir=[warm_harness.root / "first", warm_harness.cache]):
        run_cli("cache", "clear")
    (warm_harness.cache / "v1/kernels").chmod(0o555)
    assert "cannot be written" in run_cli("cache", "clear")[1]
    assert len(list_kernel_names()) == 3


def test_clear_cache_preserves_lock_of_running_build(harness):
    harness.set_hook(BLOCK_UNTIL_RELEASED)
    future = binaries.compile_in_background(make_kernel())
    wait_until(lambda: harness.compile_count)
    cleanup.clear_cache()
    assert len(list(harness.cache.glob("v1/locks/*"))) == 1
    harness.release_compilers()
    assert future.result(60) == binaries.get_cached_binary(make_kernel()) == get_expected_binary(make_kernel())


def test_clear_and_prune_are_safe_during_concurrent_use(harness):
    workers = harness.start_script("""
        def run_rank(rank):
            for kernel in map(make_kernel, [1, 2] * 8):
                assert binaries.get_or_compile_binary(kernel) == get_expected_binary(kernel)
                time.sleep(0.005)
        run_concurrently(3, run_rank)
    """)
    removed_count = 0
    while workers.poll() is None:
        removed_count += cleanup.prune_cache().entries + cleanup.clear_cache().entries
        time.sleep(0.01)
    assert "could not be stored" not in harness.wait_for_success(workers).stderr
    assert removed_count and not listing.verify_cache().damaged


def test_import_bundle_restores_entries_and_records_without_compiler(warm_harness, run_cli):
    tuning_records.store_tuning_results({"a": "first", "b": "old"})
    tuning_records.ban_instance("banned")
    bundle = warm_harness.root / "kernels [1] $HOME.bundle"
    assert run_cli("cache", "export", bundle)[0] == 0
    assert zipfile.ZipFile(bundle).testzip() is None
    with jitgemm.configure(cache_dir=warm_harness.root / "server", hipcc="/absent", on_miss="error"):
        tuning_records.store_tuning_results({"b": "new"})
        assert "Imported 3 entries, tuning results: 2, bans: 1" in run_cli("cache", "import", bundle)[1]
        assert [binaries.get_or_compile_binary(kernel) for kernel in KERNELS] == [
            get_expected_binary(kernel) for kernel in KERNELS
        ]
        assert load_planner_overrides() == PlannerOverrides(frozenset({"banned"}), {"a": "first", "b": "new"})
        warm_harness.root.joinpath(
            "server", warm_harness.list_entries()[0].relative_to(warm_harness.cache), "kernel.bin"
        ).unlink()
        assert bundles.import_bundle(bundle).already_present == 2
        assert not listing.verify_cache().damaged


def test_import_bundle_rejects_any_corruption_without_writing(warm_harness):
    bundle = warm_harness.root / "bundle"
    bundles.export_bundle(bundle, "gfx950")
    valid_bytes = bundle.read_bytes()
    bit_flipped_variants = [
        valid_bytes[:offset] + bytes([valid_bytes[offset] ^ 1]) + valid_bytes[offset + 1 :]
        for offset in range(0, len(valid_bytes), 11)
    ]
    with jitgemm.configure(cache_dir=warm_harness.root / "server"):
        for corrupt_bytes in (
            b"",
            valid_bytes[:-1],
            valid_bytes[: len(valid_bytes) // 2],
            valid_bytes + b"\n",
            *bit_flipped_variants,
        ):
            bundle.write_bytes(corrupt_bytes)
            with pytest.raises(JitGemmError, match="nothing was changed"):
                bundles.import_bundle(bundle)
    assert not (warm_harness.root / "server").exists()


def test_export_bundle_overwrites_only_bundles(warm_harness, run_cli):
    path = warm_harness.root / "shapes.csv"
    path.write_text("M,N,K")
    assert "is not a bundle" in run_cli("cache", "export", path)[1]
    assert path.read_text() == "M,N,K"
    assert [run_cli("cache", "export", warm_harness.root / "bundle")[0] for _ in range(2)] == [0, 0]
    assert "has no entries for sm90" in run_cli("cache", "export", warm_harness.root / "bundle", "--target=sm90")[1]


def test_import_entry_restores_exported_entry(warm_harness):
    data = binaries.export_entry(KERNELS[1])
    with jitgemm.configure(cache_dir=warm_harness.root / "rank"):
        with pytest.raises(CacheMissError):
            binaries.export_entry(KERNELS[1])
        binaries.import_entry(data)
        assert (list_kernel_names(), binaries.get_cached_binary(KERNELS[1])) == (
            ["tiny_2"],
            get_expected_binary(KERNELS[1]),
        )
