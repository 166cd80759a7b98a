"""The libraries that ndsparse is timed against, and their forms of one operand.

Import this before jax starts a back end. A library that is missing or off the device is None.
docs/performance.md says how to install them all.
"""

import functools
import importlib
import importlib.metadata
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for _runtime in Path(sys.prefix, "lib").glob("libmkl_rt.so*"):
    os.environ.setdefault("MKL_RT", str(_runtime))
    os.environ.setdefault("PYPARDISO_MKL_RT", str(_runtime))
warnings.simplefilter("ignore")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import scipy.sparse as sp  # noqa: E402

jax.config.update("jax_bcoo_cusparse_lowering", True)
GPU = jax.default_backend() == "gpu"
CANONICAL = {"indices_sorted": True, "unique_indices": True}


@functools.cache
def optional(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


torch = optional("torch")
cupy = optional("cupy") if GPU else None
cupy_sparse = cupy and optional("cupyx.scipy.sparse")
mkl = None if GPU else optional("sparse_dot_mkl")


def versions():
    names = (
        "jax",
        "scipy",
        "torch",
        "mkl",
        "sparse",
        "cvxopt",
        "pyamg",
        "cupy-cuda13x",
        "nvidia-cusparse",
    )
    found = {name: [*importlib.metadata.distributions(name=name)] for name in names}
    return {name: installed[0].version for name, installed in found.items() if installed}


def wait(out):
    jax.block_until_ready(out)
    if GPU and torch:
        torch.cuda.synchronize()
    elif cupy:
        cupy.cuda.Device().synchronize()
    return out


def release_memory():
    if GPU and torch:
        torch.cuda.empty_cache()
    if cupy:
        cupy.get_default_memory_pool().free_all_blocks()


def bound(function, *args):
    return lambda: function(*args)


class Jitted:
    """A jitted function with its arguments on the device."""

    def __init__(self, function, *args):
        self.function, self.args = jax.jit(function), jax.device_put(args)

    def __call__(self):
        return self.function(*self.args)


def as_cuda_graph(call):
    """torch's many small launches, recorded once."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    # The graph reads the tensors that `call` holds.
    def replay(_alive=call):
        graph.replay()
        return result

    return replay


def tensor(x):
    if x.dtype == jnp.bfloat16:
        return tensor(x.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(x, device="cuda" if GPU else "cpu")


def torch_csr(m, dtype=None):
    values = m.data.astype(dtype or m.dtype, copy=False)
    return torch.sparse_csr_tensor(tensor(m.indptr), tensor(m.indices), tensor(values), m.shape)


def cupy_csr(m):
    return cupy_sparse.csr_matrix(sp.csr_matrix(m))


def bcsr(library, m, dtype=None):
    """`m` for ndsparse or for jax.experimental.sparse."""
    buffers = jnp.asarray(m.data, dtype), jnp.asarray(m.indices), jnp.asarray(m.indptr)
    return library.BCSR(buffers, shape=m.shape, **CANONICAL)


def bcoo(library, m, dtype=None):
    m = m.tocoo()
    buffers = jnp.asarray(m.data, dtype), jnp.stack([m.row, m.col], 1)
    return library.BCOO(buffers, shape=m.shape, **CANONICAL)
