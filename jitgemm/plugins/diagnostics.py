"""Whether each installed engine can load its plugin, for `jitgemm doctor`."""

import os
import subprocess
import sys
from importlib import metadata

from jitgemm.plugins.compatibility import ENGINES, IncompatibleEngineError, load_adapter

_TIMEOUT_SECONDS = 300
_PROBE = "import sys; from jitgemm.plugins.diagnostics import probe_adapter; probe_adapter(sys.argv[1])"


def probe_adapter(engine_name: str) -> None:
    """Exit with status 1 if the adapter does not load, and write the cause as the last line of stderr."""
    try:
        load_adapter(engine_name)
    except IncompatibleEngineError as error:
        print("\n" + " ".join(str(error).split()), file=sys.stderr, flush=True)
        os._exit(1)  # an engine's exit handlers could write more lines


def list_installed_engines() -> dict[str, str]:
    """Return the version of each installed engine, by distribution name."""
    return {name: package.version for name in ENGINES for package in list(metadata.distributions(name=name))[:1]}


def find_plugin_problem(engine_name: str) -> str | None:
    engine = ENGINES[engine_name]
    if not metadata.entry_points(group=engine.entry_point_group, name="jitgemm"):
        return f"{engine.title} cannot find the plugin's entry point; install jitgemm into this environment with pip"
    allowlist = os.environ.get(engine.allowlist_variable)
    is_restricted = allowlist is not None if engine.empty_allowlist_is_restrictive else bool(allowlist)
    if is_restricted and "jitgemm" not in map(str.strip, str(allowlist).split(",")):
        return f"{engine.allowlist_variable} is {allowlist!r}, so {engine.title} skips the plugin; add jitgemm to it"
    # In a subprocess, because importing an engine writes to stdout and changes torch's settings.
    command = [sys.executable, "-P", "-c", _PROBE, engine_name]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"importing {engine.title} took more than {_TIMEOUT_SECONDS} s"
    if result.returncode == 0:
        return None
    return result.stderr.strip().rpartition("\n")[2] or f"importing {engine.title} exited with {result.returncode}"
