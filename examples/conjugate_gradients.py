"""Solve a stiffness system by preconditioned conjugate gradients, and differentiate through it.

The derivative of the compliance `load @ x` says which parts of a structure to stiffen.

    python examples/conjugate_gradients.py                              a seeded membrane
    python examples/conjugate_gradients.py --matrix bcsstk09.mtx.gz     any positive definite matrix
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd


def membrane(side, seed):
    """A square grid of springs of random stiffness, with its first row tied to the ground."""
    node = np.arange(side**2).reshape(side, side)
    i = np.concatenate([node[:-1], node[:, :-1]], axis=None)
    j = np.concatenate([node[1:], node[:, 1:]], axis=None)
    k = np.random.default_rng(seed).lognormal(size=len(i))
    rows, columns = np.concatenate([i, j, i, j, node[0]]), np.concatenate([i, j, j, i, node[0]])
    values = np.concatenate([k, k, -k, -k, np.ones(side)])
    # Entries that meet in one cell add up, which is all there is to assembly.
    return nd.from_coords((rows, columns), values, (node.size,) * 2, format="bcsr").compact()


def jacobi_cg(stiffness, load):
    diagonal = stiffness.diagonal().todense()
    return jax.scipy.sparse.linalg.cg(stiffness, load, tol=1e-10, M=lambda r: r / diagonal)[0]


def compliance(stiffness, load, solver):
    displacement = solver(stiffness, load)
    return load @ displacement, displacement


def relative_error(got, want):
    return float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--matrix", help="a symmetric positive definite Matrix Market file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    if args.matrix:
        stiffness = nd.load(args.matrix, format="bcsr").astype(float)
    else:
        stiffness = membrane(32, args.seed)
    load = jnp.ones(len(stiffness))
    print(stiffness)

    analyse = jax.jit(nd.value_and_grad(compliance, has_aux=True), static_argnums=2)
    (value, displacement), sensitivity = analyse(stiffness, load, jacobi_cg)
    # JAX's cg returns its last iterate without saying whether it converged.
    residual = relative_error(stiffness @ displacement, load)
    if not residual < 1e-6:
        raise SystemExit(f"no convergence (residual {residual:.1e}): is it positive definite?")
    print(f"compliance {value:.6e}, relative residual {residual:.1e}")

    (_, exact), exact_sensitivity = analyse(stiffness, load, nd.linalg.solve)
    print("relative difference from the direct solver:")
    print(f"  solution {relative_error(displacement, exact):.1e}")
    print(f"  gradient {relative_error(sensitivity.data, exact_sensitivity.data):.1e}")

    row, column = sensitivity.to_bcoo().indices[jnp.argmin(sensitivity.data)].tolist()
    print(f"stiffening entry ({row}, {column}) lowers the compliance most")


if __name__ == "__main__":
    main()
