"""Padding changes no value and no gradient of a user's function, or the call raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import ndsparse as nd
from ndsparse._ops.common import ancestry

FAILURES = (ValueError, jax.errors.JaxRuntimeError)
NSE = 4
RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 3)).astype("f")


def padded(cls, counts, channels=(3,)):
    """A batch with these numbers of entries and NaN in its padding, and the mask of its entries."""
    stored = np.arange(NSE) < np.reshape(counts, (-1, 1))
    values = np.random.default_rng(1).uniform(0.1, 0.4, (*stored.shape, *channels)).astype("f")
    values[~stored] = np.nan
    pattern = cls.fromdense(
        np.repeat(stored[:, None], 2, 1) & [[True], [False]], n_batch=1, nse=NSE
    )
    return pattern.with_data(values, n_dense=len(channels)), stored


def pole(v):
    """Infinite at zero and at one, and so in the padding."""
    return 1 / (v - jnp.round(v))


@jax.custom_vjp
def scaled(v, p):
    return v * p


scaled.defvjp(lambda v, p: (v * p, (v, p)), lambda r, g: (3 * g * r[1], (g * r[0]).sum()))


def flat(function):
    return lambda v, p: jax.vmap(function, (0, None))(v.reshape(-1, 3), p).reshape(v.shape)


PER_ENTRY = {
    "norm": lambda v, p: (p / jnp.linalg.norm(v - jnp.round(v), axis=-1, keepdims=True)) ** 2,
    "layers": lambda v, p: pole(jax.nn.relu(pole(v) @ (p * W)) + 0.3 * (v < 1)) @ (p * W),
    "softmax": lambda v, p: jax.nn.softmax(pole(v) * p)[..., ::-1] * jnp.arange(3)[None, None],
    "moved": lambda v, p: jnp.einsum("cd,...c->d...", p * W, pole(v)).T.swapaxes(0, -2),
    "merged": flat(lambda v, p: jnp.sort(pole(v)).at[1].mul(p).cumsum()),
    "solve": flat(lambda v, p: jnp.linalg.solve(jnp.diag(v - jnp.round(v)) * p, W[0] * p)),
    "table": lambda v, p: (p * W[0])[(v * 7).astype(int) % 3] * pole(v),
    "custom": lambda v, p: scaled(pole(v), p),
    "loop": lambda v, p: lax.fori_loop(0, 2, lambda _, x: x * p + pole(v), v),
    "mapped": lambda v, p: lax.map(lambda x: pole(x) * p, v.reshape(-1, 3)).reshape(v.shape),
    "branch": lambda v, p: lax.cond(p > 0, lambda: pole(v) * p, lambda: v),
    "checkpoint": lambda v, p: jax.checkpoint(lambda v: pole(v) * p)(v),
}


@pytest.mark.parametrize("name", PER_ENTRY)
def test_a_function_of_each_entry_ignores_the_padding(name):
    function, p = PER_ENTRY[name], np.float32(0.7)
    ours = lambda p, data, a: a.with_data(data).map_values(lambda v: function(v, p)).data.sum()
    slopes = jax.jit(jax.value_and_grad(ours, (0, 1)))
    dense = jax.jit(jax.value_and_grad(lambda p, v: function(v[None], p).sum(), (0, 1)))
    a, stored = padded(nd.BCOO, [0, 3, 1])
    (value, (by_p, by_data)), want = slopes(p, a.data, a), dense(p, a.data[stored])
    assert_allclose([value, by_p], [want[0], want[1][0]], rtol=1e-3, atol=1e-4)
    assert_allclose(by_data[stored], want[1][1], rtol=1e-3, atol=1e-4)
    assert not by_data[~stored].any()
    a, _ = padded(nd.BCOO, [0, 0, 0])
    assert not any(map(np.any, jax.tree.leaves(slopes(p, a.data, a))))
    assert "ndsparse_check" not in str(jax.make_jaxpr(ours)(p, a.data, a))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"]
)
def test_per_slot_arrays_may_hold_anything_in_the_padding(transform, cls):
    a, _ = padded(cls, [2, 0, 4], ())
    loss = lambda p, a: a.map_values(lambda v: (p * v / a.data) ** 3).sum()
    assert_allclose(
        transform(jax.grad(loss))(1.0, a), 6 * (6 if transform is jax.grad else 3), 1e-5
    )


def test_an_infinite_gradient_stays_infinite_and_each_element_has_its_own():
    a, _ = padded(nd.BCOO, [0, 2], ())
    a = a.with_data(jnp.full((2, NSE), jnp.inf))
    slope = jax.grad(lambda p, a: a.map_values(lambda v: p * v).sum())
    assert jax.vmap(slope, (None, 0))(1.0, a).tolist() == [0, np.inf]


MIXING = {
    "max": lambda v: v / v.max(),
    "mean": lambda v: v - v.mean(-1, keepdims=True),
    "share": lambda v: v * (v > 2).mean() + (v < 0.9).mean(),
    "masked_by_value": lambda v: v - v.mean(where=v > 0),
    "cumsum": lambda v: v[..., ::-1].cumsum(-1),
    "sort": lambda v: -jnp.sort(-v),
    "softmax": jax.nn.softmax,
    "pairs": lambda v: (v[..., None] * v[..., None, :]).sum(-1),
    "carried": lambda v: lax.scan(lambda c, x: (c + x, c), 0 * v[..., 0], v.T, reverse=True)[1].T,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_slots_is_right_or_raises(name):
    function = MIXING[name]
    compiled = jax.jit(lambda a: a.map_values(function))
    full, short = (padded(nd.BCSR, [count], ())[0] for count in (NSE, 3))
    assert_allclose(compiled(full).data, function(full.data), 1e-5)
    assert_allclose(short.map_values(function).data[:, :3], function(short.data[:, :3]), 1e-5)
    with pytest.raises(FAILURES, match=r"mixes slots.*stored_mask"):
        compiled(short).block_until_ready()


@pytest.mark.parametrize(
    "statistic",
    [
        lambda v, where: jax.nn.standardize(v, axis=(0, 1), where=where),
        lambda v, where: jax.nn.softmax(v, axis=1, where=where),
        lambda v, where: v / v.max(where=where, initial=0) + v.var(where=where),
    ],
    ids=["standardize", "softmax", "max"],
)
def test_masked_statistics_are_right(statistic):
    a, stored = padded(nd.BCOO, [0, 3])

    def ours(p, a):
        where = a.stored_mask()[..., None]
        return (a.map_values(lambda v: statistic(pole(v) * p, where) * p).data ** 3).sum()

    dense = lambda p, v: ((statistic(pole(v) * p, None) * p) ** 3).sum()
    found = jax.jit(jax.value_and_grad(ours))(0.5, a)
    assert_allclose(found, jax.jit(jax.value_and_grad(dense))(0.5, a.data[stored][None]), 1e-3)


@pytest.mark.parametrize(
    "statistic", [jnp.mean, jnp.std, lambda x: jnp.mean(x * x, -1, keepdims=True), jnp.average]
)
def test_a_mean_counts_padding_even_if_that_is_set_to_zero(statistic):
    scaled = lambda a: a.map_values(lambda v: v / statistic(jnp.where(a.stored_mask(), v, 0)))
    with pytest.raises(FAILURES, match="mixes slots"):
        jax.jit(scaled)(padded(nd.BCOO, [3], ())[0]).block_until_ready()


def test_a_function_that_cannot_be_traced_gets_the_entries_alone():
    centre = lambda v: np.asarray(v) - np.asarray(v).mean()
    a, _ = padded(nd.BCOO, [3, 3], ())
    assert_allclose(a.map_values(centre).data[:, :3], centre(a.data[:, :3]))
    with pytest.raises(ValueError, match="trace the function"):
        padded(nd.BCOO, [3, 2], ())[0].map_values(centre)


@pytest.mark.parametrize("row", [[0.0, 2, 0], [3.0, 2, 4]], ids=["padding", "unread_fill"])
def test_elemwise_keeps_nan_from_what_it_closes_over(row):
    x = jnp.array(row)
    function = lambda v, p: p / (v - 1) + (p / v if all(row) else 0)
    found = jax.grad(
        lambda p: nd.elemwise(lambda v: function(v, p), nd.BCOO.fromdense(x, nse=3)).sum()
    )
    assert_allclose(found(2.0), jax.grad(lambda p: function(x, p).sum())(2.0), 1e-6)


@pytest.mark.parametrize("row", [[0.0, 2, 0], [3.0, 2, 4]])
@pytest.mark.parametrize("function", [lambda v: v - v.mean(), lambda v: v * jnp.arange(3)])
def test_elemwise_refuses_a_function_of_several_cells(function, row):
    with pytest.raises(ValueError, match="one cell at a time"):
        nd.elemwise(function, nd.asarray(jnp.array(row)))


def test_debug_checks_verify_the_bound_that_ancestry_gives(monkeypatch):
    a, b = nd.eye(3), nd.eye(3, k=1)
    monkeypatch.setattr(ancestry.Ancestry, "bound", 3)
    with nd.debug_checks(), pytest.raises(FAILURES, match="nse"):
        jax.jit(lambda a, b: a + b)(a, b).block_until_ready()


def test_a_layer_can_make_its_parameters_in_the_function():
    linen = pytest.importorskip("flax.linen")

    class Messages(linen.Module):
        @linen.compact
        def __call__(self, a):
            return a.map_values(lambda v: linen.Dense(2)(v))

    a, stored = padded(nd.BCOO, [1, 3])
    variables = jax.jit(Messages().init)(jax.random.key(0), a)
    want = a.data[stored] @ variables["params"]["Dense_0"]["kernel"]
    assert_allclose(Messages().apply(variables, a).data[stored], want, 1e-5)
