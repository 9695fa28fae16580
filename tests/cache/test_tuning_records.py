"""Storage of tuning results and bans."""

import time

import pytest

import jitgemm
from jitgemm import settings
from jitgemm.cache import cleanup, listing, tuning_records
from jitgemm.errors import JitGemmError
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.planner.selection import PlannerOverrides


def test_store_tuning_results_and_ban_apply_immediately_with_last_write_wins(harness):
    assert load_planner_overrides() == PlannerOverrides()
    tuning_records.store_tuning_results({"a": "old", "b": "kept"})
    tuning_records.store_tuning_results({"a": "new"})
    tuning_records.ban_instance("bad")
    tuning_records.ban_instance("unbanned")
    tuning_records.unban_instance("unbanned")
    assert load_planner_overrides() == PlannerOverrides(frozenset({"bad"}), {"a": "new", "b": "kept"})
    assert load_planner_overrides() is load_planner_overrides()
    assert len(tuning_records.list_record_files(harness.cache)) == 1


def test_unban_rejects_instance_banned_by_setting(harness):
    tuning_records.ban_instance("stored")
    with jitgemm.configure(ban="64x128x256, 128x256x128"):
        assert load_planner_overrides().banned == {"stored", "64x128x256", "128x256x128"}
        with pytest.raises(ValueError, match="JITGEMM_BAN"):
            tuning_records.unban_instance("64x128x256")


def test_unban_overrides_later_directory_despite_clock_skew(harness, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 2**63)
        tuning_records.ban_instance("bad")
    with jitgemm.configure(cache_dir=[harness.root / "first", harness.cache]):
        assert load_planner_overrides().banned == {"bad"}
        tuning_records.unban_instance("bad")
        assert not load_planner_overrides().banned
    assert load_planner_overrides().banned == {"bad"}


def test_ban_loses_no_record_under_concurrent_writers(harness):
    result = harness.run_script("""
        from jitgemm.cache import tuning_records
        from jitgemm.planner.overrides import load_planner_overrides
        def run_rank(rank):
            for step in range(10):
                tuning_records.ban_instance(f"{rank}-{step}")
                assert load_planner_overrides().banned >= {f"{rank}-{earlier}" for earlier in range(step + 1)}
        run_concurrently(6, run_rank)
    """)
    assert (len(load_planner_overrides().banned), result.stderr) == (60, "")


def test_prune_and_clear_keep_records_by_default(harness):
    tuning_records.ban_instance("bad")
    cleanup.prune_cache(0, 0)
    cleanup.clear_cache()
    settings.invalidate_caches()
    assert load_planner_overrides().banned == {"bad"}
    cleanup.clear_cache(with_preferences=True)
    assert load_planner_overrides() == PlannerOverrides()


def test_load_records_reports_corrupt_file_and_preserves_it(harness, caplog):
    tuning_records.ban_instance("bad")
    [path] = tuning_records.list_record_files(harness.cache)
    path.write_text(path.read_text().replace("bad", "bed"))
    tuning_records.ban_instance("other")
    cleanup.prune_cache()
    assert load_planner_overrides().banned == {"other"}
    assert str(path) in caplog.text
    assert listing.verify_cache().damaged == [path]


def test_ban_raises_for_read_only_cache(harness):
    harness.cache.mkdir(0o555)
    with pytest.raises(JitGemmError, match="cannot be written"):
        tuning_records.ban_instance("bad")
