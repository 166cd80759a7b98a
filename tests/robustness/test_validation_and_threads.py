"""Finding corrupt arrays on request, and running on many threads."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from

import ndsparse as nd

pytestmark = pytest.mark.jax_facing

PROMISE = {"shape": (2, 3), "indices_sorted": True, "unique_indices": True}
CORRUPT = [
    (nd.BCOO, ([[1, 0], [0, 1]],), "out of order"),
    (nd.BCOO, ([[2, 3], [0, 1]],), "padding comes before"),
    (nd.BCSR, ([1, 1], [0, 2, 2]), "out of order or repeated"),
    (nd.BCSR, ([0, 10**9], [0, 1, 2]), "column index is out of range"),
    (nd.BCSR, ([0, 1], [0, 2, 1]), "indptr decreases"),
    (nd.BCSR, ([0, 1], [0, 1, 5]), "ends past"),
]


@pytest.mark.parametrize(("cls", "structure", "fault"), CORRUPT)
def test_corrupt_traced_buffers_are_found_on_request(cls, structure, fault):
    a = jax.jit(lambda *x: cls(x, **PROMISE))(np.ones(2, np.float32), *map(np.array, structure))
    with pytest.raises(ValueError, match=fault):
        nd.validate(a)
    with nd.debug_checks(), pytest.raises(Exception, match="corrupt sparse array"):
        (a @ np.ones(3, np.float32)).block_until_ready()


def test_debug_checks_pass_sound_programs(cls):
    m = dense_values((2, 3, 3))
    function = lambda xp, a: xp.concatenate([a + a.mT, a[:, ::-1]], 2).sum(0)[np.array([2, 0])]
    with nd.debug_checks():
        got = jax.jit(lambda a: function(nd, a))(sparse_from(m, 1, format=cls.format))
    assert_same(got, function(np, m))


@pytest.mark.parametrize("threads", [1, 2, 16])
def test_no_deadlock_on_any_pool(threads):
    script = Path(__file__).parents[1] / "support/concurrent_worker.py"
    environment = os.environ | {"PJRT_NPROC": str(threads), "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert "all threads agree" in run.stdout, run.stderr
