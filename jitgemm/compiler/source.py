"""Renders a kernel's template and constants into one self-contained source string."""

import re
from functools import cache
from pathlib import Path

from jitgemm.problem.kernel import KernelSpec

_PACKAGE = Path(__file__).parents[1]
# kernel_src/ is inside the package in a wheel, and a sibling of the package in a checkout.
KERNEL_SRC = _PACKAGE / "kernel_src" if (_PACKAGE / "kernel_src").is_dir() else _PACKAGE.parent / "kernel_src"

# jitgemm's headers are included with quotes, relative to kernel_src/. All other headers use angle brackets.
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def render_source(kernel: KernelSpec) -> str:
    constants = "".join(f"constexpr int {name} = {int(value)};\n" for name, value in kernel.constants)
    return f"#define KERNEL_NAME {kernel.name}\n{constants}\n{_load_template(kernel.template)}"


@cache
def _load_template(name: str) -> str:
    """Return the template's text with each local header inlined once."""
    included_paths = set()

    def inline_file(path: str) -> str:
        if path in included_paths:
            return ""
        included_paths.add(path)
        text = (KERNEL_SRC / path).read_text(encoding="utf-8")
        return _LOCAL_INCLUDE.sub(lambda match: inline_file(match[1]), text)

    return inline_file(name)
