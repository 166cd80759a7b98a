"""Operations on arrays whose types carry a sharding, as on a mesh with explicit axes."""

from collections.abc import Callable
from typing import Any

import jax

from ndsparse import _jax
from ndsparse._run.arrays import holds_indices


def _sharded_batch(args: Any) -> tuple[tuple[int, ...], jax.NamedSharding] | None:
    """The batch shape and its sharding, of the first sparse operand whose batch is split."""
    arrays = filter(holds_indices, jax.tree.leaves(args, holds_indices))
    return next(filter(None, (a._batch_sharding() for a in arrays)), None)


def _sharding_of(result: Any, batch: tuple[int, ...], split: jax.NamedSharding) -> list[Any]:
    """For each leaf. A dense result names no batch axes, so only its shape can show them."""
    has_batch = not holds_indices(result) or result.n_batch >= len(batch)
    whole = split.update(spec=jax.P())
    starts_alike = lambda x: has_batch and x.shape[: len(batch)] == batch
    return [split if starts_alike(x) else whole for x in jax.tree.leaves(result)]


def call_with_inferred_shardings(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Where JAX's rules cannot type its index work, the compiler shards it.

    Results that keep the operand's batch axes are then split as those are. That only places them:
    their values are the same under any split.
    """
    try:
        return function(*args)
    except Exception as error:
        if not _jax.is_sharding_error(error) or (found := _sharded_batch(args)) is None:
            raise
    batch, split = found
    whole = split.update(spec=jax.P())
    with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
        results = jax.eval_shape(jax.sharding.auto_axes(function, out_sharding=whole), *args)
        parts = jax.tree.leaves(results, holds_indices)
        shardings = [x for part in parts for x in _sharding_of(part, batch, split)]
        flat = lambda *args: jax.tree.leaves(function(*args))
        leaves = jax.sharding.auto_axes(flat, out_sharding=shardings)(*args)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)
