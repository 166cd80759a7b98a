"""Loading the compiled modules, and calling their handlers."""

import importlib
import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jaxlib
import numpy as np

from ndsparse import _compat

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
PLATFORMS = tuple(_XLA_PLATFORMS)


@dataclass(frozen=True)
class Module:
    """One platform's compiled module, or the reason why it is not in use."""

    status: str
    handlers: frozenset[str] = frozenset()
    extension: Any = field(default=None, repr=False)


def _load(platform: str) -> Module:
    name = f"{__package__}._{platform}"
    if importlib.util.find_spec(name) is None:
        return Module("not built")
    try:
        extension = importlib.import_module(name)
    except ImportError as error:
        return Module(f"built, but failed to load: {error}")
    # A handler that XLA refuses would keep the whole platform from starting.
    if extension.ffi_version > _compat.ffi_version():
        return Module(f"built for a newer jaxlib than {jaxlib.__version__}: reinstall ndsparse")
    handlers = extension.handlers()
    for target, capsule in handlers.items():
        jax.ffi.register_ffi_target(f"ndsparse_{target}", capsule, _XLA_PLATFORMS[platform])
    return Module("loaded", frozenset(handlers), extension)


modules = {platform: _load(platform) for platform in PLATFORMS}
if modules["cpu"].extension is None:
    warnings.warn(
        f"ndsparse's CPU kernels are {modules['cpu'].status}, so it will be slow: install it with "
        "pip, and do not import it from a checkout that was not installed with -e",
        RuntimeWarning,
        stacklevel=1,
    )


def has_handler(platform: str, target: str) -> bool:
    return target in modules[platform].handlers


def _as_attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.asarray(value, np.int64 if all(isinstance(v, int) for v in value) else np.float64)
    return np.int64(value) if type(value) is int else value


def call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: jax.Array,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Call a handler. Integers arrive as int64, tuples as spans of int64 or double."""
    handler = jax.ffi.ffi_call(f"ndsparse_{target}", list(results), input_output_aliases=aliases)
    return handler(*operands, **{key: _as_attribute(value) for key, value in attributes.items()})


def show_config() -> None:
    """Print which back ends were built and loaded."""
    print(f"jax {jax.__version__}, jaxlib {jaxlib.__version__}")
    for platform, module in modules.items():
        details = module.extension.build_info() if module.extension else {}
        print(f"{platform}: {module.status}", *(f"{k} {v}" for k, v in details.items()), sep="; ")
