"""The native kernels give the same results when the compiler splits their batch over devices."""

import jax
import kernel_families as families
import numpy as np
import pytest
from helpers import to_numpy

import ndsparse as nd
from ndsparse._kernels import native
from ndsparse._kernels.kernel import Kernel

pytestmark = pytest.mark.jax_facing
LAYOUT = families.Layout("bcsr", "int32", 4, 13, 9, 50)
FAMILIES = [
    families.dense_products,
    families.rearrangements,
    families.contractions,
    families.sparse_products,
    families.graph_layers,
    families.convolutions,
    families.solvers,
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sharded_batch_gives_what_one_device_gives(family):
    function, operands = family(np.random.default_rng(0), LAYOUT)
    function = jax.jit(jax.vmap(function))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    sharded = nd.shard_batch(operands, mesh, "d")
    compiled = function.lower(*sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert 'target="ndsparse_' in compiled.as_text()
    is_sparse = lambda x: isinstance(x, nd.SparseArray)
    got, want = (
        jax.tree.leaves(jax.device_get(results), is_sparse)
        for results in (compiled(*sharded), function(*operands))
    )
    for x, y in zip(got, want, strict=True):
        x, y = (to_numpy(v).astype(np.complex128) for v in (x, y))
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_programs_lower_for_cuda(family, monkeypatch):
    """Lowering needs neither the module nor a GPU."""
    function, operands = family(np.random.default_rng(0), LAYOUT._replace(rows=130, nse=500))
    sharded = nd.shard_batch(operands, jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",)), "d")
    traced = jax.jit(jax.vmap(function)).trace(*sharded)
    # Only now, since tracing runs kernels on concrete indices.
    monkeypatch.setattr(native, "has_handler", lambda platform, target: True)
    lowered = traced.lower(lowering_platforms=("cuda",))
    assert "CustomSPMDPartitioning" in lowered.as_text()


def test_a_native_rule_may_hold_constant_arrays(monkeypatch):
    monkeypatch.setattr(native, "has_handler", lambda platform, target: True)
    rule = lambda platform, results, x, **_: [x + np.arange(3, dtype=np.float32)[None]]
    kernel = Kernel("with_constant", lambda x: (-x,), lambda x: [x], rule)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    x = nd.shard_batch(np.ones((4, 3), np.float32), mesh, "d")
    assert jax.jit(lambda x: kernel(x, n_batch=1)[0])(x).tolist() == [[1, 2, 3]] * 4
