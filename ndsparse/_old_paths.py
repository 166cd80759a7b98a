"""Keeps the module paths of earlier releases importable.

A pickle names the module of each class and function in it, and the samples in the architecture
page of ae8d494 import private modules.
"""

import sys
import types
from typing import Any

from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.plans.base import Expected
from ndsparse._ops.products.sparse_sparse.matrices import CsrForm
from ndsparse._ops.products.sparse_sparse.phases import Contraction, Recipe
from ndsparse._ops.products.sparse_sparse.roles import Roles, Split

_OLD_MODULES = {
    "_core": "invariants",
    "_kernels": "spgemm",
    "_ops": """aliases asarray broadcast capacity concatenate contract convert create diagonal
        elementwise index layout learning lobpcg locate matmul order planned random rearrange reduce
        reshape slicing solve statistics transpose ufuncs update""",
    "_interop": "trees",
    "_legacy": "create functions matrices sampling",
    "_transforms": "devices",
    "_transforms.distributed": "build matrix",
    "_transforms.sparsify": "custom_derivatives",
    "_ops.learning": "attention conv pool softmax",
    "_ops.planned": "expected gather matrices phases product_plan roles transpose_plan union_plan",
}

# What those modules held besides public names.
_OTHER_NAMES = {
    "Contraction": Contraction,
    "Csr": Csr,
    "Expected": Expected,
    "Matrix": CsrForm,
    "Recipe": Recipe,
    "Roles": Roles,
    "Split": Split,
    "make_sparse": make_sparse,
    "trim": trim,
}


def install(*public_modules: types.ModuleType) -> None:
    """Let each old module answer for any public name, since those are unique across the package."""
    names = {name: getattr(module, name) for module in public_modules for name in module.__all__}
    names |= _OTHER_NAMES

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"{name!r} was private, and has moved")
        return names[name]

    sys.modules["ndsparse._ops.entries"] = entries
    sys.modules["ndsparse._legacy"] = types.ModuleType("ndsparse._legacy")
    for package, modules in _OLD_MODULES.items():
        for path in (f"ndsparse.{package}.{module}" for module in modules.split()):
            # Some of the old modules still exist, or are packages now.
            module = sys.modules.setdefault(path, types.ModuleType(path))
            vars(module)["__getattr__"] = look_up
