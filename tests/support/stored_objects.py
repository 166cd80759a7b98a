"""One object of each public type, with a use of it and the dense result.

A release writes its fixtures once, with `python stored_objects.py tests/fixtures/<commit>`.
"""

import contextlib
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

import ndsparse as nd

X = np.float32([[1, 0, 2], [0, 0, 3], [4, 5, 0]])
Y = np.float32([[0, 6, 0], [7, 8, 0], [0, 9, 1]])
WIDE = np.kron(np.eye(4), X[:2, 1:] + 1).astype(np.float32) + np.eye(8, k=2, dtype=np.float32)
FULL = np.arange(1, 65, dtype=np.float32).reshape(8, 8)
POSITIVE = np.float32([[4, 1, 0], [1, 4, 1], [0, 1, 4]])
NEIGHBOURS = scipy.signal.convolve2d(X, np.ones((3, 3)), "same")[..., None]
EXTENSIONS = ("npz", "mtx", "tns", "h5")

coo, csr = lambda: nd.BCOO.fromdense(X, nse=7), lambda: nd.BCSR.fromdense(X)
shared = lambda a: a.with_data(jnp.stack([a.data, 2 * a.data]))
batch = lambda cls: cls.fromdense(np.stack([X, Y]), n_batch=1)
image = lambda: nd.BCOO.fromdense(X[..., None], n_dense=1)
positive = lambda: nd.BCSR.fromdense(POSITIVE)
mesh = lambda: jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("rows",))

dense = lambda a: a.todense()
through_transpose = lambda a: (a.T @ jnp.eye(3)).T
convolve = lambda plan: plan(image(), jnp.ones((3, 3, 1, 1))).todense()
inverse = lambda factors: factors.solve(jnp.asarray(POSITIVE))


def spread(matrix):
    with jax.set_mesh(mesh()):
        return matrix @ jnp.eye(matrix.shape[1])


OBJECTS = {
    "bcoo": (coo, dense, X),
    "bcsr": (csr, dense, X),
    "transposed": (lambda: csr().T, dense, X.T),
    "prepared": (lambda: csr().prepare(), through_transpose, X),
    "prepared bcoo": (lambda: coo().prepare(), through_transpose, X),
    "prepared and filled": (lambda: csr().prepare().with_fill(0), through_transpose, X),
    "filled": (lambda: coo() + 1, dense, X + 1),
    "shared": (lambda: shared(csr()), dense, [X, 2 * X]),
    "shared bcoo": (lambda: shared(coo()), dense, [X, 2 * X]),
    "batch": (lambda: batch(nd.BCOO), dense, [X, Y]),
    "dense axis": (image, dense, X[..., None]),
    "fixed bcoo": (lambda: coo().fix_pattern(), dense, X),
    "fixed bcsr": (lambda: (csr() + 1).fix_pattern(), dense, X + 1),
    "fixed batch bcoo": (lambda: batch(nd.BCOO).fix_pattern(), dense, [X, Y]),
    "fixed batch bcsr": (lambda: batch(nd.BCSR).fix_pattern(), dense, [X, Y]),
    "COO": (lambda: nd.COO.fromdense(X), dense, X),
    "CSR": (lambda: nd.CSR.fromdense(X), dense, X),
    "CSC": (lambda: nd.CSC.fromdense(X), dense, X),
    "pattern": (
        lambda: nd.Pattern(np.argwhere(X)[::-1], X.shape),
        lambda pattern: pattern.with_data(X[X != 0][::-1]).todense(),
        X,
    ),
    "product plan": (lambda: nd.ProductPlan(csr(), csr()), lambda p: dense(p(csr(), csr())), X @ X),
    "masked product plan": (
        lambda: nd.ProductPlan(coo(), csr(), pattern=csr(), transpose_a=True),
        lambda plan: plan(coo(), csr()).todense(),
        X.T @ X * (X != 0),
    ),
    "transpose plan": (lambda: nd.TransposePlan(csr()), lambda plan: dense(plan(csr())), X.T),
    "union plan": (
        lambda: nd.UnionPlan(coo(), nd.eye(3)),
        lambda plan: plan(coo(), nd.eye(3)).todense(),
        X + np.eye(3),
    ),
    "conv plan": (lambda: nd.ConvPlan(image(), (3, 3), padding="SAME"), convolve, NEIGHBOURS),
    "submanifold plan": (
        lambda: nd.ConvPlan(image(), (3, 3), submanifold=True),
        convolve,
        NEIGHBOURS * (X != 0)[..., None],
    ),
    "packed": (
        lambda: nd.pack([csr(), nd.asarray(Y)]),
        lambda packed: packed.to_batched().todense(),
        [X, Y],
    ),
    "factors": (lambda: nd.linalg.factor(positive()), inverse, np.eye(3)),
    "incomplete factors": (lambda: nd.linalg.ilu0(positive()), inverse, np.eye(3)),
    "planned factors": (lambda: nd.linalg.SolvePlan(positive())(positive()), inverse, np.eye(3)),
    "multigrid": (
        lambda: nd.linalg.multigrid(nd.asarray(POSITIVE + POSITIVE.T), "aggregation", max_coarse=1),
        lambda M: jax.scipy.sparse.linalg.cg(lambda x: 2 * x, jnp.ones(3), M=M, tol=1e-7)[0],
        np.full(3, 0.5),
    ),
    "solve plan": (
        lambda: nd.linalg.SolvePlan(positive()),
        lambda plan: inverse(plan(positive())),
        np.eye(3),
    ),
    "row blocks": (lambda: nd.split_rows(nd.asarray(WIDE), mesh(), "rows"), spread, WIDE),
    "halo": (lambda: nd.distribute(nd.asarray(WIDE), mesh(), "rows"), spread, WIDE),
    "ring": (lambda: nd.distribute(nd.asarray(FULL), mesh(), "rows"), spread, FULL),
}
# A mesh cannot be pickled or exported.
ON_A_MESH = ("row blocks", "halo", "ring")


