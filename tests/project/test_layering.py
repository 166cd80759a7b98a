"""Imports point down the layers that docs/architecture.md lists, and each layer keeps its job."""

import ast
import functools
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "ndsparse"
LAYERS = """
    pydata _methods _protocols __init__ linalg _old_paths _jax_sparse _interop _transforms _devices
    _ops.spatial _ops.graphs _ops.linalg _ops.layers _ops.products _ops.plans _ops.reductions
    _ops.building _ops.indexing _ops.elementwise _ops.shape _ops.common _ops
    _core _run _kernels.spatial _kernels.solvers _kernels.blocks _kernels.entrywise
    _kernels.layers _kernels.spgemm _kernels.spmm _kernels.structure _kernels _jax _constants
""".split()  # noqa: SIM905


# Beside `staged`. None of these runs code: they tell it, or ask it, what only it can keep track of.
OTHER_NAMES_FROM_RUN = {
    # That a fill value is one number for the whole batch.
    "uniform_fills",
    # A warning, and a choice made on the host, which a replay must not leave out.
    *("replay.warn", "replay.decide"),
    # The state of `debug_checks`, and which leaves an array shows.
    *("arrays.checking", "arrays.validated_if_debugging", "arrays.Layout", "arrays.call_in_layout"),
}
WAYS_TO_RUN = {"jit", "pjit", "outside_trace", "eval_context", "ensure_compile_time_eval"}
# These look for callers in SciPy, in xarray and in the user's code, never in JAX.
READERS_OF_FRAMES = {"_core/array.py", "_core/validation.py", "_protocols/array_api.py"}
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_make", "_replace"}


@functools.cache
def nodes_by_file():
    read = lambda path: list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    return {path.relative_to(PACKAGE).as_posix(): read(path) for path in PACKAGE.rglob("*.py")}


def found(find, *, inside="", outside="/"):
    """Pairs of a file and a name that `find` gives for one of its nodes."""
    return {
        (path, name)
        for path, nodes in nodes_by_file().items()
        if path.startswith(inside) and not path.startswith(outside)
        for node in nodes
        for name in find(node)
    }


def names(pairs):
    return {name for _, name in pairs}


def imported(node):
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [prefix + alias.name for alias in node.names]


def attributes(node):
    """Those that are read, also by `getattr` or by an import."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Load()):
            return [name]
        case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
            return [name]
    return [name.rpartition(".")[2] for name in imported(node)]


def defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.keyword(arg=name):
            return [name]
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
            return [name]
    return []


def layer_of(parts):
    candidates = ".".join(parts[:2]), ".".join(parts[:1]), "__init__"
    return next(name for name in candidates if name in LAYERS)


def imported_layers(node):
    paths = (name.split(".") for name in imported(node))
    return [layer_of(rest) for top, *rest in paths if top == "ndsparse"]


def test_only_the_array_classes_import_upwards():
    upwards = {
        (path, layer)
        for path, layer in found(imported_layers)
        if LAYERS.index(layer) < LAYERS.index(layer_of(Path(path).with_suffix("").parts))
    }
    assert upwards == {("_core/array.py", "_methods")}


def test_every_folder_of_operations_and_kernels_has_a_layer():
    folders = [path.parent.relative_to(PACKAGE) for path in PACKAGE.glob("_[ok]*/*/__init__.py")]
    assert {".".join(folder.parts) for folder in folders} <= set(LAYERS)


def test_operations_run_code_through_staged_alone():
    from_run = {
        name.removeprefix("ndsparse._run.")
        for name in names(found(imported, inside="_ops/"))
        if name.startswith("ndsparse._run")
    }
    assert from_run - OTHER_NAMES_FROM_RUN == {"staged"}
    assert not {pair for pair in found(attributes, inside="_ops/") if pair[1] in WAYS_TO_RUN}


def test_only_one_folder_imports_what_jax_does_not_promise():
    unpromised = ("jaxlib", "jax.lib", "jax.experimental", "jax._")
    importers = {path for path, name in found(imported) if name.startswith(unpromised)}
    assert {path.partition("/")[0] for path in importers} == {"_jax"}
    assert not [name for name in names(found(imported)) if name.startswith("jax._")]


def test_only_one_folder_reads_the_frames_of_jax():
    ways = {"_getframe", "currentframe", "walk_stack", "f_back", "f_locals", "tb_frame"}
    readers = {path for path, name in found(attributes, outside="_jax/") if name in ways}
    assert readers <= READERS_OF_FRAMES


def test_only_one_folder_uses_the_private_names_of_jax():
    """A private attribute is JAX's if the package does not define it, or if `_jax` borrows it."""
    modules = {part for path in nodes_by_file() for part in Path(path).with_suffix("").parts}
    borrowed = names(found(attributes, inside="_jax/")) - names(found(defined, inside="_jax/"))
    ours = (names(found(defined)) - borrowed) | modules | PYTHONS_OWN
    assert "_trace" in borrowed and "_buffers" in ours
    used = found(attributes, outside="_jax/")
    assert not {(path, name) for path, name in used if re.match("_[^_]", name) and name not in ours}


def test_only_one_folder_spells_the_names_of_classes_and_frames_of_jax():
    private = r"[A-Z]\w+Tracer?|ArrayImpl|ShardingTypeError|vmap_f|jacfun|ft_in|_prim"
    spelt = lambda node: re.findall(f"^(?:{private})$", str(getattr(node, "value", "")))
    assert found(spelt, inside="_jax/") and not found(spelt, outside="_jax/")
