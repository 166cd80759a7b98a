"""A Jacobian on a known pattern, from one product for each colour of its columns or rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._ops.linalg.analysis import labels_of
from ndsparse._ops.shape.patterns import dummy_array
from ndsparse._run import staged

_INCOMPLETE = (
    "the function has a derivative outside pattern=, which would spoil the entries inside it too: "
    "add the missing cells, which jax.jacfwd shows on a small instance"
)


@operation
def _plain_pattern(pattern: Any) -> Any:
    model = dummy_array(pattern)
    if model.n_sparse != model.ndim or not _jax.is_concrete(model.indices):
        raise ValueError(
            f"pattern needs concrete indices and only sparse axes, got {model}: close over it "
            "rather than pass it through jit, or use fix_pattern()"
        )
    return _jax.to_host(model.to_bcoo().indices), model.shape


@staged
def _explains(values: jax.Array, weights: jax.Array, places: jax.Array, product: jax.Array) -> Any:
    """Whether the entries, each times its line's weight, add up to the function's own product."""
    eps = float(jnp.finfo(values.dtype).eps)
    terms = values.astype(jnp.promote_types(values.dtype, np.float32)) * weights
    sums, sizes = (jax.ops.segment_sum(x, places, len(product)) for x in (terms, abs(terms)))
    # Where terms cancel inside the function, rounding is all that is left of a derivative.
    counts = (sizes > 0) & jnp.isfinite(sizes)
    typical = jnp.exp(jnp.log(jnp.where(counts, sizes, 1)).sum() / counts.sum().clip(1))
    limits = eps**0.5 * sizes + min(32 * eps, eps**0.5) * typical * counts.any()
    return ((abs(product.astype(sums.dtype) - sums) <= limits) | ~jnp.isfinite(sizes)).all()


class ColouredJacobian:
    """Lines of one colour have no entry in a common place, so one product gives them all."""

    def __init__(self, pattern: Any, is_forward: bool) -> None:
        self._pattern, self._is_forward = pattern, is_forward
        self._coordinates, self._shape = _plain_pattern(pattern)
        self._colourings: dict[int, Any] = {}

    def _colouring(self, n_outputs: int) -> Any:
        """Each line's colour; and for each entry its colour, line, and place along the line."""
        if n_outputs not in self._colourings:
            stored = ((self._coordinates >= 0) & (self._coordinates < self._shape)).all(-1)
            parts = [slice(n_outputs), slice(n_outputs, None)][:: 1 if self._is_forward else -1]
            sizes = [int(np.prod(self._shape[part])) for part in parts]
            places, lines = (
                np.ravel_multi_index(
                    (0 * stored, *self._coordinates.T[part]), (1, *self._shape[part]), "clip"
                )
                for part in parts
            )
            cells = scipy.sparse.csr_array((stored[stored], (places[stored], lines[stored])), sizes)
            colours = labels_of((cells.T @ cells).tocsr(), above=False)
            count = colours.max(initial=0) + 1
            entry_colours = np.where(stored, colours[lines], count)
            self._colourings[n_outputs] = colours, entry_colours, lines, places
        return self._colourings[n_outputs]

    def __call__(self, function: Callable[..., Any], x: Any) -> tuple[SparseArray, Any]:
        """`function` gives an array and an auxiliary result."""
        if not isinstance(x, jax.Array | np.ndarray):
            raise TypeError(
                f"with pattern=, the argument must be one dense array, got {type(x).__name__}"
            )
        differentiate: Any = jax.linearize if self._is_forward else jax.vjp
        # The rounding of a GPU's faster matrix products would pass for a missing derivative.
        with jax.default_matmul_precision("highest"):
            y, product, aux = differentiate(function, jnp.asarray(x), has_aux=True)
        if not isinstance(y, jax.Array) or y.shape + x.shape != self._shape:
            raise ValueError(
                f"the function must map shape {x.shape} to one dense array, so that its Jacobian "
                f"has the pattern's shape {self._shape}; it gave {jax.tree.map(jnp.shape, y)}"
            )
        colours, entry_colours, lines, places = self._colouring(y.ndim)
        seeded = jnp.asarray(x) if self._is_forward else y
        seeds = jnp.arange(colours.max(initial=0) + 1)[:, None] == colours[None]
        products = jax.vmap(product)(seeds.astype(seeded.dtype).reshape(len(seeds), *seeded.shape))
        products = (products if self._is_forward else products[0]).reshape(len(seeds), -1)
        values = products.at[entry_colours, places].get(mode="fill", fill_value=0)
        # Lines of one colour get different weights here, so a missing derivative cannot hide.
        rng = np.random.default_rng(0)
        weights = rng.uniform(1, 2, len(colours)) * rng.choice([-1, 1], len(colours))
        weights = weights.astype(seeded.dtype)
        mixed = product(weights.reshape(seeded.shape))
        mixed = (mixed if self._is_forward else mixed[0]).ravel()
        found, mixed = jax.lax.stop_gradient((values, mixed))
        ok = require(
            _explains(found, weights[lines].real.astype(float), places, mixed), _INCOMPLETE
        )
        return dummy_array(self._pattern).with_data(depending_on(ok, values)), aux
