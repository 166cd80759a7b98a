"""Libraries that ndsparse works with, but does not depend on."""

import importlib
import sys
from typing import Any


def import_optional(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module}: pip install 'ndsparse[{extra}]'", name=error.name
        ) from error


def is_instance(x: Any, module: str, class_name: str) -> bool:
    """`isinstance` without an import: nothing belongs to a library that was never loaded."""
    return isinstance(x, getattr(sys.modules.get(module), class_name, ()))


def is_foreign_sparse(x: Any) -> bool:
    if is_instance(x, "torch", "Tensor"):
        return str(x.layout).startswith("torch.sparse")
    return is_instance(x, "sparse", "SparseArray") or is_instance(
        x, "jax.experimental.sparse", "JAXSparse"
    )
