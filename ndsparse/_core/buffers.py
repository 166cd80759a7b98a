"""The parts of an array: its buffers, and what is static."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ndsparse._run import staged, uniform_fills

# JAX, and code that needs only some of the buffers, put other things in the place of arrays.
Leaf = jax.Array | Any


class Buffers(NamedTuple):
    """The pytree children."""

    data: Leaf
    indices: Leaf
    # None for BCOO.
    indptr: Leaf = None
    # Has the batch shape. Without it, absent entries are structural zeros.
    fill: Leaf = None
    # The indices, indptr and source positions of a prepared transpose. It is a plain tuple because
    # checkpoints hold its leaves under their positions.
    plan: tuple[Leaf, ...] = ()

    def map_structure(self, function: Callable[[Any], Any]) -> "Buffers":
        """Apply `function` to each index buffer. Concrete ones stay so inside a trace."""
        function = staged(function, compile=False)
        indptr = None if self.indptr is None else function(self.indptr)
        plan = tuple(map(function, self.plan))
        return self._replace(indices=function(self.indices), indptr=indptr, plan=plan)

    def map_values(self, function: Callable[[Any], Any]) -> "Buffers":
        fill = None if self.fill is None else uniform_fills.like(self.fill, function(self.fill))
        return self._replace(data=function(self.data), fill=fill)


class Static(NamedTuple):
    """What the buffers cannot tell, or could not once JAX puts placeholders in their place."""

    sparse_shape: tuple[int, ...]
    n_dense: int
    nse: int
