"""Fixtures shared by tests/cache and tests/jit. Separate from cache_harness, whose subprocesses do not need pytest."""

import os
import tempfile

import pytest
from cache_harness import CacheHarness

from jitgemm import settings
from jitgemm.compiler import source


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """A CacheHarness that this process and its children are configured to use."""
    harness = CacheHarness(tmp_path)
    harness.create_files()
    for name in [name for name in os.environ if name.startswith("JITGEMM_")]:
        monkeypatch.delenv(name)
    paths = {
        "JITGEMM_CACHE_DIR": harness.cache,
        "JITGEMM_CK_DIR": harness.ck,
        "JITGEMM_HIPCC": harness.hipcc,
        "TMPDIR": harness.temp,
        "HARNESS_ROOT": harness.root,
    }
    for name, path in paths.items():
        monkeypatch.setenv(name, str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(harness.temp))
    monkeypatch.setattr(source, "KERNEL_SRC", harness.templates)
    source._load_template.cache_clear()
    yield harness
    for process in harness.processes:
        process.kill()
        process.wait()
    source._load_template.cache_clear()
    settings.invalidate_caches()
