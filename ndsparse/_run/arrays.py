"""What running code needs to know of sparse arrays, which are defined in a layer above."""

import contextvars
import enum
from collections.abc import Callable
from typing import Any, Self

import jax


class Layout(enum.Enum):
    """Which leaves an array has as a pytree."""

    SEALED = enum.auto()
    # Without the seal, which the package's own programs should not pay for.
    UNSEALED = enum.auto()
    # Also without computing a lazy transpose.
    AS_HELD = enum.auto()


LAYOUT = contextvars.ContextVar("layout", default=Layout.SEALED)
# Whether `debug_checks` is on.
checking = jax.make_user_context(default_value=False)


def call_in_layout(layout: Layout, function: Callable[..., Any], *args: Any) -> Any:
    context = contextvars.copy_context()
    context.run(LAYOUT.set, layout)
    return context.run(function, *args)


class HoldsIndices:
    """A pytree whose leaves are stored values and index buffers."""

    def _which_are_indices(self) -> list[bool]:
        """For each leaf, whether it is an index buffer rather than values."""
        raise NotImplementedError

    def _batch_sharding(self) -> tuple[tuple[int, ...], jax.NamedSharding] | None:
        """The batch shape and its sharding, if the type of the values splits it over a mesh."""
        raise NotImplementedError

    def _validated(self) -> Self:
        """This array, tied to a check that it is canonical."""
        raise NotImplementedError


def holds_indices(x: Any) -> bool:
    return isinstance(x, HoldsIndices)


def validated_if_debugging(tree: Any) -> Any:
    if not checking.value:
        return tree
    validated = lambda x: x._validated() if holds_indices(x) else x
    return jax.tree.map(validated, tree, is_leaf=holds_indices)
