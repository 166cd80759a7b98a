"""Structure without values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from ndsparse import _jax
from ndsparse._core import canonical, plain, seal, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, checked_coordinates
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import choose_capacity
from ndsparse._core.operation import operation
from ndsparse._core.signatures import Ok
from ndsparse._core.storage import Buffers
from ndsparse._core.strays import without_strays
from ndsparse._core.tangents import same_entries
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.coordinates import in_range, pad_unless
from ndsparse._kernels.structure.take import take_entries
from ndsparse._run import staged
from ndsparse._run.replay import decide

FORMATS: dict[str, type[SparseArray]] = {"bcoo": BCOO, "bcsr": BCSR}


def class_of(format: str | type, n_sparse: int) -> type[SparseArray]:
    """What every `format=` means. SciPy's and pydata's names and classes choose the nearer one."""
    name = str(getattr(format, "__name__", format)).lower()
    if name in ("bcoo", "coo") or (name == "gcxs" and n_sparse != 2):
        return BCOO
    if name not in ("bcsr", "csr", "gcxs"):
        raise ValueError(f"unknown format {format!r}: choose one of {tuple(FORMATS)}")
    if n_sparse != 2:
        raise ValueError(
            f"BCSR has two sparse axes, not {n_sparse}: change n_batch or n_dense, or use BCOO"
        )
    return BCSR


class PatternStatic(NamedTuple):
    format: str
    sparse_shape: tuple[int, ...]
    dense_shape: tuple[int, ...]


@jax.tree_util.register_pytree_node_class
class Pattern:
    """Where entries lie, and the order in which the caller listed them.

    The sort happens once, here. `with_data` then costs one gather, so edge weights can be learnt in
    the order of an edge list. A pattern is a pytree of integer arrays.

    Args:
        indices: coordinates `(*batch, n, n_sparse)` in any order, as for `BCOO`.
        shape: the shape of the arrays to be made.
        format: "bcoo" or "bcsr".
        index_base: 1 for coordinates that count from one.
        nse: the capacity of the arrays to be made. By default there is a slot for each coordinate,
            even if some repeat.
        check: if false, coordinates outside `shape` are left out, and need no run-time check.

    >>> edges = Pattern([[1, 0], [0, 1]], shape=(2, 2))
    >>> edges.with_data(jnp.array([5.0, 7.0])).todense().tolist()
    [[0.0, 7.0], [5.0, 0.0]]
    """

    # `_source` is None if the caller's order is canonical, and `_slot` if no entry repeats.
    _structure: Buffers
    _source: jax.Array | None
    _slot: jax.Array | None
    _static: PatternStatic
    _received_seal: Any = seal.ABSENT

    @operation
    def __init__(
        self,
        indices: ArrayLike,
        shape: Sequence[int],
        *,
        format: str = "bcoo",
        index_base: int = 0,
        nse: int | None = None,
        check: bool = True,
    ) -> None:
        indices, _, extents, dense = checked_coordinates(indices, shape, index_base)
        format = class_of(format, len(extents)).format
        if check:
            indices, _ = without_strays(indices, extents)
        unique, source, slot = canonical.plan_assembly(indices, extents=extents)
        has_repeats = True
        if extents and nse is not None:
            counts = _count_listed(unique, extents=extents)
            nse, ok = choose_capacity(counts, nse, bound=unique.shape[-2], what="this pattern")
            unique = _with_capacity(unique, ok, extents=extents, nse=nse)
        elif extents and _jax.is_concrete(slot):
            host = _jax.to_host(slot)
            repeats = (host[..., 1:] == host[..., :-1]) & (host[..., 1:] < host.shape[-1])
            has_repeats = bool(repeats.any())
        self._structure = Buffers(None, unique)
        if format == "bcsr":
            self._structure = Buffers(None, *canonical.compress(unique, extents=extents))
        self._source, self._slot = source, slot if has_repeats else None
        self._static = PatternStatic(format, extents, dense)

    @classmethod
    def of(cls, array: SparseArray) -> "Pattern":
        """The pattern of an array, in the order of `array.data`."""
        static = (array.format, array._sparse_shape, array._dense_shape)
        structure = array._buffers._replace(data=None, fill=None)
        return cls.tree_unflatten(static, (structure, None, None))

    def tree_flatten(self) -> Any:
        structure = self._structure
        if seal.is_sealing() and isinstance(structure, Buffers):
            # The seal takes the place of the values, which checkpoints without seals have empty.
            rank = FORMATS[self.format]._index_rank
            leaf = seal.seal_for(structure.indices, rank, self._received_seal)
            structure = structure._replace(data=leaf)
        return (structure, self._source, self._slot), tuple(self._static)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Pattern":
        self = object.__new__(cls)
        (self._structure, self._source, self._slot), self._static = children, PatternStatic(*static)
        if isinstance(structure := self._structure, Buffers):
            rank = FORMATS[self.format]._index_rank
            seal.refuse_float_indices(structure.indices, rank)
            if seal.are_indices(structure.indices, rank):
                self._structure = structure._replace(data=None)
            elif seal.is_sealing():
                self._structure, self._received_seal = structure._replace(data=None), structure.data
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # For pickles of version 0.1, whose static part may be a plain tuple. JAX narrows their
        # 64-bit indices if 64-bit mode is off, so the axes must fit what is left.
        validation.index_dtype_for(state["_static"][1])
        self.__dict__.update(state, _static=PatternStatic(*state["_static"]))

    @property
    def format(self) -> str:
        return self._static.format

    @property
    def n_batch(self) -> int:
        return self._structure.indices.ndim - FORMATS[self.format]._index_rank

    @property
    def nse(self) -> int:
        return self._structure.indices.shape[self.n_batch]

    @property
    def shape(self) -> tuple[int, ...]:
        """With size 1 along the batch axes that share the pattern."""
        _, extents, dense = self._static
        return (*self._structure.indices.shape[: self.n_batch], *extents, *dense)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nse={self.nse}, format={self.format!r})"

    @operation
    def ones(self, dtype: DTypeLike = bool) -> SparseArray:
        """An array that holds one at every entry."""
        format, extents, dense = self._static
        data = plain.full(
            shape=(*self.shape[: self.n_batch], self.nse, *dense), value=1, dtype=dtype
        )
        return FORMATS[format]._wrap(self._structure._replace(data=data), extents)

    @operation
    def with_data(self, data: ArrayLike, *, n_dense: int | None = None) -> SparseArray:
        """An array from values `(*batch, n, *dense)` in the caller's order; duplicates are summed.

        Along new leading axes of `data` the pattern is shared, and new trailing axes are dense, as
        edge features are. If both readings fit, this raises until `n_dense` decides.
        """
        data = _jax.as_jax_array(validation.as_values(data))
        listed = self.nse if self._source is None else self._source.shape[-1]
        if n_dense is None:
            n_dense = len(self._static.dense_shape)
            new_axes = data.ndim - self.n_batch - 1 - n_dense
            # Each place of the entry axis among the new axes is one reading.
            places = range(self.n_batch, self.n_batch + new_axes + 1)
            readings = [data.ndim - axis - 1 for axis in places if data.shape[axis] == listed]
            if len(readings) > 1:
                raise ValueError(
                    f"data of shape {data.shape} has several axes as long as the {listed} "
                    f"coordinates of this pattern: pass n_dense={readings[-1]} if the new axes are "
                    f"a batch, or n_dense={readings[0]} if they are features"
                )
            if readings == [n_dense + new_axes]:
                n_dense += new_axes
        if self._source is not None:
            n_batch = data.ndim - n_dense - 1
            if n_batch < self.n_batch or data.shape[n_batch] != listed:
                raise ValueError(
                    f"data has shape {data.shape}, but this pattern takes a value for each of its "
                    f"{listed} coordinates, after {self.n_batch} batch axes"
                )
            data = _in_canonical_order(
                data, self._source, self._slot, n_batch=n_batch, nse=self.nse
            )
        return self.ones().with_data(data, n_dense=n_dense)

    @operation
    def values_of(self, array: SparseArray) -> jax.Array:
        """The values of an array on this pattern, such as a gradient, in the caller's order.

        An array on another pattern raises, unless the indices are traced and its `nse` is equal.
        """
        extents = self._static.sparse_shape
        fits = array.nse == self.nse and array._sparse_shape == extents
        if not fits or _known_to_differ(self._structure, array._buffers, extents):
            raise ValueError(f"{array} was not made from {self}")
        if self._source is None:
            return array.data
        return _in_callers_order(array.data, self._source, self._slot, n_batch=array.n_batch)


_count_listed = staged(lambda indices, *, extents: in_range(indices, extents).sum(-1))


@staged
def _with_capacity(indices: jax.Array, ok: Ok, *, extents: tuple[int, ...], nse: int) -> jax.Array:
    widths = [(0, 0)] * (indices.ndim - 2) + [(0, max(nse - indices.shape[-2], 0)), (0, 0)]
    indices = jnp.pad(indices, widths, constant_values=-1)[..., :nse, :]
    return pad_unless(in_range(indices, extents) & ok, indices, extents)


def _known_to_differ(a: Buffers, b: Buffers, extents: tuple[int, ...]) -> bool:
    if a.indices is b.indices and a.indptr is b.indptr:
        return False
    both = [_jax.Indices(x.indices, x.indptr) for x in (a, b)]
    return _jax.is_concrete(both) and not decide(bool, same_entries(*both, extents=extents))


def _with_batch_axes(positions: jax.Array, n_batch: int) -> jax.Array:
    return positions.reshape((1,) * (n_batch + 1 - positions.ndim) + positions.shape)


@staged
def _in_canonical_order(
    data: jax.Array, source: jax.Array, slot: jax.Array | None, *, n_batch: int, nse: int
) -> jax.Array:
    source = _with_batch_axes(source, n_batch)
    if slot is None:
        return take_entries(data, source)
    return canonical.sum_duplicates(data, source, _with_batch_axes(slot, n_batch), nse)


@staged
def _in_callers_order(
    data: jax.Array, source: jax.Array, slot: jax.Array | None, *, n_batch: int
) -> jax.Array:
    def invert(source: jax.Array, slot: jax.Array) -> jax.Array:
        return jnp.full_like(source, data.shape[n_batch]).at[source].set(slot, mode="drop")

    if slot is None:
        slot = jnp.broadcast_to(jnp.arange(source.shape[-1], dtype=source.dtype), source.shape)
    places = map_batch(invert, source.ndim - 1)(source, slot)
    return take_entries(data, _with_batch_axes(places, n_batch))
