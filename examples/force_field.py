"""A small force field that learns from a simulated liquid, and then takes over the simulation."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ndsparse

SIDE, DENSITY, TEMPERATURE, CUTOFF = 6, 0.8, 1.2, 2.5
ATOMS, BOX = SIDE**3, SIDE / DENSITY ** (1 / 3)
# An atom has about 52 neighbours. More than this would raise.
EDGES = 60 * ATOMS
TIME_STEP, FRICTION, STEPS, STEPS_PER_FRAME = 0.004, 1.0, 1000, 10
CENTRES, CHANNELS = np.linspace(0.8, CUTOFF, 16, dtype=np.float32), 8


def distances(positions):
    """A sparse matrix of the distances within the cutoff, with derivatives for the positions."""
    graph = ndsparse.radius_graph(positions, CUTOFF, box=BOX, nse=EDGES)
    vectors = ndsparse.edge_vectors(graph, positions, box=BOX)
    return vectors.map_values(lambda vector: jnp.sqrt((vector**2).sum(-1)))


def fading(r):
    """Energies go smoothly to zero at the cutoff, so that an edge may come or go without a jump."""
    return (1 - (r / CUTOFF) ** 8) ** 2


def lennard_jones(positions):
    return distances(positions).map_values(lambda r: 2 * (r**-12 - r**-6) * fading(r)).sum()


def initial_weights(rng):
    normal = lambda *shape: rng.normal(0, 0.1, shape).astype(np.float32)
    return {
        "pair": normal(len(CENTRES)),
        "filter": normal(len(CENTRES), CHANNELS),
        "atom": normal(CHANNELS),
    }


def learned(weights, positions):
    """An energy for each pair, and one for each atom from the sum over its surroundings."""

    def expand(r):
        return jnp.exp(-40 * (r[..., None] - CENTRES) ** 2) * (fading(r) / r**6)[..., None]

    surroundings = distances(positions).map_values(expand).sum(1).todense()
    atoms = jnp.tanh(surroundings @ weights["filter"]) @ weights["atom"]
    return (surroundings @ weights["pair"] + atoms).sum()


@jax.jit
def simulate(energy, key):
    """Langevin dynamics from a lattice. Gives the frames after melting, and their forces."""
    force = jax.grad(lambda positions: -energy(positions))
    kept = np.exp(-FRICTION * TIME_STEP)

    def step(state, noise):
        positions, velocities = state
        forces = force(positions)
        velocities = kept * (velocities + TIME_STEP * forces)
        velocities += np.sqrt(TEMPERATURE * (1 - kept**2)) * noise
        return (positions + TIME_STEP * velocities, velocities), (positions, forces)

    lattice = jnp.indices((SIDE,) * 3, np.float32).reshape(3, -1).T * BOX / SIDE
    noise = jax.random.normal(key, (STEPS + 1, ATOMS, 3))
    _, history = jax.lax.scan(step, (lattice, np.sqrt(TEMPERATURE) * noise[0]), noise[1:])
    return [x[STEPS // 2 :: STEPS_PER_FRAME] for x in history]


@jax.jit
def force_error(weights, frames, forces):
    """The squared error, as a share of the squared forces. Each frame has a graph of its own."""
    predicted = -jax.vmap(jax.grad(functools.partial(learned, weights)))(frames)
    return ((predicted - forces) ** 2).sum() / (forces**2).sum()


@functools.partial(jax.jit, static_argnames="steps")
def train(weights, frames, forces, key, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def step(state, batch):
        weights, moments = state
        loss, gradient = jax.value_and_grad(force_error)(weights, frames[batch], forces[batch])
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    batches = jax.random.randint(key, (steps, 2), 0, len(frames))
    (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), batches)
    return weights, losses


def first_shell(frames):
    """The mean number of neighbours within 1.5, which tells the structure of the liquid."""
    return ndsparse.radius_graph(frames, 1.5, box=BOX).count_stored().mean() / ATOMS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of training")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keys = jax.random.split(jax.random.key(args.seed), 4)
    known, unseen = (simulate(jax.tree_util.Partial(lennard_jones), key) for key in keys[:2])

    weights = initial_weights(np.random.default_rng(args.seed))
    weights, losses = train(weights, *known, keys[2], args.steps)
    print(f"training loss {losses[0]:.3f} at first, {losses[-1]:.5f} at last")
    print(f"force error {force_error(weights, *unseen) ** 0.5:.3f} on another trajectory")

    frames, _ = simulate(jax.tree_util.Partial(learned, weights), keys[3])
    print(f"first shell {first_shell(frames):.2f} atoms, against {first_shell(unseen[0]):.2f}")


if __name__ == "__main__":
    main()
