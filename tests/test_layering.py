"""Imports point down the layers that docs/architecture.md lists."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ndsparse"
LAYERS = [
    "_methods",
    "_protocols",
    "__init__",
    "linalg",
    "_legacy",
    "_interop",
    "_transforms",
    "_ops",
    "_core",
    "_kernels",
    "_compat",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                if top == "ndsparse":
                    yield rest[0] if rest and rest[0] in LAYERS else "__init__"


def test_only_the_array_classes_import_upwards():
    upwards = {
        (path.as_posix(), layer)
        for path in (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
        for layer in imported_layers(PACKAGE / path)
        if LAYERS.index(layer) < LAYERS.index(path.parts[0].removesuffix(".py"))
    }
    assert upwards == {("_core/array.py", "_methods")}
