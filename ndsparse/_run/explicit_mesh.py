"""Operations on arrays whose types carry a sharding, as on a mesh with explicit axes."""

from collections.abc import Callable
from typing import Any

import jax

from ndsparse._run.arrays import holds_indices


def _sharded_batch(args: Any) -> tuple[tuple[int, ...], jax.NamedSharding] | None:
    """The batch shape and its sharding, of the first sparse operand whose batch is split."""
    arrays = filter(holds_indices, jax.tree.leaves(args, holds_indices))
    return next(filter(None, (a._batch_sharding() for a in arrays)), None)


def call_with_inferred_shardings(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Where JAX's rules cannot type its index work, the compiler shards it.

    Results that start with the operand's batch axes are then split as those are.
    """
    try:
        return function(*args)
    except Exception:  # JAX raises several classes. An error of another cause comes again below.
        if (found := _sharded_batch(args)) is None:
            raise
    batch, split = found
    whole = split.update(spec=jax.P())
    with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
        results = jax.eval_shape(jax.sharding.auto_axes(function, out_sharding=whole), *args)
        leaves, tree = jax.tree.flatten(results)
        shardings = [split if x.shape[: len(batch)] == batch else whole for x in leaves]
        flat = lambda *args: jax.tree.leaves(function(*args))
        return jax.tree.unflatten(tree, jax.sharding.auto_axes(flat, out_sharding=shardings)(*args))
