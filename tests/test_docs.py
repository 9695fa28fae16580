"""Runs the ```python blocks of each page in order, in one namespace. A ```py block is shown but not run."""

import re
from pathlib import Path
from textwrap import dedent

import pytest

import jitgemm

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if PYTHON_BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch, jitgemm_shared_cache):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    with jitgemm.configure(emulate=None):  # restores the settings after each page
        for block in PYTHON_BLOCK.finditer(text):
            line_padding = "\n" * text.count("\n", 0, block.start(2))  # tracebacks report the page's line numbers
            exec(compile(line_padding + dedent(block[2]), str(page), "exec"), namespace)
