"""Reductions over the cells that a mask or a label chooses, against NumPy fibre by fibre."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from padded_samples import SPLITS, assert_close, sample, splits

import ndsparse as nd

NAMES = """sum prod any all count_nonzero mean var std nansum nanprod nanmean nanstd max min nanmax
    median nanmedian logsumexp average vector_norm""".split()  # noqa: SIM905
ORACLES = {"logsumexp": scipy.special.logsumexp, "vector_norm": np.linalg.norm, "average": np.mean}
MASK_SHAPES = [(3, 7, 4), (7, 1), (4,), (3, 1, 4), (3, 1, 1), ()]
# Without entries, `stored_only` gives zero but for these.
NEUTRAL = ("prod", "nanprod", "all", "logsumexp")


def by_fibres(function, cells, chosen, axis, keepdims=False):
    axes = sorted(np.arange(cells.ndim)[..., axis if axis is not None else slice(None)].flat)
    lines = lambda x: np.moveaxis(np.broadcast_to(x, cells.shape), axes, range(-len(axes), 0))
    cells, chosen, shape = lines(cells), lines(chosen), cells.shape
    kept = cells.shape[: cells.ndim - len(axes)]
    with warnings.catch_warnings(action="ignore"):
        result = [function(cells[i][chosen[i]]) for i in np.ndindex(kept)]
    return np.reshape(
        result, [1 if i in axes else n for i, n in enumerate(shape)] if keepdims else kept
    )


def as_kind(mask, kind):
    if kind == "dense" or not mask.ndim:
        return mask
    return nd.asarray(mask) if kind == "sparse" else ~nd.asarray(~mask)


@splits
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**31),
    name=st.sampled_from(NAMES),
    axis=st.sampled_from([None, 0, 1, -1, (0, 2)]),
    shape=st.sampled_from(MASK_SHAPES),
    kind=st.sampled_from(["dense", "sparse", "true where absent"]),
    fill=st.sampled_from([0.0, 0.0, -0.5, np.nan]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_where(split, seed, name, axis, shape, kind, fill, flags):
    rng, (keepdims, stored_only, is_jitted) = np.random.default_rng(seed), flags
    a, cells, stored = sample(rng, split, fill, 0.02)
    mask = np.asarray(rng.random(shape) < 0.6)
    options = {"initial": -1 if "max" in name else 1} if name[-3:] in ("max", "min") else {}
    plain = functools.partial(ORACLES.get(name) or getattr(np, name), **options)
    is_zero = stored_only and not options and name not in NEUTRAL
    oracle = lambda x: 0 if is_zero and not (x == x if "nan" in name else x).size else plain(x)
    if is_zero and "nan" in name:
        oracle = lambda x: plain(x) if (x == x).any() else 0
    want = by_fibres(oracle, cells, mask & (stored | (not stored_only)), axis, keepdims)
    function = getattr(nd.linalg if name == "vector_norm" else nd, name)
    options |= {"axis": axis, "keepdims": keepdims, "stored_only": stored_only}
    call = lambda a, mask: function(a, where=mask, **options)
    got = (jax.jit(call) if is_jitted else call)(a, as_kind(mask, kind))
    assert isinstance(got, nd.SparseArray) == bool(want.ndim)
    assert_close(got, want)


def test_a_mask_costs_its_own_size():
    n, rng = 10**6, np.random.default_rng(0)
    a = nd.from_coords(([5, 5, 7], [1, 1, n - 1], [2, 3, 4]), [3.0, 5.0, -1.0], (n, n, n))
    mask = rng.random(n) < 0.5
    mask[2:5] = True, False, True
    count = mask.sum()
    for name, want in {"mean": [3 / count, -1 / count], "max": [3, 0], "median": [0, 0]}.items():
        result = getattr(nd, name)(a, 2, where=mask)
        assert result.nse <= 3 and result.fill_value == 0
        np.testing.assert_allclose([result[5, 1], result[7, n - 1]], want, 1e-5)
    assert (a + 1).sum(where=mask) == pytest.approx(count * 1e12, 1e-5)
    below = nd.mean(a, 2, where=a < 4)
    np.testing.assert_allclose([below[5, 1], below[0, 0]], [3 / (n - 1), 0], 1e-5)
    positive = (a + 1).sum(2, where=a > 0)
    assert [positive[5, 1], positive[7, n - 1], positive[0, 0]] == [10, 0, 0]


def test_fill_values_that_differ_along_a_batch_axis():
    a, cells, stored = sample(np.random.default_rng(0), SPLITS[1])
    fills, mask = np.float32([1, 2, -3]), np.arange(28).reshape(7, 4) % 3 > 0
    cells = np.where(stored, cells, fills[:, None, None])
    assert_close(np.var(a.with_fill(fills), 2, where=mask), np.var(cells, 2, where=mask))


def test_derivatives_with_a_mask():
    a, cells, stored = sample(np.random.default_rng(0), SPLITS[1])
    mask = np.arange(28).reshape(7, 4) % 5 > 1
    for name in ("var", "prod"):
        loss = lambda x, b, name=name: nd.todense(getattr(x + b, name)(2, where=mask)).sum()
        got, want = nd.grad(loss, (0, 1))(a, 0.6), jax.grad(loss, (0, 1))(jnp.asarray(cells), 0.6)
        assert_close(got[0], want[0] * stored)
        np.testing.assert_allclose(got[1], want[1], 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ["dense", "sparse", "true where absent"])
def test_weights_and_places_with_a_mask(kind):
    rng = np.random.default_rng(0)
    (a, cells, stored), weights = sample(rng, SPLITS[3]), np.arange(1, 8, dtype=np.float32)
    mask = rng.random((7, 4)) < 0.6
    mask[3] = True
    want = np.average(cells, 1, np.broadcast_to(mask * weights[:, None], cells.shape))
    assert_close(nd.average(a, 1, weights, where=as_kind(mask, kind)), want)
    want = np.where(mask, cells, np.inf).argmin(1)
    assert_close(nd.argmin(a, 1, where=as_kind(mask, kind)), want)
    want = np.where(mask & stored, cells, -np.inf).argmax(2)
    assert_close(nd.argmax(a, 2, where=as_kind(mask, kind), stored_only=True), want)
    want = np.nanquantile(np.where(mask, cells, np.nan), [0.2, 0.9], 1, keepdims=True)
    assert_close(nd.quantile(a, [0.2, 0.9], 1, keepdims=True, where=as_kind(mask, kind)), want)


def test_masks_that_are_refused():
    a = nd.asarray([[2**30, 2**30, 0], [0, 0, 1]])
    with pytest.raises(ValueError, match="pass initial="):
        a.max(1, where=np.array([[True], [False]]))
    with pytest.raises(ValueError, match="does not broadcast"):
        a.sum(where=np.ones(2, bool))
    with pytest.raises(TypeError, match="booleans"):
        a.sum(where=np.ones(3))
    with pytest.raises((OverflowError, ValueError), match="integer sum"):
        a.sum(where=np.ones(3, bool))
    with pytest.raises(nd.CapacityError, match="stored_only=True"):
        nd.eye(10**5).argmax(1, where=np.ones(10**5, bool))
    assert (a - 1).prod(where=np.array([[False], [True]])) == 0


@splits
@settings(max_examples=6)
@given(
    seed=st.integers(0, 2**31),
    name=st.sampled_from(["sum", "mean", "var", "max", "prod", "all", "median", "count_nonzero"]),
    axis=st.integers(0, 2),
    fill=st.sampled_from([0.0, 0.5]),
)
def test_groups(split, seed, name, axis, fill):
    rng = np.random.default_rng(seed)
    a, cells, _ = sample(rng, split, fill)
    labels = rng.choice(["fig", "date", "plum"], a.shape[axis])
    got, groups = nd.groupby(a, labels, name, axis)
    assert groups.tolist() == sorted({*labels})
    parts = [getattr(np, name)(cells.compress(labels == g, axis), axis) for g in groups]
    assert_close(got, np.stack(parts, axis))


def test_groups_under_jit_and_with_options():
    a, cells, stored = sample(np.random.default_rng(0), SPLITS[1])
    codes = np.array([2, 0, 0, 2, 2, 0, 2])
    each = lambda f, x=cells: np.stack([f(x[:, codes == g]) for g in (0, 2)], 1)
    means = jax.jit(lambda a, codes: nd.groupby(a, codes, "mean", 1, num_groups=3)[0])
    assert_close(means(a, codes)[:, ::2], each(lambda x: x.mean(1)))
    assert np.isnan(means(a, codes)[:, 1].todense()).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="from 0 to below 3"):
        means(a, codes + 1).block_until_ready()
    high = nd.groupby(a, codes, functools.partial(nd.quantile, q=0.9), 1)[0]
    assert_close(high, each(lambda x: np.quantile(x, 0.9, 1)))
    counts = nd.groupby(a + 1, codes, "count_nonzero", 1, stored_only=True)[0]
    assert_close(counts, each(lambda x: x.sum(1), stored & (cells != -1)))
    places = [np.where((codes == g)[:, None], cells, -np.inf).argmax(1) for g in (0, 2)]
    assert_close(nd.groupby(a, codes, "argmax", 1)[0], np.stack(places, 1))
    with pytest.raises(TypeError, match="do not sort"):
        nd.groupby(a, ["a", None, "b"])


@splits
@pytest.mark.parametrize("op", ["max", "min", "multiply"])
def test_updates_with_sparse_values(split, op):
    rng = np.random.default_rng(0)
    (a, cells, _), (values, updates, _) = sample(rng, split), sample(rng, SPLITS[op == "max"])
    keys = [(np.array([2, 0, 2]),), (slice(None), np.array([0, 5, 5, 1, 0, 5, 3]))]
    for key in keys:
        assert_close(
            getattr(a.at[key], op)(values), getattr(jnp.asarray(cells).at[key], op)(updates)
        )
    shifted = jax.jit(lambda a, key: getattr((a + 1).at[key, :, 1:3], op)(values[..., :2]))
    want = getattr(jnp.asarray(cells + 1).at[keys[0][0], :, 1:3], op)(updates[..., :2])
    assert_close(shifted(a, keys[0][0]), want)
