"""What vmap does to a pytree: on which axis it maps it, and types that map themselves."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import batching


def vmap_axis_of(leaf: Any) -> tuple[int, bool] | None:
    """For use in `tree_unflatten`: the axis other than 0 on which vmap mapped or stacked `leaf`.

    vmap tells neither the leaf nor the pytree, so this looks at the variables of the call to vmap.

    Returns:
        The axis as the user gave it, and whether `leaf` was taken apart rather than stacked.
    """
    is_element = type(leaf).__name__ == "BatchTracer"
    frame: Any = sys._getframe(3)
    for _ in range(12 if is_element else 3):
        if frame is None or frame.f_code.co_name == "vmap_f":
            break
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "vmap_f":
        return None
    names = frame.f_locals
    if "out_flat" not in names:
        pairs = zip(names.get("args_flat", ()), names.get("in_axes_flat", ()), strict=False)
        found = [axis for x, axis in pairs if is_element and x is leaf.val and axis]
        return (min(found), True) if found else None
    # `jax.jacfwd` stacks every leaf on its last axis, as its result should have it.
    if not any(jax.tree.leaves(names["out_axes"])) or _is_called_by(frame, "jacfun"):
        return None
    tree = names["out_tree"]() if callable(names["out_tree"]) else names["out_tree"]
    is_leaf = lambda x: x is None
    axes = jax.tree.leaves(names["out_axes"], is_leaf)
    prefix: Any = jax.tree.structure(names["out_axes"], is_leaf)
    parts = prefix.flatten_up_to(tree.unflatten(map(id, names["out_flat"])))
    pairs = zip(parts, axes, strict=True)
    found = [axis for part, axis in pairs if axis and id(leaf) in jax.tree.leaves(part)]
    return (min(found), False) if found else None


def _is_called_by(frame: Any, name: str) -> bool:
    """Directly, or through the wrapper that filters JAX's tracebacks."""
    callers = frame.f_back, frame.f_back and frame.f_back.f_back
    return any(caller and caller.f_code.co_name == name for caller in callers)


def register_vmappable(
    cls: type, to_element: Callable[..., Any], from_element: Callable[..., Any]
) -> None:
    batching.register_vmappable(cls, int, int, to_element, from_element, None)
