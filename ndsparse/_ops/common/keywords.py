"""Keywords that NumPy gives every function that makes an array."""

import functools
import inspect
from typing import Any, cast

import jax

from ndsparse._core.operation import Function


def takes_placement(function: Function) -> Function:
    """Add `device=`, and `order=`, which has no effect on arrays without strides."""

    @functools.wraps(function)
    def placed(*args: Any, device: Any = None, order: str | None = None, **options: Any) -> Any:
        if order not in (None, "C", "F", "A", "K"):
            raise ValueError(f"order must be 'C', 'F', 'A' or 'K', got {order!r}")
        result = function(*args, **options)
        device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
        return result if device is None else jax.device_put(result, device)

    signature = inspect.signature(function)
    added = [
        inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=None)
        for x in ("device", "order")
    ]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda x: x.kind)
    placed.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return cast(Function, placed)
