"""What BCOO and BCSR store."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ndsparse import _jax
from ndsparse._core import canonical, invariants, plain, pytree, seal, validation
from ndsparse._core.buffers import Buffers, Static
from ndsparse._core.checks import depending_on, require
from ndsparse._core.tangents import Indices, refuse_placeholder
from ndsparse._run import uniform_fills
from ndsparse._run.arrays import HoldsIndices

WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")


class _View(NamedTuple):
    """A transpose that is not computed until its buffers are needed."""

    base: "Storage"
    axes: tuple[int, ...]
    permute: Callable[..., "Storage"]
    trace: Any

    def compute(self) -> Buffers:
        return self.permute(self.base, axes=self.axes)._buffers


class Converted(NamedTuple):
    """How `asarray` made an array from a traced dense one."""

    dense: jax.Array
    array: "Storage"
    # Gives the buffers of `array`, with values whose derivative raises.
    compute: Callable[[], Buffers]
    trace: Any


class Repeated(NamedTuple):
    """How `broadcast_to` makes an array from one whose sparse axes have size 1."""

    array: "Storage"
    compute: Callable[[], Buffers]
    trace: Any


class Storage(HoldsIndices):
    """Buffers plus a static part. The batch and dense shapes come from the buffers."""

    format: ClassVar[str]
    _plain: ClassVar[Any]
    _shared: ClassVar[Any]
    # Axes of `indices` after its batch axes.
    _index_rank: ClassVar[int]
    # Every array is canonical.
    indices_sorted = unique_indices = True
    # As for a NumPy array that is no view. Dask's workers ask when they rechunk.
    base = None

    _held: Buffers | None
    _static: Static
    _view: _View | None = None
    _origin: Any = None
    _repeated: Any = None
    # Of traced cells that were looked up: their data, and a quicker way to the dense array.
    _looked_up: tuple[Any, Callable[[], jax.Array]] | None = None
    # The `FixedPattern` of an array of one of the classes in fixed.py.
    _fixed: Any = None
    # What came in the place of the seal, if a spec or a summary came in the place of the indices.
    _received_seal: Any = seal.ABSENT
    _seal_place: int | None = None
    # Of a derivative: the indices that it lies on, if known, and whether `as_tangent` made it.
    _tangent_of: Indices | None = None
    _is_given_tangent = False

    @classmethod
    def _new(cls, static: Static, buffers: Buffers) -> Self:
        self = object.__new__(cls)
        self.__dict__.update(_static=static, _held=buffers)
        return self

    @classmethod
    def _wrap(cls, buffers: Buffers, sparse_shape: tuple[int, ...]) -> Self:
        """An array from buffers that are known to be canonical."""
        n_batch = buffers.indices.ndim - cls._index_rank
        shares = buffers.indices.shape[:n_batch] != buffers.data.shape[:n_batch]
        static = Static(sparse_shape, buffers.data.ndim - n_batch - 1, buffers.data.shape[n_batch])
        return (cls._shared if shares else cls._plain)._new(static, buffers)

    @classmethod
    def _lazy_transpose(
        cls, base: "Storage", axes: tuple[int, ...], permute: Callable[..., "Storage"]
    ) -> Self:
        """`base` with `axes` permuted within their kinds. `permute` runs when buffers are read."""
        self = object.__new__(cls._shared if base._shares_pattern else cls._plain)
        sparse_axes = axes[base.n_batch : base.n_batch + base.n_sparse]
        static = base._static._replace(sparse_shape=tuple(base.shape[i] for i in sparse_axes))
        view = _View(base, axes, permute, _jax.trace_state())
        self.__dict__.update(_static=static, _held=None, _view=view)
        return self

    def _converted_from(self, converted: Converted) -> Self:
        """This array, with buffers that are not made until its values are read."""
        lazy = object.__new__(type(self))
        lazy.__dict__.update(_static=self._static, _held=None, _origin=converted, shape=self.shape)
        return lazy

    @classmethod
    def _lazy_broadcast(cls, static: Static, shape: tuple[int, ...], repeated: Repeated) -> Self:
        self = object.__new__(cls._shared if repeated.array._shares_pattern else cls._plain)
        self.__dict__.update(_static=static, _held=None, _repeated=repeated, shape=shape)
        return self

    def _with_dense_form(self, compute: Callable[[], jax.Array]) -> Self:
        noted = self._alias()
        noted.__dict__["_looked_up"] = self.data, compute
        return noted

    @property
    def _base(self) -> Self:
        """The array that this one is a lazy transpose of, or else this one."""
        return self if self._view is None else self._view.base  # type: ignore[return-value]

    @property
    def _base_axes(self) -> tuple[int, ...]:
        """For each axis, the axis of `_base` that it shows."""
        return tuple(range(self.ndim)) if self._view is None else self._view.axes

    def _base_labels(self, labels: tuple[Any, ...]) -> tuple[Any, ...]:
        """A label for each axis, put in the order of the axes of `_base`."""
        axes = self._base_axes
        return tuple(labels[axes.index(axis)] for axis in range(self.ndim))

    def _with_base(self, base: "Storage") -> Any:
        """This array, over another form of the same `_base`."""
        if self._view is None or base is self._base:
            return base if self._view is None else self
        return self._lazy_transpose(base, self._view.axes, self._view.permute)

    def _unfixed(self) -> Self:
        """This array with its indices as leaves."""
        return self

    def _fix_if_on_pattern(self, a: "Storage") -> "Storage":
        """`a`, fixed if it lies on this array's fixed pattern."""
        return a

    def _replace(self, **changes: Any) -> Self:
        return self._wrap(self._buffers._replace(**changes), self._sparse_shape)

    @property
    def _buffers(self) -> Buffers:
        if self._held is not None:
            return self._held
        pending = self._view or self._origin or self._repeated
        buffers = pending.compute()
        # A tracer from a later trace would leak if we kept it.
        if _jax.is_concrete(buffers) or pending.trace == _jax.trace_state():
            self.__dict__["_held"] = buffers
        return buffers

    def _which_are_indices(self) -> list[bool]:
        flags = self._buffers.map_values(lambda _: False).map_structure(lambda _: True)
        return jax.tree.leaves(flags)

    def _batch_sharding(self) -> tuple[tuple[int, ...], jax.NamedSharding] | None:
        sharding = jax.typeof(self._base.data).sharding
        if not any(spec := tuple(sharding.spec)[: self.n_batch]):
            return None
        return self._base._batch_shape, jax.NamedSharding(sharding.mesh, jax.P(*spec))

    def _validated(self) -> Self:
        return invariants.require_canonical(self)

    def _without_values(self) -> Self:
        return self._new(self._static, self._buffers._replace(data=None, fill=None))

    def tree_flatten(self) -> tuple[Any, Any]:
        return pytree.flatten(self)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        return pytree.unflatten(cls, static, children)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            raise AttributeError(
                f"cannot set {name!r}: only `data` can be set; use with_data(values) or at[...]"
            )
        super().__setattr__(name, value)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TypeError("sparse arrays are immutable: use A = A.at[key].set(value)")

    def _repr_inline_(self, max_width: int) -> str:
        # The line that xarray shows for a variable, beside its dimensions and dtype.
        return f"{self.format.upper()}(nse={self.nse})"[:max_width]

    def _alias(self) -> Self:
        """Another object over the same buffers, which an assignment to this one leaves alone."""
        alias = object.__new__(type(self))
        alias.__dict__.update(self.__dict__)
        return alias

    @classmethod
    def _unpickle(cls, static: Any, children: Any) -> Self:
        # Pickles of version 0.1 call this.
        return cls.tree_unflatten(static, jax.tree.map(wide_to_device, Buffers(*children)))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Batch axes, then sparse axes, then dense axes."""
        if self._view is not None:
            return tuple(self._base.shape[axis] for axis in self._view.axes)
        data, indices, indptr, *_ = self._buffers
        sparse_shape, n_dense, nse = self._static
        n_batch = data.ndim - n_dense - 1
        if indptr is None:
            tails: Any = [(indices, (nse, len(sparse_shape)))]
        else:
            tails = [(indices, (nse,)), (indptr, (sparse_shape[0] + 1,))]
        if (
            n_batch < 0
            or data.shape[n_batch] != nse
            or any(x.shape[n_batch:] != tail for x, tail in tails)
        ):
            raise ValueError(
                f"data of shape {data.shape} and indices of shape {indices.shape} do not hold "
                f"nse={nse} entries: vmap, scan, tree.map and shard_map can only map batch axes; "
                "make the axis one with update_layout(n_batch=...)"
            )
        return (*data.shape[:n_batch], *sparse_shape, *data.shape[n_batch + 1 :])

    @property
    def data(self) -> jax.Array:
        """The stored values, `(*batch, nse, *dense)`, in row-major order with padding last."""
        return self._buffers.data

    @data.setter
    def data(self, values: ArrayLike) -> None:
        updated = self.with_data(values)
        object.__setattr__(self, "__class__", type(updated))
        object.__setattr__(self, "__dict__", dict(updated.__dict__))

    @property
    def indices(self) -> jax.Array:
        """Coordinates `(*batch, nse, n_sparse)` for BCOO; columns `(*batch, nse)` for BCSR."""
        return refuse_placeholder(self._buffers.indices)

    @property
    def fill_value(self) -> jax.Array | Any:
        """The value of absent entries: zero, or an array of the batch shape."""
        return np.zeros((), self.dtype) if self._fill is None else self._fill

    @property
    def dtype(self) -> np.dtype:
        base = self._base
        pending = base._origin or base._repeated
        return pending.array.dtype if pending else base.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of cells, stored or not."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    @property
    def nse(self) -> int:
        """The capacity: stored entries plus padding, in each batch element."""
        return self._static.nse

    @property
    def nbytes(self) -> int:
        """The memory that the buffers take."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._buffers))

    @property
    def n_batch(self) -> int:
        return self.ndim - self.n_sparse - self.n_dense

    @property
    def n_sparse(self) -> int:
        return len(self._static.sparse_shape)

    @property
    def n_dense(self) -> int:
        return self._static.n_dense

    @property
    def _fill(self) -> Any:
        return self._buffers.fill

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.shape[: self.n_batch]

    @property
    def _sparse_shape(self) -> tuple[int, ...]:
        return self._static.sparse_shape

    @property
    def _dense_shape(self) -> tuple[int, ...]:
        return self.shape[self.ndim - self.n_dense :]

    @property
    def _shares_pattern(self) -> bool:
        return not self._origin and self.indices.shape[: self.n_batch] != self._batch_shape

    def _has_pattern_of(self, other: "Storage") -> bool:
        """A shortcut only: false does not mean that the patterns differ."""
        if self is other or self._static != other._static:
            return self is other
        own, theirs = self._buffers, other._buffers
        return all(map(_jax.are_copies, (own.indices, own.indptr), (theirs.indices, theirs.indptr)))

    def with_data(self, data: ArrayLike, *, n_dense: int | None = None) -> Self:
        """The same pattern with other values, given in the order of `self.data`.

        Args:
            data: `(*batch, nse, *dense)`. Along new or longer batch axes the pattern is shared.
            n_dense: the number of dense axes of `data`, if it differs from this array's.

        >>> import ndsparse
        >>> a = ndsparse.BCOO.fromdense(jnp.eye(2))
        >>> a.with_data(jnp.ones((5, 2))).shape
        (5, 2, 2)
        """
        data = _jax.as_jax_array(validation.as_values(data))
        n_batch = data.ndim - 1 - (self.n_dense if n_dense is None else n_dense)
        if not self.n_batch <= n_batch < data.ndim or data.shape[n_batch] != self.nse:
            raise ValueError(
                f"data has shape {data.shape}, but this pattern takes values shaped like "
                f"{(*self._batch_shape, self.nse, *self._dense_shape)}, after any new batch axes"
            )
        buffers = self._buffers
        if added := n_batch - self.n_batch:
            buffers = buffers.map_structure(
                lambda x: plain.reshape(x, shape=(1,) * added + x.shape)
            )
        batch = jax.lax.broadcast_shapes(data.shape[:n_batch], buffers.indices.shape[:n_batch])
        if batch != data.shape[:n_batch]:
            data = plain.broadcast_to(data, shape=batch + data.shape[n_batch:])
        fill = self._fill
        fill = None if fill is None else jnp.broadcast_to(_fill_as(fill, data.dtype), batch)
        fill = uniform_fills.like(self._fill, fill)
        return self._wrap(buffers._replace(data=data, fill=fill), self._sparse_shape)

    def with_fill(self, fill_value: ArrayLike | None) -> Self:
        """The same entries, with absent ones reading `fill_value`, or structural zeros if None.

        The value is cast to this array's dtype. `with_fill(0)` gives a loop carry the tree
        structure of an array that has a fill value.
        """
        if fill_value is None:
            return self._replace(fill=None)
        if isinstance(fill_value, np.ndarray | np.generic):
            fill_value = validation.checked_cast(np.array(fill_value), self.dtype)
        fill = jnp.asarray(fill_value, self.dtype)
        copies = jnp.broadcast_to(fill, self._batch_shape)
        return self._replace(fill=uniform_fills.like(fill, copies))

    def unshare(self) -> Self:
        """Copy a shared pattern to every batch element, as `scan` and `lax.map` need."""
        if not self._shares_pattern:
            return self
        spread = lambda x: plain.broadcast_to(x, shape=self._batch_shape + x.shape[self.n_batch :])
        return self._wrap(self._buffers.map_structure(spread), self._sparse_shape)

    def partition_specs(self, spec: jax.P) -> Self:
        """Specs for `shard_map`: batch axes are split by `spec`, shared indices stay whole."""
        if any(tuple(spec)[self.n_batch :]):
            raise ValueError(f"{spec} splits more than the {self.n_batch} batch axes of this array")
        names = tuple(spec)[: self.n_batch]

        def for_leaf(leaf: jax.Array) -> jax.P:
            sizes = zip(names, leaf.shape, self.shape, strict=False)
            return jax.P(*(name if own == full else None for name, own, full in sizes))

        return jax.tree.map(for_leaf, self)

    def copy(self) -> Self:
        """This array in buffers of its own, such as to keep it when the original is donated."""
        return jax.tree.map(_copied, self)

    def sort_indices(self) -> Self:
        """The same array, as a new object: its entries are always sorted."""
        return self._alias()

    @property
    def device(self) -> Any:
        """The device that holds the values, or their sharding."""
        return self._base.data.device

    def to_device(self, device: Any, /, *, stream: None = None) -> Self:
        """`jax.device_put` of this array."""
        return jax.device_put(self, device)

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError("DLPack has no sparse arrays: export A.todense(), or use A.to_torch()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()  # type: ignore[attr-defined]

    def block_until_ready(self) -> Self:
        jax.block_until_ready(self._buffers)
        return self


def wide_to_device(x: Any) -> Any:
    """A leaf of a pickle. Without 64-bit mode, one that does not fit 32 bits raises."""
    is_wide = isinstance(x, np.ndarray) and x.dtype.name in WIDE_DTYPES
    return canonical.to_device(validation.as_values(x)) if is_wide else x


def _copied(x: Any) -> jax.Array:
    """`jnp.copy`, which would compile for each shape."""
    is_ready = type(x) is _jax.ConcreteArray and not _jax.is_tracing()
    return jax.device_put(x, may_alias=False) if is_ready else jnp.copy(x)


def is_sparse(x: object) -> bool:
    return isinstance(x, Storage)


def _fill_as(fill: jax.Array, dtype: np.dtype) -> jax.Array:
    """A fill value may lose precision to new values, but not a fraction or an imaginary part."""
    cast = (fill if dtype.kind in "bc" else fill.real).astype(dtype)
    is_real_float = jnp.issubdtype(dtype, jnp.floating)
    if dtype == fill.dtype or dtype.kind == "c" or (is_real_float and fill.dtype.kind != "c"):
        return cast
    ok = require(
        fill.imag == 0 if is_real_float else cast == fill,
        f"the fill value does not fit the {dtype} of the new data: cast the data to {fill.dtype}, "
        "or set another with with_fill first",
    )
    return depending_on(ok, cast)


def register_format(plain: type[Storage], shared: type[Storage]) -> None:
    """Make both classes pytrees. Only `shared` needs help under vmap, for its axes of size 1."""
    plain._plain, plain._shared = plain, shared
    for cls in (plain, shared):
        rebuild = functools.partial(pytree.unflatten, cls)
        jax.tree_util.register_pytree_with_keys(
            cls, pytree.flatten_with_keys, rebuild, pytree.flatten
        )
    _jax.register_vmappable(shared, pytree.to_element, pytree.from_element)
