"""Loading the compiled modules, and calling their handlers."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ndsparse._jax import ConcreteArray, jaxlib_version, to_host

_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
PLATFORMS = tuple(_XLA_PLATFORMS)
_LOADED, _NOT_BUILT = "loaded", "not built"


@dataclass(frozen=True)
class Module:
    """One platform's compiled module, or the reason why it is not in use."""

    status: str
    handlers: frozenset[str] = frozenset()
    extension: Any = field(default=None, repr=False)


def _load(platform: str) -> Module:
    name = f"{__package__}._{platform}"
    if importlib.util.find_spec(name) is None:
        return Module(_NOT_BUILT)
    try:
        extension = importlib.import_module(name)
    except ImportError as error:
        return Module(f"built, but failed to load: {error}")
    # A handler that XLA refuses would keep the whole platform from starting.
    if extension.jaxlib_version > jaxlib_version.__version_info__:
        installed = jaxlib_version.__version__
        return Module(f"built for a newer jaxlib than {installed}: reinstall ndsparse")
    handlers = extension.handlers()
    for target, capsule in handlers.items():
        jax.ffi.register_ffi_target(f"ndsparse_{target}", capsule, _XLA_PLATFORMS[platform])
    return Module(_LOADED, frozenset(handlers), extension)


def _warn_of_portable_rules(platform: str, status: str) -> None:
    message = f"ndsparse uses its slower portable rules, as its {platform} module is {status}."
    if status == _NOT_BUILT and platform == "cpu":
        message += (
            " It is missing after an install with NDSPARSE_CPU=OFF, and from a checkout that was"
            " not installed with `pip install -e`."
        )
    elif status == _NOT_BUILT:
        message += f" To build it, reinstall ndsparse with NDSPARSE_{platform.upper()}=ON."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


modules = {platform: _load(platform) for platform in PLATFORMS}
if modules["cpu"].status != _LOADED:
    _warn_of_portable_rules("cpu", modules["cpu"].status)


def _local_gpus(platform: str) -> Sequence[Any]:
    try:
        return [] if platform == "cpu" else jax.local_devices(backend=platform)
    except RuntimeError:  # JAX lacks this back end, though it can still lower programs for it.
        return []


def _status_on_devices(platform: str) -> str:
    """A CUDA module that loads may still lack code for a GPU, or be too new for its driver."""
    module = modules[platform]
    if platform == "cuda" and module.extension:
        for gpu in _local_gpus(platform):
            if fault := module.extension.probe_device(gpu.local_hardware_id):
                return (
                    f"built, but cannot run on the {gpu.device_kind} ({fault}): reinstall ndsparse "
                    "on this machine, with CUDAARCHS unset and an nvcc no newer than the driver"
                )
    return module.status


@functools.cache
def _suits_devices(platform: str) -> bool:
    """Asked when a program is first lowered for `platform`: an import must not start a GPU."""
    status = _status_on_devices(platform)
    if status == _LOADED or not _local_gpus(platform):
        return True
    _warn_of_portable_rules(platform, status)
    return False


def has_handler(platform: str, target: str) -> bool:
    return _suits_devices(platform) and target in modules[platform].handlers


def _as_attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.asarray(value, np.int64 if all(isinstance(v, int) for v in value) else np.float64)
    return np.int64(value) if type(value) is int else value


def call(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    /,
    *operands: jax.Array,
    aliases: dict[int, int] | None = None,
    workspace: int = 0,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Call a handler. Integers arrive as int64, tuples as spans of int64 or double.

    With `workspace`, the handler gets one more result, of at least so many bytes.
    """
    spare = [jax.ShapeDtypeStruct((-(-workspace // 256), 256), np.uint8)] if workspace else []
    handler = jax.ffi.ffi_call(
        f"ndsparse_{target}", [*results, *spare], input_output_aliases=aliases
    )
    named = {key: _as_attribute(value) for key, value in attributes.items()}
    return handler(*operands, **named)[: len(results)]


def read(x: Any) -> Any:
    """`x` in NumPy, if it is a JAX array. XLA takes 0.5 ms to fetch one number from a GPU."""
    if type(x) is not ConcreteArray:
        return x
    cuda, device = modules["cuda"].extension, x.device
    # With more axes, the device might hold them in another order.
    if cuda and x.ndim <= 1 and x.dtype.kind in "biuf" and getattr(device, "platform", "") == "gpu":
        host, address = np.empty(x.shape, x.dtype), x.block_until_ready().unsafe_buffer_pointer()
        if cuda.read_from_device(device.local_hardware_id, address, host.ctypes.data, host.nbytes):
            return host
    return to_host(x)


def show_config() -> None:
    """Print which back ends were built and loaded, and whether they run on this machine."""
    print(f"jax {jax.__version__}, jaxlib {jaxlib_version.__version__}")
    for platform, module in modules.items():
        details = module.extension.build_info() if module.extension else {}
        status = _status_on_devices(platform)
        print(f"{platform}: {status}", *(f"{k} {v}" for k, v in details.items()), sep="; ")
