"""Entry points that vLLM and SGLang call in every process. Unless they are enabled, they import nothing else."""

import os

ENABLE_VARIABLE = "JITGEMM_ENGINE_PLUGIN"
PRESHUFFLE_VARIABLE = "JITGEMM_ENGINE_PRESHUFFLE"


def is_enabled() -> bool:
    return read_switch(ENABLE_VARIABLE, default=False)


def read_switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{variable} is {os.environ[variable]!r}; use 1 or 0")
    return value in ("1", "true") if value else default


def register_vllm() -> None:
    _register_plugin("vllm")


def register_sglang() -> None:
    try:
        _register_plugin("sglang")
    except Exception as error:  # SGLang logs a plugin's Exception and continues without the plugin
        raise SystemExit(f"jitgemm: {error}") from error


def _register_plugin(engine_name: str) -> None:
    if is_enabled():
        from jitgemm.plugins.compatibility import load_adapter

        load_adapter(engine_name).register_adapter()