def checkpoint_of(name):
    """Objects with one of these words have no empty child, or no record of their pattern."""
    is_apart = any(word in name for word in ("fixed", "COO", "CSR", "CSC", "and filled"))
    return "checkpoint_b" if is_apart else "checkpoint_a"


def write(folder):
    import orbax.checkpoint as ocp

    objects = {name: make() for name, (make, _, _) in OBJECTS.items()}
    local = {name: x for name, x in objects.items() if name not in ON_A_MESH}
    flattened = {name: jax.tree.flatten(jax.device_get(x)) for name, x in local.items()}
    exports = {}
    for name, x in local.items():
        # 43a79a0 refused to serialise factors and their plans.
        with contextlib.suppress(ValueError), nd.backend("portable"):
            exports[name] = bytes(jax.export.export(jax.jit(lambda x: x))(x).serialize())
    names = [*nd.__all__, *(f"linalg.{name}" for name in nd.linalg.__all__)]
    functions = {name: eval(f"nd.{name}") for name in names}
    functions = {name: f for name, f in functions.items() if callable(f)}
    contents = {"objects": local, "flattened": flattened, "exports": exports}
    for name, content in (contents | {"functions": functions}).items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(content))
    leaves = {f"{k} {i}": y for k, x in objects.items() for i, y in enumerate(jax.tree.leaves(x))}
    np.savez_compressed(folder / "leaves.npz", **leaves)
    with ocp.StandardCheckpointer() as store:
        for part in ("checkpoint_a", "checkpoint_b"):
            store.save(
                folder / part, {k: x for k, x in objects.items() if checkpoint_of(k) == part}
            )
    # Orbax notes the absolute path in these.
    for marker in folder.glob("*/commit_success.txt"):
        marker.write_text("")
    for extension in EXTENSIONS:
        nd.save(folder / f"matrix.{extension}", csr())


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    write(Path(sys.argv[1]).resolve())
