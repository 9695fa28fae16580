"""The tests in engines/ need an engine's own environment; scripts/test-engines runs them and sets TEST_ENGINE."""

import os

_ENGINE = os.environ.get("TEST_ENGINE")

collect_ignore = [f"engines/test_{name}_plugin.py" for name in ("vllm", "sglang") if name != _ENGINE]
if not _ENGINE:
    collect_ignore.append("engines")
