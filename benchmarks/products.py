"""Sparse times dense: ndsparse beside SciPy, MKL, torch, CuPy and jax.experimental.sparse.

Rows:
  spmv, spmm        A @ x and A @ X
  spmv_t, spmm_t    A.T @ x and A.T @ X, with nothing prepared
  prepared_t        A.prepare().T @ X, against peers that hold the transpose as CSR
  train             A @ X, then the gradients for the stored values and for X

example: products.py --width 8 64 --only 'spmm ,train' --skip jax_bcoo --plot leads.png
"""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse as sp
import workloads
from jax.experimental import sparse as jax_sparse
from peers import GPU, Jitted, bound, cupy, mkl, torch

import ndsparse

DTYPES = {"f32": np.float32, "f64": np.float64, "bf16": jnp.bfloat16, "f16": np.float16}


class Matrix:
    """One workload in each library's form. `scipy` is f32 for the dtypes that SciPy lacks."""

    def __init__(self, scipy, dtype):
        self.scipy = scipy.astype(np.promote_types(dtype, np.float32), copy=False)
        self.dtype, self.shape = dtype, scipy.shape

    @cached_property
    def torch(self):
        return peers.torch_csr(self.scipy, self.dtype)

    @cached_property
    def transposed(self):
        return self.scipy.T.tocsr()

    @cached_property
    def csr_buffers(self):
        m = self.scipy
        return jnp.asarray(m.data, self.dtype), jnp.asarray(m.indices), jnp.asarray(m.indptr)

    @cached_property
    def coo_buffers(self):
        return self.csr_buffers[0], jnp.stack(self.scipy.tocoo().coords, -1)

    def bcsr(self, library):
        return library.BCSR(self.csr_buffers, shape=self.shape, **peers.CANONICAL)

    def bcoo(self, library):
        return library.BCOO(self.coo_buffers, shape=self.shape, **peers.CANONICAL)


class GraphBatch(Matrix):
    """Libraries without batches get the block-diagonal matrix."""

    def __init__(self, columns, values, dtype):
        batch, nodes, degree = columns.shape
        shifted = columns + np.arange(batch, dtype=np.int32)[:, None, None] * nodes
        indptr = np.arange(batch * nodes + 1, dtype=np.int32) * degree
        diagonal = sp.csr_array((values.ravel(), shifted.ravel(), indptr), (batch * nodes,) * 2)
        super().__init__(diagonal, dtype)
        self.shape = (batch, nodes, nodes)
        data, indices = jnp.asarray(values.reshape(batch, -1), dtype), columns.reshape(batch, -1)
        rows = np.broadcast_to(np.repeat(np.arange(nodes, dtype=np.int32), degree), indices.shape)
        self.csr_buffers = data, jnp.asarray(indices), jnp.tile(indptr[: nodes + 1], (batch, 1))
        self.coo_buffers = data, jnp.stack([rows, indices], -1)


class Dense:
    """A dense operand in each library's form. Its rows repeat, which is quick to build."""

    def __init__(self, shape, width, dtype, seed):
        block = np.random.default_rng(seed).random((4099, width or 1), np.float32).astype(dtype)
        rows, last = np.prod(shape), (width,) * bool(width)
        self.numpy = np.resize(block, (rows, *last))
        self.shape = (*shape, *last)

    @cached_property
    def jax(self):
        return jax.device_put(self.numpy.reshape(self.shape))

    @cached_property
    def torch(self):
        return peers.tensor(self.numpy)


@functools.lru_cache(maxsize=2)
def dense(shape, width, dtype, seed):
    return Dense(shape, width, dtype, seed)


def transposed_product(a, x):
    return a.T @ x


def training_step(a, x, g):
    (values, *structure), tree = jax.tree.flatten(a)
    y, pull = jax.vjp(lambda values, x: tree.unflatten([values, *structure]) @ x, values, x)
    return (y, *pull(g))


def torch_training_step(a, a_t, x, g):
    return a @ x, torch.sparse.sampled_addmm(a, g, x.T, beta=0).values(), a_t @ g


def with_vendor_kernels(function):
    def call(*args):
        with ndsparse.backend("vendor"):
            return function(*args)

    return call


