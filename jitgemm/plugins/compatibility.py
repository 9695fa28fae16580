"""Checks that an installed engine has the interfaces that its adapter uses."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module, metadata
from types import ModuleType
from typing import NamedTuple

from jitgemm.errors import JitGemmError
from jitgemm.plugins import ENABLE_VARIABLE


class Engine(NamedTuple):
    title: str
    tested_version: str
    entry_point_group: str
    allowlist_variable: str  # if set, the engine loads only the plugins that it names
    empty_allowlist_is_restrictive: bool


# By distribution name.
ENGINES = {
    "vllm": Engine("vLLM", "0.36.0", "vllm.general_plugins", "VLLM_PLUGINS", True),
    "sglang": Engine("SGLang", "1.0.1", "sglang.srt.plugins", "SGLANG_PLUGINS", False),
}


class IncompatibleEngineError(JitGemmError):
    """The installed engine lacks an interface that the plugin requires."""


def load_adapter(engine_name: str) -> ModuleType:
    """Import the adapter of an engine and check the engine's interfaces. The engine is not modified."""
    try:
        adapter = import_module(f"jitgemm.plugins.{engine_name}")
    except (ImportError, AttributeError, TypeError) as error:
        raise _make_error(engine_name, [f"{type(error).__name__}: {error}"]) from error
    if mismatches := list(adapter.find_mismatches()):
        raise _make_error(engine_name, mismatches)
    return adapter


def find_missing_members(interfaces: Mapping[str, str]) -> Iterator[str]:
    """`interfaces` maps "module:object" to the names of its required attributes or fields, separated by spaces."""
    for path, names in interfaces.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            yield f"{path} cannot be imported ({error})"
            continue
        fields = {*getattr(owner, "__dataclass_fields__", ()), *getattr(owner, "_fields", ())}
        yield from (f"{path} has no {name}" for name in names.split() if not (name in fields or hasattr(owner, name)))


def find_changed_signatures(signatures: Mapping[str, str]) -> Iterator[str]:
    """`signatures` maps "module:function" to all of its parameters. An added parameter could change the result."""
    for path, expected in signatures.items():
        try:
            actual = list(inspect.signature(pkgutil.resolve_name(path)).parameters)
        except (ImportError, AttributeError) as error:
            yield f"{path} cannot be imported ({error})"
            continue
        if actual != expected.split():
            yield f"{path} takes ({', '.join(actual)}), not ({', '.join(expected.split())})"


def find_invalid_overrides(subclass: type) -> Iterator[str]:
    """Compare each method of an adapter class that is marked `@override` with that of the engine's base class."""
    base = subclass.__bases__[0]
    for name in sorted(getattr(subclass, "__abstractmethods__", ())):
        yield f"{base.__name__} has the new abstract method {name}"
    overrides = {name: getattr(subclass, name) for name in vars(subclass) if hasattr(subclass, name)}
    yield from find_changed_signatures(
        {
            f"{base.__module__}:{base.__name__}.{name}": " ".join(inspect.signature(method).parameters)
            for name, method in overrides.items()
            if getattr(method, "__override__", False)
        }
    )


def _make_error(engine_name: str, mismatches: list[str]) -> IncompatibleEngineError:
    engine = ENGINES[engine_name]
    return IncompatibleEngineError(
        f"{engine.title} {metadata.version(engine_name)} is incompatible with jitgemm's plugin: "
        f"{'; '.join(mismatches)}. Install {engine_name}=={engine.tested_version}, or unset {ENABLE_VARIABLE}"
    )
