"""The steps that random chains are made of.

A step draws its arguments for an array like `x`, and returns `f(xp, x, *operands)` followed by a
sampler for each operand. `xp` is `ndsparse`, or `numpy` for the expected result.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from helpers import layouts
from numpy.lib.stride_tricks import sliding_window_view

import ndsparse as nd
from ndsparse._ops.common.fill import without_fill

STEPS = []

EXACT_UNARY = "abs absolute negative positive sign square conj conjugate real imag"
PREDICATES = "isfinite isinf isnan isreal iscomplex logical_not"
INTEGER_UNARY = "invert bitwise_not bitwise_invert bitwise_count"
REAL_UNARY = """fabs signbit reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan
    arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh asin acos atan asinh acosh atanh
    sinc deg2rad rad2deg degrees radians floor ceil trunc rint round isneginf isposinf angle
    spacing i0 nan_to_num"""
ANY_BINARY = "add multiply equal not_equal logical_and logical_or logical_xor"
ORDERED_BINARY = "maximum minimum fmax fmin less less_equal greater greater_equal"
INTEGER_BINARY = "bitwise_and bitwise_or bitwise_xor gcd lcm"
REAL_BINARY = "subtract hypot arctan2 atan2 copysign heaviside logaddexp logaddexp2 isclose"
DIVISIONS = "floor_divide remainder mod fmod"
SHIFTS = "left_shift right_shift bitwise_left_shift bitwise_right_shift"


def step(ndim=0, kinds="biufc", cells=False, weight=1):
    """Register a step for arrays of at least `ndim` axes; with `cells`, none of them is empty."""

    def register(make):
        fits = lambda x: x.ndim >= ndim and x.dtype.kind in kinds and (x.size or not cells)
        STEPS.extend([(make, fits)] * weight)
        return make

    return register


def draw_step(draw, x, steps):
    """A name, then what one of `steps` returns. Some get a transpose that is still pending."""
    make = draw.pick([make for make, fits in steps if fits(x)])
    if x.ndim < 2 or draw.between(0, 5):
        return make.__name__, *make(draw, x)
    order = draw.pick([draw.order(x), (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)])
    function, *samplers = make(draw, x.transpose(order))
    transposed = lambda xp, x, *operands: function(xp, xp.transpose(x, order), *operands)
    return f"{make.__name__} of a transpose", transposed, *samplers


def versus(ours, numpys):
    return lambda xp, *arrays: (ours if xp is nd else numpys)(*arrays)


def no_fill(a):
    """For operations that would ignore a fill value, which the dense twin cannot."""
    return without_fill(a, "this step")


def only_nonzeros(a):
    """For operations in which a stored zero differs from an absent cell."""
    scalars = nd.asarray(no_fill(a), n_batch=min(a.n_batch, a.ndim - 1), n_dense=0)
    return nd.compact(scalars.unshare(), remove_zeros=True)


@step(weight=2)
def transpose(draw, x):
    order = draw.order(x)
    options = [lambda xp, x: xp.transpose(x, order), lambda xp, x: x.T]
    if x.ndim > 1:
        options += [
            lambda xp, x: xp.swapaxes(x, *order[:2]),
            lambda xp, x: xp.moveaxis(x, *order[:2]),
            lambda xp, x: xp.matrix_transpose(x),
            versus(lambda a: nd.TransposePlan(a, order)(a), lambda x: x.transpose(order)),
        ]
    return (draw.pick(options),)


@step(weight=2)
def reshape(draw, x):
    sizes = list(x.shape) if draw.flag() else [x.shape[axis] for axis in draw.order(x)]
    cut, order = draw.between(0, len(sizes)), draw.pick("CCCF")
    merged = math.prod(sizes[cut : cut + 2])
    parts = (2, merged // 2) if merged % 2 == 0 and draw.flag() else (merged,)
    shape = (*sizes[:cut], *parts, *sizes[cut + 2 :])
    options = [lambda xp, x: xp.ravel(x, order), lambda xp, x: xp.squeeze(x)]
    return (draw.pick([*options, *[lambda xp, x: xp.reshape(x, shape, order=order)] * 4]),)


@step(weight=2)
def store_anew(draw, x):
    n_batch, n_dense, format = draw.pick(layouts(x.ndim))
    layout = {"format": format, "n_batch": n_batch, "n_dense": n_dense}

    def from_reversed_halves(a):
        a = a.to_bcoo()
        twice = lambda x, y: jnp.flip(jnp.concatenate([x, y], a.n_batch), a.n_batch)
        buffers = twice(a.data, jnp.zeros_like(a.data)), twice(a.indices, a.indices)
        return nd.BCOO(buffers, shape=a.shape).with_fill(a._fill) if a.n_sparse else a

    options = [
        *[lambda a: nd.asarray(a, **layout)] * 3,
        lambda a: nd.asarray(nd.todense(a), nse=a.size, **layout),
        lambda a: nd.compact(nd.validate(a), a.nse + 1, remove_zeros=True),
        from_reversed_halves,
    ]
    return (versus(draw.pick(options), lambda x: x),)


@step(1, "iuf", cells=True)
def assemble(draw, x):
    reduce, count = draw.pick(["add", "max"]), draw.between(0, 9)

    def numpys(x, values, *coords):
        made = np.zeros_like(x)
        made[coords] = 0 if reduce == "add" else values
        (np.add if reduce == "add" else np.maximum).at(made, coords, values)
        return x + made

    ours = lambda a, values, *coords: a + nd.from_coords(coords, values, a.shape, reduce=reduce)
    coords = [draw.integers(0, size, (count,)) for size in x.shape]
    return versus(ours, numpys), draw.dense((count,), x.dtype), *coords


@step()
def create(draw, x):
    options = [
        lambda xp, x: xp.zeros_like(x),
        lambda xp, x: xp.ones_like(x) * x,
        lambda xp, x: xp.full_like(x, 3) + x,
        lambda xp, x: xp.zeros(x.shape, x.dtype) + x,
        lambda xp, x: xp.ones(x.shape[1:], x.dtype) * x,
        lambda xp, x: xp.full(x.shape, 2, x.dtype) * x,
    ]
    k = draw.between(-2, 2)
    options += [lambda xp, x: xp.eye(*x.shape[-2:], k, x.dtype) + x] * 2 * (x.ndim > 1)
    return (draw.pick(options),)


@step()
def grow(draw, x):
    axis, count = draw.between(0, x.ndim), draw.between(0, 2)
    shape = (*x.shape[:axis], count, *x.shape[axis:])
    options = [
        lambda xp, x: xp.broadcast_to(xp.expand_dims(x, axis), shape),
        lambda xp, x: xp.broadcast_arrays(xp.expand_dims(x, axis), xp.zeros(shape, x.dtype))[0],
    ]
    return (draw.pick(options),)


@step(1, weight=4)
def rearrange(draw, x):
    axis, axes, count = draw.axis(x), draw.axes(x), draw.between(-3, 3)
    widths, counts = draw.rng.integers(0, 2, (x.ndim, 2)), draw.rng.integers(0, 3, x.shape[axis])
    mode, reps = draw.pick(["edge", "wrap", "reflect"]), draw.pick([(2, 1), 2, (1, 0)])
    options = [
        lambda xp, x: xp.flip(x, axes),
        lambda xp, x: xp.roll(x, count, axis),
        lambda xp, x: xp.roll(x, count),
        lambda xp, x: xp.pad(x, widths),
        lambda xp, x: xp.repeat(x, abs(count), axis),
        lambda xp, x: xp.repeat(x, counts, axis),
        lambda xp, x: xp.tile(x, reps),
        lambda xp, x: xp.diff(x, axis=axis),
        lambda xp, x: xp.split(x, [1], axis)[1],
    ]
    if x.size:
        options += [
            lambda xp, x: xp.pad(x, widths, mode),
            lambda xp, x: xp.unstack(x, axis=axis)[-1],
        ]
    return (draw.pick(options),)


@step(2, weight=2)
def diagonals(draw, x):
    k, axes, axis = draw.between(-2, 2), draw.order(x)[:2], draw.between(0, x.ndim - 1)
    eye = np.eye(x.shape[axis], dtype=bool)
    spread = np.expand_dims(eye, [i for i in range(x.ndim) if i != axis])
    options = [
        lambda xp, x: xp.tril(x, k),
        lambda xp, x: xp.triu(x, k),
        lambda xp, x: xp.diagonal(x, k, *axes),
        lambda xp, x: xp.trace(x, k, *axes),
        versus(lambda a: nd.diagonalize(a, axis), lambda x: x[..., None] * spread),
    ]
    if x.ndim == 2 and x.size:
        options += [
            versus(lambda a: nd.block_diag(a, a.T), lambda x: scipy.linalg.block_diag(x, x.T))
        ]
    return (draw.pick(options),)


@step(1, weight=2)
def join(draw, x):
    axis, name = draw.axis(x), draw.pick(["concatenate", "stack"])
    shape = list(x.shape)
    shape[axis] = shape[axis] if name == "stack" else draw.between(0, 2)
    return lambda xp, x, y: getattr(xp, name)([x, y], axis), draw.sparse(tuple(shape), x.dtype)


@step(kinds="iufc", weight=2)
def unary(draw, x):
    tables = {"f": [REAL_UNARY] * 4, "c": ["exp sin angle"]}.get(x.dtype.kind, [INTEGER_UNARY])
    name = draw.pick(draw.pick([EXACT_UNARY, PREDICATES, *tables]).split())
    return (lambda xp, x: getattr(xp, name)(x),)


@step(kinds="if", weight=2)
def with_scalars(draw, x):
    part, table = draw.between(0, 1), np.array([[-1, 2], [3, 5]], np.float32)
    options = [
        lambda xp, x: x + 1,
        lambda xp, x: -abs(x) * 2,
        lambda xp, x: x == 0,
        lambda xp, x: x**2,
        lambda xp, x: xp.astype(x, np.float32),
        lambda xp, x: xp.clip(x, -1, 2),
        lambda xp, x: xp.where(x > 0, x, 0),
        lambda xp, x: xp.divmod(x, 3)[part],
        versus(lambda a: nd.elemwise(jax.nn.relu, a), lambda x: np.maximum(x, 0)),
    ]
    if x.dtype.kind == "f":
        options += [
            lambda xp, x: xp.modf(x)[part],
            lambda xp, x: xp.frexp(x)[part],
            lambda xp, x: xp.interp(x, *table),
            lambda xp, x: xp.ldexp(x, 2),
            lambda xp, x: xp.round(x * 0.75),
        ]
    return (draw.pick(options),)


@step(weight=5)
def binary(draw, x):
    kind = x.dtype.kind
    tables = ["add multiply"] * 2 + [ANY_BINARY] + [ORDERED_BINARY] * (kind != "c")
    tables += [INTEGER_BINARY] * (kind in "iu") + [REAL_BINARY] * (kind == "f")
    name, order = draw.pick(draw.pick(tables).split()), draw.pick([1, -1])
    pairs = zip(draw.broadcastable(x.shape)[::-1], x.shape[::-1], strict=False)
    shape = tuple(draw.pick([1, 3]) if n == m == 1 else n for n, m in pairs)[::-1]
    other = draw.pick([draw.sparse, draw.either])(draw.pick([shape, x.shape]), x.dtype)
    return lambda xp, x, y: getattr(xp, name)(*(x, y)[::order]), other


@step(kinds="iuf")
def with_positive_operand(draw, x):
    real = "divide float_power nextafter power"
    name = draw.pick(f"{DIVISIONS} {real if x.dtype.kind == 'f' else SHIFTS}".split())
    return lambda xp, x, y: getattr(xp, name)(x, abs(y) + 1), draw.either(x.shape, x.dtype)


@step(weight=2)
def select(draw, x):
    mask = draw.either(draw.broadcastable(x.shape), np.bool_)
    other = draw.sparse(draw.broadcastable(x.shape), x.dtype)
    return lambda xp, x, mask, y: xp.where(mask, x, y), mask, other


@step(kinds="ifc")
def on_pattern(draw, x):
    def planned_sum(a, y, z):
        # A plan refuses operands of which neither has a sparse axis.
        a = a if a.n_sparse or y.n_sparse else nd.asarray(a, n_batch=0, n_dense=0)
        return nd.UnionPlan(a, y)(a, y, beta=2)

    formula = lambda x, y, z: (x * z + y).T
    options = [
        versus(lambda a, y, z: nd.scatter_add(z, a), lambda x, y, z: z + x),
        versus(
            lambda a, y, z: no_fill(a) * nd.gather(z, no_fill(a).pattern), lambda x, y, z: x * z
        ),
        versus(lambda a, y, z: a + nd.map_values(y, jnp.square), lambda x, y, z: x + y * y),
        versus(planned_sum, lambda x, y, z: x + 2 * y),
        versus(lambda a, y, z: nd.sparsify(formula)(a, y, z), formula),
        lambda xp, x, y, z: xp.array_equal(x, y),
        lambda xp, x, y, z: xp.allclose(x, y, atol=4.5),
    ]
    return draw.pick(options), draw.sparse(x.shape, x.dtype), draw.dense(x.shape, x.dtype)


@step(weight=4)
def reduction(draw, x):
    names = ["sum", "sum", "any", "all", "count_nonzero", "mean", "var", "std"]
    names += ["prod"] * (x.size < 20 and x.dtype != np.float16)
    names += ["max", "min"] * (x.size > 0 and x.dtype.kind != "c")
    name, axes, keepdims = draw.pick(names), draw.axes(x), draw.flag()
    if name == "prod" and x.dtype.kind in "iu":
        # JAX and NumPy overflow at different widths.
        return (lambda xp, x: xp.prod(x.astype(np.float32), axes, keepdims=keepdims),)
    return (lambda xp, x: getattr(xp, name)(x, axis=axes, keepdims=keepdims),)


@step(1, "f", cells=True, weight=2)
def skipping_nan(draw, x):
    names = "nansum nanprod nanmean nanvar nanstd nanmax nanmin nancumsum nanargmax nanargmin"
    name, axis = draw.pick(names.split()), draw.axis(x)

    def function(xp, x):
        holed = xp.where(xp.floor(x) == -2, np.nan, x)
        if name.startswith("nanarg"):
            # NumPy refuses a line that holds only NaN.
            holed = xp.concatenate([holed, xp.take(x, np.array([0]), axis)], axis)
        return getattr(xp, name)(holed, axis)

    return (function,)


@step(2, "fc", cells=True)
def norm(draw, x):
    axes, keepdims = draw.order(x)[: draw.between(1, 2)], draw.flag()
    order = draw.pick([1, np.inf, -np.inf, 2 if len(axes) == 1 else "fro"])
    options = [
        lambda xp, x: xp.linalg.norm(x, order, axes, keepdims),
        lambda xp, x: xp.linalg.vector_norm(x, axis=axes, keepdims=keepdims),
    ]
    return (draw.pick(options),)


@step(1, "biuf", weight=3)
def ordering(draw, x):
    axis, flat = draw.axis(x), draw.pick([None, draw.axis(x)])
    k = draw.between(0, x.shape[axis])
    largest = lambda x: np.flip(np.sort(x, axis), axis).take(np.arange(k), axis)
    options = [
        lambda xp, x: xp.sort(x, flat),
        lambda xp, x: xp.cumsum(x, flat),
        versus(lambda a: nd.top_k(a, k, axis)[0], largest),
        versus(
            lambda a: nd.sort(a, axis, descending=True), lambda x: np.flip(np.sort(x, axis), axis)
        ),
    ]
    options += [lambda xp, x: xp.argmax(x, flat), lambda xp, x: xp.argmin(x, flat)] * (x.size > 0)
    return (draw.pick(options),)


@step(1)
def locate(draw, x):
    filled_up = lambda x: np.pad(np.argwhere(x), [(0, x.size - np.count_nonzero(x)), (0, 0)])
    options = [
        lambda a: nd.argwhere(a, size=a.size),
        lambda a: jnp.stack(nd.nonzero(a, size=a.size), -1),
    ]
    return (versus(draw.pick(options), filled_up),)


def _with_traced_items(draw, key, shape):
    """A function that puts operands in place of some integers of `key`, and their samplers."""
    sizes, places, samplers = iter(shape), [], []
    for place, item in enumerate(key):
        size = 0 if item is None else next(sizes)
        if np.asarray(item).dtype.kind == "i" and draw.flag():
            places.append(place)
            samplers.append(draw.integers(-size, size, np.shape(item)))
    fill_in = lambda items: tuple(
        (dict(enumerate(key)) | dict(zip(places, items, strict=True))).values()
    )
    return fill_in, samplers


@step(1, weight=4)
def read(draw, x):
    key, samplers = _with_traced_items(draw, draw.key(x.shape), x.shape)
    return lambda xp, x, *items: x[key(items)], *samplers


@step(1, cells=True)
def read_at_offsets(draw, x):
    axis, sizes = draw.axis(x), [draw.between(0, n) for n in x.shape]
    if draw.flag():
        indices = draw.integers(-x.shape[axis], x.shape[axis], draw.pick([(), (3,), (2, 2)]))
        return lambda xp, x, indices: xp.take(x, indices, axis), indices
    ours = lambda a, *starts: nd.dynamic_slice(a, starts, sizes)
    numpys = lambda x, *starts: x[
        tuple(slice(i, i + n) for i, n in zip(starts, sizes, strict=True))
    ]
    starts = [draw.integers(0, n - size + 1) for n, size in zip(x.shape, sizes, strict=True)]
    return versus(ours, numpys), *starts


@step(1, "iuf", weight=4)
def write(draw, x):
    example, op = draw.key(x.shape), draw.pick(["set", "add", "multiply", "min", "max"])
    key, samplers = _with_traced_items(draw, example, x.shape)
    values = draw.either if op in ("set", "add") else draw.dense

    def numpys(x, values, *items):
        x = x.copy()
        if op == "set":
            x[key(items)] = values
        else:
            ufunc = getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op))
            # `ufunc.at` misreads values that broadcast.
            ufunc.at(x, key(items), np.broadcast_to(values, x[key(items)].shape).copy())
        return x

    ours = lambda a, values, *items: getattr(a.at[key(items)], op)(values)
    return versus(ours, numpys), values(draw.broadcastable(x[example].shape), x.dtype), *samplers


@step(1, weight=3)
def contraction(draw, x):
    own = "abcdefgh"[: x.ndim]
    theirs = "".join(own[axis] for axis in draw.axes(x)) + draw.pick(["", "z"])
    out = "".join(draw.rng.permutation([c for c in sorted({*own, *theirs}) if draw.between(0, 2)]))
    other = draw.either(tuple(x.shape[own.index(c)] if c in own else 2 for c in theirs), x.dtype)
    return lambda xp, x, y: xp.einsum(f"{own},{theirs}->{out}", x, y), other


@step(1, weight=2)
def named_product(draw, x):
    axis, n = draw.axis(x), x.shape[-1]
    numbers = (((axis % x.ndim,), (0,)), ((), ()))
    tensordot = lambda xp, x, y: xp.tensordot(x, y, (axis, 0))
    options = [
        (tensordot, (x.shape[axis], 2)),
        (
            versus(lambda a, y: nd.dot_general(a, y, numbers), lambda *xy: tensordot(np, *xy)),
            (x.shape[axis], 2),
        ),
        (lambda xp, x, y: xp.dot(x, y), draw.pick([(n,), (n, 3), (2, n, 2)])),
        (lambda xp, x, y: xp.vecdot(x, y, axis=axis), x.shape),
        (lambda xp, x, y: xp.kron(x, y), draw.pick([(2,), (2, 1), (1, 3)])),
        (lambda xp, x, y: xp.outer(y, x), (2,)),
    ]
    function, shape = draw.pick(options)
    return function, draw.either(shape, x.dtype)


@step(2, weight=3)
def matmul(draw, x):
    batch, (m, n), k = draw.broadcastable(x.shape[:-2]), x.shape[-2:], draw.pick([1, 3, 9])
    right, left = draw.pick([(*batch, n, k), (n,)]), draw.pick([(*batch, k, m), (m,)])
    if draw.flag():
        return lambda xp, x, y: xp.matmul(x, y), draw.either(right, x.dtype)
    return lambda xp, x, y: y @ x, draw.either(left, x.dtype)


@step(2, "fc", weight=2)
def special_product(draw, x):
    batch, (m, n), k = draw.broadcastable(x.shape[:-2]), x.shape[-2:], draw.pick([1, 3, 9])
    dense, sparse = (make((*batch, n, k), x.dtype) for make in (draw.dense, draw.sparse))
    prepared = lambda a: nd.asarray(a, n_batch=a.ndim - 2, n_dense=0).prepare()
    sampled = lambda a, y, z: no_fill(a) * nd.sampled_matmul(z, y.mT, pattern=no_fill(a))
    rows = draw.dense((*batch, m, k), x.dtype)
    options = [
        (versus(lambda a, y: nd.ProductPlan(a, y)(a, y), np.matmul), sparse),
        (versus(lambda a, y: nd.matmul(a, y, dense_output=True), np.matmul), sparse),
        (versus(lambda a, z: prepared(a).mT @ z, lambda x, z: x.mT @ z), rows),
        (versus(sampled, lambda x, y, z: x * (z @ y.mT)), dense, rows),
        (
            versus(lambda a, y, z: nd.addmm(z, a, y, alpha=2), lambda x, y, z: z + 2 * x @ y),
            dense,
            rows,
        ),
    ]
    return draw.pick(options)


def _softmax(scores, stored, axis):
    peak = np.max(scores, axis, keepdims=True, where=stored, initial=-np.inf)
    shifted = np.where(stored, scores - peak, -np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return np.where(stored, np.exp(logs), 0), np.where(stored, logs, 0)


@step(1, "f")
def softmax(draw, x):
    axis, logs = draw.axis(x), draw.flag()
    ours = lambda a: (nd.log_softmax if logs else nd.softmax)(only_nonzeros(a), axis)
    return (versus(ours, lambda x: _softmax(x, x != 0, axis)[logs]),)


@step(2, "f")
def aggregate(draw, x):
    reduce = draw.pick(["mean", "max", "min"])

    def numpys(x, y):
        stored = (x != 0)[..., None]
        start = {"mean": {}, "max": {"initial": -np.inf}, "min": {"initial": np.inf}}[reduce]
        reduced = getattr(np, reduce)(x[..., None] * y, -2, where=stored, **start)
        return np.where(stored.any(-2), reduced, 0)

    ours = lambda a, y: nd.matmul(only_nonzeros(a), y, reduce=reduce)
    return versus(ours, numpys), draw.dense((x.shape[-1], draw.pick([1, 9])), x.dtype)


@step(2, "f")
def attention(draw, x):
    def numpys(x, q, k, v):
        scores = np.einsum("...ihd,...jhd->...ijh", q, k) / 16
        return np.einsum("...ijh,...jhd->...ihd", _softmax(scores, x[..., None] != 0, -2)[0], v)

    ours = lambda a, q, k, v: nd.attention(q, k, v, only_nonzeros(a), scale=1 / 16)
    heads = (draw.between(1, 2), draw.pick([2, 8]))
    shapes = [(*x.shape[:-2], x.shape[axis], *heads) for axis in (-2, -1, -1)]
    return versus(ours, numpys), *(draw.dense(shape, x.dtype) for shape in shapes)


@step(2, "f", cells=True)
def convolution(draw, x):
    spatial = x.shape[-draw.between(2, min(x.ndim, 4)) : -1]
    window, stride = tuple(draw.between(1, min(n + 1, 3)) for n in spatial), draw.between(1, 2)
    axes, padding = tuple(range(-len(window) - 1, -1)), [(1, 1)] * len(window)

    def numpys(x, kernel):
        padded = np.pad(x, [(0, 0)] * (x.ndim + axes[0]) + padding + [(0, 0)])
        result = np.tensordot(
            sliding_window_view(padded, window, axes), np.moveaxis(kernel, -2, 0), kernel.ndim - 1
        )
        return result[..., *[slice(None, None, stride)] * len(window), :]

    options = [
        lambda a, kernel: nd.conv(a, kernel, stride, padding),
        lambda a, kernel: nd.ConvPlan(a, window, stride, padding)(a, kernel),
    ]
    return versus(draw.pick(options), numpys), draw.dense((*window, x.shape[-1], 2), x.dtype)


@step(1, "f", cells=True)
def pooling(draw, x):
    window = tuple(draw.between(1, min(n, 2)) for n in x.shape)
    strides = tuple(draw.between(1, 2) for _ in x.shape)
    reduce = draw.pick(["sum", "mean", "max", "min"])

    def numpys(x):
        windows = sliding_window_view(x, window)[tuple(slice(None, None, n) for n in strides)]
        return getattr(np, reduce)(windows, tuple(range(x.ndim, 2 * x.ndim)))

    return (versus(lambda a: nd.pool(a, window, reduce, strides=strides), numpys),)


@step(1, "if", cells=True)
def put_together(draw, x):
    axis, k, n = draw.axis(x), draw.between(-1, 1), x.shape[-1]
    row = lambda xp, x: xp.ravel(x)[:3]
    banded = versus(
        lambda a: nd.diags([2], [k], (n + 1, n + 1), a.dtype)[1:, 1:],
        lambda x: 2 * np.eye(n, k=k, dtype=x.dtype),
    )
    options = [
        lambda xp, x: xp.hstack([xp.atleast_1d(x), x]),
        lambda xp, x: xp.vstack([xp.atleast_2d(x), x]),
        lambda xp, x: xp.block([[x, x]]),
        lambda xp, x: xp.delete(x, 0, axis),
        lambda xp, x: xp.diag(row(xp, x), k),
        lambda xp, x: xp.meshgrid(row(xp, x), row(xp, x))[0],
        lambda xp, x: x @ (xp.identity(n, x.dtype) + banded(xp, x)),
    ]
    return (draw.pick(options),)


@step(2, "fc", cells=True)
def compound_product(draw, x):
    n = min(*x.shape[-2:], 3)
    square = lambda x: x[(0,) * (x.ndim - 2)][:n, :n]
    eye = np.eye(n, dtype=x.dtype)
    options = [
        lambda xp, x, y: xp.inner(x, y),
        lambda xp, x, y: xp.vdot(x, y),
        versus(
            lambda a, y: nd.matrix_power(square(a), 3),
            lambda x, y: np.linalg.matrix_power(square(x), 3),
        ),
        versus(
            lambda a, y: nd.kronsum(square(a), square(a).T),
            lambda x, y: np.kron(eye, square(x)) + np.kron(square(x).T, eye),
        ),
    ]
    return draw.pick(options), draw.sparse(x.shape, x.dtype)


@step(1, "if", cells=True)
def along_lines(draw, x):
    axis = draw.axis(x)
    weights, table = np.arange(1, 1 + x.shape[axis], dtype=x.dtype), np.array([-2, 0, 3], x.dtype)
    filled_up = lambda x: np.pad(np.flatnonzero(x), (0, x.size - np.count_nonzero(x)))
    options = [
        lambda xp, x: xp.average(x, axis, weights),
        lambda xp, x: xp.median(x, axis),
        lambda xp, x: xp.cumprod(xp.sign(x), axis),
        lambda xp, x: xp.take_along_axis(x, xp.argsort(x, axis, stable=True), axis),
        lambda xp, x: xp.isin(x, table),
        lambda xp, x: xp.searchsorted(table, x),
        versus(lambda a: nd.nanreduce(a, np.add, axis), lambda x: np.nansum(x, axis)),
        versus(lambda a: nd.flatnonzero(a, size=a.size), filled_up),
    ]
    return (draw.pick(options),)


@step(1, "if", cells=True)
def by_entries(draw, x):
    axis = draw.axis(x)

    def shifted_back(a):
        return nd.map_indices(only_nonzeros(a), lambda *cell: (*cell[:-1], cell[-1] - 1))

    def drop_minus_ones(a):
        a = only_nonzeros(a)
        return nd.drop(a, nd.stored_mask(a) & (a.data == -1))

    options = [
        versus(drop_minus_ones, lambda x: x * (x != -1)),
        versus(lambda a: nd.count_stored(only_nonzeros(a)).sum(), np.count_nonzero),
        versus(shifted_back, lambda x: np.pad(x[..., 1:], [(0, 0)] * (x.ndim - 1) + [(0, 1)])),
        versus(
            lambda a: nd.elemwise(jnp.add, a, 1, pattern=only_nonzeros(a)),
            lambda x: (x + 1) * (x != 0),
        ),
        versus(
            lambda a: nd.keep_top_k(only_nonzeros(abs(a)), 1, axis).sum(axis),
            lambda x: abs(x).max(axis),
        ),
    ]
    return (draw.pick(options),)