class Case:
    """The rows of one workload at one width, where width 0 is a vector."""

    def __init__(self, name, load, width, dtype, options):
        self.name, self._load, self.width, self.options = name, load, width, options
        self.dtype = np.dtype(DTYPES[dtype])
        self.is_batch = name == "graph_batch"
        self.is_half = self.dtype.itemsize == 2
        self.variant = " ".join([f"k={width}"] * bool(width) + [dtype] * (dtype != "f32"))

    @property
    def a(self):
        return self._load(self.name, self.dtype)

    def operand(self, transpose=False):
        *batch, rows, columns = self.a.shape
        shape = (*batch, rows if transpose else columns)
        return dense(shape, self.width, self.dtype, self.options.seed)

    def in_float32(self, function, operands):
        """What judges half precision, in which some peers' own sums are wrong."""
        widen = lambda x: x.astype(np.float32)
        return Jitted(function, widen(self.a.bcoo(jax_sparse)), *map(widen, operands()))()

    def product_bytes(self):
        m, item = self.a.scipy, self.dtype.itemsize
        return m.nnz * (4 + item) + 4 * m.shape[0] + sum(m.shape) * max(self.width, 1) * item

    def ours(self, function, operands, prepare=lambda a: a):
        make = lambda f, a: Jitted(f, prepare(a(ndsparse)), *operands())
        return {
            "ndsparse": lambda: make(function, self.a.bcsr),
            "ndsparse_bcoo": lambda: make(function, self.a.bcoo),
            "ndsparse_vendor": self.options.vendor
            and (lambda: make(with_vendor_kernels(function), self.a.bcsr)),
        }

    def row(self, operation, makers, function, operands, products=1):
        return harness.Row(
            operation,
            self.name,
            makers,
            group="spmv" if operation == "spmv_t" else operation,
            variant=self.variant,
            expected=bound(self.in_float32, function, operands) if self.is_half else None,
            tolerance=2e-2 if self.is_half else 1e-3,
            compulsory_bytes=lambda: products * self.product_bytes(),
        )

    def product_row(self, transpose):
        f = transposed_product if transpose else operator.matmul
        x = lambda: self.operand(transpose)
        turned = lambda m: m.T if transpose else m
        torch_matrix = lambda: self.a.torch.t() if transpose else self.a.torch
        jax_csr_product = jax.vmap(f) if self.is_batch else f
        makers = {
            "scipy": not (GPU or self.is_half) and (lambda: bound(f, self.a.scipy, x().numpy)),
            "mkl": not self.is_half
            and mkl
            and (lambda: bound(mkl.dot_product_mkl, turned(self.a.scipy), x().numpy)),
            "cupy": not self.is_half
            and cupy
            and (lambda: bound(f, peers.cupy_csr(self.a.scipy), cupy.asarray(x().numpy))),
            "torch": torch and (lambda: bound(operator.matmul, torch_matrix(), x().torch)),
            "jax_bcoo": lambda: Jitted(f, self.a.bcoo(jax_sparse), x().jax),
            "jax_bcsr": not transpose
            and (lambda: Jitted(jax_csr_product, self.a.bcsr(jax_sparse), x().jax)),
            "jax_dense": self.is_batch
            and (lambda: Jitted(f, self.a.bcsr(jax_sparse).todense(), x().jax)),
            **self.ours(f, lambda: [x().jax]),
        }
        operation = ("spmm" if self.width else "spmv") + "_t" * transpose
        return self.row(operation, makers, f, lambda: [x().jax])

    def prepared_row(self):
        x = lambda: self.operand(transpose=True)
        torch_matrix = lambda: peers.torch_csr(self.a.transposed, self.dtype)
        makers = {
            "mkl": not self.is_half
            and mkl
            and (lambda: bound(mkl.dot_product_mkl, self.a.transposed, x().numpy)),
            "torch": torch and (lambda: bound(operator.matmul, torch_matrix(), x().torch)),
            **self.ours(transposed_product, lambda: [x().jax], lambda a: a.prepare()),
        }
        return self.row("prepared_t", makers, transposed_product, lambda: [x().jax])

    def training_row(self):
        x, g = self.operand, lambda: self.operand(transpose=True)
        operands = lambda: [x().jax, g().jax]
        torch_operands = lambda: [self.a.torch, self.a.torch.t(), x().torch, g().torch]
        makers = {
            "torch": torch and (lambda: bound(torch_training_step, *torch_operands())),
            "jax_bcoo": lambda: Jitted(training_step, self.a.bcoo(jax_sparse), *operands()),
            "jax_bcsr": not self.is_batch
            and (lambda: Jitted(training_step, self.a.bcsr(jax_sparse), *operands())),
            **self.ours(training_step, operands),
        }
        return self.row("train", makers, training_step, operands, products=3)

    def rows(self):
        if self.is_batch:
            return [self.product_row(False), self.training_row()] if self.width else []
        products = [self.product_row(False), self.product_row(True)]
        return [*products, self.prepared_row(), self.training_row()] if self.width else products


def sources(options):
    """By name, a function that builds the workload on the host."""
    if options.matrix:
        files = workloads.matrix_files(options.matrix)
        return {k: bound(workloads.from_file, file, options.seed) for k, file in files.items()}
    generators = {**workloads.SYNTHETIC, "graph_batch": workloads.graph_batch}
    return {k: bound(generate, options.scale, options.seed) for k, generate in generators.items()}


def main():
    cli = harness.parser(__doc__)
    cli.add_argument("--width", type=int, nargs="+", default=[64])
    cli.add_argument("--dtype", choices=DTYPES, nargs="+", default=["f32"])
    cli.add_argument("--matrix", nargs="+", help="files or folders, instead of generated patterns")
    cli.add_argument("--vendor", action="store_true", help='add a column for backend("vendor")')
    options = cli.parse_args()
    jax.config.update("jax_enable_x64", "f64" in options.dtype)
    builders, built = sources(options), {}

    @functools.lru_cache(maxsize=1)
    def load(name, dtype):
        is_batch = name == "graph_batch"
        return GraphBatch(*built[name], dtype) if is_batch else Matrix(built[name], dtype)

    rows = [
        row
        for name in builders
        for dtype in options.dtype
        for width in (0, *options.width)
        for row in Case(name, load, width, dtype, options).rows()
    ]
    needed = {row.workload for row in harness.select(rows, options)}
    with ThreadPoolExecutor() as pool:
        built.update(zip(needed, pool.map(lambda name: builders[name](), needed), strict=True))
    harness.run(rows, options)


if __name__ == "__main__":
    main()
