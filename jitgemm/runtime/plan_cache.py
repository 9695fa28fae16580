"""The plan cache, which reduces a warm call to a lookup, its guards and a launch. All threads share it.

Its first level holds calls that are bound to exact shapes. On a miss, a `PlanFamily` of the second level binds one
without planning.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

import cachetools
from torch import Tensor, is_grad_enabled

from jitgemm import counters, settings
from jitgemm.cache import tuning_records
from jitgemm.planner.overrides import load_cached_records
from jitgemm.runtime.guards import ArgumentGuards, Arguments, BoundCall, GuardedCall
from jitgemm.runtime.shared_plans import PlanFamily, SharedPlan
from jitgemm.tensors.devices import DeviceContext, get_device_context
from jitgemm.tensors.preshuffle import PreshuffledWeight, get_kernel_operand
from jitgemm.tensors.torch_internals import get_dispatch_mode_count, is_instrumentation_active

Options = tuple[Any, ...]  # hashable values that a plan depends on, such as the output dtype
Planner = Callable[..., BoundCall]  # takes a DeviceContext (None for the plain CPU), the arguments and *options
# The planner, the options, the dispatch mode count, the second argument's element count, and x's element count (for a
# call) or K (for a family). The guards check the shapes; sizes are in the key only to keep each scan short.
CacheKey = tuple[Planner, Options, int, int, int]

_MAX_CALLS = 3072  # about 9 KB each on Hopper
# malloc keeps freed memory in the arena of the allocating thread, so each thread can retain that of this many calls.
_MAX_KEYS_PER_FAMILY = 256
_MAX_FAMILIES = 1024
_MAX_ENTRIES_PER_KEY = 64
_MAX_UNORDERED_ENTRIES = 8  # in a longer tuple, a hit moves its entry to the front
_MAX_FAMILY_CALLS_PER_KEY = 3  # `hidden[:, -1:]` has different strides for each prompt length


class DispatcherFallback(Protocol):
    """Handles the calls that must go through torch's dispatcher, for autograd or a tracer."""

    def requires_dispatcher(self, arguments: Arguments) -> bool: ...

    def call_custom_op(self, arguments: Arguments, options: Options) -> Any: ...

    def run_instrumented(self, arguments: Arguments, options: Options) -> Any:
        """Run the call while `is_instrumentation_active()` is true."""


class _CallCache(OrderedDict[CacheKey, tuple[Any, ...]]):
    """Maps a key to its calls and their `PlanFamily` or None, newest first. The oldest key is evicted first.

    It is not a cachetools cache, whose lookups and insertions would add a tenth to a call. Readers need no lock.
    """

    def __init__(self, max_entry_count: int) -> None:
        self._free_entry_count = max_entry_count

    def insert_call(self, key: CacheKey, entries: tuple[Any, ...], call: GuardedCall, family: Any = None) -> None:
        """`entries` is the result of the lookup. An entry that another thread has added since then is bound again."""
        if family is not None and len(entries) >= _MAX_FAMILY_CALLS_PER_KEY:
            evicted = [entry for entry in entries if entry[1] is family][_MAX_FAMILY_CALLS_PER_KEY - 1 :]
            entries = tuple([entry for entry in entries if entry not in evicted])
        entries = ((call, family), *entries[: _MAX_ENTRIES_PER_KEY - 1])
        with _write_lock:
            self._free_entry_count -= len(entries) - len(self.get(key, ()))
            self[key] = entries
            if family is not None:
                family.call_keys[key] = None
                if len(family.call_keys) > _MAX_KEYS_PER_FAMILY:
                    self._evict_oldest_key(family)
            while self._free_entry_count < 0:
                self._free_entry_count += len(self.popitem(last=False)[1])

    def _evict_oldest_key(self, family: PlanFamily) -> None:
        key, _ = family.call_keys.popitem(last=False)
        entries = self.get(key, ())
        remaining_entries = tuple([entry for entry in entries if entry[1] is not family])
        self._free_entry_count += len(entries) - len(remaining_entries)
        if remaining_entries:
            self[key] = remaining_entries
        elif entries:
            del self[key]


class _PlanCache:
    def __init__(self) -> None:
        self.calls = _CallCache(_MAX_CALLS)
        self.families = cachetools.FIFOCache[CacheKey, tuple[PlanFamily, ...]](_MAX_FAMILIES, getsizeof=len)
        self.planner_inputs: Any = None  # the result of `_read_planner_inputs` before the first plan

    def insert_plan(self, key: CacheKey, arguments: Arguments, call: BoundCall, device_context: DeviceContext) -> None:
        if not isinstance(call, SharedPlan):
            guards, family = ArgumentGuards(arguments, device_context), None
        else:
            family_key = _make_family_key(key, arguments)
            with _write_lock:
                families = self.families.get(family_key, ())
                family = next((family for family in families if family.read_geometry(arguments) is not None), None)
                if family is None:
                    family = PlanFamily(arguments, call, device_context)
                    self.families[family_key] = (family, *families[: _MAX_ENTRIES_PER_KEY - 1])
            family.add_plan(call)
            guards, call = family.guards, call.call
        self.calls.insert_call(key, self.calls.get(key, ()), guards.guard_planned_call(arguments, call), family)


