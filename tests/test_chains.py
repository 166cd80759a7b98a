"""Random chains of operations against dense NumPy, with the canonical form checked at each step."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy
from hypothesis import given, note
from hypothesis import strategies as st

import ndsparse as nd

DTYPES = [np.float32, np.float32, np.int32, np.complex64, np.int8, np.bool_, np.float16]
# What the documentation says a non-zero or varying fill value refuses.
REFUSALS = ("fill value",)
STEPS = []


def step(min_ndim=0, kinds="bifc"):
    """A step draws its arguments and returns `f(xp, x, *operands)` and those operands."""

    def register(make):
        STEPS.append((make, min_ndim, kinds))

    return register


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def axis(self, x):
        return self.between(-x.ndim, x.ndim - 1)

    def axes(self, x):
        return tuple(self.rng.permutation(x.ndim)[: self.between(0, x.ndim)].tolist())

    def values(self, shape, dtype):
        return dense_values(shape, dtype, self.pick([0.1, 0.5, 0.9]), self.between(0, 999))

    def sparse(self, shape, dtype):
        n_batch, n_dense, format = self.pick(layouts(len(shape)))
        a = sparse_from(self.values(shape, dtype), n_batch, n_dense, format, self.pick([0, 2]))
        if n_batch and shape[0] and self.pick([True, False, False]):
            first = jax.tree.map(lambda leaf: np.asarray(leaf)[0], a)
            return first.with_data(self.values(a.data.shape, dtype))
        return a

    def broadcastable(self, shape):
        return tuple(self.pick([n, n, 1]) for n in shape)[self.between(0, len(shape)) // 2 :]

    def key(self, shape):
        items, count = [], self.between(0, 3)
        for size in shape[: self.between(0, len(shape))]:
            bound = lambda size=size: self.pick([None, self.between(-size - 1, size + 1)])
            options = [slice(bound(), bound(), self.pick([1, 1, 2, -1, -2])), slice(None)]
            if size:
                options += [self.between(-size, size - 1), self.rng.integers(-size, size, count)]
                options += [self.rng.integers(0, size, (2, 1)), np.arange(size) == 0]
            items += [self.pick(options), *[None] * (self.between(0, 7) == 0)]
        return tuple(items)


@step()
def transpose(draw, x):
    axes = tuple(draw.rng.permutation(x.ndim).tolist())
    return (lambda xp, x: xp.transpose(x, axes)), ()


@step()
def reshape(draw, x):
    sizes = list(x.shape) if draw.pick([True, False]) else draw.rng.permutation(x.shape).tolist()
    cut = draw.between(0, len(sizes))
    shape = (*sizes[:cut], math.prod(sizes[cut : cut + 2]), *sizes[cut + 2 :])
    return (lambda xp, x: xp.reshape(x, shape)), ()


@step()
def relayout(draw, x):
    n_batch, n_dense, format = draw.pick(layouts(x.ndim))
    options = {"format": format, "n_batch": n_batch, "n_dense": n_dense}
    return (lambda xp, x: nd.asarray(x, **options) if xp is nd else x), ()


@step()
def grow(draw, x):
    axis, count = draw.between(0, x.ndim), draw.between(0, 2)
    shape = (*x.shape[:axis], count, *x.shape[axis:])
    return (lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis), shape)), ()


@step(1)
def rearrange(draw, x):
    axis, axes, count = draw.axis(x), draw.axes(x), draw.between(-3, 3)
    widths = draw.rng.integers(0, 2, (x.ndim, 2))
    return draw.pick(
        [
            lambda xp, x: xp.flip(x, axes),
            lambda xp, x: xp.roll(x, count, axis),
            lambda xp, x: xp.pad(x, widths),
            lambda xp, x: xp.repeat(x, abs(count), axis),
            lambda xp, x: xp.tile(x, (2, 1)),
            lambda xp, x: xp.diff(x, axis=axis),
            lambda xp, x: xp.split(x, [1], axis)[1],
        ]
    ), ()


@step(2)
def diagonals(draw, x):
    k, axes = draw.between(-2, 2), draw.rng.permutation(x.ndim)[:2].tolist()
    return draw.pick(
        [
            lambda xp, x: xp.tril(x, k),
            lambda xp, x: xp.triu(x, k),
            lambda xp, x: xp.diagonal(x, k, *axes),
        ]
    ), ()


@step(1)
def join(draw, x):
    axis, name = draw.axis(x), draw.pick(["concatenate", "stack"])
    shape = list(x.shape)
    shape[axis] = shape[axis] if name == "stack" else draw.between(0, 2)
    return (lambda xp, x, y: getattr(xp, name)([x, y], axis)), (draw.sparse(tuple(shape), x.dtype),)


@step(kinds="if")
def unary(draw, x):
    return draw.pick(
        [
            lambda xp, x: x + 1,
            lambda xp, x: -abs(x) * 2,
            lambda xp, x: xp.cos(x.astype(np.float32)),
            lambda xp, x: x == 0,
            lambda xp, x: xp.clip(x, -1, 2),
            lambda xp, x: xp.where(x > 0, x, 0),
        ]
    ), ()


@step()
def binary(draw, x):
    names = ["add", "multiply", "multiply", "not_equal"] + ["maximum"] * (x.dtype.kind != "c")
    name, shape = draw.pick(names), draw.broadcastable(x.shape)
    shape = tuple(
        draw.pick([1, 3]) if n == m == 1 else n
        for n, m in zip(shape[::-1], x.shape[::-1], strict=False)
    )[::-1]
    other = draw.pick([draw.sparse, draw.sparse, draw.values])(shape, x.dtype)
    order = draw.pick([1, -1])
    return (lambda xp, x, y: getattr(xp, name)(*(x, y)[::order])), (other,)


@step()
def select(draw, x):
    mask = draw.pick([draw.sparse, draw.values])(draw.broadcastable(x.shape), np.bool_)
    other = draw.sparse(draw.broadcastable(x.shape), x.dtype)
    return (lambda xp, x, mask, y: xp.where(mask, x, y)), (mask, other)


@step()
def reduction(draw, x):
    names = ["sum", "sum", "any", "all", "count_nonzero", "mean", "var"]
    names += ["prod"] * (x.size < 20 and x.dtype != np.float16)
    names += ["max", "min"] * (x.size > 0 and x.dtype.kind != "c")
    name, axes, keepdims = draw.pick(names), draw.axes(x), draw.pick([True, False])
    return (lambda xp, x: getattr(xp, name)(x, axis=axes, keepdims=keepdims)), ()


@step(1, "bif")
def ordering(draw, x):
    axis, flat = draw.axis(x), draw.pick([None, draw.axis(x)])
    options = [lambda xp, x: xp.sort(x, axis), lambda xp, x: xp.cumsum(x, axis)]
    options += [lambda xp, x: xp.argmax(x, flat), lambda xp, x: xp.argmin(x, flat)] * (x.size > 0)
    return draw.pick(options), ()


def valid_key(draw, x):
    while True:
        key = draw.key(x.shape)
        try:
            return key, np.empty(x.shape)[key].shape
        except IndexError:
            continue


@step(1)
def read(draw, x):
    key, _ = valid_key(draw, x)
    return (lambda xp, x: x[key]), ()


@step(1, "if")
def write(draw, x):
    (key, shape), op = valid_key(draw, x), draw.pick(["set", "add", "multiply", "min", "max"])
    make = draw.pick([draw.values, draw.sparse]) if op in ("set", "add") else draw.values

    def update(xp, x, values):
        if xp is not np:
            return getattr(x.at[key], op)(values)
        x = x.copy()
        if op == "set":
            x[key] = values
        else:
            getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op)).at(x, key, values)
        return x

    return update, (make(draw.broadcastable(shape), x.dtype),)


@step(1)
def contraction(draw, x):
    own = "abcdefgh"[: x.ndim]
    theirs = "".join(own[axis] for axis in draw.axes(x)) + draw.pick(["", "z"])
    out = "".join(draw.rng.permutation([c for c in sorted({*own, *theirs}) if draw.between(0, 2)]))
    other = draw.values(tuple(x.shape[own.index(c)] if c in own else 2 for c in theirs), x.dtype)
    return (lambda xp, x, y: xp.einsum(f"{own},{theirs}->{out}", x, y)), (other,)


def check_gradient(function, a, operands):
    """Against JAX's own derivative of the same function on the dense array."""
    dense, others = to_numpy(a), [to_numpy(y) for y in operands]
    want = jax.jit(jax.grad(lambda x: jnp.sin(function(jnp, x, *others)).sum()))(dense)
    got = jax.jit(nd.grad(lambda a: jnp.sin(nd.todense(function(nd, a, *operands))).sum()))(a)
    stored = to_numpy(a.pattern.ones()) != 0
    assert_same(got, np.where(stored, want, 0), 1e-3)


