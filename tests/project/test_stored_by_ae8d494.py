"""What users wrote and stored with the release ae8d494 still works.

The fixtures were written by that release, from the matrix `X`, and must never be made again.
"""

import json
import operator
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import ndsparse as nd

STORED = Path(__file__).parents[1] / "fixtures/ae8d494"
X = np.float32([[1, 0, 2], [0, 0, 3], [4, 5, 0]])
NEIGHBOURS = scipy.signal.convolve2d(X, np.ones((3, 3)), "same")
coo, csr = lambda: nd.BCOO.fromdense(X, nse=7), lambda: nd.BCSR.fromdense(X)
itself = lambda a: a
convolve = lambda plan: plan(nd.BCOO.fromdense(X[..., None], n_dense=1), jnp.ones((3, 3, 1, 1)))

# For each stored object, a use of it and the dense result.
USES = {
    "bcoo": (itself, X),
    "bcsr": (itself, X),
    "transposed": (itself, X.T),
    "prepared": (lambda a: nd.asarray(a.T @ X), X.T @ X),
    "filled": (itself, X + 1),
    "shared": (itself, [X, 2 * X]),
    "dense axis": (itself, X[..., None]),
    "COO": (itself, X),
    "CSR": (itself, X),
    "CSC": (itself, X),
    "pattern": (lambda pattern: pattern.with_data(X[X != 0][::-1]), X),
    "product plan": (lambda plan: plan(csr(), csr()), X @ X),
    "masked product plan": (lambda plan: plan(coo(), csr()), X.T @ X * (X != 0)),
    "transpose plan": (lambda plan: plan(csr()), X.T),
    "union plan": (lambda plan: plan(coo(), nd.eye(3)), X + np.eye(3)),
    "conv plan": (convolve, NEIGHBOURS[..., None]),
    "submanifold plan": (convolve, (NEIGHBOURS * (X != 0))[..., None]),
}


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


@pytest.mark.parametrize("name", USES)
def test_pickled_objects_work(name):
    use, expected = USES[name]
    leaves, structure = unpickled("flattened.pkl")[name]
    stored = unpickled("objects.pkl")[name]
    rebuilt = structure.unflatten(map(jnp.asarray, leaves))
    for restored in (stored, rebuilt, pickle.loads(pickle.dumps(stored))):
        np.testing.assert_array_equal(use(restored).todense(), expected)


def test_checkpoints_find_their_leaves_under_the_same_keys():
    is_empty = lambda x: x is None or (type(x) is tuple and not x)
    with nd.unsealed():
        paths = {
            name: [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x, is_empty)]
            for name, x in unpickled("objects.pkl").items()
        }
    assert paths == json.loads((STORED / "leaf_paths.json").read_text())


def test_pickled_functions_and_classes_are_the_public_ones():
    for name, restored in unpickled("functions.pkl").items():
        assert restored is operator.attrgetter(name)(nd), name
