"""The array API namespace, and xarray on our arrays beside xarray on pydata's."""

import inspect

import jax
import numpy as np
import pytest
from helpers import dense_values, to_numpy

import ndsparse as nd

pytestmark = pytest.mark.usefixtures("implicit_ranks")
X = dense_values((4, 6), density=0.5)
xp = nd.eye(1).__array_namespace__(api_version="2025.12")


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_constant_arrays_enter_products(transform):
    def products(a):
        return (
            a @ xp.ones(6),
            xp.full((2, 4), 3.0) @ a,
            xp.tensordot(a, xp.ones(6), axes=1),
            xp.ones(3) @ xp.ones(3),
        )

    wanted = X.sum(1), np.full((2, 4), 3) @ X, X.sum(1), 3
    for got, want in zip(transform(products)(nd.asarray(X)), wanted, strict=True):
        np.testing.assert_allclose(to_numpy(got), want, 1e-6)


def test_signatures_are_those_of_the_standard():
    assert [*inspect.signature(xp.cumulative_prod).parameters] == [
        "x",
        "axis",
        "dtype",
        "include_initial",
    ]
    with pytest.raises(ValueError, match="needs an axis"):
        xp.cumulative_sum(nd.asarray(X))


@pytest.mark.parametrize("name", ["det", "inv", "svdvals", "pinv", "eigvalsh"])
def test_dense_linear_algebra_warns(name):
    square = X @ X.T + np.eye(4, dtype="f")
    with pytest.warns(nd.SparseEfficiencyWarning, match="dense copy"):
        got = getattr(xp.linalg, name)(nd.asarray(square))
    np.testing.assert_allclose(got, getattr(np.linalg, name)(square), 1e-3, 1e-5)


CALLS = {
    "reindex": lambda d: d.reindex(x=[3, 9, 1]),
    "reindex with zeros": lambda d: d.reindex(x=[3, 9, 1], fill_value=0),
    "where": lambda d: d.where(d > 1),
    "where else": lambda d: d.where(d > 1, 0),
    "where by label": lambda d: d.where(d.x > 1),
    "where by label else": lambda d: d.where(d.x > 1, 0),
    "where and drop": lambda d: d.where(d.x > 1, drop=True),
    "shift": lambda d: d.shift(y=2),
    "shift with zeros": lambda d: d.shift(y=-2, fill_value=0),
    "pad": lambda d: d.pad(x=(1, 2)),
    "pad with zeros": lambda d: d.pad(x=(1, 2), constant_values=0),
    "weighted mean": lambda d: d.weighted(d.y + 1.0).mean("y"),
    "weighted sum": lambda d: d.weighted(d.y + 1.0).sum("y"),
    "weighted by itself": lambda d: d.weighted(abs(d).fillna(0)).mean("y"),
    "rolling": lambda d: d.rolling(y=3).mean(),
    "rolling windows": lambda d: d.rolling(y=3).construct("w", fill_value=0),
    "groupby sum": lambda d: d.groupby(d.y % 2).sum(),
    "groupby mean": lambda d: d.groupby(d.y // 4).mean(),
    "groupby max": lambda d: d.groupby(d.y // 4).max(),
    "groupby first": lambda d: d.groupby(d.y // 4).first(),
    "groupby map": lambda d: d.groupby(d.y // 4).map(lambda g: g * 2),
    "median": lambda d: d.median("y"),
    "median with nan": lambda d: d.median("y", skipna=False),
    "cumprod": lambda d: d.cumprod("y", skipna=False),
    "isin": lambda d: d.isin([0, 2]),
    "coarsen": lambda d: d.coarsen(y=2).sum(),
    "align": lambda d: d + d.isel(x=[2, 0]),
    "combine": lambda d: d.isel(x=[0, 1]).combine_first(d.isel(x=[1, 3])),
}


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("name", CALLS)
def test_xarray_works_wherever_it_does_on_pydata(name, fill):
    xarray, sparse = pytest.importorskip("xarray"), pytest.importorskip("sparse")
    x = np.where(X == 0, np.float32(fill), X)
    run = lambda data: CALLS[name](xarray.DataArray(data, {"x": range(4), "y": range(6)})).data
    try:
        got = run(nd.from_numpy(x, fill))
    except (TypeError, ValueError, NotImplementedError, AttributeError):
        with pytest.raises(
            (TypeError, ValueError, NotImplementedError, AttributeError, RuntimeError)
        ):
            run(sparse.COO.from_numpy(x, fill_value=np.float32(fill)))
    else:
        np.testing.assert_allclose(to_numpy(got), run(x), 1e-5, 1e-6)
