"""Tables in memory, against pandas' own pivoting."""

import datetime

import jax
import numpy as np
import pyarrow as pa
import pytest
from padded_samples import sample, splits

import ndsparse as nd

pd = pytest.importorskip("pandas")


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    columns = {
        "shop": rng.choice(["north", "Süd", ""], 40),
        "day": pd.Timestamp("2024-02-27", tz="Europe/Oslo")
        + pd.to_timedelta(rng.integers(0, 5, 40), "D"),
        "item": 2**62 + rng.integers(0, 4, 40),
        "sold": np.float32(rng.integers(1, 9, 40)),
        "note": [[1]] * 40,
    }
    return pd.DataFrame(columns, index=rng.permutation(40))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "last"])
@pytest.mark.parametrize("form", ["frame", "arrow", "index"])
def test_a_table_comes_back(sales, reduce, form):
    names = ["shop", "day", "item"]
    table = {"frame": sales, "arrow": pa.table(sales), "index": sales.set_index(names)["sold"]}[
        form
    ]
    a, labels = nd.from_table(table, names, "sold", reduce=reduce)
    want = sales.groupby(names)["sold"].agg(reduce).reset_index()
    assert a.shape == (3, 5, 4) and a.nse == len(want)
    pd.testing.assert_frame_equal(nd.to_table(a, labels, "sold"), want, check_dtype=False)


def test_labels_of_any_kind():
    kinds = [(1, 2), "a", 3, datetime.date(2020, 1, 1), (1, 2)]
    sizes = pd.Categorical(["S", "L", "S", "S", "S"], ["S", "M", "L"])
    a, labels = nd.from_table({"kind": kinds, "size": sizes}, ["kind", "size"], format="bcsr")
    assert labels["size"].tolist() == ["S", "M", "L"] and a.format == "bcsr"
    rows = nd.to_table(a, labels).itertuples(index=False, name=None)
    assert set(rows) == {((1, 2), "S", 2), ("a", "L", 1), (3, "S", 1), (kinds[3], "S", 1)}
    empty, labels = nd.from_table(pa.table({"k": pa.array([], pa.string())}), "k")
    assert empty.shape == (0,) and nd.to_table(empty, labels).shape == (0, 2)


def test_given_labels_and_nullable_columns():
    edges = pd.DataFrame({"u": ["b", "c"], "v": ["a", "b"], "w": [1, 2], "x": [0.5, None]})
    nodes = dict.fromkeys("uv", ("c", "b", "a"))
    for table in (edges, edges.convert_dtypes(), edges.convert_dtypes(dtype_backend="pyarrow")):
        a, _ = nd.from_table(table, ["u", "v"], "w", labels=nodes)
        assert a.todense().tolist() == [[0, 2, 0], [0, 0, 1], [0, 0, 0]]
        np.testing.assert_array_equal(nd.from_table(table, "u", "x")[0].todense(), [0.5, np.nan])
    assert list(nd.to_table(a)) == ["axis_0", "axis_1", "value"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"k": ["a", None], "v": [1, 2]}, {}, "'k' is missing a value in row 1"),
        ({"k": [1, 2], "v": pd.array([1, None])}, {}, "'v' is missing a value in row 1"),
        (pa.table({"k": [1, 2], "v": [2**24 + 1, None]}), {}, "'v' is missing a value in row 1"),
        ({"k": ["a", "b"], "v": [1, 2]}, {"labels": {"k": ["a"]}}, "'b' in column 'k'"),
        ({"k": ["a"], "v": [1]}, {"labels": {"k": ["a", "a"]}}, "repeat 'a'"),
        ({"k": ["a"], "v": ["1"]}, {}, "not numbers"),
        ({"k": ["a"], "w": [1]}, {}, r"no column named 'v'.*\['k', 'w'\]"),
        ({"k": ["a"], "v": [2**40]}, {}, "int32|32 bits"),
        ({"k": ["a", "a"], "v": [2**30, 2**30]}, {}, "int32|32 bits"),
    ],
)
def test_tables_that_are_refused(table, options, message):
    with pytest.raises((ValueError, TypeError, OverflowError), match=message):
        nd.from_table(table, "k", "v", **options)


def test_arrays_that_are_refused():
    with pytest.raises(ValueError, match="no fill value"):
        nd.to_table(nd.eye(2) + 1)
    with pytest.raises(ValueError, match="has size 2, but 3 labels"):
        nd.to_table(nd.eye(2), {"a": None, "b": "xyz"})
    with pytest.raises(ValueError, match="2 distinct names"):
        nd.to_table(nd.eye(2), ["a", "value"])


@splits
def test_entries_line_up(split):
    a, cells, stored = sample(np.random.default_rng(0), split)
    coords, values = a.T.entries()
    np.testing.assert_array_equal(coords, stored.T.nonzero())
    np.testing.assert_array_equal(values, cells.T[stored.T])
    with pytest.raises(nd.CapacityError, match="unknown while tracing"):
        jax.jit(lambda a: a.entries())(a)
