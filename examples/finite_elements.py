"""Nonlinear finite elements, from assembly to a gradient, in one compiled program.

Heat flows through a square plate whose conductivity rises with its temperature:

    -div(k (1 + u^2) grad u) = 10,    u = 0 on the edge.

Linear triangles discretise it and Newton's method solves it. The gradient of the mean temperature
for each triangle's `k` then costs one transposed solve with the last factors.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd

SOURCE, NEWTON_STEPS = 10.0, 6


def square_mesh(side):
    """The points, each triangle's three corners, and the points off the edge."""
    points = np.stack(np.mgrid[:side, :side], -1).reshape(-1, 2) / (side - 1)
    numbers = np.arange(side**2).reshape(side, side)
    corner = numbers[:-1, :-1].reshape(-1, 1)
    triangles = np.concatenate([corner + np.array(x) for x in ([0, side, 1], [side + 1, 1, side])])
    return points, triangles, numbers[1:-1, 1:-1].ravel()


def element_matrices(points, triangles):
    """The stiffness of each triangle at unit conductivity, and its area."""
    edges = points[np.roll(triangles, 1, 1)] - points[np.roll(triangles, -1, 1)]
    areas = abs(np.linalg.det(edges[:, :2])) / 2
    return (edges @ edges.swapaxes(1, 2) / (4 * areas[:, None, None])).astype("f"), areas.astype(
        "f"
    )


def make_model(side):
    """The mean temperature as a function of the conductivities, with the residual that is left."""
    points, triangles, free = square_mesh(side)
    stiffness, areas = element_matrices(points, triangles)
    size = len(points)
    pairs = np.stack(np.broadcast_arrays(triangles[:, :, None], triangles[:, None, :]), -1)
    pattern = nd.Pattern(pairs.reshape(-1, 2), (size, size), format="bcsr")
    # The boundary condition removes the rows and columns of the points on the edge.
    inside = np.ix_(free, free)
    plan = nd.linalg.SolvePlan(pattern.with_data(stiffness.ravel())[inside])

    def element_residual(corners, k, stiffness, area):
        return k * (1 + corners.mean() ** 2) * (stiffness @ corners) - SOURCE * area / 3

    def on_elements(function, u, k):
        corners = jnp.zeros(size).at[free].set(u)[triangles]
        return jax.vmap(function)(corners, k, stiffness, areas)

    def residual(u, k):
        return jnp.zeros(size).at[triangles].add(on_elements(element_residual, u, k))[free]

    def tangent_factors(u, k):
        blocks = on_elements(jax.jacfwd(element_residual), u, k)
        return plan(pattern.with_data(blocks.ravel())[inside])

    def mean_temperature(k):
        held = jax.lax.stop_gradient(k)
        newton = lambda _, u: u - tangent_factors(u, held).solve(residual(u, held))
        u = jax.lax.fori_loop(0, NEWTON_STEPS, newton, jnp.zeros(len(free)))
        # One more step from the solution changes nothing, but carries its derivative for `k`.
        u = u - tangent_factors(u, held).solve(residual(u, k))
        return u.sum() / size, abs(residual(u, k)).max()

    return mean_temperature, len(triangles)


def main():
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("--side", type=int, default=33, help="points along each edge of the plate")
    with jax.default_matmul_precision("highest"):
        model, n_triangles = make_model(cli.parse_args().side)
        run, k = jax.jit(jax.value_and_grad(model, has_aux=True)), jnp.ones(n_triangles)
        (temperature, left), gradient = run(k)
        difference = (run(1.01 * k)[0][0] - run(0.99 * k)[0][0]) / 0.02
    print(f"{n_triangles} triangles: mean temperature {temperature:.4f}, residual {left:.1e}")
    print(f"slope for all conductivities: {gradient.sum():.4f}; by differences {difference:.4f}")
    assert left < 1e-4 and abs(gradient.sum() - difference) < 1e-2 * abs(difference)


if __name__ == "__main__":
    main()
