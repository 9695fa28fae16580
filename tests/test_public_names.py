"""Type checkers see the same public names that the package resolves lazily."""

import ast
import inspect
from importlib import import_module

import jitgemm


def test_type_checking_imports_match_lazy_names():
    tree = ast.parse(inspect.getsource(jitgemm))
    [block] = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    # Only the form `name as name` re-exports a name.
    typed_names = {alias.asname: (node.module, alias.name) for node in block.body for alias in node.names}
    assert typed_names.keys() == set(dir(jitgemm))
    for name, (module, imported_name) in typed_names.items():
        assert imported_name == name
        expected = import_module(f"jitgemm.{name}") if module == "jitgemm" else getattr(import_module(module), name)
        assert getattr(jitgemm, name) is expected
