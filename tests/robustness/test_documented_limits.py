"""Each limit in docs/limits.md is refused with its reason, before any work on the cells."""

import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ndsparse as nd

AT_RUN_TIME = (ValueError, jax.errors.JaxRuntimeError)
LONGEST = 2**31 - 1


def two_entries(*shape):
    corners = np.array([[0] * len(shape), [size - 1 for size in shape]])
    return nd.BCOO((np.ones(2, np.float32), corners), shape=shape)


def traced(function, *operands):
    return jax.block_until_ready(jax.jit(function)(*operands))


def with_entries(nse, function=lambda a: a):
    """Traces `function` on a matrix whose buffers are never made."""
    buffers = jax.ShapeDtypeStruct((nse,), np.float32), jax.ShapeDtypeStruct((nse, 2), np.int32)
    return jax.eval_shape(lambda x: function(nd.BCOO(x, shape=(10**6, 10**6))), buffers)


def reshape_long_axes():
    with jax.enable_x64(True):
        return two_entries(2**40, 3**25).reshape(3**25, 2**40)


def alternating_batch(n_batch):
    """The pattern is its own along every other batch axis."""
    indices = np.zeros((*[2 - axis % 2 for axis in range(n_batch)], 1, 2), np.int32)
    return nd.BCOO(
        (np.ones((2,) * n_batch + (1,), np.float32), indices), shape=(2,) * (n_batch + 2)
    )


def solve_past_superlus_limit():
    with mock.patch("ndsparse._kernels.solvers.superlu._MOST_ENTRIES", 2):
        return jax.block_until_ready(nd.linalg.solve(nd.eye(3, k=1) + nd.eye(3), X))


def times_ones(a):
    return traced(lambda a: a @ jnp.ones((2, 2)), a)


VAST = 10**6, 10**6, 10**6
X = np.ones(3, np.float32)
# By the first words of the limit: what goes past it, the error, and what its message must say.
REFUSALS = {
    "Each axis": [
        (lambda: nd.zeros((LONGEST + 1, 2)), ValueError, "does not fit int32.*jax_enable_x64"),
        (lambda: nd.concatenate([two_entries(LONGEST)] * 2), ValueError, "does not fit int32"),
        (lambda: with_entries(LONGEST + 1), ValueError, "does not fit int32.*jax_enable_x64"),
    ],
    "A flat position": [
        (lambda: two_entries(*VAST).ravel(), ValueError, "does not fit int32"),
        (lambda: two_entries(*VAST).argmax(), ValueError, "does not fit int32"),
    ],
    "A reshape": [(reshape_long_axes, ValueError, "longest old axis")],
    "`todense`": [(lambda: two_entries(2**23, 2**23).todense(), MemoryError, "too large")],
    "A result fits": [
        (lambda: nd.BCOO.fromdense(X, nse=2), nd.CapacityError, "needs 3 entries, but nse=2"),
        (
            lambda: traced(lambda x: nd.BCOO.fromdense(x, nse=2), X),
            AT_RUN_TIME,
            "needs 3 entries, but nse=2",
        ),
    ],
    "A traced result": [
        (lambda: with_entries(10**6, lambda a: a @ a), nd.CapacityError, "pass nse= or plan=")
    ],
    "Boolean masks": [
        (lambda: traced(lambda x: nd.eye(3)[x > 0], X), IndexError, "boolean"),
        (lambda: traced(nd.nonzero, nd.eye(3)), nd.CapacityError, "size"),
        (lambda: traced(nd.unique_values, nd.eye(3)), nd.CapacityError, "outside jit"),
    ],
    "One batch element": [
        (lambda: nd.concatenate([nd.eye(3), nd.eye(3) + 1]), ValueError, "fill value"),
        (lambda: (nd.eye(3) + 1) @ nd.eye(3), ValueError, "fill value"),
        (lambda: traced(lambda a: a @ a, nd.eye(3) + 1), AT_RUN_TIME, "fill value"),
    ],
    "An integer sum": [
        (lambda: nd.from_coords(([0, 0],), np.int8([100, 100]), (1,)), ValueError, "not fit int8")
    ],
    "`vmap` counts": [
        (lambda: jax.vmap(nd.sum, -2)(nd.stack([nd.eye(3)] * 3)), ValueError, "axis -2")
    ],
    "A matrix for": [(solve_past_superlus_limit, AT_RUN_TIME, "at most 2 entries")],
    "`radius_graph`": [(lambda: nd.radius_graph(np.ones((3, 5)), 1), ValueError, "1 to 4")],
    "A graph from": [
        (lambda: nd.knn_graph(np.ones((2**16, 1), np.float32), 2**15), nd.CapacityError, "edges")
    ],
    "Batch axes": [(lambda: times_ones(alternating_batch(9)), AT_RUN_TIME, "alternate too often")],
}


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [pytest.param(*case, id=limit) for limit, cases in REFUSALS.items() for case in cases],
)
def test_past_a_limit_comes_a_refusal(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_the_limits_themselves_are_allowed():
    assert two_entries(LONGEST, LONGEST).T.indices.tolist() == [[0, 0], [LONGEST - 1] * 2]
    assert with_entries(LONGEST).nse == LONGEST
    assert two_entries(LONGEST, 1).ravel().indices.tolist() == [[0], [LONGEST - 1]]
    assert times_ones(alternating_batch(8)).sum() == 2**9
    assert times_ones(alternating_batch(9).unshare()).sum() == 2**10


def test_every_documented_limit_is_tried():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    limits = re.findall(r"^\| (.*?) \|", page.split("\n## ")[0], re.MULTILINE)[1:]
    assert limits and [x for x in limits if not x.startswith(tuple(REFUSALS))] == []