def run_chain(seed, length, mode):
    draw = Draws(seed)
    shape = tuple(draw.pick([0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5]) for _ in range(draw.between(1, 4)))
    a = draw.sparse(shape, draw.pick(DTYPES))
    if a.n_sparse and draw.between(0, 4) == 0:
        a = a.with_fill(2)
    for _ in range(length):
        dense = to_numpy(a)
        if dense.size > 400 or dense.ndim > 5 or not np.isfinite(dense).all():
            return
        make = draw.pick(
            [m for m, ndim, kinds in STEPS if dense.ndim >= ndim and dense.dtype.kind in kinds]
        )
        function, operands = make(draw, dense)
        note(f"{make.__name__}, line {function.__code__.co_firstlineno}: {a} {operands}")
        with warnings.catch_warnings(action="ignore"):
            want = np.asarray(function(np, dense, *map(to_numpy, operands)))
        sparse = lambda a, *operands, function=function: function(nd, a, *operands)
        try:
            if mode == "vmap":
                pair = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), a)
                both = jax.jit(jax.vmap(sparse, (0, *[None] * len(operands))))(pair, *operands)
                got = jax.tree.map(lambda leaf: np.asarray(leaf)[1], both)
            else:
                got = (sparse if mode == "eager" else jax.jit(sparse))(a, *operands)
            jax.block_until_ready(got)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if a._fill is None or not any(refusal in str(error) for refusal in REFUSALS):
                raise
            return
        assert_same(got, want, 2e-2 if np.float16 in (dense.dtype, got.dtype) else 1e-4)
        # At ties and at structural zeros, sparse and dense code may choose different subgradients.
        smooth = make.__name__ not in ("ordering", "reduction", "binary", "write")
        if mode == "grad" and smooth and dense.dtype == got.dtype == np.float32:
            check_gradient(function, a, operands)
        if not isinstance(got, nd.SparseArray):
            return
        a = jax.tree.map(jnp.asarray, got)


@given(
    seed=st.integers(0, 2**32),
    mode=st.sampled_from(["jit", "eager", "vmap", "grad"]),
    backend=st.sampled_from(["auto", "portable"]),
    x64=st.booleans(),
)
def test_random_chain_matches_numpy(seed, mode, backend, x64):
    with nd.backend(backend), jax.enable_x64(x64):
        run_chain(seed, 4, mode)
