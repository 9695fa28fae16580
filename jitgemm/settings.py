"""Every setting, read from `JITGEMM_*` variables unless `configure` overrides it."""

import os
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from jitgemm.targets import AMD_TARGETS

ON_MISS_POLICIES = ("compile", "background", "error")


class Settings(NamedTuple):
    cache_dir: tuple[Path, ...]  # all directories are read; only the first is written
    on_miss: str
    emulate: str | None
    hipcc: Path | None
    ck_dir: Path | None
    record: Path | None  # a shapes file to which each distinct GEMM is appended
    ban: tuple[str, ...]  # names of instances that the planner must not select
    compile_timeout: float  # seconds
    batch_invariant: bool  # a row's result must depend on neither M nor the other rows


class _Layer(NamedTuple):
    """The overrides of one `configure` call. They are permanent once `owner` is collected, since no block can end."""

    owner: "weakref.ref[configure]"
    overrides: dict[str, Any]


# Oldest first. Every update is one atomic dict operation, so threads and forked processes need no lock.
_layers: dict[object, _Layer] = {}
_invalidation_callbacks: list[tuple[Callable[[], None], Callable[[], bool] | None]] = []


def get_settings() -> Settings:
    return _parse_settings(_merge_layers())


def register_invalidation_callback(
    callback: Callable[[], None], is_still_valid: Callable[[], bool] | None = None
) -> None:
    """Call `callback` in `invalidate_caches`, and after each change of settings unless `is_still_valid()` is true."""
    _invalidation_callbacks.append((callback, is_still_valid))


def invalidate_caches() -> None:
    for callback, _ in _invalidation_callbacks:
        callback()


def _invalidate_outdated_caches() -> None:
    for callback, is_still_valid in _invalidation_callbacks:
        if is_still_valid is None or not is_still_valid():
            callback()


class configure:
    """Override settings by lower-case name, permanently or, as a context manager, for one block.

    None selects the setting's default. The change applies to all threads. The latest call takes precedence,
    and the end of a block removes only the overrides of that block.
    """

    def __init__(self, **settings: Any) -> None:
        field_names = Settings._fields
        if unknown_names := sorted(settings.keys() - field_names):
            raise TypeError(f"unknown setting {unknown_names[0]!r}; the settings are {', '.join(field_names)}")
        parsed = _parse_settings(_merge_layers() | settings)  # validate before modifying any state
        self._overrides = {name: getattr(parsed, name) for name in settings}
        self._keys: list[object] = []  # of this object's layers, one for each open block
        self._was_entered = False
        self._add_layer()

    def __enter__(self) -> Settings:
        if self._was_entered:  # the first block uses the layer of `__init__`
            self._add_layer()
        self._was_entered = True
        return get_settings()

    def __exit__(self, *exception: object) -> None:
        if self._keys:
            _layers.pop(self._keys.pop(), None)
        _invalidate_outdated_caches()

    def _add_layer(self) -> None:
        self._keys.append(key := object())
        _layers[key] = _Layer(weakref.ref(self), self._overrides)
        _remove_shadowed_layers()
        _invalidate_outdated_caches()

    def __repr__(self) -> str:
        return repr(get_settings())


def _merge_layers() -> dict[str, Any]:
    return {name: value for layer in _layers.copy().values() for name, value in layer.overrides.items()}


def _remove_shadowed_layers() -> None:
    """Bounds the layer count in a program that calls `configure` repeatedly outside `with`."""
    permanent_names: set[str] = set()
    for key, layer in reversed(_layers.copy().items()):
        if layer.overrides.keys() <= permanent_names:
            _layers.pop(key, None)
        elif layer.owner() is None:
            permanent_names.update(layer.overrides)


def _parse_settings(overrides: dict[str, Any]) -> Settings:
    def get_raw_value(name: str) -> Any:
        return overrides.get(name, os.environ.get(f"JITGEMM_{name.upper()}"))

    def parse_choice(name: str, choices: tuple[str, ...]) -> str | None:
        value = str(get_raw_value(name) or "").strip().lower()
        if value and value not in choices:
            raise ValueError(f"JITGEMM_{name.upper()} is {get_raw_value(name)!r}; use one of {', '.join(choices)}")
        return value or None

    def parse_list(name: str, separator: str) -> list[Any]:
        try:
            return [*map(os.fspath, _split_list(get_raw_value(name), separator))]
        except TypeError:
            raise TypeError(f"{name} is {get_raw_value(name)!r}; use a string or a list of strings") from None

    def resolve_path(name: str, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{name} is {value!r}; use a path")
        return _make_absolute(value) if name in overrides else _make_absolute_cached(os.fspath(value))

    def parse_path(name: str) -> Path | None:
        return resolve_path(name, get_raw_value(name)) if get_raw_value(name) else None

    cache_directories = tuple(resolve_path("cache_dir", directory) for directory in parse_list("cache_dir", os.pathsep))
    return Settings(
        cache_dir=cache_directories or (_get_default_cache_directory(),),
        on_miss=parse_choice("on_miss", ON_MISS_POLICIES) or "compile",
        emulate=parse_choice("emulate", AMD_TARGETS),
        hipcc=parse_path("hipcc"),
        ck_dir=parse_path("ck_dir"),
        record=parse_path("record"),
        ban=tuple(name.strip() for name in parse_list("ban", ",")),
        compile_timeout=_parse_timeout(get_raw_value("compile_timeout")),
        batch_invariant=parse_choice("batch_invariant", ("1", "0", "true", "false")) in ("1", "true"),
    )


def _make_absolute(path: Any) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{str(path)!r} names a home directory that does not exist; use an absolute path") from None


_make_absolute_cached = cache(_make_absolute)  # a later chdir must not move the cache or the recording


def _get_default_cache_directory() -> Path:
    try:
        return Path(platformdirs.user_cache_dir("jitgemm")).expanduser().absolute()
    except RuntimeError:  # no home directory: disable the cache, since other users could write to a shared one
        return Path(os.devnull)


def _split_list(value: Any, separator: str) -> list[Any]:
    if isinstance(value, os.PathLike):
        return [value]
    return [item for item in (value.split(separator) if isinstance(value, str) else value or ()) if item]


def _parse_timeout(value: Any) -> float:
    try:
        seconds = 900.0 if value in (None, "") else float(value)
    except (TypeError, ValueError):
        seconds = 0.0
    if not 0 < seconds < float("inf"):
        raise ValueError(f"JITGEMM_COMPILE_TIMEOUT is {value!r}; use a positive number of seconds")
    return seconds
