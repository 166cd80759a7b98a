"""The names and the form in which pickles, exports and Flax's state dictionaries hold our objects.

They name `ndsparse`, `ndsparse.linalg` and `ndsparse.stored`, and no private module, so code can
move. Every name in the tables here is in users' files: add to them, but take nothing out.
"""

import copy
import copyreg
import dataclasses
import inspect
import json
import sys
import types
import weakref
from typing import Any, ClassVar

import jax
import numpy as np

from ndsparse._core import fixed, validation
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.buffers import Buffers, Static
from ndsparse._core.canonical import to_device
from ndsparse._core.pattern import FORMATS, Pattern, PatternStatic
from ndsparse._core.seal import unsealed
from ndsparse._core.storage import WIDE_DTYPES, Storage, wide_to_device
from ndsparse._interop.optional import once_imported
from ndsparse._jax import ConcreteArray, is_concrete, to_host
from ndsparse._jax_sparse.matrices import COO, CSC, CSR, _Matrix
from ndsparse._kernels.solvers.primitives import Schedule
from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._ops.graphs.packed import PackedBatch
from ndsparse._ops.layers.conv import ConvPlan
from ndsparse._ops.linalg.factors import Factors, Lines, Structure
from ndsparse._ops.linalg.lobpcg import Convergence
from ndsparse._ops.linalg.multigrid import Level, Multigrid
from ndsparse._ops.linalg.on_host import OnHost
from ndsparse._ops.linalg.solve_plan import SolvePlan
from ndsparse._ops.plans.base import Expected
from ndsparse._ops.plans.transpose_plan import TransposePlan
from ndsparse._ops.plans.union_plan import UnionPlan
from ndsparse._ops.products.sparse_sparse.matrices import CsrForm
from ndsparse._ops.products.sparse_sparse.phases import Contraction, Recipe
from ndsparse._ops.products.sparse_sparse.product_plan import ProductPlan
from ndsparse._ops.products.sparse_sparse.roles import Roles, Split
from ndsparse._ops.reductions.sets import UniqueAll, UniqueCounts, UniqueInverse

# Raise it when the children or the static part of a class change, and go on reading the old ones.
VERSION = 1

# What can be part of a stored object, or of a result. Each is stored under its own name.
_CLASSES: tuple[Any, ...] = (
    *(BCOO, BCSR, BCOO._shared, BCSR._shared, COO, CSC, CSR, Buffers, Static),
    *(fixed.FixedBCOO, fixed.FixedBCSR, fixed.FixedBatchBCOO, fixed.FixedBatchBCSR),
    *(fixed.FixedStatic, Pattern, PatternStatic, PackedBatch),
    *(ConvPlan, TransposePlan, UnionPlan, Expected),
    *(ProductPlan, Contraction, Csr, CsrForm, Recipe, Roles, Split),
    *(SolvePlan, Factors, Lines, Schedule, Structure, OnHost, Multigrid, Level),
    *(Convergence, UniqueAll, UniqueCounts, UniqueInverse),
)
# The named tuples among them, and the pytree classes.
_RECORDS = {cls.__name__: cls for cls in _CLASSES if issubclass(cls, tuple)}
_NODES = {cls.__name__.lstrip("_"): cls for cls in _CLASSES if not issubclass(cls, tuple)}

# Version 0.1 named the module that defined a thing. These modules are gone.
_GONE = {
    "_interop": "trees",
    "_legacy": "create functions matrices sampling",
    "_ops": """aliases asarray broadcast capacity concatenate contract convert create diagonal
        lobpcg locate index matmul order random rearrange reduce reshape slicing solve statistics
        transpose ufuncs""",
    "_ops.learning": "attention conv pool softmax",
    "_ops.planned": "expected gather matrices phases product_plan roles transpose_plan union_plan",
    "_transforms": "devices",
    "_transforms.distributed": "build matrix",
}
# These are still there, but without the names listed.
_LEFT = {
    "_core.invariants": "validate",
    "_kernels.spgemm": "Csr",
    "_ops.building.assemble": "delete",
    "_ops.elementwise": "elemwise map_values",
    "_ops.elementwise.apply": "elemwise map_values",
    "_ops.indexing.read": "dynamic_slice take take_along_axis unstack",
    "_ops.reductions.averages": "median",
    "_ops.reductions.order": "keep_top_k",
    "_transforms.sparsify.custom_derivatives": "as_tangent",
}
_OLD_NAMES = {"Matrix": CsrForm, "_Matrix": _Matrix}


