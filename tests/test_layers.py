"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

from conformal_torch import methods

PACKAGE = Path(__file__).parents[1] / "conformal_torch"
# From the top. Every module that is not named lies below all of these.
LAYERS = [
    {"cli"},
    {"callback"},
    {"metrics"},
    {"models"},
    {"io"},
    {"evaluation"},
    {"plots", "fitting", "splitting", "weights", "methods"},
    {"rules"},
    {"auto"},
    {"labelsets", "regression"},
]


def depth(part):
    return next((place for place, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def test_no_module_imports_from_a_layer_above():
    upward = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("conformal_torch"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward |= {(own, part) for part in parts if depth(part) < depth(own)}
    assert upward == set()


def test_no_front_end_asks_which_method_it_has():
    registered = (methods.SCORES | methods.RULES).items()
    names = {part.cls.__name__ for _, method in registered for part in method.parts()} | {"LabelScore", "LabelSets"}
    words = {name for name, _ in registered} - {"sets"}  # That is also an output field.
    found = []
    for path in (path for part in ("cli", "callback", "metrics") for path in (PACKAGE / part).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_type_test = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
            if is_type_test or isinstance(node, ast.Compare):
                parts = {getattr(each, key, None) for each in ast.walk(node) for key in ("id", "attr", "value")}
                found += [(path.name, part) for part in parts if part in names | words]
    for path in PACKAGE.rglob("*.html"):
        found += [(path.name, "rule")] * ("e.rule" in path.read_text(encoding="utf-8"))
    assert found == []
