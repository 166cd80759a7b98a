"""Libraries that ndsparse works with, but does not depend on."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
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


class _ImportWatcher:
    """Finds no module of its own: it only adds a step to the loading of one."""

    def __init__(self, module: str, action: Callable[[Any], None]) -> None:
        self._module, self._action, self._is_searching = module, action, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._module or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), self._action(module))
        return spec


def once_imported(module: str, action: Callable[[Any], None]) -> None:
    """Call `action` on `module`, now or when the program imports it."""
    if module in sys.modules:
        # This waits for another thread that is still importing it.
        action(importlib.import_module(module))
    elif importlib.util.find_spec(module.partition(".")[0]):
        sys.meta_path.insert(0, _ImportWatcher(module, action))