def _require_known(version: int) -> None:
    if version > VERSION:
        raise ValueError(
            f"this was stored in format {version}, but this release of ndsparse reads formats up "
            f"to {VERSION}: upgrade ndsparse"
        )


def _wide_to_host(x: Any) -> Any:
    """JAX would narrow its own 64-bit arrays unchecked, if they were loaded in 32-bit mode."""
    is_wide = isinstance(x, jax.Array) and x.dtype.name in WIDE_DTYPES
    return to_host(x) if is_wide and is_concrete(x) else x


class _Outgoing:
    """A JAX array on its way into a pickle. JAX itself would copy it twice, and keep it in band."""

    # A pickle notes each object that it has written, so arrays that share a buffer go on doing so.
    _by_array: ClassVar[Any] = weakref.WeakValueDictionary()

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    @classmethod
    def around(cls, x: Any) -> Any:
        is_plain = type(x) is ConcreteArray and x.dtype.kind in "biufc" and not x.weak_type
        return cls._by_array.setdefault(id(x), cls(x)) if is_plain else x

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_buffer, (to_host(self.array),)

    def __deepcopy__(self, memo: Any) -> jax.Array:
        return copy.deepcopy(self.array, memo)


def restore_buffer(view: np.ndarray) -> jax.Array:
    """A copy, since `view` may lie in memory that whoever loads the pickle can write to."""
    return to_device(view)


def _map_own_leaves(function: Any, children: Any) -> Any:
    """Pickle reaches the nodes among the children by itself."""
    return jax.tree.map(function, children, is_leaf=lambda x: type(x) in _NODES.values())


def _reduce(node: Any) -> tuple[Any, ...]:
    if dataclasses.is_dataclass(node):
        children, static = {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}, None
    else:
        with unsealed():
            children, static = node.tree_flatten()
    return restore, (VERSION, type(node), static, _map_own_leaves(_wide_to_host, children))


def _reduce_for_pickle(node: Any) -> tuple[Any, ...]:
    function, (*form, children) = _reduce(node)
    return function, (*form, _map_own_leaves(_Outgoing.around, children))


def _arrived(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        validation.refuse_narrowing_on_a_cluster(x.dtype)
    # `copy.copy` hands over what it was given.
    return x.array if isinstance(x, _Outgoing) else wide_to_device(x)


def restore(version: int, cls: Any, static: Any, children: Any) -> Any:
    """What a pickle calls to rebuild an object."""
    _require_known(version)
    children = _map_own_leaves(_arrived, children)
    if dataclasses.is_dataclass(cls):
        return cls(**children)  # type: ignore[operator]
    with unsealed():
        node = cls.tree_unflatten(static, children)
    # Indices may fit 32 bits where their axes do not.
    if isinstance(node, Storage | Pattern):
        validation.index_dtype_for(node._static.sparse_shape)
    elif isinstance(node, _Matrix):
        validation.index_dtype_for(node.shape)
    return node


def _encode(x: Any) -> Any:
    if isinstance(x, fixed.FixedPattern):
        structure = tuple(jax.device_get(x.structure()))
        return {"pattern": _encode((x.format, x.sparse_shape, x.batch_shape, x.nse, structure))}
    if isinstance(x, np.ndarray):
        return {"array": x.ravel().tolist(), "dtype": x.dtype.name, "shape": x.shape}
    if not isinstance(x, tuple):
        return x
    items, name = [_encode(item) for item in x], type(x).__qualname__
    return {"record": name, "items": items} if name in _RECORDS else items


def _decode(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decode, x))
    if not isinstance(x, dict):
        return x
    if "version" in x:
        _require_known(x["version"])
        return _decode(x["static"])
    if "record" in x:
        return _RECORDS[x["record"]](*_decode(x["items"]))
    if "array" in x:
        return np.array(x["array"], x["dtype"]).reshape(x["shape"])
    format, sparse_shape, batch_shape, nse, structure = _decode(x["pattern"])
    buffers = Buffers(*structure)._replace(data=np.zeros((*batch_shape, nse), bool))
    return fixed.FixedPattern(FORMATS[format]._wrap(buffers, sparse_shape))


