"""Kernels that are a shortcut through others. Only the CPU has handlers for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from ndsparse import _compat
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.backend import backend as use_backend
from ndsparse._kernels.index_kernel import IndexKernel
from ndsparse._kernels.kernel import Spec


class ComposedKernel(IndexKernel):
    """`composed` gives the results from other kernels, for any number of batch axes."""

    def __init__(
        self, name: str, composed: Callable[..., Any], result_types: Callable[..., Any]
    ) -> None:
        self._composed = composed
        super().__init__(name, functools.partial(self._compose, Backend("portable")), result_types)

    def _compose(self, backend: Backend, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        with use_backend(backend.name, deterministic=backend.deterministic):
            return self._composed(*operands, **params)

    def call_handler(
        self, platform: str, results: Sequence[Spec], *operands: Any, **params: Any
    ) -> Sequence[jax.Array] | None:
        found = super().call_handler(platform, results, *operands, **params)
        return self._dissolve(*operands, **params) if found is None else found

    def _dissolve(
        self, *operands: Any, n_batch: int, backend: Backend, **params: Any
    ) -> Sequence[jax.Array]:
        return self._compose(backend, *operands, **params)


class Fusion(ComposedKernel):
    """Moves values along with the structure, which spares writing and reading their positions.

    The last `n_values` operands are values, as is the last result. The other results only seem to
    depend on them, so a transformation that could tell gets the composition instead.
    """

    def __init__(
        self,
        name: str,
        composed: Callable[..., Any],
        result_types: Callable[..., Any],
        n_values: int,
    ) -> None:
        super().__init__(name, composed, result_types)
        self._n_values = n_values
        self.define_jvp(self._jvp)
        _compat.replace_in_partial_eval(self.primitive, self._dissolve)

    def _index_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[: -self._n_values]

    def apply(self, *operands: Any, n_batch: int, **params: Any) -> Sequence[jax.Array]:
        """Fused for scalar floating-point values, each with a pattern of its own."""
        values = operands[-self._n_values :]
        is_plain = {(x.dtype.name, x.ndim - n_batch) for x in values} in (
            {("float32", 1)},
            {("float64", 1)},
        )
        if is_plain and len({(x.shape[:n_batch], _compat.varying_axes(x)) for x in operands}) == 1:
            return self(*operands, n_batch=n_batch, **params)
        return self._composed(*operands, **params)

    def _batch(self, operands: Any, axes: Any, /, **params: Any) -> Any:
        if None not in axes:
            return super()._batch(operands, axes, **params)
        dissolved = functools.partial(self._dissolve, **params)
        shared = all(axis is None for axis in self._index_operands(axes))
        structure_axis = None if shared else 0
        structure, values = jax.vmap(_split_last(dissolved), tuple(axes), (structure_axis, 0))(
            *operands
        )
        return [*structure, values], [*[structure_axis] * len(structure), 0]

    def _jvp(self, primals: Any, tangents: Any, **params: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def function(changed: dict[int, Any]) -> Any:
            operands = [changed.get(i, x) for i, x in enumerate(primals)]
            *structure, values = self._dissolve(*operands, **params)
            return values, structure

        picked = lambda operands: ({i: operands[i] for i in moving},)
        values, tangent, structure = jax.jvp(
            function, picked(primals), picked(tangents), has_aux=True
        )
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in structure]
        return [*structure, values], [*zeros, tangent]


def _split_last(function: Callable[..., Sequence[Any]]) -> Callable[..., tuple[list[Any], Any]]:
    def split(*operands: Any) -> tuple[list[Any], Any]:
        *others, last = function(*operands)
        return others, last

    return split
