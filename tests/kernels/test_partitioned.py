"""The native kernels give the same results when the compiler splits their batch over devices."""

import jax
import kernel_families as families
import numpy as np
import pytest
from helpers import to_numpy

import ndsparse as nd

pytestmark = pytest.mark.jax_facing
LAYOUT = families.Layout("bcsr", "int32", 4, 13, 9, 50)


@pytest.mark.parametrize(
    "family",
    [
        families.dense_products,
        families.rearrangements,
        families.contractions,
        families.sparse_products,
        families.graph_layers,
        families.convolutions,
        families.solvers,
    ],
)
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
        x, y = (to_numpy(v).astype(np.float64) for v in (x, y))
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)
