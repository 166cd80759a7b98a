"""Tables, groups, statistics and nearest neighbours, outside jit, beside SciPy and pandas.

python benchmarks/analysis.py    # sparse_dot_topn joins in if it is installed
"""

import functools
import importlib.util
import os

import harness
import numpy as np
import pandas as pd
import scipy.sparse

import ndsparse as nd


@functools.cache
def counts(entries, seed):
    """Like a matrix of cells by genes, or of texts by words: a few columns are very common."""
    rng, shape = np.random.default_rng(seed), (entries // 50, 5000)
    cells = rng.integers(shape[0], size=entries), (shape[1] * rng.random(entries) ** 2).astype(int)
    cells = tuple(x.astype(np.int32) for x in cells)
    return scipy.sparse.coo_array((rng.random(entries, np.float32), cells), shape=shape).tocsr()


def table_of(s):
    listed = s.tocoo()
    order, names = np.random.default_rng(0).permutation(s.nnz), pd.Series(range(max(s.shape)))
    names = names.map("{:07}".format)
    columns = {"row": names[listed.row].array, "column": names[listed.col].array}
    return pd.DataFrame(columns | {"value": listed.data}).iloc[order]


def pivot_by_hand(table):
    cells = [pd.factorize(table[name], sort=True)[0].astype(np.int32) for name in ("row", "column")]
    return scipy.sparse.coo_array((table["value"].to_numpy(), tuple(cells))).tocsr()


def labels_of(s):
    return np.random.default_rng(0).integers(30, size=s.shape[0])


def group_means_by_hand(s, labels):
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    weights = np.float32(1 / sizes)[codes]
    return (scipy.sparse.csr_array((weights, (codes, np.arange(len(codes))))) @ s).toarray()


def medians_by_pandas(s):
    rows = np.repeat(np.arange(s.shape[0]), np.diff(s.indptr))
    return pd.Series(s.data).groupby(rows).median().to_numpy()


def best_by_topn(s):
    from sparse_dot_topn import sp_matmul_topn

    s = scipy.sparse.csr_matrix(s)
    return sp_matmul_topn(s[:2000], s.T.tocsr(), top_n=10, n_threads=os.cpu_count())


def best_by_blocks(s):
    transposed, blocks = s.T.tocsr(), []
    for start in range(0, 2000, 100):
        block = (s[start : start + 100] @ transposed).toarray()
        np.put_along_axis(block, np.argpartition(block, -10)[:, :-10], 0, 1)
        blocks.append(scipy.sparse.csr_array(block))
    return scipy.sparse.vstack(blocks)


def rows(options):
    matrix = lambda: counts(int(1e6 * options.scale), options.seed)
    ours = lambda: nd.asarray(matrix())
    table, labels = lambda: table_of(matrix()), lambda: labels_of(matrix())
    mask = lambda: np.arange(5000) % 3 > 0
    basis = lambda: np.random.default_rng(0).normal(size=(5000, 32)).astype(np.float32)
    call = lambda function, *makers: lambda: functools.partial(function, *(m() for m in makers))
    pivot = lambda table: nd.from_table(table, ["row", "column"], "value", format="bcsr")[0]
    work = {
        "from a table": {"pandas": call(pivot_by_hand, table), "ndsparse": call(pivot, table)},
        "group means": {
            "scipy": call(group_means_by_hand, matrix, labels),
            "ndsparse": call(lambda a, x: nd.groupby(a, x, "mean")[0].todense(), ours, labels),
        },
        "row medians of entries": {
            "pandas": call(medians_by_pandas, matrix),
            "ndsparse": call(lambda a: nd.median(a, 1, stored_only=True).todense(), ours),
        },
        "masked row means": {
            "scipy": call(lambda s, m: s @ np.float32(m / m.sum()), matrix, mask),
            "ndsparse": call(lambda a, m: a.mean(1, where=m).todense(), ours, mask),
        },
        "shifted product": {
            "scipy": call(lambda s, x: s @ x - 0.5 * x.sum(0), matrix, basis),
            "ndsparse": call(lambda a, x: a @ x, lambda: ours() - 0.5, basis),
        },
        "10 nearest of 2,000 rows": {
            "scipy": call(best_by_blocks, matrix),
            "topn": importlib.util.find_spec("sparse_dot_topn") and call(best_by_topn, matrix),
            "ndsparse": call(lambda a: nd.matmul(a[:2000], a.T, top_k=10), ours),
        },
    }
    return [harness.Row(name, "", makers, warm_ups=3) for name, makers in work.items()]


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    harness.run(rows(options), options)
