"""`configure` blocks may overlap, and end in any order."""

import asyncio
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitgemm
from jitgemm import settings


@pytest.fixture(autouse=True)
def isolate_overrides(monkeypatch):
    monkeypatch.setattr(settings, "_layers", {})
    jitgemm.configure(compile_timeout=77, on_miss="error")
    yield
    settings.invalidate_caches()


@pytest.mark.parametrize("exit_order", list(itertools.permutations([1, 2, 3])), ids=str)
def test_configure_applies_latest_open_block_for_any_exit_order(exit_order):
    blocks = {timeout: jitgemm.configure(compile_timeout=timeout) for timeout in (1, 2, 3)}
    for timeout in exit_order:
        assert settings.get_settings().compile_timeout == max(blocks)
        blocks.pop(timeout).__exit__(None, None, None)
    assert settings.get_settings().compile_timeout == 77


def test_configure_applies_overrides_each_time_it_is_entered():
    block = jitgemm.configure(compile_timeout=5)
    for _ in range(2):
        with block:
            with block:
                assert settings.get_settings().compile_timeout == 5
            assert settings.get_settings().compile_timeout == 5
        assert settings.get_settings().compile_timeout == 77


def test_configure_keeps_block_of_other_task():
    async def run_block(yield_count, **overrides):
        with jitgemm.configure(**overrides):
            for _ in range(yield_count):
                await asyncio.sleep(0)
            return settings.get_settings()

    async def run_tasks():
        return await asyncio.gather(run_block(1, compile_timeout=5), run_block(3, on_miss="background"))

    _, last_settings = asyncio.run(run_tasks())
    assert (last_settings.compile_timeout, last_settings.on_miss) == (77, "background")
    assert (settings.get_settings().compile_timeout, settings.get_settings().on_miss) == (77, "error")


def test_configure_keeps_call_made_during_block():
    with jitgemm.configure(compile_timeout=5), ThreadPoolExecutor(1) as executor:
        executor.submit(jitgemm.configure, on_miss="background").result()
    assert (settings.get_settings().compile_timeout, settings.get_settings().on_miss) == (77, "background")


def test_configure_never_clears_other_overrides_while_exiting():
    """Reads the settings at every line of the exit, as a concurrent thread could."""
    observed_values = set()

    def record_setting(frame, event, argument):
        observed_values.add(settings.get_settings().on_miss)
        return record_setting

    block, previous_trace = jitgemm.configure(compile_timeout=5), sys.gettrace()
    sys.settrace(record_setting)
    try:
        block.__exit__(None, None, None)
    finally:
        sys.settrace(previous_trace)
    assert observed_values == {"error"}


def test_configure_does_not_accumulate_repeated_calls():
    for timeout in range(1, 101):
        jitgemm.configure(compile_timeout=timeout)
    assert len(settings._layers) <= 3
    assert (settings.get_settings().compile_timeout, settings.get_settings().on_miss) == (100, "error")
