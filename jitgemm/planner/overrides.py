"""Loading the tuning results and bans that override the cost model."""

from functools import cache
from pathlib import Path

from jitgemm import settings
from jitgemm.cache import tuning_records
from jitgemm.planner.selection import PlannerOverrides


def load_planner_overrides() -> PlannerOverrides:
    """Merge the records of every cache directory with the `ban` and `batch_invariant` settings."""
    current_settings = settings.get_settings()
    return _load_overrides(current_settings.cache_dir, current_settings.ban, current_settings.batch_invariant)


@cache
def load_cached_records(cache_directories: tuple[Path, ...]) -> tuning_records.Records:
    """Return the records that the planner uses. Another process may have stored newer ones."""
    return tuning_records.load_records(cache_directories)


@cache
def _load_overrides(
    cache_directories: tuple[Path, ...], banned_by_setting: tuple[str, ...], batch_invariant: bool
) -> PlannerOverrides:
    if banned_by_setting:
        from jitgemm.planner.bans import check_bans  # imports every backend

        check_bans(*banned_by_setting)
    records = load_cached_records(cache_directories)
    banned = {name for name, (_, is_banned) in records["banned"].items() if is_banned}
    tuned = {key: name for key, (_, name) in records["tuned"].items()}
    return PlannerOverrides(frozenset(banned.union(banned_by_setting)), tuned or None, batch_invariant)


settings.register_invalidation_callback(load_cached_records.cache_clear)
settings.register_invalidation_callback(_load_overrides.cache_clear)
