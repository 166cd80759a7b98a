"""Lets `jax.export` serialise functions that take or return our pytrees."""

import json
from typing import Any

import jax
import numpy as np

from ndsparse._core import fixed
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.pattern import FORMATS, Pattern
from ndsparse._core.storage import Buffers
from ndsparse._kernels.solvers.primitives import Schedule
from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._ops.graphs.packed import PackedBatch
from ndsparse._ops.layers.conv import ConvPlan
from ndsparse._ops.linalg.factors import Factors, Lines, Structure
from ndsparse._ops.linalg.solve_plan import SolvePlan
from ndsparse._ops.plans.base import Expected
from ndsparse._ops.plans.transpose_plan import TransposePlan
from ndsparse._ops.plans.union_plan import UnionPlan
from ndsparse._ops.products.sparse_sparse.matrices import CsrForm
from ndsparse._ops.products.sparse_sparse.phases import Contraction, Recipe
from ndsparse._ops.products.sparse_sparse.product_plan import ProductPlan
from ndsparse._ops.products.sparse_sparse.roles import Roles, Split

# The named tuples inside static parts. Names here and below are in users' files: keep them.
_RECORDS = {cls.__name__: cls for cls in (fixed.FixedStatic, Recipe, Roles, Split)}


def _encode(x: Any) -> Any:
    if isinstance(x, fixed.FixedPattern):
        structure = tuple(jax.device_get(x.structure()))
        return {"pattern": _encode((x.format, x.sparse_shape, x.batch_shape, x.nse, structure))}
    if isinstance(x, np.ndarray):
        return {"array": x.ravel().tolist(), "dtype": x.dtype.name, "shape": x.shape}
    if not isinstance(x, tuple):
        return x
    items = [_encode(item) for item in x]
    return {"record": type(x).__name__, "items": items} if type(x).__name__ in _RECORDS else items


def _decode(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decode, x))
    if not isinstance(x, dict):
        return x
    if "record" in x:
        return _RECORDS[x["record"]](*_decode(x["items"]))
    if "array" in x:
        return np.array(x["array"], x["dtype"]).reshape(x["shape"])
    format, sparse_shape, batch_shape, nse, structure = _decode(x["pattern"])
    buffers = Buffers(*structure)._replace(data=np.zeros((*batch_shape, nse), bool))
    return fixed.FixedPattern(FORMATS[format]._wrap(buffers, sparse_shape))


def register_for_export(cls: type) -> None:
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"ndsparse.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encode(static)).encode(),
        deserialize_auxdata=lambda stored: _decode(json.loads(stored)),
    )


for _cls in (BCOO, BCSR, BCOO._shared, BCSR._shared, *fixed.CLASSES, Pattern, Expected):
    register_for_export(_cls)
for _cls in (Contraction, ConvPlan, PackedBatch, ProductPlan, TransposePlan, UnionPlan):
    register_for_export(_cls)
for _cls in (Factors, SolvePlan):
    register_for_export(_cls)
for _cls in (Buffers, Csr, CsrForm, Lines, Schedule, Structure):
    jax.export.register_namedtuple_serialization(_cls, serialized_name=f"ndsparse.{_cls.__name__}")
