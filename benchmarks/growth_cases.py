"""The expressions that the growth benchmark measures, and the operands that they name."""

import inspect
import re
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

import ndsparse as nd

WIDTH = 4


@dataclass(frozen=True)
class Operands:
    """Each attribute is a name that expressions can use."""

    format: str = "bcoo"
    batch: int = 3
    rows: int = 10_000
    columns: int = 100_000
    entries: int = 10_000  # in each batch element
    skew: str = ""

    def _random(self, seed, rows, columns):
        rng, shape = np.random.default_rng(seed), (self.batch, self.entries)
        i, j = rng.integers(0, min(rows, 10_000), shape), rng.integers(0, columns, shape)
        mask = np.ones(shape, bool)
        if self.skew == "huge row":
            i[:, ::2] = 7
        elif self.skew == "heavy element":
            mask[1:] = False
        values = 1 - rng.random(shape, np.float32)
        shape = (self.batch, rows, columns)
        return nd.from_coords((i, j), values, shape, mask=mask, format=self.format)

    a = cached_property(lambda self: self._random(0, self.rows, self.columns))
    b = cached_property(lambda self: self._random(1, self.rows, self.columns))
    coo = cached_property(lambda self: self.a.to_bcoo())
    csr = cached_property(lambda self: self.a.to_bcsr())
    matrix = cached_property(lambda self: self.a[0])
    image = cached_property(lambda self: self.a.with_data(self.a.data[..., None], n_dense=1))
    # Few enough cells to make dense.
    small = cached_property(lambda self: self._random(0, 200, self.columns // 100))
    dense = cached_property(lambda self: self.small.todense())
    x = cached_property(lambda self: jnp.ones((self.columns, WIDTH)))
    y = cached_property(lambda self: jnp.ones((self.rows, WIDTH)))
    picks = cached_property(lambda self: jnp.arange(8, 10_000, 19))
    vector = cached_property(lambda self: jnp.linspace(1, 2, self.entries))
    banded = cached_property(
        lambda self: nd.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (self.entries,) * 2, format="bcsr")
    )

    @cached_property
    def hop(self):
        """At most one entry in each row, so that `a @ hop` has no more entries than `a`."""
        rng = np.random.default_rng(2)
        i, j = (rng.choice(self.columns, self.entries // 2, replace=False) for _ in "ij")
        return nd.from_coords((i, j), 1.0, (self.columns,) * 2)


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


# More entries make these no larger a job.
LOOK_UPS = ["a[:, picks, picks]", "a[0, picks[0], picks[0]]"]

# Run under jit, on every kind of pattern.
JITTED = LOOK_UPS + _lines("""
    nd.BCOO((coo.data[:, ::-1], coo.indices[:, ::-1]), shape=coo.shape)
    nd.BCSR((csr.data, csr.indices, csr.indptr), shape=csr.shape)
    nd.Pattern(coo.indices[:, ::-1], coo.shape).with_data(coo.data)
    nd.from_coords(coo.indices, coo.data, coo.shape, mask=coo.data > 0, reduce="max")
    nd.asarray(a, n_batch=0), nd.as_coo(a), coo.to_bcsr()
    nd.asarray(dense, n_batch=1, nse=small.nse)
    nd.todense(small)
    nd.validate(a), nd.count_stored(a)
    nd.compact(a * (a > 0.5), a.nse, remove_zeros=True)
    nd.add(a, b)
    nd.multiply(a, b)
    a * b.sum(2, keepdims=True)
    a * x[:, 0]
    nd.where(a > 0.5, a, b)
    nd.exp(a), nd.elemwise(jnp.exp, a), nd.map_values(a, jnp.exp)
    nd.allclose(a, b), nd.array_equal(a, b)
    nd.matrix_transpose(a)
    nd.transpose(a)
    nd.swapaxes(a, 0, 1), nd.moveaxis(a, 0, 2)
    nd.reshape(a, (len(a), -1, 100, 100))
    nd.ravel(small)
    nd.squeeze(nd.expand_dims(a, 2), 2)
    nd.broadcast_to(a[:, :, None], (*a.shape[:2], 2, a.shape[2])), nd.broadcast_arrays(a, b[:1])
    nd.concatenate([a, b], 2)
    nd.stack([a, b], 2)
    nd.block_diag(matrix, matrix)
    nd.split(a, 2, 2)
    nd.unstack(a[:, 6:9], axis=1)
    nd.pad(a, 1)
    nd.roll(a, 5, 2)
    nd.flip(a)
    nd.tile(a, 2)
    nd.repeat(a, 2, 2)
    nd.tril(a), nd.triu(a)
    nd.diagonal(a, 0, 1, 2), nd.trace(a, 0, 1, 2)
    nd.diagonalize(a, 1)
    nd.diff(a)
    nd.sum(a), nd.sum(a, 2)
    nd.sum(a, 1)
    nd.sum(a, 0)
    nd.prod(a + 1, 2)
    nd.max(a, 1), nd.min(a, 2)
    nd.any(a, 1), nd.all(a, 2), nd.count_nonzero(a, 2)
    nd.mean(a, 1), nd.var(a, 2), nd.std(a, 2)
    nd.argmax(a, 2), nd.argmin(a, 1)
    nd.nansum(a, 2), nd.nanprod(a, 2), nd.nanreduce(a, "add", 1)
    nd.nanmean(a, 2), nd.nanvar(a, 2), nd.nanstd(a, 2)
    nd.nanmax(a, 2), nd.nanmin(a, 2), nd.nanargmax(a, 2), nd.nanargmin(a, 2)
    nd.linalg.norm(a, 1, (1, 2)), nd.linalg.vector_norm(a, axis=2)
    nd.sort(a)
    nd.top_k(a, 2, stored_only=True)
    nd.cumsum(nd.sort(a), 2, nse=a.nse), nd.nancumsum(nd.sort(a), 2, nse=a.nse)
    a[:, 5:-5, ::2]
    nd.take(a, picks, 1, nse=a.nse)
    nd.take(a, picks, 2, nse=a.nse)
    nd.dynamic_slice(a, (0, picks[0], picks[0]), (1, 5000, 5000))
    a.at[:, picks, picks].add(1.0)
    a.at[:, picks].set(0)
    a.at[:, :, :].add(b)
    nd.nonzero(a, size=a.data.size), nd.argwhere(a, size=a.data.size)
    nd.gather(dense, small.pattern), nd.scatter_add(dense, small)
    nd.matmul(a, x)
    a.mT @ y
    a.prepare().mT @ y
    nd.matmul(a, x, reduce="max")
    nd.addmm(y, a, x)
    nd.dot(a, x), nd.tensordot(a, y, (1, 0)), nd.dot_general(a, x, (((2,), (0,)), ((), ())))
    nd.einsum("bij,ik,jk->bk", a, y, x)
    nd.vecdot(a, b)
    nd.kron(a, jnp.ones((1, 2))), nd.outer(small, jnp.ones(2))
    nd.sampled_matmul(y, x.T, pattern=a)
    nd.matmul(a, hop, nse=a.nse)
    nd.sampled_matmul(a, hop, pattern=b)
    nd.ProductPlan(a, hop, nse=a.nse)(a, hop)
    nd.UnionPlan(a, b)(a, b)
    nd.TransposePlan(a, (0, 2, 1))(a)
    nd.softmax(a), nd.log_softmax(a, 1)
    nd.attention(y[:, None], x[:, None], x[:, None], a)
    nd.conv(image, jnp.ones((2, 2, 1, 2)), nse=4 * image.nse)
    nd.ConvPlan(image, (3, 3), submanifold=True)(image, jnp.ones((3, 3, 1, 2)))
    nd.pool(a, (1, 2, 2))
    nd.grad(lambda a: jnp.sin(a @ x - y).sum())(a)
    nd.value_and_grad(lambda a: (a * (a + b)).max(1).sum())(a)
    nd.jacrev(lambda a: a.sum((1, 2)).todense()[:2])(a)
    nd.sparsify(lambda a, b: jnp.sin(a + b).sum(1))(a, b)
""")


def _elementwise():
    for name in nd.__all__:
        function = getattr(nd, name)
        if "of every cell. The result" in (function.__doc__ or "") and name not in (
            "add",
            "multiply",
        ):
            whole = re.search("bitwise|shift|invert|gcd|lcm|ldexp", name)
            operands = ["a", "b"][: 1 + ("x2" in inspect.signature(function).parameters)]
            yield f"nd.{name}({', '.join(f'{x}.astype(int)' if whole else x for x in operands)})"


# Run under jit on the even pattern alone: they have none, or are thin layers over the list above.
JITTED_ONCE = list(_elementwise()) + _lines("""
    nd.divide(a, b), nd.power(a, b), nd.divmod(a, b), nd.isclose(a, b)
    nd.modf(a), nd.frexp(a), nd.round(a), nd.nan_to_num(a), nd.clip(a, 0, 0.5), nd.astype(a, int)
    nd.interp(a, jnp.arange(3.0), jnp.arange(3.0))
    nd.zeros_like(a), nd.ones_like(a), nd.full_like(a, 2)
    nd.zeros(a.shape), nd.ones(a.shape), nd.full(a.shape, 2), nd.empty(a.shape)
    nd.diags(vector), nd.eye(len(vector))
    nd.random(jax.random.key(picks[0]), a.shape, nse=a.nse, n_batch=1)
    nd.random_bcoo(jax.random.key(picks[0]), a.shape, nse=a.nse, n_batch=1)
    nd.tree_with_data(a, nd.tree_data(b))
    nd.atleast_1d(a), nd.atleast_2d(a), nd.issparse(a), nd.stored_mask(a)
    nd.hstack([a, b]), nd.vstack([a, b]), nd.block([[matrix, None], [None, matrix]])
    nd.identity(len(vector)), nd.diag(matrix)
    nd.meshgrid(matrix[7], jnp.ones(2))
    nd.from_blocks(nd.to_blocks(matrix, (2, 2)))
    nd.delete(a, slice(5, 50), 2), nd.drop(a, a > 0.5)
    nd.take_along_axis(a, picks[None, None, :2], 2, nse=a.nse)
    nd.flatnonzero(small, size=small.data.size)
    nd.isin(a, vector[:8]), nd.searchsorted(vector[:8], a)
    nd.average(a, 2, x[:, 0]), nd.median(a, 2)
    nd.quantile(a, 0.9, 2), nd.percentile(a, 90, 1), nd.nanmedian(a, 2)
    nd.nanquantile(a, 0.9, 2), nd.nanpercentile(a, 90, 1), nd.logsumexp(a, 2)
    nd.histogram(a, stored_only=True), nd.bincount(a > 0, length=2, stored_only=True)
    nd.cov(matrix[:8]), nd.corrcoef(matrix[:8])
    a.var(2, where=x[:, 0] > 0), (a + 1) @ x
    nd.groupby(a, jnp.arange(a.shape[0]) % 2, "max", num_groups=2)[0]
    nd.cumprod(a, 2)
    nd.argsort(small)
    nd.keep_top_k(a, 2)
    nd.map_indices(a, lambda i, j: (j // 2, i - 1))
    nd.elemwise(jnp.subtract, a, a.mean(2, stored_only=True, keepdims=True), pattern=b)
    nd.with_needed_nse(nd.add)(a, b, nse=a.nse)
    nd.radius_graph(jnp.arange(len(vector))[:, None], 2, nse=4 * len(vector))
    nd.edge_vectors(nd.knn_graph(x[:, :3], 4), x[:, :3], box=9.0)
    nd.map_coordinates(matrix, [vector * len(vector)] * 2)
    nd.inner(a, x.T), nd.vdot(a, b)
    nd.kronsum(banded, nd.eye(2))
    nd.conv_transpose(image, jnp.ones((2, 2, 1, 2)), (2, 2), nse=4 * image.nse)
    nd.linalg.solve_triangular(banded, vector, lower=True)
    nd.linalg.ilu0(banded).solve(vector, check=False), nd.linalg.ic0(banded)(vector)
    nd.linalg.solve(banded, vector)
    nd.linalg.spsolve(banded.data, banded.indices, banded.indptr, vector)
    nd.linalg.lobpcg_standard(banded, jnp.stack([vector, 1 / vector], 1), 3, tol=0)
    nd.bcoo_fromdense(dense, nse=small.nse, n_batch=1), nd.bcoo_todense(small)
    nd.bcsr_fromdense(dense, nse=small.nse, n_batch=1)
    nd.bcoo_extract(small, dense), nd.bcoo_multiply_dense(small, dense)
    nd.bcsr_extract(small.to_bcsr().indices, small.to_bcsr().indptr, dense)
    nd.bcoo_sort_indices(a), nd.bcoo_sum_duplicates(a), nd.bcoo_update_layout(a, n_batch=0)
    nd.bcoo_broadcast_in_dim(a, shape=(2, *a.shape), broadcast_dimensions=(1, 2, 3))
    nd.bcoo_concatenate([a, b], dimension=1), nd.bcoo_multiply_sparse(a, b)
    nd.bcoo_reshape(a, new_sizes=(len(a), -1, 100)), nd.bcoo_transpose(a, permutation=(0, 2, 1))
    nd.bcoo_squeeze(a[:1], dimensions=[0]), nd.bcoo_rev(a, [2]), nd.bcoo_reduce_sum(a, axes=[1])
    nd.bcoo_slice(a, start_indices=(0, 1, 1), limit_indices=a.shape)
    nd.bcoo_dynamic_slice(a, (0, picks[0], 0), (1, 5000, 5000))
    nd.bcoo_gather(matrix, picks[:4, None], ROW_GATHER, (1, matrix.shape[1]))
    nd.bcoo_dot_general(a, x, dimension_numbers=(((2,), (0,)), ((), ())))
    nd.bcoo_dot_general_sampled(y, x, coo.indices[0], dimension_numbers=(((1,), (1,)), ((), ())))
    nd.bcoo_conv_general_dilated(a[:, None], jnp.ones((1, 1, 1, 2)), **UNIT_STRIDES)
    nd.coo_todense(nd.coo_fromdense(dense[0], nse=small.nse))
    nd.csr_todense(nd.csr_fromdense(dense[0], nse=small.nse))
    nd.coo_matmat(nd.COO((coo.data[0], *coo.indices[0].T), shape=coo.shape[1:]), x)
    nd.coo_matvec(nd.COO((coo.data[0], *coo.indices[0].T), shape=coo.shape[1:]), x[:, 0])
    nd.csr_matmat(nd.CSR((csr.data[0], csr.indices[0], csr.indptr[0]), shape=csr.shape[1:]), x)
    nd.csr_matvec(nd.CSR((csr.data[0], csr.indices[0], csr.indptr[0]), shape=csr.shape[1:]), x.T[0])
    nd.CSC((csr.data[0], csr.indices[0], csr.indptr[0]), shape=csr.shape[:0:-1]) @ y
""")

# Run without jit, on every kind of pattern.
EAGER = _lines("""
    a + b, a * b, a.sum(1), a[:, picks]
    a @ hop
    a[a > 0.5]
    nd.matrix_power(banded, 3), nd.linalg.matrix_power(banded, 2)
    nd.linalg.factor(banded).solve(vector), nd.linalg.SolvePlan(banded)(banded).solve(vector)
    nd.linalg.multigrid(banded)(vector)
    nd.pack([matrix, matrix]).matrix
    nd.from_numpy(dense)
    nd.unique_counts(a), nd.unique_values(a)
    nd.unique(a), nd.unique_all(small), nd.unique_inverse(a)
    nd.asnumpy(small)
    nd.from_table(nd.to_table(a, [0, 1, 2]), [0, 1, 2], "value")[0]
    nd.matmul(a, hop, top_k=2)
    nd.asarray(matrix.to_scipy())
    repr(a)
    nd.spy(a, ax=Figure().subplots(), axes=(1, 2)) and None
    nd.save_npz(folder / "a.npz", a, compressed=False), nd.load_npz(folder / "a.npz")
    nd.save(folder / "a.mtx", matrix), nd.load(folder / "a.mtx")
    nd.save(folder / "a.tns", matrix), nd.load(folder / "a.tns")
    nd.map_shards(lambda a: a * 2, MESH, "devices")(nd.shard_batch(a, MESH, "devices"))
    nd.split_rows(matrix, MESH, "devices") @ x
    nd.distribute(matrix, MESH, "devices") @ nd.shard_rows(x, MESH, "devices")
""")

EXCUSED = {
    "a type, made by other operations": (
        "JAXSparse SparseArray RowBlocks DistributedMatrix PackedBatch linalg.Convergence "
        "linalg.Factors linalg.Multigrid"
    ),
    "a dtype or a constant": (
        "bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 "
        "uint32 uint64 e inf nan newaxis pi"
    ),
    "its number of steps depends on the spectrum": "linalg.eigsh linalg.svds",
    "an error or a warning": (
        "CapacityError CuSparseEfficiencyWarning SparseEfficiencyError SparseEfficiencyWarning"
    ),
    "a setting or a module": "backend debug_checks unsealed show_config linalg",
    "takes no entries": "broadcast_shapes can_cast finfo iinfo isdtype result_type",
    "marks values inside a derivative rule": "as_tangent",
    "one pass for each entry by definition": "jacfwd",
}


def uncovered():
    """The public names that no expression calls, under any alias, and that have no excuse."""
    public = {name: getattr(nd, name) for name in nd.__all__}
    public |= {f"linalg.{name}": getattr(nd.linalg, name) for name in nd.linalg.__all__}
    called = re.findall(r"\bnd\.([\w.]+)\(", " ".join(JITTED + JITTED_ONCE + EAGER))
    covered = {public[name] for name in called + " ".join(EXCUSED.values()).split()}
    return [name for name, function in public.items() if function not in covered]
