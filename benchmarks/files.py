"""Loading and saving files, beside pyarrow's and SciPy's readers, and anndata's stores.

python benchmarks/files.py
"""

import contextlib
import functools
import gzip
import shutil
import tempfile
from pathlib import Path

import anndata
import h5py
import harness
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import scipy.io
import scipy.sparse
import zarr

import ndsparse as nd

LINES = {
    "blanks.txt": "%d %d %.9g\n",
    "tabs.tsv": "%d\t%d\t%.9g\n",
    "commas.csv": "%d,%d,%.9g\n",
    "aligned.txt": "%8d %8d %14.9g\n",
    "quoted.csv": '"%d","%d","%.9g"\r\n',
    "blanks.txt.gz": "%d %d %.9g\n",
}


@functools.cache
def random_matrix(entries, seed):
    rng, n = np.random.default_rng(seed), entries // 10
    cells = np.append(rng.integers(0, n, (2, entries - 1), np.int32), [[n - 1], [n - 1]], 1)
    matrix = scipy.sparse.coo_array((rng.random(entries, np.float32), tuple(cells)), shape=(n, n))
    return matrix.tocsr().tocoo()


def write(path, matrix):
    if path.name in LINES:
        rows = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist(), strict=True)
        text = "".join(LINES[path.name] % row for row in rows).encode()
        path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    elif path.suffix == ".parquet":
        columns = {"source": matrix.row, "target": matrix.col, "weight": matrix.data}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    else:
        nd.save(path, matrix)


def with_pyarrow(path):
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(delimiter=LINES[path.name].strip('"%d')[0]),
    )
    rows, columns, values = (column.to_numpy() for column in table.columns)
    return scipy.sparse.coo_array((values, (rows, columns))).tocsr()


def load_row(path, matrix):
    def maker(read):
        def make():
            if not path.exists():
                write(path, matrix())
            return lambda: read(path)

        return make

    makers = {
        "pyarrow": path.name in LINES and path.stem != "aligned" and maker(with_pyarrow),
        "scipy": path.suffix == ".mtx" and maker(lambda x: scipy.io.mmread(x).tocsr()),
        "ndsparse": maker(nd.load),
    }
    return harness.Row("load", path.name, makers, expected=matrix)


def save_row(path, matrix, compressed):
    def maker(save, convert):
        return lambda: functools.partial(save, path, convert(matrix()), compressed=compressed)

    makers = {
        "scipy": maker(scipy.sparse.save_npz, scipy.sparse.coo_array),
        "ndsparse": maker(nd.save, nd.asarray),
    }
    name = "compressed .npz" if compressed else ".npz"
    return harness.Row("save", name, makers, expected=matrix, judged=lambda _: nd.load(path))


@functools.cache
def counts(entries, seed):
    """Cells by 20,000 genes, with 100 to 300 small counts in each."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(entries // 200), rng.integers(100, 300, entries // 200))
    columns, values = rng.integers(0, 20_000, len(rows)), rng.geometric(0.4, len(rows))
    return scipy.sparse.csr_matrix((values.astype("f"), (rows, columns)))


def opened(path, mode):
    if path.suffix != ".zarr":
        return h5py.File(path, mode)
    return contextlib.nullcontext(zarr.open_group(path, mode=mode, use_consolidated=False))


def write_store(path, matrix):
    if path.stem.startswith("ours"):
        return nd.save(path, matrix, layer="X")
    cells = anndata.AnnData(matrix.tocsc() if path.stem == "columns" else matrix)
    return cells.write_zarr(path) if path.suffix == ".zarr" else cells.write_h5ad(path)


def range_row(path, matrix, length):
    """Both open the store in every call, as a task of Dask does."""
    rows = lambda: slice(start := matrix().shape[0] // 3, start + length) if length else slice(None)

    def with_anndata():
        with opened(path, "r") as root:
            return anndata.io.sparse_dataset(root["X"], should_cache_indptr=False)[rows()].tocsr()

    def maker(read):
        def make():
            if not path.exists():
                write_store(path, matrix())
            return read

        return make

    makers = {"anndata": maker(with_anndata), "ndsparse": maker(lambda: nd.load(path, rows=rows()))}
    name = f"{length or 'all'} rows of {path.name}"
    return harness.Row("read", name, makers, expected=lambda: matrix()[rows()])


def write_row(path, matrix, append):
    """Only ndsparse waits for the disk, and survives a kill."""
    written = lambda: matrix()[:1000] if append else matrix()

    def with_anndata(x, append):
        with opened(path, "a" if append else "w") as root:
            if append:
                anndata.io.sparse_dataset(root["X"]).append(x)
            else:
                anndata.io.write_elem(root, "X", x, dataset_kwargs={"indptr_dtype": "int64"})

    def with_ndsparse(a, append):
        nd.save(path, a, layer="X" if append else None, append=append)

    def maker(save, convert):
        def make():
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if append and save is with_anndata:
                save(matrix(), False)
            elif append:
                save(convert(matrix()), True)
            return functools.partial(save, convert(written()), append)

        return make

    makers = {
        "anndata": maker(with_anndata, lambda x: x),
        "ndsparse": maker(with_ndsparse, functools.partial(nd.asarray, format="bcsr")),
    }
    last_rows = lambda _: nd.load(path, rows=slice(-written().shape[0], None))
    name = f"1000 rows to {path.suffix}" if append else path.suffix
    return harness.Row(
        "append" if append else "save", name, makers, expected=written, judged=last_rows
    )


def main():
    options = harness.parser(__doc__).parse_args()
    sized = lambda entries: lambda: random_matrix(int(entries * options.scale), options.seed)
    with tempfile.TemporaryDirectory() as folder:
        names = [*LINES, "matrix.mtx", "tensor.tns", "table.parquet"]
        rows = [load_row(Path(folder, name), sized(2e6)) for name in names]
        rows += [save_row(Path(folder, "a.npz"), sized(1e7), x) for x in (False, True)]
        cells = lambda: counts(int(2e7 * options.scale), options.seed)
        for name in ("cells.h5ad", "cells.zarr", "ours.zarr", "columns.h5ad"):
            rows += [range_row(Path(folder, name), cells, length) for length in (1000, None)]
        for name in ("a.h5", "a.zarr"):
            rows += [write_row(Path(folder, name), cells, append) for append in (False, True)]
        harness.run(rows, options)


if __name__ == "__main__":
    main()
