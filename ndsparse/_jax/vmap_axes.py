"""What vmap does to a pytree: on which axis it maps it, and types that map themselves."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import batching

from ndsparse._jax.traces import run_probe
from ndsparse._jax.versions import rely_on


def vmap_axis_of(leaf: Any) -> tuple[int, bool] | None:
    """For use in `tree_unflatten`: the axis other than 0 on which vmap mapped or stacked `leaf`.

    vmap tells neither the leaf nor the pytree, so this looks at the variables of the call to vmap.

    Returns:
        The axis as the user gave it, and whether `leaf` was taken apart rather than stacked.
    """
    _check_walk()
    return _axis_from(sys._getframe(3), leaf)


def _axis_from(frame: Any, leaf: Any) -> tuple[int, bool] | None:
    """`frame` is what called `tree_unflatten`."""
    is_element = type(leaf).__name__ == "BatchTracer"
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


@jax.tree_util.register_pytree_node_class
class _Probe:
    def __init__(self, leaf: Any, axis: Any = None) -> None:
        self.leaf, self.axis = leaf, axis

    def tree_flatten(self) -> Any:
        return [self.leaf], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "_Probe":
        (leaf,) = leaves
        return cls(leaf, _axis_from(sys._getframe(1), leaf) if hasattr(leaf, "ndim") else None)


@functools.cache
def _check_walk() -> None:
    """A walk that finds nothing looks like no vmap at all, so it must first find a known one."""
    found = []

    def note(probe: _Probe) -> _Probe:
        found.append(probe.axis)
        return probe

    def map_and_stack(x: jax.Array) -> None:
        note(jax.vmap(note, in_axes=-1, out_axes=1)(_Probe(x)))

    run_probe(lambda: jax.eval_shape(map_and_stack, jax.ShapeDtypeStruct((1, 1), bool)))
    rely_on(found == [(-1, True), (1, False)], "reading the axes from a call to vmap")


def register_vmappable(
    cls: type, to_element: Callable[..., Any], from_element: Callable[..., Any]
) -> None:
    batching.register_vmappable(cls, int, int, to_element, from_element, None)
