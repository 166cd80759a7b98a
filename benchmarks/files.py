"""Loading and saving files, beside pyarrow's and SciPy's readers that end in a CSR matrix.

python benchmarks/files.py
"""

import functools
import gzip
import tempfile
from pathlib import Path

import harness
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import scipy.io
import scipy.sparse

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


def main():
    options = harness.parser(__doc__).parse_args()
    sized = lambda entries: lambda: random_matrix(int(entries * options.scale), options.seed)
    with tempfile.TemporaryDirectory() as folder:
        names = [*LINES, "matrix.mtx", "tensor.tns", "table.parquet"]
        rows = [load_row(Path(folder, name), sized(2e6)) for name in names]
        rows += [save_row(Path(folder, "a.npz"), sized(1e7), x) for x in (False, True)]
        harness.run(rows, options)


if __name__ == "__main__":
    main()
