"""Work over several CPU devices: sharded batches beside `map_shards`, and one distributed matrix.

Times are medians in ms. Memory is what the compiler reserves on one device for a product's
operands, result and temporaries.
"""

import argparse
import statistics
import time

import jax
import numpy as np
import scipy.sparse
from workloads import laplacian

import ndsparse as nd

WIDTH = 32


def make_mesh(size, kind="Auto"):
    axis_types = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((size,), ("d",), axis_types, devices=jax.devices("cpu")[:size])


def median_times(programs, *args, repeats=15):
    """The programs take turns, so that drift costs them all alike."""

    def once(program):
        start = time.perf_counter()
        jax.block_until_ready(program(*args))
        return 1e3 * (time.perf_counter() - start)

    rounds = [[once(program) for program in programs] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def assert_close(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def sharded_batches(size):
    graphs = nd.random(jax.random.key(0), (64, 2000, 2000), nse=40_000, n_batch=1, format="bcsr")
    features = np.ones((64, 2000, WIDTH), np.float32)
    gradient = lambda product: nd.grad(lambda a, x: (product(a, x) ** 2).sum(), (0, 1))
    for kind in ("Auto", "Explicit"):
        mesh = make_mesh(size, kind)
        args = nd.shard_batch((graphs, features), mesh, "d")
        for name, wrap in (("forward", lambda product: product), ("backward", gradient)):
            programs = [jax.jit(wrap(f)) for f in (nd.matmul, nd.map_shards(nd.matmul, mesh, "d"))]
            with jax.set_mesh(mesh):
                plain, mapped = median_times(programs, *args)
                results = [nd.tree_data(program(*args)) for program in programs]
            jax.tree.map(assert_close, *results)
            print(
                f"batch {kind} {name}, {size} devices: jit={plain:.2f} map_shards={mapped:.2f} "
                f"ratio={plain / mapped:.2f}"
            )


def distributed(name, matrix, size):
    mesh = make_mesh(size)
    a = nd.distribute(matrix, mesh, "d", pad=True)
    whole = np.random.default_rng(0).random((matrix.shape[0], WIDTH), np.float32)
    x = nd.shard_rows(whole, mesh, "d", pad=True)
    products = {"A @ X": lambda a, x: a @ x, "A.T @ X": lambda a, x: a.T @ x}
    for spelling, product in products.items():
        program = jax.jit(product).lower(a, x).compile()
        assert_close(np.asarray(program(a, x))[: len(whole)], product(matrix, whole))
        use = program.memory_analysis()
        memory = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        print(
            f"{name} {spelling}, {size} devices, {a.exchange}: memory={memory / 1e6:.1f} MB "
            f"received={a.rows_received * WIDTH * 4 / 1e6:.2f} MB "
            f"time={median_times([program], a, x, repeats=5)[0]:.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4, 8])
    sizes = parser.parse_args().devices
    jax.config.update("jax_num_cpu_devices", max(2, *sizes))
    sharded_batches(2)
    n = 64**3
    matrices = {
        "stencil 32^3": laplacian(32, 3),
        "stencil 64^3": laplacian(64, 3),
        "random": scipy.sparse.random_array((n, n), density=16 / n, dtype=np.float32, rng=0),
    }
    for name, matrix in matrices.items():
        for size in sizes:
            distributed(name, matrix, size)


if __name__ == "__main__":
    main()
