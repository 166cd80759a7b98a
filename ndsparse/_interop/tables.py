"""To and from tables in memory, with a row for each entry and labels in place of indices."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import index_dtype_for
from ndsparse._interop import host
from ndsparse._interop.optional import import_optional
from ndsparse._ops.building.from_coords import from_coords
from ndsparse._ops.common.resize import fit


def _as_frame(table: Any, names: Sequence[Hashable], pandas: Any) -> Any:
    """The named columns. A level of pandas' index counts as a column."""
    if isinstance(table, pandas.Series):
        table = table.to_frame()
    elif isinstance(table, Mapping):
        table = pandas.DataFrame(dict(table))
    elif not isinstance(table, pandas.DataFrame):
        import pyarrow

        table = pyarrow.table(table)
        _require_columns(names, table.column_names)
        table = table.select(list(dict.fromkeys(names)))
        # NumPy's dtypes would turn integers beside a null into floats.
        has_nulls = any(column.null_count for column in table.columns)
        return table.to_pandas(
            ignore_metadata=True, types_mapper=pandas.ArrowDtype if has_nulls else None
        )
    levels = [name for name in table.index.names if name in names and name not in table.columns]
    table = table.reset_index(levels) if levels else table
    _require_columns(names, list(table.columns))
    return table


def _require_columns(names: Sequence[Hashable], present: list[Any]) -> None:
    for name in names:
        if (count := present.count(name)) != 1:
            problem = "several columns" if count else "no column"
            raise ValueError(f"the table has {problem} named {name!r}: its columns are {present}")


def _require_present(is_missing: Any, name: Hashable) -> None:
    if is_missing.any():
        raise ValueError(
            f"column {name!r} is missing a value in row {np.argmax(is_missing)}: drop such rows, "
            "or fill them in"
        )


def _numbered(column: Any, labels: Any, pandas: Any) -> tuple[np.ndarray, Any]:
    """The index of each row along an axis, and the labels of that axis."""
    if labels is None and isinstance(column.dtype, pandas.CategoricalDtype):
        codes, labels = column.cat.codes.to_numpy(), column.cat.categories
    elif labels is None:
        try:
            codes, labels = pandas.factorize(column, sort=True)
        except TypeError:  # Labels of several kinds have no order.
            codes, labels = pandas.factorize(column)
    else:
        labels = pandas.Index(labels, tupleize_cols=False)
        if not labels.is_unique:
            raise ValueError(
                f"the labels of {column.name!r} repeat {labels[labels.duplicated()][0]!r}"
            )
        codes = labels.get_indexer(column)
        if (is_unknown := (codes < 0) & column.notna().to_numpy()).any():
            raise ValueError(
                f"{column.iloc[np.argmax(is_unknown)]!r} in column {column.name!r} is not among "
                "its labels: drop such rows, or add the label"
            )
    _require_present(codes < 0, column.name)
    return codes, labels.rename(column.name)


def _numbers(column: Any) -> np.ndarray:
    """NaN stays a value, but pandas' missing value in other columns is none."""
    if column.dtype.kind not in "biufc":
        raise TypeError(f"column {column.name!r} holds {column.dtype}, not numbers: convert it")
    if column.dtype.kind in "biu":
        _require_present(column.isna().to_numpy(), column.name)
    return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))


def from_table(
    table: Any,
    coords: Hashable | Sequence[Hashable],
    values: Hashable | None = None,
    *,
    labels: Mapping[Hashable, Any] | None = None,
    reduce: str = "sum",
    format: str = "bcoo",
) -> tuple[SparseArray, dict[Hashable, Any]]:
    """An array with an axis for each of some columns, and a `pandas.Index` of each axis' labels.

    Labels are of any kind. They come sorted, or in the order of a column's categories.

    Args:
        table: a pandas or Arrow table, anything else that gives Arrow's stream, or a dictionary.
        coords: the names of the columns that become axes.
        values: the name of a column of numbers. Without it, each row counts as one.
        labels: for some of `coords`, the labels to use, such as those of an earlier call or those
            that two axes share. A row with any other label raises.
        reduce: "sum", "mean", "max", "min" or "last", for rows that name the same cell.
        format: "bcoo" or "bcsr".

    >>> sales = {"shop": ["b", "a", "b"], "day": [7, 7, 9], "sold": [1, 2, 3]}
    >>> a, labels = from_table(sales, ["shop", "day"], "sold")
    >>> a.todense().tolist(), labels["shop"].tolist()
    ([[2, 0], [1, 3]], ['a', 'b'])
    """
    pandas = import_optional("pandas", "pandas", "from_table")
    names = list(coords) if isinstance(coords, list | tuple) else [coords]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"coords must name one or more distinct columns, got {names}")
    if unused := [name for name in labels or () if name not in names]:
        raise ValueError(f"labels has {unused[0]!r}, which is not among coords {names}")
    frame = _as_frame(table, names if values is None else [*names, values], pandas)
    axes = {name: _numbered(frame[name], (labels or {}).get(name), pandas) for name in names}
    data = np.ones(len(frame), np.int32) if values is None else _numbers(frame[values])
    shape = tuple(len(own) for _, own in axes.values())
    dtype = index_dtype_for([*shape, len(data)])
    cells = tuple(codes.astype(dtype) for codes, _ in axes.values())
    result = from_coords(cells, data, shape, reduce=reduce, format=format, n_batch=0)
    return fit(result, None, "from_table"), {name: own for name, (_, own) in axes.items()}


def to_table(
    a: SparseArray,
    labels: Mapping[Hashable, Any] | Sequence[Hashable] | None = None,
    values: Hashable = "value",
) -> Any:
    """A `pandas.DataFrame` with a row for each entry. `pyarrow.table` makes it an Arrow table.

    Args:
        a: an array whose absent cells are zero.
        labels: for each axis in turn, its name and its labels, or None for plain indices; or just
            the names.
        values: the name of the column of values.

    >>> import ndsparse
    >>> to_table(ndsparse.asarray([0, 5]), {"shop": ["a", "b"]}).to_dict("list")
    {'shop': ['b'], 'value': [5]}
    """
    pandas = import_optional("pandas", "pandas", "to_table")
    host.require_concrete(a, "to_table")
    host.require_zero_fill(a, "a table")
    names = [f"axis_{axis}" for axis in range(a.ndim)] if labels is None else list(labels)
    if len(names) != a.ndim or len({*names, values}) <= a.ndim:
        raise ValueError(
            f"shape {a.shape} needs {a.ndim} distinct names beside {values!r}, got {names}"
        )
    coords, data = host.entries_of(a)
    columns: dict[Hashable, Any] = {}
    for name, size, indices in zip(names, a.shape, coords, strict=True):
        own = labels[name] if isinstance(labels, Mapping) else None
        if own is not None and len(own) != size:
            raise ValueError(f"axis {name!r} has size {size}, but {len(own)} labels")
        columns[name] = indices if own is None else pandas.Index(own, tupleize_cols=False)[indices]
    columns[values] = data if host.is_builtin(data.dtype) else data.astype(np.float32)
    return pandas.DataFrame(columns)
