"""Compile time and step time of a training step, with a fixed pattern and with an ordinary array.

The step is `A @ X`, the gradient for the values of `A`, and an update.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse

DEGREE, RATE = 16, 1e-3


def matrix(entries, rng):
    n = entries // DEGREE
    band = n // DEGREE
    columns = rng.integers(band, size=(n, DEGREE)) + band * np.arange(DEGREE)
    buffers = rng.random(n * DEGREE, np.float32), columns.ravel(), DEGREE * np.arange(n + 1)
    return ndsparse.BCSR(buffers, shape=(n, n))


def measure(a, grad, x):
    """Seconds to trace and compile, the median seconds of a step, and the step's new values."""
    step = jax.jit(lambda a, x: a - RATE * grad(lambda a: jnp.sum((a @ x) ** 2))(a))
    start = time.perf_counter()
    step.lower(a, x).compile()
    compile_time, laps = time.perf_counter() - start, []
    for _ in range(9):
        start = time.perf_counter()
        step(a, x).block_until_ready()
        laps.append(time.perf_counter() - start)
    return compile_time, statistics.median(laps[2:]), step(a, x).data


def step_by_scipy(a, x):
    m, x = a.to_scipy(), np.asarray(x)
    (rows, columns), cotangent = m.tocoo().coords, 2 * (m @ x)
    slopes = sum(g[rows] * feature[columns] for g, feature in zip(cotangent.T, x.T, strict=True))
    return m.data - RATE * slopes


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--entries", type=int, nargs="+", default=[2**18, 2**20, 2**22, 2**24])
    cli.add_argument("--width", type=int, default=16)
    options, rng = cli.parse_args(), np.random.default_rng(0)
    # Start the compiler, so that the first row does not pay for that.
    measure(matrix(4096, rng), ndsparse.grad, jnp.ones((4096 // DEGREE, options.width)))
    print("entries: ordinary, fixed, ratio")
    for entries in options.entries:
        a = matrix(entries, rng)
        x = jnp.asarray(rng.random((a.shape[1], options.width), np.float32))
        *times, results = zip(
            measure(a, ndsparse.grad, x), measure(a.fix_pattern(), jax.grad, x), strict=True
        )
        np.testing.assert_allclose(results, [step_by_scipy(a, x)] * 2, atol=1e-5)
        for name, (plain, fixed) in zip(("compile", "step"), times, strict=True):
            cells = f"{1e3 * plain:9.2f} ms{1e3 * fixed:9.2f} ms{fixed / plain:6.2f}"
            print(f"{entries:>10,} {name:8}{cells}")


if __name__ == "__main__":
    main()
