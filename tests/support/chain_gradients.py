"""Gradients of the chains' steps where they are easiest to lose, against NumPy's differences."""

import chains
import jax
import jax.numpy as jnp
import numpy as np
from chain_reach import OneStep
from helpers import to_numpy

import ndsparse as nd


def real_example(kind, seed):
    """A step of this kind with its operands, or None unless it maps real values to real ones."""
    chain = OneStep(kind, seed)
    chain.draw.x64 = False
    shape, _, _ = chain.draw_start()
    [(_, fits)] = chain.choices
    if not fits(np.zeros(shape, np.float32)):
        return None
    a = chain.draw.sparse(shape, np.float32)(chain.rng)
    _, function, *samplers = chain.draw_step(shape, np.float32)
    example = (a, *(sample(chain.rng) for sample in samplers))
    result = chains.expected(function, [to_numpy(x) for x in example])
    has_absent_cells = a.n_sparse and 0 < np.count_nonzero(to_numpy(a)) < a.size
    return (function, example) if has_absent_cells and chains.is_real(result) else None


def dense_slope(function, example, direction):
    """The slope of the weighted sum as the first array moves along `direction`; None at a kink."""
    first, *others = (
        to_numpy(x).astype(float) if chains.is_real(x) else to_numpy(x) for x in example
    )
    before, at, after = (
        chains.expected(function, [first + by * direction, *others]) for by in (-1e-6, 0, 1e-6)
    )
    if at.dtype != float or not np.isfinite([before, after]).all():
        return None
    left, right = (at - before) * 1e6, (after - at) * 1e6
    return (
        (left + right) / 2 * chains.weights_like(at)
        if np.allclose(left, right, 1e-3, 1e-3)
        else None
    )


def our_slope(function, example, moved):
    """The same in reverse mode, where `moved(a, t)` moves the first array."""

    def loss(t, a, *others):
        result = nd.todense(function(nd, moved(a, t), *others)).astype(jnp.float32)
        return (result * chains.weights_like(result)).sum()

    return jax.jit(jax.grad(loss))(np.float32(0), *example).block_until_ready()


def _along_values(example, rng, zeros):
    """A point with distinct values, of which one may be a stored zero; and how to move it."""
    a = example[0]
    data = a.data + rng.integers(-3, 4, a.data.shape).astype(np.float32) / 16
    if zeros:
        data[(0,) * data.ndim] = 0
    way = rng.integers(1, 5, data.shape).astype(np.float32) / 4
    moved = lambda a, t: a._replace(data=(a.data + t * way).astype(a.dtype))
    return (a._replace(data=data), *example[1:]), to_numpy(a._replace(data=way)), moved


def traced_fill(example, rng):
    point, _, _ = _along_values(example, rng, zeros=False)
    return point, np.ones(point[0].shape), lambda a, t: a + t


def stored_zeros(example, rng):
    return _along_values(example, rng, zeros=True)


def half_precision(example, rng):
    """The values are multiples of 1/16, which float16 holds exactly."""
    point, direction, moved = _along_values(example, rng, zeros=False)
    return point, direction, lambda a, t: moved(a, t).astype(jnp.float16)


def check(kind, variation, seeds):
    """How the first seed that has a slope went: "equal" or "refused". None if there is no such."""
    for seed in seeds:
        if (found := real_example(kind, seed)) is None:
            continue
        function, example = found
        point, direction, moved = variation(example, np.random.default_rng(seed))
        if (terms := dense_slope(function, point, direction)) is None:
            continue
        try:
            slope = our_slope(function, point, moved)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if variation is traced_fill and "fill value" in str(error):
                return "refused"
            raise
        tolerance = 1e-2 if variation is half_precision else 1e-3
        assert abs(slope - terms.sum()) < tolerance * (1 + abs(terms).sum()), f"seed {seed}"
        return "equal"
    return None