def _register_for_export(name: str, cls: type, from_children: Any = None) -> None:
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"ndsparse.{name}",
        serialize_auxdata=lambda x: json.dumps({"version": VERSION, "static": _encode(x)}).encode(),
        deserialize_auxdata=lambda stored: _decode(json.loads(stored)),
        from_children=from_children,
    )


def _register_with_flax(flax: Any) -> None:
    def to_state(node: Any) -> dict[str, Any]:
        version, cls, static, children = _reduce(node)[1]
        form = {"version": version, "static": _encode((cls.__name__.lstrip("_"), static))}
        return {"form": json.dumps(form), "children": flax.to_state_dict(children)}

    def from_state(target: Any, state: dict[str, Any]) -> Any:
        name, static = _decode(json.loads(state["form"]))
        children = flax.from_state_dict(_reduce(target)[1][-1], state["children"])
        place = lambda x: to_device(wide_to_device(x)) if isinstance(x, np.ndarray) else x
        node = restore(VERSION, _NODES[name], static, _map_own_leaves(place, children))
        if getattr(node, "shape", None) != getattr(target, "shape", None):
            raise ValueError(f"{node} was saved, and cannot be restored into {target}")
        return node

    for cls in _NODES.values():
        flax.register_serialization_state(cls, to_state, from_state, override=True)


def _publish(thing: Any, module: str, name: str) -> None:
    """Pickle stores a function or a class by these two attributes. The first name given stays."""
    # The reference manual looks through wrappers, and needs their contents to agree with them.
    for inside in ("__wrapped__", "fget", "func"):
        if not inspect.isclass(thing) and hasattr(thing, inside):
            _publish(getattr(thing, inside), module, name)
    if not _is_private(thing):
        return
    thing.__module__, thing.__qualname__ = module, name
    if inspect.isclass(thing):
        # A method from a private base class becomes this one's own, so that it has a public name.
        for attribute in dir(thing):
            method = inspect.getattr_static(thing, attribute)
            if not attribute.startswith("_") and _is_private(method):
                setattr(thing, attribute, method)
        members = {key: x for key, x in vars(thing).items() if not inspect.isclass(x)}
        _publish_all(members, module, f"{name}.")


def _is_private(thing: Any) -> bool:
    is_named = inspect.isfunction(thing) or inspect.isclass(thing)
    return is_named and thing.__module__.startswith("ndsparse._")


def _publish_all(members: dict[str, Any], module: str, prefix: str = "") -> None:
    # Synonyms come after a thing's own name, and subclasses after the bases whose methods they use.
    def rank(name: str) -> tuple[bool, int]:
        thing = members[name]
        return getattr(thing, "__name__", None) != name, len(getattr(thing, "__mro__", ()))

    for name in sorted(members, key=rank):
        _publish(members[name], module, prefix + name)


def _new_module(path: str) -> types.ModuleType:
    return sys.modules.setdefault(path, types.ModuleType(path))


def _restore_old_paths(names: dict[str, Any]) -> None:
    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"{name!r} was private, and has moved")
        return names[name]

    for package, modules in _GONE.items():
        _new_module(f"ndsparse.{package}")
        for module in modules.split():
            vars(_new_module(f"ndsparse.{package}.{module}"))["__getattr__"] = look_up
    for module, left in _LEFT.items():
        vars(sys.modules[f"ndsparse.{module}"]).update({x: names[x] for x in left.split()})


def install(*public_modules: types.ModuleType) -> None:
    names = _NODES | _RECORDS | {"FixedPattern": fixed.FixedPattern}
    names |= {"restore": restore, "restore_buffer": restore_buffer}
    vars(_new_module("ndsparse.stored")).update(names)
    for module in public_modules:
        public = {name: getattr(module, name) for name in module.__all__}
        _publish_all(public, module.__name__)
        names |= public
    _publish_all(names, "ndsparse.stored")
    _restore_old_paths(names | _OLD_NAMES)
    for name, cls in _NODES.items():
        copyreg.pickle(cls, _reduce_for_pickle)
        _register_for_export(name, cls)
    once_imported("flax.serialization", _register_with_flax)
    for name, cls in _RECORDS.items():
        jax.export.register_namedtuple_serialization(cls, serialized_name=f"ndsparse.{name}")
    # Exports of version 0.1 have these names. JAX takes one name for a class, hence the dummies.
    for name, cls in {"_SharedBCOO": BCOO._shared, "_SharedBCSR": BCSR._shared}.items():
        _register_for_export(name, type(name, (), {}), cls.tree_unflatten)
