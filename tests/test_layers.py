"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "conformal_torch"
# From the top. Every module that is not named lies below all of these.
LAYERS = [
    {"cli"},
    {"callback"},
    {"metrics", "plots", "tables"},
    {"storage", "weights"},
    {"rules"},
    {"predictor"},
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
    assert upward == {("predictor", "storage")}  # predictor.save(path) is public, and hands over to storage.
