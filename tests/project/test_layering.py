"""Imports point down the layers that docs/architecture.md lists."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "ndsparse"
LAYERS = """
    _methods _protocols __init__ linalg _old_paths _jax_sparse _interop _transforms _devices
    _ops.graphs _ops.linalg _ops.layers _ops.products _ops.plans _ops.reductions
    _ops.building _ops.indexing _ops.elementwise _ops.shape _ops.common _ops
    _core _run _kernels.solvers _kernels.blocks _kernels.entrywise
    _kernels.layers _kernels.spgemm _kernels.spmm _kernels.structure _kernels _jax _constants
""".split()  # noqa: SIM905


def layer_of(parts):
    candidates = ".".join(parts[:2]), ".".join(parts[:1]), "__init__"
    return next(name for name in candidates if name in LAYERS)


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                if top == "ndsparse":
                    yield layer_of(rest)


def test_only_the_array_classes_import_upwards():
    upwards = {
        (path.as_posix(), layer)
        for path in (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
        for layer in imported_layers(PACKAGE / path)
        if LAYERS.index(layer) < LAYERS.index(layer_of(path.with_suffix("").parts))
    }
    assert upwards == {("_core/array.py", "_methods")}


def test_every_folder_of_operations_and_kernels_has_a_layer():
    folders = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("_[ok]*/*/__init__.py")]
    assert {".".join(folder.parts) for folder in folders} <= set(LAYERS)