_cache = _PlanCache()
_write_lock = threading.RLock()
os.register_at_fork(before=_write_lock.acquire, after_in_parent=_write_lock.release, after_in_child=_write_lock.release)


def clear_plan_cache() -> None:
    global _cache
    _cache = _PlanCache()


def run_cached_plan(
    planner: Planner, arguments: Arguments, options: Options, fallback: DispatcherFallback | None = None
) -> Any:
    """Run the cached plan for `arguments` and `options`; on a miss, get one from `planner` and cache it."""
    if fallback is not None and is_instrumentation_active():
        return fallback.run_instrumented(arguments, options)
    if type(arguments[1]) is PreshuffledWeight and fallback is not None:
        if get_dispatch_mode_count() or _requires_gradient(arguments):  # these track the caller's tensor, not an alias
            return fallback.call_custom_op(arguments, options)
        arguments = arguments[0], get_kernel_operand(arguments[1]), get_kernel_operand(arguments[2]), *arguments[3:]
    cache = _cache  # if the settings change during this call, its plan must not enter the new cache
    try:
        second_numel = arguments[1].numel() if isinstance(arguments[1], Tensor) else 0
        key = planner, options, get_dispatch_mode_count(), second_numel, arguments[0].numel()
        entries = cache.calls.get(key, ())
    except (AttributeError, TypeError, RuntimeError):  # the planner reports the invalid argument
        return _run_uncached(planner, arguments, options, fallback, None)
    for call, family in entries:
        if (result := call(arguments)) is not None:
            if len(entries) > _MAX_UNORDERED_ENTRIES and call is not entries[0][0]:
                others = tuple([entry for entry in entries if entry[0] is not call])
                cache.calls.insert_call(key, others, call, family)
            return result

    try:
        families = cache.families[_make_family_key(key, arguments)]  # `get` could race with an eviction
    except KeyError:
        families = ()
    for family in families:
        if (geometry := family.read_geometry(arguments)) is not None:
            call = family.make_guarded_call(arguments, key[-1], geometry)
            if call is not None and (result := call(arguments, False)) is not None:
                cache.calls.insert_call(key, entries, call, family)
                return result
    return _run_uncached(planner, arguments, options, fallback, key)


def _requires_gradient(arguments: Arguments) -> bool:
    return is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments)


def _make_family_key(key: CacheKey, arguments: Arguments) -> CacheKey:
    try:
        k = arguments[0].shape[-1]
    except (AttributeError, IndexError, RuntimeError):  # x is not a tensor, has no dimensions or is nested
        k = 0
    return key[0], key[1], key[2], key[3], k if type(k) is int else 0


def _run_uncached(
    planner: Planner, arguments: Arguments, options: Options, fallback: DispatcherFallback | None, key: CacheKey | None
) -> Any:
    if any(getattr(value, "is_nested", False) for value in arguments):  # the planner rejects it
        return _plan_and_run(planner, arguments, options, None)
    if fallback is not None and fallback.requires_dispatcher(arguments):
        return fallback.call_custom_op(arguments, options)
    return _plan_and_run(planner, arguments, options, key)


def _plan_and_run(planner: Planner, arguments: Arguments, options: Options, key: CacheKey | None) -> Any:
    cache = _cache  # if the settings change during a compile, the stale plan must not enter the new cache
    device_context = get_device_context(arguments[0].device) if isinstance(arguments[0], Tensor) else None
    if device_context is None:
        call = planner(None, arguments, *options)
        counters.increment_counters(cpu_calls=1)
        return call(*arguments)

    cache.planner_inputs = cache.planner_inputs or _read_planner_inputs(load_cached_records)
    with device_context.make_current():
        call = planner(device_context, arguments, *options)
    counters.increment_counters(plans=1)
    if key is not None:
        cache.insert_plan(key, arguments, call, device_context)
    with device_context.make_current():
        result = call(*arguments)
    return _plan_and_run(planner, arguments, options, key) if result is None else result


def _read_planner_inputs(
    load_records: Callable[..., tuning_records.Records],
) -> tuple[settings.Settings, tuning_records.Records]:
    """Return everything besides its arguments that a plan depends on. Only background mode changes a plan."""
    current_settings = settings.get_settings()
    on_miss = "background" if current_settings.on_miss == "background" else ""
    records = load_records(current_settings.cache_dir)
    return current_settings._replace(on_miss=on_miss, compile_timeout=0.0), records


def _are_plans_valid() -> bool:
    try:
        planner_inputs = _cache.planner_inputs
        return planner_inputs is not None and planner_inputs == _read_planner_inputs(tuning_records.load_records)
    except ValueError:  # the end of a block has exposed an invalid environment variable; the next call reports it
        return False


settings.register_invalidation_callback(clear_plan_cache, is_still_valid=_are_plans_valid)
